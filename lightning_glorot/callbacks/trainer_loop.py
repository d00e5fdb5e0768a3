"""Lightning's Trainer, as the core sees a training loop."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils import lightning_internals, torch_internals
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot._utils.source import definition_line
from lightning_glorot.capture.loss import can_repeat_training_step
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.monitoring.loop import TrainingLoop
from lightning_glorot.writers.writer import Writer

_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "max_steps", "max_epochs")
_LONGEST_SETTING = 200


class TrainerLoop(TrainingLoop):
    """
    Args:
        shared_writer: Finds the writer that another monitor of this Trainer has opened, if any.
    """

    shows_end_of_backward = True

    def __init__(self, trainer: Any, shared_writer: Callable[[], Writer | None]) -> None:
        self._trainer, self._shared_writer = trainer, shared_writer
        self.model = module = trainer.lightning_module
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self.can_repeat_step = can_repeat_training_step(module)
        self.has_one_backward = module.automatic_optimization
        self.flattens_parameters = flattens_parameters(trainer)
        self.optimizer_source = definition_line(module.configure_optimizers)

    def read_plan(self) -> None:
        """Lightning knows the length of an epoch only once training starts."""
        trainer, epochs = self._trainer, self._trainer.max_epochs or -1
        by_epochs = trainer.num_training_batches / trainer.accumulate_grad_batches * epochs
        # Under manual optimization, max_steps counts the steps of all optimizers.
        by_steps = trainer.max_steps / max(len(trainer.optimizers), 1)
        limits = [math.ceil(limit) for limit in (by_epochs, by_steps) if 0 < limit < math.inf]
        self.planned_steps = min(limits, default=None)

    @property
    @override
    def step(self) -> int:
        return lightning_internals.logger_step(self._trainer)

    @property
    @override
    def optimizers(self) -> OptimizerView:
        return OptimizerView(self._trainer.optimizers)

    @property
    @override
    def scaler(self) -> Any:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    @override
    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

    @property
    @override
    def may_skip_steps(self) -> bool:
        is_deepspeed = is_instance_of(self._trainer.strategy, "DeepSpeedStrategy")
        return super().may_skip_steps or (is_deepspeed and self._trainer.precision.startswith("16"))

    @property
    @override
    def default_probe_batch(self) -> Callable[[], Any] | None:
        offered = getattr(self._trainer.datamodule, "probe_batch", None)
        return offered if callable(offered) else None

    @property
    @override
    def loss_divisor(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    @override
    def is_loss_scaled(self) -> bool:
        return self.scaler is not None

    @override
    def is_step_complete(self) -> bool:
        return not lightning_internals.is_accumulating(self._trainer)

    @override
    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        return self.loss_scale() if torch_internals.unscales_by_itself(optimizer) else None

    @override
    def logs_this_step(self) -> bool:
        return lightning_internals.logs_this_step(self._trainer)

    @override
    def prepare_probe_batch(self, batch: Any) -> Any:
        return lightning_internals.as_training_batch(self._trainer, batch)

    @override
    def autocast(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.train_step_context()

    @override
    def settings(self) -> dict[str, str]:
        trainer = self._trainer
        found = {name: getattr(trainer, name) for name in _SETTINGS}
        for prefix, owner in (("model", self.model), ("data", trainer.datamodule)):
            found |= {
                f"{prefix}.{key}": value for key, value in getattr(owner, "hparams", {}).items()
            }
        shown = {
            k: v
            for k, v in found.items()
            if isinstance(v, str | int | float | list | tuple | dict | None)
        }
        return super().settings() | {
            key: str(value)[:_LONGEST_SETTING] for key, value in shown.items()
        }

    @override
    def open_writer(self, start: int) -> Writer:
        loggers = [x for x in self._trainer.loggers if not is_instance_of(x, "DummyLogger")]

        def folder() -> str:
            logger, default = loggers[0], self._trainer.default_root_dir
            # Not pathlib, which would turn s3://bucket into s3:/bucket.
            return str(
                logger.log_dir or f"{logger.save_dir or default}/{logger.name}/{logger.version}"
            )

        if not loggers:
            return Writer([], None, lambda note: None)
        return self._shared_writer() or Writer(
            loggers, folder, rank_zero_info, start, self.settings
        )

    @override
    def print(self, text: str) -> None:
        # This goes above the progress bar, and not to Lightning's log, which many users silence.
        self._trainer.lightning_module.print(text)

    @override
    def stop(self) -> None:
        self._trainer.should_stop = True


def flattens_parameters(trainer: Any) -> bool:
    """Whether the strategy keeps the parameters in flat buffers, in which we cannot name them."""
    return is_instance_of(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy")
