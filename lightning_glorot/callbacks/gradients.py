"""Watch the gradients and the weights."""

from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_glorot.callbacks.monitor import Monitor
from lightning_glorot.callbacks.statistics_task import StatisticsTask
from lightning_glorot.callbacks.task import Task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.measuring.measurement import Needs
from lightning_glorot.selection import Layers


class GradientMonitor(Monitor):
    """Logs the gradient that reaches each layer, and what it does to each parameter.

    Tags, followed by ``/<layer>``: the histogram ``backprop_gradients`` and the scalar
    ``backprop_std``. Followed by ``/<parameter>``: the histograms ``weights`` and
    ``weight_gradients``; the scalars ``weight_gradient_std`` and ``update_ratio``.

    Args:
        exact_histograms: As for ``probe``.

    Example:
        >>> monitor = GradientMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [64] * 8, init="standard"), ShapesetDataModule())
        >>> first, *_, last = monitor.snapshot.layers.values()
        >>> first.backprop_std < last.backprop_std / 20
        True
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        layers: Layers | None = None,
        probe_batch: Any = None,
        loss_fn: LossFn | None = None,
        strict: bool = False,
        *,
        exact_histograms: bool = False,
    ) -> None:
        super().__init__(every_n_steps, layers, probe_batch, loss_fn, strict)
        self.exact_histograms = exact_histograms

    @override
    def _new_task(self, trainer: Trainer) -> Task:
        needs = Needs(activations=False, exact_histograms=self.exact_histograms)
        return StatisticsTask(trainer, self._batches, self._selection, needs)
