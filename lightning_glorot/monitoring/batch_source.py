"""Which batch a monitor measures on, and whether it may run a side pass."""

from typing import Any

import torch

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot._utils.tensors import copy_with_tensors, leaf_copy
from lightning_glorot.capture.isolation import is_lazy
from lightning_glorot.capture.loss import LossFn, can_repeat_training_step
from lightning_glorot.measure.side_pass import SidePass
from lightning_glorot.monitoring.loop import Loop


class BatchSource:
    """The user's probe batch; else the loop's, if a side pass is allowed; else the live one."""

    def __init__(self, probe_batch: Any, loss_fn: LossFn | None) -> None:
        self.loss_fn = loss_fn
        self._is_live = isinstance(probe_batch, str)
        self._given = self._fixed = None if self._is_live else probe_batch

    @property
    def is_fixed(self) -> bool:
        """Whether every measurement uses the same batch."""
        return self._fixed is not None

    def live(self) -> "BatchSource":
        """A source with the same loss, on the training batch."""
        return BatchSource("live", self.loss_fn)

    def has_loss(self, loop: Loop) -> bool:
        """Whether we know how to compute a loss without the training loop."""
        # The default loss of ``probe`` is a guess, which is good only for a batch chosen for it.
        can_guess = self._given is not None and can_repeat_training_step(loop.model)
        return self.loss_fn is not None or loop.can_repeat_step or can_guess

    def wants_side_pass(self, loop: Loop) -> bool:
        """Whether to prefer a side pass to the real one. That takes the user's consent."""
        if self._given is not None or self.loss_fn is not None:
            return True
        has_probe_batch = not self._is_live and loop.default_probe_batch is not None
        is_allowed = getattr(loop.model, "allows_side_pass", False) is True
        return is_allowed and (has_probe_batch or torch_internals.is_compiled(loop.model))

    def side_pass(self, loop: Loop, live_batch: Any) -> SidePass | None:
        """A side pass, or ``None`` if there can be none at this step."""
        if not self.has_loss(loop) or is_lazy(loop.model) or loop.flattens_parameters:
            return None
        # TorchScript optimizes after so many calls, and one more would move that by a step.
        if any(isinstance(module, torch.jit.ScriptModule) for module in loop.model.modules()):
            return None
        if not (self._is_live or self.is_fixed) and loop.default_probe_batch:
            with forked_generators(loop.model):
                self._fixed = loop.default_probe_batch()
        if not self.is_fixed and live_batch is None:
            return None

        def make_batch() -> Any:
            batch = copy_with_tensors(self._fixed if self.is_fixed else live_batch, leaf_copy)
            return loop.prepare_probe_batch(batch) if self.is_fixed else batch

        return SidePass(make_batch, self.loss_fn, loop.autocast, loop.loss_scale())
