"""The one callback that most users need."""

from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_glorot.callbacks.monitor import Monitor
from lightning_glorot.callbacks.statistics_task import StatisticsTask
from lightning_glorot.callbacks.task import Task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.errors import number_between
from lightning_glorot.measuring.measurement import DEFAULT_MARGIN, Needs
from lightning_glorot.selection import Layers


class GlorotMonitor(Monitor):
    """Logs the tags of ``SaturationMonitor`` and ``GradientMonitor``, from one pass.

    Args:
        margin: A value is saturated within this share of the range from an asymptote.

    Example:
        >>> monitor = GlorotMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 32]), ShapesetDataModule())
        >>> list(monitor.snapshot.layers)
        ['activations.0', 'activations.1']
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        layers: Layers | None = None,
        probe_batch: Any = None,
        loss_fn: LossFn | None = None,
        strict: bool = False,
        *,
        margin: float = DEFAULT_MARGIN,
    ) -> None:
        super().__init__(every_n_steps, layers, probe_batch, loss_fn, strict)
        self.margin = number_between("margin", margin, 0, 0.5)

    @override
    def _new_task(self, trainer: Trainer) -> Task:
        return StatisticsTask(trainer, self._batches, self._selection, Needs(margin=self.margin))
