"""The incident file: what is needed to look into a broken run afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_glorot._utils.errors import InputError, check_version, describe
from lightning_glorot._utils.files import atomic_path, load_tensors
from lightning_glorot._utils.tensors import is_record, is_sharded, tensors_in
from lightning_glorot._utils.text import table
from lightning_glorot.diagnosis.findings import Finding, finding_from_dict

FORMAT_VERSION = 1
MOST_BYTES = 2**30
_KIND = "lightning_glorot_incident"
_STEPS_SHOWN = range(-4, 9)
_COLUMNS_SHOWN = ("loss", "learning_rate", "gradient_norm", "input_size", "loss_scale")


@dataclass(frozen=True)
class Incident:
    """The file is a dict of these fields, and its version.

    Attributes:
        record: The columns of the per-step record around the onset, ``[steps]`` or
            ``[steps, blocks]``.
        batch: The batch with the highest loss at the onset, or ``None``.
        state_dict: The model's, from before the update of ``weights_step``, or ``None``.
        left_out: Why the batch or the weights are missing.
    """

    finding: Finding
    record: dict[str, Tensor]
    blocks: list[str]
    batch: Any
    state_dict: dict[str, Tensor] | None
    weights_step: int | None
    left_out: list[str]

    def save(self, path: Path) -> None:
        stored = {**vars(self), "finding": self.finding.to_dict()}
        with atomic_path(path) as temporary:
            torch.save({"kind": _KIND, "version": FORMAT_VERSION, **stored}, temporary)

    @classmethod
    def load(cls, path: Path) -> "Incident":
        stored = load_tensors(path, f"Cannot read {path} as an incident file.", mmap=True)
        if not isinstance(stored, dict) or stored.get("kind") != _KIND:
            raise InputError(f"{path} is no incident file. Pass a checkpoint as --ckpt_path.")
        check_version(f"incident file {path}", stored.get("version"), FORMAT_VERSION)
        try:
            stored["finding"] = finding_from_dict(stored["finding"])
            incident = cls(**{field.name: stored[field.name] for field in fields(cls)})
            str(incident)  # This reads every field.
        except Exception as error:
            raise InputError(f"The incident file {path} is damaged ({describe(error)}).") from error
        return incident

    def __str__(self) -> str:
        columns = [name for name in _COLUMNS_SHOWN if not self.record[name].isnan().all()]
        rows = [
            [
                f"{step}{' <' * (step == self.finding.step)}",
                *(_cell(self.record[c][n]) for c in columns),
            ]
            for n, step in enumerate(self.record["step"].tolist())
            if step - (self.finding.step or 0) in _STEPS_SHOWN
        ]
        notes = list(self.left_out)
        if self.batch is not None:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(self.batch))
            notes.append(f'"batch" holds the batch of that step, with the shapes {shapes}.')
        if self.state_dict:
            notes.append(
                f'"state_dict" holds the weights at the start of step {self.weights_step}.'
            )
        return "\n\n".join([str(self.finding), table(["step", *columns], rows), "\n".join(notes)])


def record_as_tensors(rows: np.ndarray, blocks: int) -> dict[str, Tensor]:
    columns = {name: rows[name] for name in rows.dtype.names or ()}
    return {
        n: torch.from_numpy((c[:, :blocks] if c.ndim > 1 else c).copy()) for n, c in columns.items()
    }


def plain_copy(value: Any) -> Any:
    """A copy on the host that loads with ``weights_only``. An unknown object becomes ``None``.

    From an accelerator it does not wait, so the values are there only after the next wait.
    """
    if isinstance(value, Tensor) and not is_sharded(value):
        is_async = value.is_cuda
        return value.detach().to("cpu", non_blocking=is_async, copy=True).as_subclass(Tensor)
    if isinstance(value, Mapping) or is_record(value):
        items = value.items() if isinstance(value, Mapping) else vars(value).items()
        return {key if type(key) is int else str(key): plain_copy(item) for key, item in items}
    if isinstance(value, tuple | list):
        return [plain_copy(item) for item in value]
    return value if type(value) in (bool, int, float, str) else None


def size_of(value: Any) -> int:
    """The bytes in its tensors."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(value))


def _cell(value: Tensor) -> str | float | None:
    return None if value.isnan() else "not finite" if value.isinf() else value.item()
