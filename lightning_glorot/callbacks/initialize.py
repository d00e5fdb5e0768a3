"""Initialize a model on its first training batch."""

from typing import Any

from typing_extensions import override

from lightning_glorot.both_lightnings import Callback
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.no_trace import is_lazy
from lightning_glorot.diagnosis.diagnose import diagnose
from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.diagnosis.remedies import sets_one_layer, sets_weights
from lightning_glorot.initialization.auto import Auto
from lightning_glorot.initialization.initialize import InitializationReport, carry_out, resolve
from lightning_glorot.initialization.job import Job
from lightning_glorot.initialization.strategies import Strategy
from lightning_glorot.ranks import all_or_none, combine
from lightning_glorot.selection import Layers


class Initialize(Callback):
    """Runs ``initialize`` once, on the first training batch, and prints what it overwrote.

    It never touches a resumed run. It cannot know of weights that you loaded by hand, so under
    "auto" it leaves a model alone unless the diagnosis calls for new weights, and sets the head
    alone if only that is at fault. All ranks end with the same weights.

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
    ) -> None:
        self._strategy = resolve(strategy)
        self._loss_fn, self._layers, self._exclude = loss_fn, layers, exclude
        self._is_due = True
        self.report: InitializationReport | None = None

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        go_first(self, trainer)

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_due &= trainer.ckpt_path is None and trainer.global_step == 0

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_due or is_lazy(pl_module):  # Lazy modules have weights a batch later.
            return
        self._is_due = False
        with trainer.precision_plugin.train_step_context():
            layers = self._layers
            if isinstance(self._strategy, Auto):
                if not (faults := self._faults_in_weights(pl_module, batch)):
                    pl_module.print("lightning-glorot: Initialize found no fault in the weights.")
                    return
                # A new head on a loaded backbone, say: the backbone must stay.
                if layers is None and all(sets_one_layer(fault.remedy) for fault in faults):
                    layers = [name for fault in faults for name in fault.layers]
            job = Job(pl_module, batch, self._loss_fn, layers, self._exclude)
            self.report = carry_out(self._strategy, job, together=True)
        pl_module.print(f"lightning-glorot: Initialize overwrote weights. {self.report}")

    def _faults_in_weights(self, model: Any, batch: Any) -> list[Finding]:
        """Those of all ranks, so that they decide alike."""
        with all_or_none():
            findings = diagnose(model, batch, self._loss_fn).findings
        faults = [finding for finding in findings if sets_weights(finding.remedy)]
        return combine(faults, lambda ranks: [fault for rank in ranks for fault in rank])


def go_first(callback: Any, trainer: Any) -> None:
    """So that monitors see the new weights, wherever they stand in the list."""
    trainer.callbacks = [callback, *(other for other in trainer.callbacks if other is not callback)]
