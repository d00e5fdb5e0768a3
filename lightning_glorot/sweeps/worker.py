"""Trains one run and records its result: ``python -m lightning_glorot.sweeps.worker FOLDER``."""

import math
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from lightning_glorot.callbacks.glorot import GlorotMonitor
from lightning_glorot.sweeps.checkpointer import SweepCheckpointer
from lightning_glorot.sweeps.metrics import scalars
from lightning_glorot.sweeps.origin import device_name
from lightning_glorot.sweeps.runs import JOURNAL, Run
from lightning_glorot.sweeps.user_code import CodeJournal
from lightning_glorot.training.cli import TrainingCLI, callbacks_in


def work(run: Run) -> None:
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    CodeJournal(run.folder / JOURNAL).start()
    try:
        _RunCLI(run)
    except Exception as error:
        traceback.print_exc()
        run.record("crashed", error=f"{type(error).__name__}: {error}"[:2000])
        sys.exit(1)


class _RunCLI(TrainingCLI):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._checkpointer = SweepCheckpointer(
            run.folder, float(os.environ.get("GLOROT_SAVE_SECONDS", 60))
        )
        super().__init__(
            ["fit", f"--config={run.folder / 'config.yaml'}"], save_config_callback=None
        )

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings, folder = self.config_init["fit"].trainer, self._run.folder
        settings.callbacks = [*callbacks_in(settings), self._checkpointer]
        if settings.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(folder, "", "", default_hp_metric=False)
        # A bar would only fill log.txt, and Lightning refuses one when bars are turned off.
        settings.callbacks = [c for c in settings.callbacks if not isinstance(c, ProgressBar)]
        return super().instantiate_trainer(
            **kwargs,
            barebones=False,
            devices=self._run.devices,
            default_root_dir=folder,
            enable_checkpointing=True,
            enable_progress_bar=False,
        )

    def fit(self, model: LightningModule, datamodule: Any = None, **others: Any) -> None:
        trainer, checkpointer = self.trainer, self._checkpointer
        trainer.fit(
            model, datamodule=datamodule, ckpt_path=checkpointer.resumable(), weights_only=True
        )
        checkpointer.save(trainer, self._run.folder / "final.ckpt")
        metrics = scalars(trainer.callback_metrics)
        has_diverged = checkpointer.has_diverged or not all(
            p.isfinite().all() for p in model.parameters()
        )
        if not has_diverged:
            if trainer.global_step not in checkpointer.history and self._can("validation", "val"):
                trainer.validate(model, datamodule=datamodule, verbose=False)
            metrics |= checkpointer.history.get(trainer.global_step, {})
            has_diverged = any(map(math.isnan, scalars(metrics, "validation").values()))
        if not has_diverged and self._can("test", "test"):
            trainer.test(model, datamodule=datamodule, verbose=False)
            metrics |= scalars(trainer.callback_metrics)
        if trainer.is_global_zero:
            callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
            findings = (f for c in callbacks if isinstance(c, GlorotMonitor) for f in c.findings)
            self._run.record(
                "diverged" if has_diverged else "finished",
                metrics=metrics,
                device=device_name(trainer.strategy.root_device),
                steps=trainer.global_step,
                seconds=round(checkpointer.seconds, 1),
                history=[{"step": step, **values} for step, values in checkpointer.history.items()],
                first_finding=next((f.rule for f in findings if f.severity != "info"), None),
                recorded={k: v for c in callbacks for k, v in getattr(c, "recorded", {}).items()},
            )
            checkpointer.path.unlink(missing_ok=True)

    @override
    def after_fit(self) -> None:
        pass

    def _can(self, step: str, loader: str) -> bool:
        owners = self.model, self.datamodule
        has_data = any(is_overridden(f"{loader}_dataloader", owner) for owner in owners)
        return has_data and is_overridden(f"{step}_step", self.model)


if __name__ == "__main__":
    work(Run.prepared_in(Path(sys.argv[1])))
