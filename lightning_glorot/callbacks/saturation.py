"""Watch the activations."""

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


class SaturationMonitor(Monitor):
    """Logs what each layer puts out. It needs no backward pass.

    Tags, each followed by ``/<layer>``: the histogram ``activations``; the scalars ``saturation``,
    ``dead_units``, ``activation_mean``, ``activation_std`` and ``activation_p98``.

    Args:
        margin: A value is saturated within this share of the range from an asymptote.
        exact_histograms: As for ``probe``.

    Example:
        >>> monitor = SaturationMonitor(every_n_steps=1)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 32], init="standard"), ShapesetDataModule())
        >>> monitor.snapshot.layers["activations.1"].saturation
        0.0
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
        exact_histograms: bool = False,
    ) -> None:
        super().__init__(every_n_steps, layers, probe_batch, loss_fn, strict)
        self.margin = number_between("margin", margin, 0, 0.5)
        self.exact_histograms = exact_histograms

    @override
    def _new_task(self, trainer: Trainer) -> Task:
        needs = Needs(gradients=False, margin=self.margin, exact_histograms=self.exact_histograms)
        return StatisticsTask(trainer, self._batches, self._selection, needs)
