"""Splits a model into a few blocks, and reads a fixed sample of their gradients and weights."""

import functools
import math
from collections import defaultdict
from itertools import count, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.tensors import evenly_spaced, is_sharded
from lightning_glorot.measure.optimizers import weights_of
from lightning_glorot.measure.record.rows import MOST_BLOCKS

WEIGHTS_IN_A_BLOCK = 16
_VALUES_SAMPLED = 1024
_FEWEST_BLOCKS = 8  # With fewer, the layers of a long plain stack would all fall into one.


class _Budget(NamedTuple):
    """How many gradients are read, how many of those through a sample, and from which size."""

    tensors: int
    sampled: int
    largest_whole: float


# Each tensor costs the host a few microseconds. An accelerator reads a whole one without delay.
_ON_CPU, _ELSEWHERE = _Budget(16, 6, 2**13), _Budget(16, 0, math.inf)


class _Read(NamedTuple):
    """``stride`` is that of the sample, or 0 where the whole gradient is read."""

    parameter: Tensor
    block: int
    stride: int


def blocks_of(model: nn.Module) -> dict[str, list[Tensor]]:
    """The parameters by module, at the finest level of the model's tree that has few enough."""
    paths = [(name.split(".")[:-1], p) for name, p in model.named_parameters()]
    coarser: dict[str, list[Tensor]] = {}
    for depth in count(1):
        blocks: dict[str, list[Tensor]] = defaultdict(list)
        for path, parameter in paths:
            blocks[".".join(path[:depth]) or "model"].append(parameter)
        if len(blocks) > MOST_BLOCKS:
            break
        if all(len(path) <= depth for path, _ in paths):
            return dict(blocks)
        coarser = dict(blocks)
    if len(coarser) >= _FEWEST_BLOCKS:
        return coarser
    runs = np.array_split(list(blocks), MOST_BLOCKS)
    return {str(run[0]): [p for name in run for p in blocks[name]] for run in runs}


def spread_sample(values: Tensor, most: int) -> Tensor:
    """Evenly spaced values from a dense tensor's memory, in one operation and without a copy."""
    return values.as_strided((most,), (_stride(values.numel(), most),))


class BlockSample:
    """Each block's largest tensors are read first, and they stand for the rest by their count.

    Only the parameters on the model's first device are read.

    Attributes:
        weights: Views of a few weights of each watched block.
    """

    def __init__(self, model: nn.Module) -> None:
        blocks = blocks_of(model)
        self.names = list(blocks)
        parameters = [p for block in blocks.values() for p in block if _is_readable(p)]
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self.is_sharded = any(map(is_sharded, parameters))
        readable = [
            sorted(
                (p for p in block if _is_readable(p) and p.device == self.device),
                key=lambda p: (not p.requires_grad, -p.numel()),
            )
            for block in blocks.values()
        ]
        self._trainable = trainable = [[p for p in block if p.requires_grad] for block in readable]
        self._reads = _choose(trainable, _ON_CPU if self.device.type == "cpu" else _ELSEWHERE)
        self.is_exact = sum(not read.stride for read in self._reads) == sum(map(len, trainable))
        self._has_largest = [r.block for r in self._reads if r.parameter is trainable[r.block][0]]
        self._sizes = np.array([sum(map(_local_size, block)) for block in trainable], float)
        self._membership = np.eye(len(blocks))[[read.block for read in self._reads]]
        self._counts = np.array(
            [_VALUES_SAMPLED if r.stride else _local_size(r.parameter) for r in self._reads]
        )
        self._whole_counts = np.array([_local_size(read.parameter) for read in self._reads])

        watched = {n: block[0] for n, block in enumerate(readable) if block}
        self._watched = {n: p for n, p in watched.items() if _local_size(p)}
        self.weights = [_weight_sample(parameter) for parameter in self._watched.values()]
        self._addresses = self._current_addresses()

    @property
    def size(self) -> int:
        return len(self._reads)

    @property
    def watched_blocks(self) -> list[int]:
        """The blocks of which ``weights`` has a view."""
        return list(self._watched)

    @property
    def has_old_weights(self) -> bool:
        """Whether a parameter has been given new memory, which our views do not show."""
        return self._addresses != self._current_addresses()

    def held_by(self, optimizer: Optimizer) -> set[int]:
        """Which of the gradients that are read belong to its update."""
        held = set(map(id, weights_of(optimizer)))
        return {n for n, read in enumerate(self._reads) if id(read.parameter) in held}

    def read_gradients(self) -> tuple[list[int], Tensor | None]:
        """The positions of the parameters that have a gradient, and the norms of what is read."""
        present, tensors = [], []
        for position, (parameter, _, stride) in enumerate(self._reads):
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                continue
            if self.is_sharded and is_sharded(gradient):
                gradient = torch_internals.local_shard(gradient)
            present.append(position)
            tensors.append(
                gradient.as_strided((_VALUES_SAMPLED,), (stride,)) if stride else gradient
            )
        return present, torch_internals.norms(tensors) if tensors else None

    def read_all_gradients(self) -> tuple[list[int], Tensor]:
        """The block of each dense gradient, and its true norm. There must be one."""
        found = [(n, p.grad) for n, block in enumerate(self._trainable) for p in block]
        dense = [(n, _local(g)) for n, g in found if g is not None and not g.is_sparse]
        return [block for block, _ in dense], torch_internals.norms([g for _, g in dense])

    def block_norms(self, norms: np.ndarray) -> np.ndarray:
        """``[steps, blocks]`` from ``[steps, size]``. NaN means that there was no gradient."""
        is_read = ~np.isnan(norms)
        squares = np.where(is_read, norms, 0) ** 2 * self._whole_counts / self._counts.clip(1)
        counted = (is_read * self._whole_counts) @ self._membership
        blocks = np.where(np.isinf(squares), 0, squares) @ self._membership * self._sizes / counted
        return np.where(np.isinf(squares) @ self._membership > 0, np.inf, blocks**0.5)

    def total_norms(self, blocks: np.ndarray) -> np.ndarray:
        """``[steps]`` from ``[steps, blocks]``, before any calibration.

        A bias alone is a noisy guide to its block, so such blocks count only where no other does.
        """
        squares, is_read = np.fmax(blocks**2, 0), ~np.isnan(blocks)
        good = squares[:, self._has_largest].sum(1)
        is_enough = is_read[:, self._has_largest].any(1) & np.isfinite(squares).all(1)
        return np.where(is_read.any(1), np.where(is_enough, good, squares.sum(1)), np.nan) ** 0.5

    def _current_addresses(self) -> list[int]:
        watched = self._watched.values()
        return list(
            map(torch_internals.memory_id, map(_local, watched) if self.is_sharded else watched)
        )


