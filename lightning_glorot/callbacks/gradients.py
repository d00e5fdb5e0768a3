"""Watch the gradients and the weights."""

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_glorot.callbacks.monitor import Monitor
from lightning_glorot.callbacks.statistics_task import StatisticsTask
from lightning_glorot.callbacks.task import Task
from lightning_glorot.measuring.measurement import Needs


class GradientMonitor(Monitor):
    """Logs the gradient that reaches each layer, and what it does to each parameter.

    Tags, followed by ``/<layer>``: the histogram ``backprop_gradients`` and the scalar
    ``backprop_std``. Followed by ``/<parameter>``: the histograms ``weights`` and
    ``weight_gradients``; the scalars ``weight_gradient_std`` and ``update_ratio``.

    Example:
        >>> monitor = GradientMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [64] * 8, init="standard"), ShapesetDataModule())
        >>> first, *_, last = monitor.snapshot.layers.values()
        >>> first.backprop_std < last.backprop_std / 20
        True
    """

    @override
    def _new_task(self, trainer: Trainer) -> Task:
        return StatisticsTask(trainer, self._batches, self._selection, Needs(activations=False))
