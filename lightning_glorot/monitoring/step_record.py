"""Feeds a loop's events to the per-step record, and pools the record of all ranks."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot.diagnosis.excursions import Signal
from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.measure.record.recorder import StepRecorder
from lightning_glorot.measure.record.rows import merge_ranks
from lightning_glorot.measure.training import RunState
from lightning_glorot.monitoring.loop import TrainingLoop

STEPS_BETWEEN_READS = 20


class Share(NamedTuple):
    rows: np.ndarray
    has_caught_nan: bool


class Reading(NamedTuple):
    """What all ranks learn when the record is read.

    Attributes:
        verdict_step: The step at which the record calls for a measurement, if it does.
        has_caught_nan: Whether some rank's own check has a NaN to report.
        is_not_finite: Whether the latest steps were not finite.
    """

    rows: np.ndarray
    verdict_step: int | None
    has_caught_nan: bool
    is_not_finite: bool


class StepRecord:
    def __init__(self, loop: TrainingLoop) -> None:
        self._loop, self.recorder = loop, StepRecorder(loop.model, loop.rank)
        self.state = RunState(self.recorder)
        self._updated: set[Optimizer] = set()
        self._unread_steps = 0

    @property
    def expects_update(self) -> bool:
        return self.recorder.expects_update

    @property
    def is_read_due(self) -> bool:
        return self._unread_steps >= STEPS_BETWEEN_READS

    def on_inputs(self, batch: Any) -> None:
        if not self.recorder.has_inputs:
            self.recorder.note_inputs(batch)

    def on_loss(self, loss: Tensor, *, is_as_computed: bool = False) -> float | None:
        """Returns the loss as the loop has shown it, if that needs no wait."""
        loop = self._loop
        factor, is_scaled = (
            (1, False) if is_as_computed else (loop.loss_divisor, loop.is_loss_scaled)
        )
        return self.recorder.note_loss(loop.step, loss, factor, is_scaled, loop.position)

    def after_backward(self, is_measured: bool) -> None:
        self._read_gradients(True, is_measured)

    def on_update(self, optimizer: Optimizer, is_measured: bool) -> bool:
        """Returns whether the gradients were read only now."""
        loop, optimizers = self._loop, self._loop.optimizers
        if is_late := not self.recorder.has_gradients:
            holds_scale = loop.scaler is not None and loop.gradient_scale(optimizer) is not None
            self._read_gradients(holds_scale, is_measured)
        self.recorder.note_update(loop.step, optimizer, optimizers)
        self._updated.add(optimizer)
        return is_late

    def end_batch(self) -> None:
        self.state.just_updated, self._updated = frozenset(self._updated), set()
        self.recorder.end_batch()
        self._unread_steps += self._loop.is_step_complete()

    def share(self, has_caught_nan: bool, is_measured: bool) -> Share:
        """This rank's new rows. It waits for the device, unless a measurement just has."""
        rows, self._blocks = self.recorder.rows(), self.recorder.block_names
        self._is_sharded = self.recorder.is_sharded
        self.recorder.clear(choose_again=is_measured)
        return Share(rows, has_caught_nan)

    def pool(self, shares: list[Share], timeline: Timeline, is_measured: bool) -> Reading:
        """On rank 0, which decides for all."""
        rows = merge_ranks([share.rows for share in shares], self._is_sharded)
        self._add(rows, timeline, is_measured)
        has_caught_nan = any(share.has_caught_nan for share in shares)
        is_not_finite = timeline.current(Signal.NON_FINITE) is not None
        return Reading(rows, timeline.next_verdict(), has_caught_nan, is_not_finite)

    def receive(self, reading: Reading, timeline: Timeline, is_measured: bool) -> None:
        self._unread_steps = 0
        if self._loop.rank:  # Any rank may be asked for its state.
            self._add(reading.rows, timeline, is_measured)

    def _read_gradients(self, holds_scale: bool, is_measured: bool) -> None:
        loop = self._loop
        scale = torch_internals.live_loss_scale(loop.scaler)
        self.recorder.note_gradients(loop.step, loop.optimizers, scale, holds_scale)
        if is_measured:
            self.recorder.calibrate(loop.optimizers)

    def _add(self, rows: np.ndarray, timeline: Timeline, is_measured: bool) -> None:
        timeline.blocks = self._blocks or timeline.blocks
        timeline.add(rows)
        if is_measured:
            timeline.note_measurement()
