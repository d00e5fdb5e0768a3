"""Holds on to the latest batches, so that an incident file can have the one that broke the run."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_glorot._utils import torch_internals
from lightning_glorot.capture.non_finite_tracer import is_finite
from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.measure.record.rows import between
from lightning_glorot.monitoring.loop import Loop
from lightning_glorot.writers.incident import (
    MOST_BYTES,
    Incident,
    plain_copy,
    record_as_tensors,
    size_of,
)

_MOST_INCIDENTS = 5
_STEPS_KEPT, _STEPS_OF_RECORD_BEFORE = 32, 128
_MOST_BYTES_OF_TENSORS = MOST_BYTES - 2**24  # The rest is for the record and the names.


@dataclass
class _Batch:
    step: int
    batch_idx: int
    values: Any
    size: int


class IncidentKeeper:
    def __init__(self, loop: Loop, folder: Path, combine: Callable[..., Any]) -> None:
        self._loop, self._folder, self._combine = loop, folder, combine
        self._batches: deque[_Batch] = deque()
        self._bytes = self._written = 0
        self._weights: tuple[int, Any] | None = None

    def keep_batch(self, batch: Any) -> None:
        step, size = self._loop.step, size_of(batch)
        if size > _MOST_BYTES_OF_TENSORS:
            return
        while self._batches and (
            self._bytes + size > _MOST_BYTES_OF_TENSORS
            or self._batches[0].step < step - _STEPS_KEPT
        ):
            self._bytes -= self._batches.popleft().size
        with torch_internals.without_function_modes():
            self._batches.append(_Batch(step, self._loop.position[1], plain_copy(batch), size))
        self._bytes += size

    def on_loss(self) -> None:
        """A plain loop says only now which batch that was."""
        if self._batches:
            self._batches[-1].batch_idx = self._loop.position[1]

    def keep_weights(self) -> None:
        """The coming update is about to spoil them."""
        if self._loop.rank == 0 and self._written < _MOST_INCIDENTS:
            self._weights = self._loop.step, self._copy_weights(_MOST_BYTES_OF_TENSORS)

    def prepare(self, findings: list[Finding], timeline: Timeline) -> Callable[[], Path] | None:
        """All ranks call this. If a finding is of a break, rank 0 gets what writes its file."""
        faults = (finding for finding in findings if finding.severity != "info")
        finding = next((f for f in faults if f.step or f.rule == "non_finite"), None)
        if finding is None or self._written == _MOST_INCIDENTS:
            return None
        self._written += 1
        write = partial(self._write, finding, self._batch_of(finding), timeline)
        return write if self._loop.rank == 0 else None

    def _batch_of(self, finding: Finding) -> Any:
        """The rank that had it sends it."""
        is_ours = self._loop.rank == finding.values.get("rank", 0)
        of_step = [b for b in self._batches if b.step == finding.step] if is_ours else []
        named = [b for b in of_step if b.batch_idx == finding.values.get("batch_idx", -1)]
        values = [batch.values for batch in named or of_step]  # Without an index, all of the step.
        own = values if len(values) > 1 else next(iter(values), None)
        return self._combine(
            "batch", own, lambda shares: next((s for s in shares if s is not None), None)
        )

    def _write(self, finding: Finding, batch: Any, timeline: Timeline) -> Path:
        onset, room = finding.step or 0, _MOST_BYTES_OF_TENSORS - size_of(batch)
        (step, weights), self._weights = self._weights or (-1, None), None
        if step < onset or isinstance(weights, str) or size_of(weights) > room:
            step, weights = timeline.step + 1, self._copy_weights(room)
        left_out = [f"The weights are left out, since {weights}."] * isinstance(weights, str)
        left_out += ["The batch is left out, since it was not kept."] * (batch is None)
        rows = between(timeline.rows, onset - _STEPS_OF_RECORD_BEFORE)
        record, path = record_as_tensors(rows, len(timeline.blocks)), self._free_path(onset)
        if isinstance(weights, str):
            Incident(finding, record, timeline.blocks, batch, None, None, left_out).save(path)
        else:
            Incident(finding, record, timeline.blocks, batch, weights, step, left_out).save(path)
        return path

    def _copy_weights(self, room: int) -> Any:
        """The model's state, or the reason why there is none."""
        model = self._loop.model
        if torch_internals.has_sharded_weights(model):  # One rank alone cannot gather them.
            return "they are sharded"
        with torch_internals.without_function_modes():
            state = model.state_dict()
            if size_of(state) > room:
                return f"the file is limited to {MOST_BYTES >> 30} GiB"
            copy = plain_copy(state)  # The check below waits for it.
            is_intact = all(is_finite(p) for p in model.parameters())
        return copy if is_intact else "they already held NaN or inf"

    def _free_path(self, onset: int) -> Path:
        """An earlier run's file stays."""
        path, number = self._folder / f"incident-step-{onset}.pt", 1
        while path.exists():
            number += 1
            path = path.with_name(f"incident-step-{onset}-{number}.pt")
        return path