def _choose(blocks: list[list[Tensor]], budget: _Budget) -> list[_Read]:
    """Round by round, each block gets its largest tensor that the budget still allows."""
    large = [n for n, block in enumerate(blocks) if block and _is_large(block[0], budget)]
    # A block that has no small tensor can be read only through a sample.
    needy = evenly_spaced([n for n in large if _is_large(blocks[n][-1], budget)], budget.sampled)
    others = evenly_spaced([n for n in large if n not in needy], budget.sampled)
    sampled = set([*needy, *others][: budget.sampled])
    candidates = [
        [_Read(block[0], n, _stride(_local_size(block[0]), _VALUES_SAMPLED))] * (n in sampled)
        + [_Read(p, n, 0) for p in block if not _is_large(p, budget)]
        if block
        else []
        for n, block in enumerate(blocks)
    ]
    reads = [read for turn in zip_longest(*candidates) for read in turn if read]
    return reads[: max(budget.tensors, sum(map(bool, candidates)))]


def _weight_sample(parameter: Tensor) -> Tensor:
    return spread_sample(_local(parameter).detach(), WEIGHTS_IN_A_BLOCK)


@functools.lru_cache(256)
def _stride(size: int, most: int) -> int:
    """A stride that shares no factor with the size visits every column."""
    stride = (size - 1) // (most - 1)
    while stride > 1 and math.gcd(stride, size) > 1:
        stride -= 1
    return stride


def _is_large(parameter: Tensor, budget: _Budget) -> bool:
    return _local_size(parameter) > budget.largest_whole


def _is_readable(parameter: Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or torch_internals.is_flattened(parameter):
        return False
    values = _local(parameter)
    is_plain = values.layout == torch.strided and 0 not in values.stride() and not values.is_meta
    if not (is_plain and values.is_floating_point() and values.itemsize > 1):
        return False
    try:
        if type(values) not in (Tensor, nn.Parameter):
            torch.cat([_weight_sample(values), torch_internals.norms([values.data])])
    except Exception as error:  # Quantized subclasses implement few operators.
        contain(error)
        return False
    return True


def _local(parameter: Tensor) -> Tensor:
    return torch_internals.local_shard(parameter) if is_sharded(parameter) else parameter


def _local_size(parameter: Tensor) -> int:
    return _local(parameter).numel()
