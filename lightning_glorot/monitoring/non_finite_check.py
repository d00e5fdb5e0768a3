"""Catches NaN and inf at their step, where that needs no wait, and finds where they came from."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import release_frames
from lightning_glorot._utils.ranks import without_collectives
from lightning_glorot._utils.tensors import is_sharded, local_values, tensors_in
from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.capture.non_finite_tracer import (
    NonFiniteOrigin,
    NonFiniteTracer,
    Stage,
    in_data,
    is_finite,
)
from lightning_glorot.measure.record.recorder import StepRecorder
from lightning_glorot.measure.side_pass import SidePass
from lightning_glorot.measure.training import NonFiniteStep
from lightning_glorot.monitoring.diagnosis_task import DiagnosisTask
from lightning_glorot.monitoring.task import RunContext


class NonFiniteCheck:
    """It never talks to other ranks, since it acts on what this one has seen.

    Args:
        is_thorough: The user's ``trace_non_finite``.
        make_task: Makes the measurement for a batch that is run again.
        on_suspicion: Called when a step is not finite, before its update.

    Attributes:
        may_wait: Whether it checks at all. Otherwise the per-step record shows a NaN later.
        event: A step that was not finite, once it is known whether that reached the weights.
        task: The measurement of its batch, if that was run again.
    """

    def __init__(
        self,
        run: RunContext,
        is_thorough: bool,
        make_task: Callable[[], DiagnosisTask],
        on_suspicion: Callable[[], None],
    ) -> None:
        self._on_suspicion = on_suspicion
        self._loop, self._batches, self._make_task = run.loop, run.batches.live(), make_task
        self._run, self.is_on = run, True
        self.event: NonFiniteStep | None = None
        self.task: DiagnosisTask | None = None
        self._suspected: NonFiniteStep | None = None
        self._batch: Any = None
        self._generator_state: Tensor | None = None
        self._tracer: NonFiniteTracer | None = None
        self._has_updated = self._was_guarded = False
        self._is_thorough, self._device = is_thorough, run.loop.device
        self.may_wait = is_thorough or self._device.type == "cpu"
        # Under a loss scaler the run is not lost, so the batch must not run again.
        self._can_repeat = self._batches.has_loss(run.loop) and not run.loop.may_skip_steps
        self._is_sharded = any(map(is_sharded, run.loop.model.parameters()))
        self._is_sharded |= run.loop.flattens_parameters
        self._can_repeat &= not self._is_sharded
        if is_thorough and not self._can_repeat:
            self._attach_tracer()

    @property
    def is_due(self) -> bool:
        return self.may_wait and self.is_on and not (self._suspected or self.event)

    def set_batch(self, batch: Any) -> None:
        self._batch = batch
        if self._can_repeat and self.is_due:  # With the same dropout masks, the NaN comes again.
            self._generator_state = _generator_of(self._device).get_state()

    def take_event(self) -> tuple[NonFiniteStep | None, DiagnosisTask | None]:
        event, task, self.event, self.task = self.event, self.task, None, None
        return event, task

    def trace_this_step(self) -> None:
        """Follow a step that cannot be repeated, if that needs no wait for a device."""
        if self.is_on and self._device.type == "cpu" and not (self._can_repeat or self._tracer):
            self._attach_tracer()

    def stop_tracing(self, *, for_good: bool = False) -> None:
        if self._tracer and (for_good or not self._is_thorough):
            self._tracer.hooks.detach()

    def on_loss(self, loss: Tensor, value: float | None) -> None:
        """``value`` is the loss as a number, if that is known without a wait."""
        if self._tracer:
            self._tracer.on_loss(loss)
        if value is not None and math.isfinite(value):
            return
        if self.is_due and not is_finite(local_values(loss)):
            self._suspect(Stage.FORWARD)

    def on_gradients(self, recorder: StepRecorder) -> None:
        """The recorder has just read them. Under a loss scaler, gradients may overflow."""
        if not self.is_due or recorder.are_gradients_finite() or self._loop.may_skip_steps:
            return
        gradients = (p.grad for p in self._loop.optimizers.parameters if p.grad is not None)
        if not all(is_finite(local_values(g)) for g in gradients):  # Or only a norm overflowed.
            self._suspect(Stage.BACKWARD)

    def on_update(self) -> None:
        self._has_updated = True

    def end_batch(self) -> None:
        """After an update, it shows whether the loop has dropped or cleaned that step."""
        has_updated, self._has_updated, self._batch = self._has_updated, False, None
        if has_updated and not self._is_thorough:
            self.stop_tracing()
            self._tracer = None
        if not (self._suspected and has_updated):
            return
        event, self._suspected = self._suspected, None
        is_harmful = not all(is_finite(local_values(p)) for p in self._loop.optimizers.parameters)
        is_guarded = not (is_harmful or self._loop.may_skip_steps)
        if not (is_guarded and self._was_guarded):
            self.event = event._replace(is_guarded=is_guarded)
        self._was_guarded |= is_guarded

    def _attach_tracer(self) -> None:
        """A function mode would be compiled into the user's graphs, and FSDP frees its buffers."""
        model = self._loop.model
        is_compiled = torch_internals.is_compiled(model) or self._run.has_compiled
        if not (is_compiled or self._is_sharded):
            self._tracer = NonFiniteTracer(model)
            self._tracer.hooks.attach()

    def _suspect(self, stage: Stage) -> None:
        self._on_suspicion()
        origin = self._tracer.origin if self._tracer else None
        is_traced = self._tracer is not None
        # A loop that has survived one NaN guards against them, so its run is not lost.
        if self._can_repeat and not self._was_guarded and (side := self._same_pass()):
            self.task = self._make_task()
            try:
                with without_collectives():
                    origin, is_traced = self.task.trace(side), True
            except Exception as error:
                release_frames(error)
                self.task = None
        step = self._loop.step
        with Hooks.paused():
            origin = origin or self._guess(stage)
        self._suspected = NonFiniteStep(step, origin, is_traced)

    def _same_pass(self) -> SidePass | None:
        if (side := self._batches.side_pass(self._loop, self._batch)) is None:
            return None

        def make_batch() -> Any:
            if self._generator_state is not None:
                _generator_of(self._device).set_state(self._generator_state)
            return side.make_batch()

        return replace(side, make_batch=make_batch)

    def _guess(self, stage: Stage) -> NonFiniteOrigin:
        """What the batch, the weights and their gradients show without a trace."""
        for tensor in tensors_in(self._batch):
            if not is_finite(tensor):
                return in_data(tensor)
        named = [
            (n.rpartition(".")[0] or "model", p) for n, p in self._loop.model.named_parameters()
        ]
        for module, parameter in named:
            if not is_finite(parameter):
                return NonFiniteOrigin(Stage.WEIGHTS, module=module)
        spoiled = (m for m, p in reversed(named) if p.grad is not None and not is_finite(p.grad))
        return NonFiniteOrigin(stage, module=next(spoiled, None))


def _generator_of(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index or 0] if is_cuda else torch.default_generator
