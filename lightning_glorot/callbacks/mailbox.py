"""Brings a Snapshot back from a spawned process: ddp_spawn returns no callback state."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path

import torch

from lightning_glorot.records import Histogram, LayerStats, ParameterStats, Snapshot, Spectrum


class Mailbox:
    """Made in the parent; its copy in a child names the same private file."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning-glorot-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove, self._path, self._owner)

    def post(self, snapshot: Snapshot) -> None:
        if os.getpid() != self._owner:
            self._path.unlink(missing_ok=True)
            self._path.touch(mode=0o600, exist_ok=False)
            torch.save(snapshot, self._path)

    def collect(self) -> Snapshot | None:
        if os.getpid() != self._owner or not self._path.exists():
            return None
        try:
            records = [Snapshot, LayerStats, ParameterStats, Histogram, Spectrum]
            with torch.serialization.safe_globals([*records]):
                return torch.load(self._path, weights_only=True)
        finally:
            self._path.unlink()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
