"""The options that ``GlorotMonitor``, ``watch`` and ``GlorotCallback`` share."""

import os
from typing import Any, TypedDict

from typing_extensions import Unpack

from lightning_glorot._utils.errors import InputError, local_folder, number_between, whole_number
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers, Selection
from lightning_glorot.diagnosis.silencing import Ignore, Silencer
from lightning_glorot.measure.measurement import DEFAULT_MARGIN

# The default schedule: each power of two up to this step, and then a fixed interval.
_LAST_EARLY_STEP, _LATER_INTERVAL = 512, 1000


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


class Options:
    """The same, checked and with their defaults."""

    def __init__(self, **given: Unpack[MonitorOptions]) -> None:
        if unknown := given.keys() - MonitorOptions.__annotations__.keys():
            raise TypeError(f"Got an unexpected keyword argument {min(unknown)!r}.")
        interval, layers, folder = map(given.get, ("every_n_steps", "layers", "incident_dir"))
        self.every_n_steps = None if interval is None else whole_number("every_n_steps", interval)
        self.selection = None if layers is None else Selection(layers)  # type: ignore[arg-type]
        self.probe_batch, self.loss_fn = given.get("probe_batch"), given.get("loss_fn")
        if isinstance(batch := self.probe_batch, str) and batch.lower() != "live":
            raise InputError(f'Expected probe_batch to be a batch or "live", got {batch!r}.')
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise InputError(f"Expected loss_fn to be a function, got {self.loss_fn!r}.")
        self.strict, self.stop_on_error = given.get("strict"), given.get("stop_on_error")
        self.margin = number_between("margin", given.get("margin", DEFAULT_MARGIN), 0, 0.5)
        self.exact_histograms = given.get("exact_histograms", False)
        self.silencer = Silencer(given.get("ignore"))
        self.trace_non_finite = given.get("trace_non_finite", False)
        self.incident_dir = None if folder is None else local_folder("incident_dir", str(folder))

    def next_scheduled(self, step: int) -> int:
        """The first step from this one on that is to be measured."""
        if not self.every_n_steps and 0 < step <= _LAST_EARLY_STEP:
            return 1 << (step - 1).bit_length()
        return step + -step % (self.every_n_steps or _LATER_INTERVAL)
