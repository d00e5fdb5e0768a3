"""Decides which of the user's validation batches to follow, and finds them in a plain loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_glorot.capture.loop_hooks import OutermostCalls
from lightning_glorot.measure.validation import Validation, ValidationPass
from lightning_glorot.monitoring.task import RunContext

_ALWAYS_FOLLOWED = 4  # Later validations are followed if their number is a power of two.
# A pass without autograd that comes more often than this is a teacher's, and no validation.
_STEPS_BETWEEN_VALIDATIONS = 8


class ValidationFollower:
    """
    Args:
        on_validation: It gets a function that gives the result, and may raise our own failure.
    """

    def __init__(
        self, run: RunContext, on_validation: Callable[[Callable[[], Validation]], None]
    ) -> None:
        loop = run.loop
        self._run, self._loop, self._on_validation = run, loop, on_validation
        self._is_on = loop.rank == 0
        self._seen, self._last_step = 0, loop.step
        self._pass: ValidationPass | None = None
        self._calls = OutermostCalls(loop.model, self._before_call, self._after_call)

    def begin(self) -> None:
        """A validation is about to run its first batch."""
        self._seen += 1
        if self._may_follow and (self._seen <= _ALWAYS_FOLLOWED or self._seen.bit_count() == 1):
            self._pass = ValidationPass(self._loop.model)
            self._pass.hooks.attach()

    def end(self) -> None:
        """That batch has run."""
        followed, self._pass = self._pass, None
        self._calls.detach()
        if followed:
            followed.hooks.detach()
            self._on_validation(lambda: followed.result(self._loop.step, self._loop.planned_steps))

    def look_out(self) -> None:
        """In a loop without validation events: see whether the model's next call is one."""
        self.end()
        if self._may_follow:
            self._calls.attach()

    def close(self) -> None:
        self._is_on = False
        self._calls.detach()
        if self._pass:
            self._pass.hooks.detach()

    @property
    def _may_follow(self) -> bool:
        return self._is_on and self._run.may_hook_often

    def _before_call(self, module: nn.Module, args: Sequence[Any]) -> None:
        if self._pass:  # The second call shows whether the first was one of several samples.
            if not torch.is_grad_enabled():
                self._pass.note_input(module, args)
            return self.end()
        if not torch.is_grad_enabled() or not self._loop.model.training:
            gap, self._last_step = self._loop.step - self._last_step, self._loop.step
            is_occasional = gap >= _STEPS_BETWEEN_VALIDATIONS and self._loop.has_one_backward
            if is_occasional or not (self._loop.model.training or torch.is_grad_enabled()):
                self.begin()
        return None if self._pass else self._calls.detach()

    def _after_call(self) -> None:
        if self._pass:
            self._pass.hooks.detach()
