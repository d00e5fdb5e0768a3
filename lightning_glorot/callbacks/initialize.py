"""Initialize a model on its first training batch."""

from contextlib import suppress
from typing import Any

from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.terminal import show
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.trainer_loop import flattens_parameters
from lightning_glorot.capture.isolation import is_lazy
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.initialization.good_weights import trained_parameters
from lightning_glorot.initialization.initialize import InitializationReport, apply_strategy, resolve
from lightning_glorot.initialization.strategies import Strategy
from lightning_glorot.initialization.target import InitializationTarget


class Initialize(Callback):
    """Runs ``initialize`` once, on the first training batch, and prints what it overwrote.

    It never touches a resumed run, and it spares the same weights as ``initialize``. So a new head
    on a loaded backbone is fixed, and the backbone stays. All ranks end with the same weights.

    Args:
        strategy: As for ``initialize``, and so are the others.

    Attributes:
        report: What it did; ``None`` if it has not run, or left the model alone.

    Example:
        >>> callback = Initialize()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[callback], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [64] * 6, "sigmoid"), ShapesetDataModule(batch_size=64))
        lightning-glorot: Initialize overwrote weights. Set 14 parameters: linears.0.weight, ...
        Now: No fault found in 6 layers.
        >>> len(callback.report.changed), callback.report.diagnosis.healthy
        (14, True)
    """

    def __init__(
        self,
        strategy: str | Strategy = "auto",
        *,
        loss_fn: LossFn | None = None,
        layers: Layers | None = None,
        exclude: Layers | None = None,
        overwrite: bool = False,
    ) -> None:
        self._strategy, self._overwrite = resolve(strategy), overwrite
        self._loss_fn, self._layers, self._exclude = loss_fn, layers, exclude
        self._is_due = True
        self._trained: set[str] | None = None
        self.report: InitializationReport | None = None

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        move_to_front(self, trainer)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_due &= trainer.ckpt_path is None and trainer.global_step == 0
        if self._is_due and flattens_parameters(trainer):
            raise InputError(
                "Initialize cannot set weights that FSDP1 or DeepSpeed has flattened and sharded. "
                'Call initialize(model, "auto", batch) before trainer.fit instead.'
            )
        # A model with lazy modules is initialized after one update, which looks like training.
        if self._is_due and is_lazy(pl_module):
            self._trained = trained_parameters(pl_module)

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_due or is_lazy(pl_module):  # Lazy modules have weights a batch later.
            return
        self._is_due = False
        target = InitializationTarget(pl_module, batch, self._loss_fn, self._layers, self._exclude)
        target.trained = self._trained
        with trainer.precision_plugin.train_step_context():
            report = apply_strategy(
                self._strategy, target, together=True, overwrite=self._overwrite
            )
        self.report = report if report.changed else None
        outcome = "overwrote weights" if report.changed else "changed nothing"
        if trainer.is_global_zero:
            with suppress(OSError, ValueError):  # A closed stdout must not end the run.
                show(f"lightning-glorot: Initialize {outcome}. {report}")


def move_to_front(callback: Any, trainer: Any) -> None:
    """Run this callback first, so that monitors see the new weights."""
    trainer.callbacks = [callback, *(other for other in trainer.callbacks if other is not callback)]
