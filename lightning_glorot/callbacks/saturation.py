"""Watch the activations."""

from typing import Any

from lightning_glorot._utils.errors import number_between
from lightning_glorot.callbacks.monitor import MonitorCallback, first_options, with_task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.measure.measurement import DEFAULT_MARGIN, MeasurementOptions
from lightning_glorot.monitoring.statistics_task import StatisticsTask


class SaturationMonitor(MonitorCallback):
    """Logs what each layer puts out. It needs no backward pass.

    Tags, each followed by ``/<layer>``: the histogram ``activations``; the scalars ``saturation``,
    ``dead_units``, ``activation_mean``, ``activation_std`` and ``activation_p98``.

    The first five arguments are those of ``GlorotMonitor``.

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
        margin = number_between("margin", margin, 0, 0.5)
        measured = MeasurementOptions(
            gradients=False, margin=margin, exact_histograms=exact_histograms
        )
        make_monitor = with_task(StatisticsTask, options=measured)
        super().__init__(
            make_monitor, first_options(every_n_steps, layers, probe_batch, loss_fn, strict)
        )
