"""Watch the curvature."""

from typing import Any

from lightning_glorot._utils.errors import whole_number
from lightning_glorot.callbacks.monitor import MonitorCallback, first_options, with_task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.measure.sharpness import DEFAULT_STEPS
from lightning_glorot.monitoring.side_tasks import SharpnessTask


class SharpnessMonitor(MonitorCallback):
    """Logs the Hessian's top eigenvalue beside the largest that the optimizer can bear.

    Tags: ``sharpness/top_eigenvalue``, and for SGD ``sharpness/stability_limit``. Under Adam and
    AdamW, the same two names under ``preconditioned_sharpness/``, from the second step on.

    The first five arguments are those of ``GlorotMonitor``.

    Args:
        steps: The most Hessian-vector products a measurement takes.

    Example:
        >>> monitor = SharpnessMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 32], lr=0.01), ShapesetDataModule())
        >>> 0 < monitor.snapshot.sharpness < monitor.snapshot.stability_limit == 200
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
        steps: int = DEFAULT_STEPS,
    ) -> None:
        make_monitor = with_task(SharpnessTask, steps=whole_number("steps", steps, 1, 1000))
        super().__init__(
            make_monitor, first_options(every_n_steps, layers, probe_batch, loss_fn, strict)
        )
