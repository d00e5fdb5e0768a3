"""Watch the curvature."""

from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_glorot.callbacks.monitor import Monitor
from lightning_glorot.callbacks.task import SideTask, Task
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.errors import whole_number
from lightning_glorot.measuring.measurement import SidePass
from lightning_glorot.measuring.sharpness import (
    DEFAULT_STEPS,
    DEFAULT_TOLERANCE,
    NoSecondDerivative,
    measure_sharpness,
    stability_limit,
)
from lightning_glorot.records import Snapshot
from lightning_glorot.selection import Layers
from lightning_glorot.tensors import is_sharded


class SharpnessMonitor(Monitor):
    """Logs the Hessian's top eigenvalue beside the largest that the optimizer can bear.

    Tags: ``sharpness/top_eigenvalue``, and for SGD ``sharpness/stability_limit``.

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
        super().__init__(every_n_steps, layers, probe_batch, loss_fn, strict)
        self.steps = whole_number("steps", steps, 1, 1000)

    @override
    def _new_task(self, trainer: Trainer) -> Task:
        module = trainer.lightning_module
        # The loss may hold a collective, so ranks must not stop after different counts.
        tolerance = DEFAULT_TOLERANCE if trainer.world_size == 1 else 0.0

        def measure(side: SidePass) -> Snapshot:
            if any(map(is_sharded, module.parameters())):
                return Snapshot(not_measured=("the sharpness of a sharded model",))
            try:
                top = measure_sharpness(module, self._selection, side, self.steps, tolerance)
            except NoSecondDerivative as error:
                return Snapshot(not_measured=(f"sharpness ({error})",))
            return Snapshot(sharpness=top, stability_limit=stability_limit(trainer.optimizers))

        return SideTask("sharpness", lambda batch: self._batches.side_pass(trainer, batch), measure)
