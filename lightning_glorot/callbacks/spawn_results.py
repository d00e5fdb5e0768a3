"""Brings results back from a spawned process: ddp_spawn returns no callback state."""

import os
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_glorot._utils.files import atomic_path
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.diagnosis.history import History
from lightning_glorot.diagnosis.remedies import NewLearningRate, NewWeights, Remedy
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.results import Results
from lightning_glorot.statistics.catalog import LayerStats, ParameterStats
from lightning_glorot.statistics.histogram import Histogram
from lightning_glorot.theory.spectrum import Spectrum

_SENT = ("snapshot", "diagnosis", "history")
_SAFE_TO_LOAD: list[Any] = [
    *(Snapshot, LayerStats, ParameterStats, Histogram, Spectrum, NotMeasured),
    *(Diagnosis, Finding, History, Remedy, NewWeights, NewLearningRate),
]


class SpawnResults:
    """A private file. The parent makes this object, and its copy in the child writes the file."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning-glorot-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    def send(self, results: Results) -> None:
        if os.getpid() != self._owner:
            # A full disk must not fail the finished run.
            with suppress(OSError, RuntimeError), atomic_path(self._path) as temporary:
                temporary.touch(mode=0o600, exist_ok=False)
                torch.save({name: getattr(results, name) for name in _SENT}, temporary)

    def receive(self) -> dict[str, Any]:
        if os.getpid() != self._owner or not self._path.exists():
            return {}
        try:
            with torch.serialization.safe_globals(_SAFE_TO_LOAD):
                return torch.load(self._path, weights_only=True)
        finally:
            self._path.unlink()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
