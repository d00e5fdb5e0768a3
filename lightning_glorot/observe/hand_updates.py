"""Notices the update of a loop that changes its weights itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import evenly_spaced, sampled_values
from lightning_glorot.capture.hooks import follow_modules, this_thread, unfollow_modules
from lightning_glorot.measure.optimizers import weights_of

_TENSORS, _VALUES = 3, 64


class HandUpdates:
    """It compares a few values at the next pass, since a write to ``.data`` leaves no other trace.

    Args:
        guarded: Puts the monitor's guard around a function.
    """

    def __init__(self, optimizer: Any, on_update: Callable[[Any], None], guarded: Any) -> None:
        self.optimizer, self._on_update = optimizer, on_update
        self.enter: Callable[..., None] = guarded(self._enter)
        self._before: list[tuple[Tensor, Tensor]] = []

    def expect(self) -> None:
        """A backward pass has ended."""
        if not self._before:
            moving = [weight for weight in weights_of(self.optimizer) if weight.grad is not None]
            self._before = [(w, _sample(w).clone()) for w in evenly_spaced(moving, _TENSORS)]
        follow_modules(self, first=True)  # The step must end before others hear of the next pass.

    def look(self) -> None:
        unfollow_modules(self)
        if any(not torch.equal(_sample(w).to(old), old) for w, old in self._before):
            self._before = []
            self._on_update(self.optimizer)

    def close(self) -> None:
        unfollow_modules(self)

    def leave(self, module: nn.Module, output: Any) -> None:
        pass

    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if not (this_thread.side_passes or torch_internals.is_pass_hidden()):
            self.look()


def _sample(weight: Tensor) -> Tensor:
    """A NaN equals nothing, so weights that are lost count as moving."""
    with torch_internals.without_function_modes():
        return sampled_values(weight, _VALUES)
