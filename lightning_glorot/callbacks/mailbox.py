"""Brings results back from a spawned process: ddp_spawn returns no callback state."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.records import Histogram, LayerStats, ParameterStats, Snapshot, Spectrum


class Mailbox:
    """Made in the parent; its copy in a child names the same private file."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning-glorot-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    def post(self, results: dict[str, Any]) -> None:
        if os.getpid() != self._owner:
            self._path.unlink(missing_ok=True)
            self._path.touch(mode=0o600, exist_ok=False)
            torch.save(results, self._path)

    def collect(self) -> dict[str, Any] | None:
        if os.getpid() != self._owner or not self._path.exists():
            return None
        try:
            records = [Snapshot, LayerStats, ParameterStats, Histogram, Spectrum]
            with torch.serialization.safe_globals([*records, Diagnosis, Finding]):
                return torch.load(self._path, weights_only=True)
        finally:
            self._path.unlink()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
