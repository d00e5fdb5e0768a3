"""Catches NaN and inf at their step, where that needs no wait, and finds where they came from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.ranks import without_collectives
from lightning_glorot._utils.tensors import local_values, tensors_in
from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.capture.non_finite_tracer import (
    NonFiniteOrigin,
    NonFiniteTracer,
    Stage,
    in_data,
    is_finite,
)
from lightning_glorot.measure.training import NonFiniteStep
from lightning_glorot.monitoring.diagnosis_task import DiagnosisTask
from lightning_glorot.monitoring.task import RunContext


class NonFiniteCheck:
    """A batch runs again only once its update has ruined the weights, and on this rank alone.

    Args:
        is_thorough: The user's ``trace_non_finite``.
        make_task: Makes the measurement for a batch that is run again.

    Attributes:
        can_check: Whether it checks at all. Otherwise the per-step record shows a NaN later.
        is_active: Whether it needs the events of a step that has been finite so far.
        batch: The latest, with the state of torch's generator before it.
        event: A step that was not finite, once it is known whether that reached the weights.
        rerun: The measurement of its batch, if that was run again.
    """

    def __init__(
        self, run: RunContext, is_thorough: bool, make_task: Callable[[], DiagnosisTask]
    ) -> None:
        self._run, self._loop, self._make_task = run, run.loop, make_task
        self._batches, self._is_thorough = run.batches.live(), is_thorough
        self.can_check = self.is_checking = is_thorough or run.loop.device.type == "cpu"
        self.is_on, self.is_active = True, False
        self.event: NonFiniteStep | None = None
        self.rerun: DiagnosisTask | None = None
        self._suspected: NonFiniteStep | None = None
        self.batch: tuple[Any, Any] = None, None
        self._suspected_batch: tuple[Any, Any] = None, None
        self._weights: list[Tensor] = []
        self._tracer: NonFiniteTracer | None = None
        self._has_updated = self._was_guarded = False
        self._is_sharded = torch_internals.has_sharded_weights(run.loop.model)
        self._is_sharded |= run.loop.flattens_parameters
        # Under a loss scaler the run is not lost, so the batch must not run again.
        self._can_repeat = self._batches.has_loss(run.loop) and not run.loop.may_skip_steps
        self._can_repeat &= not self._is_sharded
        self._generator = _generator_of(run.loop.device)
        if is_thorough and not self._can_repeat:
            self._attach_tracer()

    def set_on(self, is_on: bool) -> None:
        """It is off while a NaN that the user has been told of still stands."""
        self.is_on, self.is_checking = is_on, is_on and self.can_check
        if not is_on:
            self.close()

    def set_batch(self, batch: Any) -> None:
        """With the same dropout masks, a NaN comes again."""
        self.batch = batch, self._generator.get_state() if self._can_repeat else None

    def trace_this_step(self) -> None:
        """Follow a step that cannot be repeated, if that needs no wait for a device."""
        if (
            self.is_on
            and self._loop.device.type == "cpu"
            and not (self._can_repeat or self._tracer)
        ):
            self._attach_tracer()

    def on_loss(self, loss: Tensor) -> None:
        if self._tracer:
            self._tracer.on_loss(loss)
        if self._is_due():
            with Hooks.paused():
                if not is_finite(local_values(loss)):
                    self._suspect(Stage.FORWARD)

    def on_bad_gradients(self) -> None:
        """Their norm is not finite. It may only have overflowed, as they do under a scaler."""
        if self._is_due() and not self._loop.may_skip_steps and self._has_bad_gradients():
            self._suspect(Stage.BACKWARD)

    def before_update(self) -> bool:
        """Returns whether it is about to ruin the weights, which a second run would need."""
        self._has_updated = True
        if self._tracer and not self._is_thorough:
            self._tracer.hooks.detach()
        if not self._suspected or self._weights or not self._has_bad_gradients():
            return False
        if self._can_repeat and not self._loop.may_skip_steps:  # A scaler may have turned up.
            self._weights = [p.detach().clone() for p in self._loop.model.parameters()]
        return True

    def end_step(self) -> None:
        """After an update, it shows whether the loop has dropped or cleaned that step."""
        if not self._is_thorough:
            self.close()
        has_updated, self._has_updated = self._has_updated, False
        if self._suspected and has_updated:
            event, weights = self._suspected, self._loop.optimizers.parameters
            is_harmful = not all(is_finite(local_values(p)) for p in weights)
            is_guarded = not (is_harmful or self._loop.may_skip_steps)
            if not (is_guarded and self._was_guarded):
                traced = self._traced(event) if is_harmful and self._weights else event
                self.event = traced._replace(is_guarded=is_guarded)
            self._was_guarded |= is_guarded
            self._suspected, self._weights, self._suspected_batch = None, [], (None, None)
        self.is_active = bool(self._suspected or self._tracer)

    def end_run(self) -> bool:
        """Returns whether the run ends at a NaN. A loop that has dropped one before is guarded."""
        self.close()
        if ends_at_nan := bool(self._suspected and not (self._was_guarded or self.event)):
            self.event = self._suspected
        return ends_at_nan

    def close(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.hooks.detach()

    def _is_due(self) -> bool:
        return self.is_checking and not (self._suspected or self.event)

    def _has_bad_gradients(self) -> bool:
        gradients = (p.grad for p in self._loop.optimizers.parameters if p.grad is not None)
        with Hooks.paused():
            return not all(is_finite(local_values(gradient)) for gradient in gradients)

    def _attach_tracer(self) -> None:
        """A function mode would be compiled into the user's graphs, and FSDP frees its buffers."""
        if self._run.is_eager() and not self._is_sharded:
            self._tracer, self.is_active = NonFiniteTracer(self._loop.model), True
            self._tracer.hooks.attach()

    def _suspect(self, stage: Stage) -> None:
        with Hooks.paused():
            origin = (self._tracer and self._tracer.origin) or self._guess(stage)
        self._suspected = NonFiniteStep(self._loop.step, origin, self._tracer is not None)
        self._suspected_batch, self.is_active = self.batch, True

    def _traced(self, event: NonFiniteStep) -> NonFiniteStep:
        """Run the batch again, at the weights from before the update."""
        batch, generator_state = self._suspected_batch
        if (side := self._batches.side_pass(self._loop, batch)) is None:
            return event

        def make_batch() -> Any:
            self._generator.set_state(generator_state)
            for stand_in, values in zip(self._loop.model.parameters(), self._weights, strict=True):
                stand_in.data = values
            return side.make_batch()

        try:
            with without_collectives():
                origin = (task := self._make_task()).trace(replace(side, make_batch=make_batch))
        except Exception as error:
            contain(error)
            return event
        self.rerun = task
        return event._replace(origin=origin or event.origin, is_traced=True)

    def _guess(self, stage: Stage) -> NonFiniteOrigin:
        """What the batch, the weights and their gradients show without a trace."""
        for tensor in tensors_in(self.batch[0]):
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
