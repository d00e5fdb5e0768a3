"""Stacks small tensors of one shape, so that a few operations can reduce them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

# A chunk bounds the scratch memory, stays in a CPU's cache, and keeps counts exact in float32.
_CHUNK_ON_CPU = 2**17
LONGEST_CHUNK = 2**22

Receive = Callable[[list[Hashable], Tensor, Hashable], None]


def chunk_size(values: Tensor) -> int:
    return _CHUNK_ON_CPU if values.is_cpu else LONGEST_CHUNK


class Stacker:
    """Holds one device's tensors until those of one shape and purpose fill a chunk.

    At most two chunks wait at any time.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple, list[tuple[Hashable, Tensor]]] = defaultdict(list)
        self._sizes: Counter[tuple] = Counter()
        self._total = 0

    def add(self, key: Hashable, values: Tensor, purpose: Hashable, receive: Receive) -> None:
        """The values must not change while they wait. ``receive`` gets keys, stack and purpose."""
        size, chunk = values.numel(), chunk_size(values)
        group = values.shape, values.dtype, purpose
        self._groups[group].append((key, values))
        self._sizes[group] = waiting = self._sizes[group] + size
        self._total += size
        if waiting + size > chunk:
            self._hand_on(group, receive)
        while self._total > 2 * chunk:
            self._hand_on(self._sizes.most_common(1)[0][0], receive)

    def flush(self, receive: Receive) -> None:
        for group in list(self._groups):
            self._hand_on(group, receive)

    def _hand_on(self, group: tuple, receive: Receive) -> None:
        self._total -= self._sizes.pop(group)
        keys = [key for key, _ in self._groups[group]]
        receive(keys, torch.stack([values for _, values in self._groups.pop(group)]), group[-1])
