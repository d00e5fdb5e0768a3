"""How many updates can be made directly before anything in the Trainer is due."""

import math
import time
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)

from lightning_glorot._utils import lightning_internals
from lightning_glorot.callbacks.monitor import MonitorCallback
from lightning_glorot.sweeps.checkpointer import SweepCheckpointer

# At the end of a step, these do nothing that cannot wait, or nothing that we cannot foresee.
_FORESEEN = {
    cls.on_train_batch_end
    for cls in (
        *(Callback, DeviceStatsMonitor, RichProgressBar, TQDMProgressBar, SweepCheckpointer),
        *(ModelCheckpoint, MonitorCallback, Timer),
    )
}


def wants_every_step(callback: Any) -> bool:
    """Whether it acts at the end of a step, at times that only it knows."""
    return getattr(callback.on_train_batch_end, "__func__", None) not in _FORESEEN


def free_steps(trainer: Any, seconds_per_update: float) -> float:
    """For ``on_train_batch_end``. Lightning must run the step that follows them."""
    done = trainer.global_step
    savers = [c for c in trainer.callbacks if isinstance(c, ModelCheckpoint)]
    monitors = [c for c in trainer.callbacks if isinstance(c, MonitorCallback)]
    timers = [c.time_remaining() for c in trainer.callbacks if isinstance(c, Timer)]
    seconds = [*timers, *map(seconds_until_save, savers), seconds_until_validation(trainer)]
    limits = [
        lightning_internals.steps_until_trainer_acts(trainer) - 1,
        # A checkpoint follows its step, and a measurement begins before it.
        *(-done % period - 1 for period in map(steps_between_saves, savers) if period),
        *(-done % period for period in (m._core._every_n_steps for m in monitors) if period),
        *(math.ceil(left / seconds_per_update) for left in seconds if left is not None),
    ]
    return min(limits)


def steps_between_saves(saver: Any) -> int:
    """A ModelCheckpoint's ``every_n_train_steps``, or 0."""
    return saver._every_n_train_steps


def seconds_until_save(saver: Any) -> float | None:
    """Under a ModelCheckpoint's ``train_time_interval``."""
    if saver._train_time_interval is None:
        return None
    return saver._last_time_checked + saver._train_time_interval.total_seconds() - time.monotonic()


def seconds_until_validation(trainer: Any) -> float | None:
    """Under a ``val_check_interval`` that is a time."""
    if trainer._val_check_time_interval is None or not trainer.enable_validation:
        return None
    return trainer._last_val_time + trainer._val_check_time_interval - time.monotonic()
