"""Watch the gradients and the weights."""

from typing import Any

from lightning_glorot.callbacks.monitor import MonitorCallback, first_options, with_task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.measure.measurement import MeasurementOptions
from lightning_glorot.monitoring.statistics_task import StatisticsTask


class GradientMonitor(MonitorCallback):
    """Logs the gradient that reaches each layer, and what it does to each parameter.

    Tags, followed by ``/<layer>``: the histogram ``backprop_gradients`` and the scalar
    ``backprop_std``. Followed by ``/<parameter>``: the histograms ``weights`` and
    ``weight_gradients``; the scalars ``weight_gradient_std`` and ``update_ratio``.

    The first five arguments are those of ``GlorotMonitor``.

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
        measured = MeasurementOptions(activations=False, exact_histograms=exact_histograms)
        make_monitor = with_task(StatisticsTask, options=measured)
        super().__init__(
            make_monitor, first_options(every_n_steps, layers, probe_batch, loss_fn, strict)
        )
