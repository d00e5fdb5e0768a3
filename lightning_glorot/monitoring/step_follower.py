"""Follows one measured step of a plain loop, and passes its events on to the core."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import is_sharded
from lightning_glorot.capture.compiled import NOT_REPLAYED, CompiledCalls
from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.capture.loop_hooks import LoopHooks
from lightning_glorot.capture.wrappers import unwrap
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.monitoring.monitor import Monitor
from lightning_glorot.monitoring.plain_loop import PlainLoop
from lightning_glorot.monitoring.statistics_task import UNSEEN_COMPILED_CODE

# No accumulation takes this many passes, so the loop must be stepping some other optimizer.
_MOST_PASSES = 4096


class StepFollower:
    """It exists from the end of the step before until the end of the measured one.

    Args:
        expects_batch: Whether the user passes the batch with the loss.
        on_stall: Called if the step never ends.
    """

    def __init__(
        self, monitor: Monitor, loop: PlainLoop, expects_batch: bool, on_stall: Callable[[], None]
    ) -> None:
        self._monitor, self._loop, self._on_stall = monitor, loop, on_stall
        # A side pass on the training batch has to wait for that batch. Under FSDP2 it cannot.
        batches = monitor.batches
        self._waits_for_batch = expects_batch and bool(batches.loss_fn) and not batches.is_fixed
        self._waits_for_batch &= not any(map(is_sharded, loop.model.parameters()))
        self._passes, self._began_in_eval_mode = 0, False
        self._backward_has_run = self._has_loss = self._found_wrapper = False
        self._owners_of_gradients: dict[int, Optimizer] | None = None
        self._measured: set[Optimizer] = set()
        loop.notes = []

        self._hooks, self._installed = LoopHooks(loop.model, self), ExitStack()
        self._hooks.attach()
        self._installed.callback(self._hooks.detach)
        for wrapper in loop.wrappers:
            calls = CompiledCalls(
                wrapper, monitor.run.compiled_callers, self._hooks.around_compiled
            )
            calls.install()
            self._installed.callback(calls.remove)

    def close(self) -> None:
        self._monitor.detach_hooks()
        self._installed.close()

    def on_other_module(self, module: nn.Module) -> None:
        known = (module in wrapper.modules() for wrapper in self._loop.wrappers)
        if unwrap(module) is self._loop.model and not any(known):
            self._loop.wrappers.append(module)
            self._found_wrapper = True

    def on_forward(self) -> None:
        monitor, model = self._monitor, self._loop.model
        if self._backward_has_run:  # No optimizer has stepped since, so this is accumulation.
            self._after_backward()
            monitor.detach_hooks()
        elif self._began_in_eval_mode and model.training and not self._has_loss:
            monitor.abandon()  # That was a validation which left autograd on.
        self._count_pass()
        if monitor.is_due():
            self._began_in_eval_mode = not model.training
            self._loop.remember_autocast()
            if not self._waits_for_batch:
                monitor.on_batch_start(None)

    def before_observed_loss(self, batch: Any) -> None:
        self._begin_if_missed(batch)
        self._hooks.expect_backward()

    def on_backward(self, loss: Tensor) -> None:
        if self._monitor.is_measuring and not self._loop.loss_is_observed:
            with Hooks.paused():
                self._monitor.on_loss(loss)
        self._loop.loss_is_observed, self._owners_of_gradients = False, None
        self._backward_has_run = self._has_loss = True

    def on_clipping(self, tensors: list[Tensor]) -> None:
        """Read the gradients before the loop clips them, as Lightning's hook does."""
        if not self._backward_has_run:
            return
        with Hooks.paused():
            if self._owners_of_gradients is None:
                self._owners_of_gradients = {
                    torch_internals.memory_id(parameter.grad): optimizer
                    for optimizer in self._loop.optimizers.optimizers
                    for parameter in OptimizerView([optimizer]).parameters
                    if parameter.grad is not None
                }
            for tensor in tensors:
                if optimizer := self._owners_of_gradients.get(torch_internals.memory_id(tensor)):
                    self._loop.clips_gradients = True
                    self._measure_update(optimizer)

    def before_update(self, optimizer: Optimizer, *, is_last: bool) -> None:
        self._begin_if_missed(None)
        self._after_backward()
        if is_last:
            self.close()
        with Hooks.paused():
            self._measure_update(optimizer)

    def _measure_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._measured:
            self._measured.add(optimizer)
            self._monitor.before_update(optimizer)

    def _after_backward(self) -> None:
        self._backward_has_run = False
        self._monitor.after_backward()

    def _begin_if_missed(self, batch: Any) -> None:
        """Begin after the forward pass: we waited for the batch, or compiled code hid the pass."""
        if not self._monitor.is_due():
            return
        if batch is None or not self._waits_for_batch:
            if self._found_wrapper or self._waits_for_batch:
                self._loop.notes.append(NotMeasured(UNSEEN_COMPILED_CODE, is_temporary=True))
            elif not self._monitor.batches.is_fixed:
                self._loop.notes.append(NotMeasured(NOT_REPLAYED))
        self._monitor.on_batch_start(batch)

    def _count_pass(self) -> None:
        self._passes += self._has_loss or self._hooks.runs(self._loop.model)
        if self._passes > _MOST_PASSES:
            self._on_stall()
