"""What outlives a run. It holds nothing of the model."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from lightning_glorot._utils.files import plain_values
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.diagnosis.history import History
from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.measure.facts import Facts
from lightning_glorot.measure.metrics import Metrics
from lightning_glorot.measure.snapshot import Snapshot


@dataclass
class Results:
    snapshot: Snapshot | None = None
    diagnosis: Diagnosis | None = None
    history: History = field(default_factory=History)
    timeline: Timeline = field(default_factory=Timeline)
    facts: Facts = field(default_factory=Facts)
    metrics: Metrics = field(default_factory=Metrics)

    def begin_new_run(self) -> None:
        self.history, self.timeline = History(run_id=uuid.uuid4().hex), Timeline()
        self.facts, self.metrics = Facts(), Metrics()

    def state_dict(self) -> dict[str, Any]:
        """Only Python's own types, since it goes into the user's checkpoint."""
        return plain_values({**self.history.state_dict(), "timeline": self.timeline.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = History.from_state_dict({k: v for k, v in state.items() if k != "timeline"})
        stored = state.get("timeline")
        self.timeline = Timeline.from_state_dict(stored) if stored else Timeline()


class HasResults:
    """The attributes that ``GlorotMonitor``, ``watch`` and ``GlorotCallback`` share."""

    _results: Results

    @property
    def snapshot(self) -> Snapshot | None:
        """The latest measurement, the same on every rank; ``None`` before the first."""
        return self._results.snapshot

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The latest diagnosis, the same on every rank; ``None`` before the first."""
        return self._results.diagnosis

    @property
    def findings(self) -> list[Finding]:
        """All that has been reported in this run, in order."""
        return list(self._results.history.findings)
