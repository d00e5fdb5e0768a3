"""The one callback that most users need."""

import os
from typing import Any

from typing_extensions import override

from lightning_glorot.callbacks.monitor import MonitorCallback
from lightning_glorot.callbacks.trainer_hooks import DiagnosingHooks
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.diagnosis.silencing import Ignore
from lightning_glorot.measure.measurement import DEFAULT_MARGIN
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.options import Options
from lightning_glorot.monitoring.results import HasResults


class GlorotMonitor(MonitorCallback, DiagnosingHooks, HasResults):  # type: ignore[override]
    """Logs the tags of ``SaturationMonitor`` and ``GradientMonitor``, and says what is wrong.

    Each finding is reported once, in the terminal and under ``diagnosis/<rule>`` in the Text tab.
    It also keeps a cheap record of every step, from which it explains a run that breaks midway,
    and logs the curves under ``run/``.

    Args:
        every_n_steps: Measure at optimizer steps 0, n, 2n, … By default at 0, 1, 2, 4, … 512 and
            then every 1,000.
        layers: Name globs or module types. By default the layers are found automatically.
        probe_batch: A fixed batch to measure on, in a side pass, or "live" for the training batch.
            By default it is the training batch. Where a side pass is allowed anyway, the default
            is the DataModule's ``probe_batch()``.
        loss_fn: ``loss_fn(model, batch)`` returns the scalar loss of a side pass, in place of
            ``training_step``.
        strict: If the monitor itself fails, raise the error instead of warning and turning off.
        stop_on_error: End the run, on all ranks, at a finding whose severity is "error".
        margin: A value is saturated within this share of the range from an asymptote.
        exact_histograms: As for ``probe``.
        ignore: Rules to silence: a list of names, or a dict from a name to patterns of layer names,
            such as ``{"dead_units": ["decoder.*"]}``.
        trace_non_finite: Check every step for NaN on an accelerator too, and so wait for it.
            In a loop whose step cannot be repeated, check every operation, which is much slower.
        incident_dir: A local folder. When a run breaks, a file there gets the record around that
            step, the batch and the weights. ``glorot diagnose FILE`` opens it.

    Example:
        >>> monitor = GlorotMonitor()
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(callbacks=[monitor], fast_dev_run=True, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 32]), ShapesetDataModule())
        >>> list(monitor.snapshot.layers), monitor.diagnosis.healthy
        (['activations.0', 'activations.1'], True)
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        layers: Layers | None = None,
        probe_batch: Any = None,
        loss_fn: LossFn | None = None,
        strict: bool = False,
        stop_on_error: bool = False,
        *,
        margin: float = DEFAULT_MARGIN,
        exact_histograms: bool = False,
        ignore: Ignore | None = None,
        trace_non_finite: bool = False,
        incident_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        options = Options(
            every_n_steps=every_n_steps,
            layers=layers,
            probe_batch=probe_batch,
            loss_fn=loss_fn,
            strict=strict,
            stop_on_error=stop_on_error,
            margin=margin,
            exact_histograms=exact_histograms,
            ignore=ignore,
            trace_non_finite=trace_non_finite,
            incident_dir=incident_dir,
        )
        super().__init__(DiagnosingMonitor, options)
        batch = "default" if probe_batch is None else type(probe_batch).__name__
        self._key = self._generate_state_key(
            every_n_steps=every_n_steps, layers=layers, batch=batch
        )

    @property
    @override
    def state_key(self) -> str:
        return self._key

    @override
    def state_dict(self) -> dict[str, Any]:
        return (self._monitor or self._results).state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._results.load_state_dict(state_dict)
        self._enter(DiagnosingMonitor.restart)

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not trainer.global_step:  # A checkpoint is restored after this.
            self._results.begin_new_run()
