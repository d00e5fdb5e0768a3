"""How many updates can be made directly before anything in the Trainer is due."""

import math
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)

from lightning_glorot._utils.lightning_internals import (
    seconds_until_save,
    seconds_until_validation,
    steps_between_saves,
    steps_until_trainer_acts,
)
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
        steps_until_trainer_acts(trainer) - 1,
        # A checkpoint follows its step, and a measurement begins before it.
        *(-done % period - 1 for period in map(steps_between_saves, savers) if period),
        *(-done % period for period in (m._options.every_n_steps for m in monitors) if period),
        *(math.ceil(left / seconds_per_update) for left in seconds if left is not None),
    ]
    return min(limits)
