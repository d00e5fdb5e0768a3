"""Lightning's Trainer, as the core sees a training loop."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils import lightning_internals, torch_internals
from lightning_glorot._utils.errors import absolute_folder
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot._utils.source import definition_line
from lightning_glorot.capture.loss import can_repeat_training_step
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.monitoring.loop import Loop
from lightning_glorot.monitoring.monitor import Monitor
from lightning_glorot.writers.writer import Writer

_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "max_steps", "max_epochs")
_PLAIN = str | int | float | list | tuple | dict | None


class TrainerLoop(Loop):
    """
    Args:
        monitors: Lists all monitors of this Trainer, which share one writer.
    """

    has_events = ends_steps = True

    def __init__(self, trainer: Any, monitors: Callable[[], list[Monitor]]) -> None:
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        super().__init__(module, [], getattr(plugin, "scaler", None))
        self._trainer, self._monitors, self._working_directory = trainer, monitors, Path.cwd()
        self.optimizers, self.autocast = (
            OptimizerView(trainer.optimizers),
            plugin.train_step_context,
        )
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self.can_repeat_step = can_repeat_training_step(module)
        self.has_one_update = module.automatic_optimization
        self.flattens_parameters = flattens_parameters(trainer)
        self.optimizer_source = definition_line(module.configure_optimizers)
        if callable(offered := getattr(trainer.datamodule, "probe_batch", None)):
            self.default_probe_batch = offered

    def update(self, batch_idx: int = -1) -> None:
        """Read what the Trainer or its other callbacks may have changed."""
        trainer = self._trainer
        self.step = lightning_internals.logger_step(trainer)
        self.position = trainer.current_epoch, batch_idx
        self.loss_divisor = trainer.accumulate_grad_batches
        self.optimizers.optimizers = trainer.optimizers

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
    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

    def is_step_complete(self) -> bool:
        """At the end of a batch: whether it was the last of its step."""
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
    def settings(self) -> dict[str, Any]:
        """Of the hyperparameters, only those that the user lets Lightning give to the loggers."""
        trainer = self._trainer
        found = {name: getattr(trainer, name) for name in _SETTINGS}
        for prefix, owner in (("model", self.model), ("data", trainer.datamodule)):
            logged = lightning_internals.logged_hyperparameters(trainer, owner)
            found |= {f"{prefix}.{key}": value for key, value in logged.items()}
        return super().settings() | {k: v for k, v in found.items() if isinstance(v, _PLAIN)}

    @override
    def open_writer(self, start: int, run_id: str | None, show: Callable[[str], None]) -> Writer:
        if writer := next((monitor.writer for monitor in self._monitors() if monitor.writer), None):
            return writer.shared()
        run_id = next(filter(None, (m.results.history.run_id for m in self._monitors())), None)
        loggers = [x for x in self._trainer.loggers if not is_instance_of(x, "DummyLogger")]
        boards = [x for x in loggers if is_instance_of(x, "TensorBoardLogger")]
        folders = list(dict.fromkeys(map(self._folder_of, boards or loggers[:1])))
        others = [x for x in loggers if x not in boards]
        return Writer(folders, others, show, start, run_id, self.settings())

    @override
    def note(self, text: str) -> None:
        if any(not is_instance_of(x, "DummyLogger") for x in self._trainer.loggers):
            rank_zero_info(text)

    @override
    def stop(self) -> None:
        self._trainer.should_stop = True

    def _folder_of(self, logger: Any) -> str:
        root = logger.save_dir or self._trainer.default_root_dir
        folder = logger.log_dir or f"{root}/{logger.name}/{logger.version}"
        return absolute_folder(str(folder), self._working_directory)


def flattens_parameters(trainer: Any) -> bool:
    """Whether the strategy keeps the parameters in flat buffers, in which we cannot name them."""
    return is_instance_of(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy")
