"""Saves a run so that it can resume, records its validations, and stops it if it diverges."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging
from typing_extensions import override

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import check_version
from lightning_glorot._utils.files import atomic_path, load_tensors, write_text
from lightning_glorot._utils.random_state import generator_states, restore_generators
from lightning_glorot._utils.ranks import combine, on_any_rank
from lightning_glorot.datamodules.base import BaseDataModule
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.sweeps.metrics import scalars
from lightning_glorot.sweeps.runs import CHECKPOINT

STATE_VERSION = 1
_BATCHES_BETWEEN_CHECKS = 100


class SweepCheckpointer(Checkpoint):
    """It saves only where a run resumes exactly: anywhere with our data, else between epochs."""

    def __init__(self, folder: Path, seconds_between_saves: float) -> None:
        self.path = folder / CHECKPOINT
        self.history: dict[int, dict[str, float]] = {}
        self.has_diverged = False
        self._interval = seconds_between_saves
        self._started = self._saved = time.monotonic()
        self._generators: list[Any] = []
        self._metrics: dict[str, Any] = {}
        self._batches = 0
        self._has_just_resumed = False

    @property
    @override
    def state_key(self) -> str:
        return "Keeper"  # Existing checkpoints store the state under this name.

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        lightning_internals.finish_saved_epoch(trainer)

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._has_just_resumed:
            self._has_just_resumed = False
            lightning_internals.end_restart(trainer)
            trainer.callback_metrics.update(self._metrics)  # A scheduler may monitor one of them.

    @override
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        if self._batches < _BATCHES_BETWEEN_CHECKS or not _may_pause(trainer, batch_idx):
            return
        self._batches = 0
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # A loss scaler skips such a step, and goes on.
        may_recover = getattr(trainer.precision_plugin, "scaler", None) is not None
        is_broken = torch.is_tensor(loss) and not may_recover and not loss.isfinite().all()
        if on_any_rank(bool(is_broken), trainer.strategy.root_device):
            self.has_diverged = trainer.should_stop = True
        is_ours = isinstance(trainer.datamodule, BaseDataModule)
        may_save = is_ours and not (trainer.is_last_batch or _needs_whole_epochs(trainer))
        self._save_if_due(trainer, "step", may_save=may_save)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_if_due(trainer, "epoch", may_save=True)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self.history[trainer.global_step] = scalars(trainer.callback_metrics, "validation")

    def resumable(self) -> Path | None:
        """The last checkpoint, unless there is none that loads with ``weights_only``."""
        if not self.path.exists():
            return None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(self.path):
            print(f"Starting again, since the checkpoint holds objects of: {', '.join(unsafe)}.")
            return None
        load_tensors(self.path, f"Cannot resume until you delete {self.path}.", mmap=True)
        return self.path

    def save(self, trainer: Any, path: Path) -> None:
        self._metrics = dict(trainer.callback_metrics)
        self._generators = combine(generator_states(trainer.strategy.root_device), list)
        with atomic_path(path) if trainer.is_global_zero else nullcontext(path) as temporary:
            trainer.save_checkpoint(temporary, weights_only=False)  # Every rank must call this.
        self._saved = time.monotonic()

    @override
    def state_dict(self) -> dict[str, Any]:
        state = {"history": self.history, "generators": self._generators, "seconds": self.seconds}
        return {"version": STATE_VERSION, **state, "metrics": self._metrics}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version("run's checkpoint", state_dict.get("version"), STATE_VERSION)
        self.history = state_dict["history"]
        self._metrics, self._has_just_resumed = state_dict.get("metrics", {}), True
        self._started -= state_dict["seconds"]
        restore_generators(state_dict["generators"][self._rank], self._device)

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._rank, self._device = trainer.global_rank, trainer.strategy.root_device

    def _save_if_due(self, trainer: Any, interval: str, may_save: bool) -> None:
        shares = [trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0]
        shares += [trainer.current_epoch / trainer.max_epochs if trainer.max_epochs > 0 else 0]
        if trainer.is_global_zero:
            write_text(self.path.with_name("progress"), str(max(shares)))
        is_ending = trainer.should_stop or max(shares) >= 1 or _is_averaging(trainer)
        is_due = may_save and not is_ending and time.monotonic() - self._saved >= self._interval
        if on_any_rank(is_due, trainer.strategy.root_device):
            with _after_plateau_schedulers(trainer, interval):
                self.save(trainer, self.path)


@contextmanager
def _after_plateau_schedulers(trainer: Any, interval: str) -> Iterator[None]:
    """Step ReduceLROnPlateau early. Lightning does so after all callbacks, and not on resuming."""
    schedulers = [c.scheduler for c in trainer.lr_scheduler_configs if c.reduce_on_plateau]
    states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
    with OptimizerView([scheduler.optimizer for scheduler in schedulers]).learning_rates_restored():
        lightning_internals.step_plateau_schedulers(trainer, interval)
        try:
            yield
        finally:
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)


def _needs_whole_epochs(trainer: Any) -> bool:
    """Such a scheduler may monitor a mean over the epoch, and no checkpoint holds half of one."""
    return any(c.reduce_on_plateau and c.interval == "epoch" for c in trainer.lr_scheduler_configs)


def _is_averaging(trainer: Any) -> bool:
    """Lightning does not restore the learning rate of stochastic weight averaging exactly."""
    callbacks = (c for c in trainer.callbacks if isinstance(c, StochasticWeightAveraging))
    return any(trainer.current_epoch >= callback.swa_start for callback in callbacks)


def _may_pause(trainer: Any, batch_idx: int) -> bool:
    """Not in the middle of gradient accumulation, nor just before a validation."""
    counts = batch_idx + 1, lightning_internals.batches_consumed(trainer)
    interval, accumulated = trainer.val_check_batch or math.inf, trainer.accumulate_grad_batches
    validates = any(count % interval == 0 for count in counts)
    always_validates = accumulated % interval == 0  # Skipping one beats never saving.
    return counts[0] % accumulated == 0 and (always_validates or not validates)
