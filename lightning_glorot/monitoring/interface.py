"""The options and the results that ``GlorotMonitor``, ``watch`` and ``GlorotCallback`` share."""

import os
from abc import ABC, abstractmethod
from typing import Any, TypedDict

from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.diagnosis.silencing import Ignore
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor


class MonitorOptions(TypedDict, total=False):
    """``GlorotMonitor`` explains each of these."""

    every_n_steps: int | None
    layers: Layers | None
    probe_batch: Any
    loss_fn: LossFn | None
    strict: bool
    stop_on_error: bool
    margin: float
    exact_histograms: bool
    ignore: Ignore | None
    trace_non_finite: bool
    incident_dir: str | os.PathLike[str] | None


class MonitorResults(ABC):
    @abstractmethod
    def _updated_core(self) -> DiagnosingMonitor: ...

    @property
    def snapshot(self) -> Snapshot | None:
        """The latest measurement, the same on every rank; ``None`` before the first."""
        return self._updated_core().snapshot

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The latest diagnosis, the same on every rank; ``None`` before the first."""
        return self._updated_core().diagnosis

    @property
    def findings(self) -> list[Finding]:
        """All that has been reported in this run, in order."""
        return list(self._updated_core().history.findings)
