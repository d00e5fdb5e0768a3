"""``glorot diagnose``: the first step of a real fit, with nothing written."""

import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.files import load_checkpoint
from lightning_glorot.callbacks.glorot import GlorotMonitor
from lightning_glorot.callbacks.initialize import Initialize
from lightning_glorot.callbacks.trainer_loop import TrainerLoop
from lightning_glorot.training.cli import TrainingCLI, callbacks_in

_QUIET_AND_ALONE = {
    **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    **dict.fromkeys(("min_epochs", "min_steps", "max_time", "profiler")),
    "logger": False,
    "limit_val_batches": 0,
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
}


class _DiagnosisTrainer(Trainer):
    def diagnose(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Say why a model won't train. The exit status is 1 for a fault, and 2 for a mistake.

        Args:
            model: The model.
            datamodule: Its data.
            ckpt_path: A checkpoint whose weights to examine.
            weights_only: Allowed so that a config of `fit` works. Loading is always weights-only.
        """
        with redirect_stdout(sys.stderr):  # The model's own prints must not spoil the JSON.
            self.fit(model, datamodule=datamodule)


class _SilentLoop(TrainerLoop):
    @override
    def print(self, text: str) -> None:
        """The command prints the whole diagnosis at the end."""


class _SilentMonitor(GlorotMonitor):
    loop_class = _SilentLoop


def load_weights(model: LightningModule, checkpoint: str) -> None:
    stored = load_checkpoint(checkpoint)
    try:
        model.on_load_checkpoint(stored)
        model.load_state_dict(stored.get("state_dict", stored), model.strict_loading)
    except RuntimeError as error:
        raise InputError(f"Cannot load {checkpoint} into the model: {error}") from error


class _OneStep(Callback):
    """Loads the weights, if there are any, and stops the fit at its first diagnosis."""

    def __init__(self, monitor: GlorotMonitor, checkpoint: str | None) -> None:
        self._monitor, self._checkpoint = monitor, checkpoint

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._checkpoint:
            load_weights(pl_module, self._checkpoint)

    @override
    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.should_stop = self._monitor.diagnosis is not None


class DiagnosisCLI(TrainingCLI):
    """Takes the arguments of ``fit``."""

    def __init__(self, args: list[str]) -> None:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        self._monitor = _SilentMonitor(strict=True)
        super().__init__(args, trainer_class=_DiagnosisTrainer, save_config_callback=None)

    @staticmethod
    @override
    def subcommands() -> dict[str, set[str]]:
        return {"diagnose": {"model", "datamodule"}}

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the diagnosis as JSON.")

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init["diagnose"]
        named = [] if config.ckpt_path else callbacks_in(config.trainer)
        config.trainer.callbacks = [
            *(callback for callback in named if isinstance(callback, Initialize)),
            self._monitor,
            _OneStep(self._monitor, config.ckpt_path),
        ]
        return super().instantiate_trainer(**_QUIET_AND_ALONE)

    def after_diagnose(self) -> None:
        if (diagnosis := self._monitor.diagnosis) is None:
            raise InputError("The data gave no training batch to examine.")
        print(json.dumps(diagnosis.to_dict(), indent=2) if self.config.diagnose.json else diagnosis)
        if not diagnosis.healthy:
            sys.exit(1)
