"""Watch the singular values."""

from typing import Any

from lightning_glorot._utils.errors import whole_number
from lightning_glorot.callbacks.monitor import MonitorCallback, first_options, with_task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.measure.jacobians import DEFAULT_EXACT_UP_TO
from lightning_glorot.monitoring.side_tasks import JacobianTask


class JacobianMonitor(MonitorCallback):
    """Logs what ``probe_jacobians`` finds.

    Tags, followed by ``/<layer>``: the histogram ``jacobian_spectrum`` and the scalar
    ``jacobian_mean_singular_value``. For the whole network: ``jacobian/mean_square``,
    ``jacobian/largest``, ``jacobian/smallest`` and ``jacobian/rank``. The tag of an estimate
    ends in ``/estimated``.

    The first five arguments are those of ``GlorotMonitor``.

    Args:
        exact_up_to: A Jacobian with more outputs than this, or more entries than its square, is
            estimated from matrix-vector products.

    Example:
        >>> monitor = JacobianMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 4]), ShapesetDataModule())
        >>> monitor.snapshot.jacobian.shape, monitor.snapshot.jacobian.rank
        ((9, 1024), 4)
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        layers: Layers | None = None,
        probe_batch: Any = None,
        loss_fn: LossFn | None = None,
        strict: bool = False,
        *,
        exact_up_to: int = DEFAULT_EXACT_UP_TO,
    ) -> None:
        make_monitor = with_task(
            JacobianTask, exact_up_to=whole_number("exact_up_to", exact_up_to, 0)
        )
        super().__init__(
            make_monitor, first_options(every_n_steps, layers, probe_batch, loss_fn, strict)
        )
