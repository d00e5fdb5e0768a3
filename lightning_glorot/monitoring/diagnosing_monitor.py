"""The core of ``GlorotMonitor``, ``watch`` and ``GlorotCallback``."""

import copy
import os
import shlex
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils.errors import local_folder, number_between
from lightning_glorot._utils.files import plain_values
from lightning_glorot._utils.ranks import on_any_rank
from lightning_glorot._utils.text import printable
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.diagnosis.display import summary_as_text
from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.findings import Diagnosis, Finding, level
from lightning_glorot.diagnosis.history import History
from lightning_glorot.diagnosis.rules import COLLECTORS
from lightning_glorot.diagnosis.silencing import Ignore, Silencer
from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.diagnosis.tracking import Progress, track_end, track_validation
from lightning_glorot.measure.measurement import DEFAULT_MARGIN, MeasurementOptions
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.measure.validation import Validation
from lightning_glorot.monitoring.diagnosis_task import DiagnosisTask
from lightning_glorot.monitoring.incident_keeper import IncidentKeeper
from lightning_glorot.monitoring.loop import TrainingLoop
from lightning_glorot.monitoring.monitor import Monitor
from lightning_glorot.monitoring.non_finite_check import NonFiniteCheck
from lightning_glorot.monitoring.step_record import Reading, StepRecord
from lightning_glorot.monitoring.task import RunContext, Task
from lightning_glorot.monitoring.validation_follower import ValidationFollower
from lightning_glorot.viewer.report import report
from lightning_glorot.writers.curves import Curves

# A healthy run may skip a step, so the diagnosis waits for the next. More in a row are no accident.
_MOST_STEPS_TO_WAIT = 2
_STEPS_BETWEEN_CURVE_POINTS = 50  # This is also the default of Lightning's log_every_n_steps.


class DiagnosingMonitor(Monitor):
    """A monitor that also diagnoses each measurement, and keeps a record of the steps between them.

    The options are those of ``GlorotMonitor``.
    """

    _RESULTS = ("snapshot", "diagnosis", "history")
    _OF_ONE_RUN = (
        *Monitor._OF_ONE_RUN,
        *("validation", "record", "_non_finite", "_incidents", "_curves", "_evidence"),
    )

    def __init__(
        self,
        name: str = "GlorotMonitor",
        *,
        every_n_steps: int | None = None,
        layers: Layers | None = None,
        probe_batch: Any = None,
        loss_fn: LossFn | None = None,
        strict: bool = False,
        stop_on_error: bool = False,
        margin: float = DEFAULT_MARGIN,
        exact_histograms: bool = False,
        ignore: Ignore | None = None,
        trace_non_finite: bool = False,
        incident_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(name, self._new_task, every_n_steps, layers, probe_batch, loss_fn, strict)
        self.diagnosis: Diagnosis | None = None
        self.forget_run()
        self._stop_on_error, self._trace_non_finite = stop_on_error, trace_non_finite
        self._silencer = Silencer(ignore)
        self._incident_dir = (
            None if incident_dir is None else local_folder("incident_dir", os.fspath(incident_dir))
        )
        self._options = MeasurementOptions(
            margin=number_between("margin", margin, 0, 0.5),
            exact_histograms=exact_histograms,
            collectors=COLLECTORS,
        )

    def forget_run(self) -> None:
        self.history, self.timeline = History(run_id=uuid.uuid4().hex), Timeline()

    @property
    @override
    def run_id(self) -> str | None:
        return self.history.run_id

    def state_dict(self) -> dict[str, Any]:
        """One rank may be asked alone, so the steps since the last read are as it has seen them."""
        timeline = copy.deepcopy(self.timeline)
        if self.is_running:
            self._between_measurements(lambda: timeline.add(self.record.recorder.rows()))
        return plain_values({**self.history.state_dict(), "timeline": timeline.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = History.from_state_dict({k: v for k, v in state.items() if k != "timeline"})
        stored = state.get("timeline")
        self.timeline = Timeline.from_state_dict(stored) if stored else Timeline()
        if self.is_running:
            self.record.recorder.clear(choose_again=True)

    @override
    def start(self, loop: TrainingLoop) -> None:
        super().start(loop)
        self._steps_waited = 0
        self._is_requested = False  # The next step is measured and logged, off the schedule.
        self._extra_step: int | None = None  # This one is logged only if it brings a finding.
        self._is_extra = self._has_stopped = False
        self._evidence: Evidence | None = None
        self._reported: list[Finding] = []
        self.record, self._curves = StepRecord(loop), Curves(self._is_on_curves)
        self._incidents = IncidentKeeper(loop, self._incident_dir) if self._incident_dir else None
        keep_weights = self._incidents.keep_weights if self._incidents else lambda: None
        self._non_finite = NonFiniteCheck(
            self.run, self._trace_non_finite, self._new_rerun, keep_weights
        )
        self.validation = ValidationFollower(self.run, self._judge_validation)

    def postpone(self) -> None:
        """Measure the next step in place of this one."""
        self.measured_step, self._is_requested = self.run.loop.step, True

    def set_batch(self, batch: Any) -> None:
        """The batch of the next loss, or ``None`` if the loop cannot say."""
        self._between_measurements(self._non_finite.set_batch, batch)
        if batch is not None:
            self.record_inputs(batch)

    def record_inputs(self, batch: Any) -> None:
        if self._incidents and not self.record.recorder.has_inputs:
            self._between_measurements(self._incidents.keep_batch, batch)
        self._between_measurements(self.record.on_inputs, batch)

    def record_loss(self, loss: Tensor) -> None:
        """For a loop that shows its loss apart from the backward pass, and before any scaling."""
        self._between_measurements(self._check_loss, loss, True)

    def record_gradients(self) -> None:
        """A backward pass has ended, and nothing has unscaled or clipped its gradients."""
        self._between_measurements(self._check_gradients)

    @override
    def on_batch_start(self, batch: Any) -> None:
        super().on_batch_start(batch)
        # Most NaNs that come from a bug show at once, and a step that was skipped may have had one.
        if self.is_measuring and (self._steps_waited or not self.history.measurements):
            self._non_finite.trace_this_step()
        self.set_batch(batch)

    @override
    def on_loss(self, loss: Tensor) -> None:
        super().on_loss(loss)
        if self.run.loop.shows_every_loss:
            self._between_measurements(self._check_loss, loss, False)
        else:
            self._between_measurements(self._non_finite.on_loss, loss, None)

    @override
    def after_backward(self) -> None:
        super().after_backward()
        if self.run.loop.shows_end_of_backward and (
            self.record.expects_update or self._non_finite.is_due
        ):
            self.record_gradients()

    @override
    def detach_hooks(self) -> None:
        super().detach_hooks()
        if self.is_running:
            self._non_finite.stop_tracing()

    @override
    def on_update(self, optimizer: Optimizer) -> None:
        self._between_measurements(self._check_update, optimizer)

    @override
    def on_batch_end(self) -> None:
        super().on_batch_end()
        self.record.end_batch()
        self._between_measurements(self._non_finite.end_batch)
        if self.is_measuring or not self._is_enabled:
            return
        loop, is_caught = self.run.loop, self._non_finite.event is not None
        if loop.world_size > 1:  # To agree at every step would slow all ranks to the slowest one.
            agrees = self._trace_non_finite or (loop.logs_this_step() and loop.device.type == "cpu")
            is_caught = agrees and on_any_rank(is_caught, loop.device)
        if self.record.is_read_due and not is_caught:
            is_caught = bool((reading := self._read_record()) and reading.has_caught_nan)
        if is_caught:
            self._report_non_finite()

    @override
    def after_update(self, *, is_late: bool = False) -> None:
        if self.is_measuring:
            self._between_measurements(self._non_finite.end_batch)
            self.record.state.non_finite = self._non_finite.event
        super().after_update(is_late=is_late)

    @override
    def finish(self) -> None:
        super().finish()
        self.validation.end()
        self._judge_last_steps()
        self._summarize()

    def _judge_last_steps(self) -> None:
        if not (self._is_enabled and (reading := self._read_record())):
            return
        check = self._non_finite
        is_late_nan = reading.is_not_finite and check.is_on and not check.may_wait
        if reading.has_caught_nan or is_late_nan:
            self._report_non_finite()
        elif result := self._agreed(self._combine(None, self._judge_end), self.run.loop.step):
            findings, self.history = result
            self._report_apart(findings)
            self._write_incidents(findings)

    @override
    def close(self) -> None:
        if self.is_running:
            self.validation.close()
            self._non_finite.stop_tracing(for_good=True)
        super().close()

    @override
    def _is_scheduled(self, step: int) -> bool:
        is_extra = self._extra_step is not None and step >= self._extra_step
        return self._is_requested or is_extra or super()._is_scheduled(step)

    def _is_on_curves(self, step: int) -> bool:
        is_between = not self._every_n_steps and step % _STEPS_BETWEEN_CURVE_POINTS == 0
        return is_between or super()._is_scheduled(step)

    def _new_task(self, run: RunContext) -> DiagnosisTask:
        self._is_extra = not (self._is_requested or super()._is_scheduled(run.loop.step))
        self._is_requested = False
        return self._task_for(run, may_wait=self._steps_waited < _MOST_STEPS_TO_WAIT)

    def _new_rerun(self) -> DiagnosisTask:
        run = replace(self.run, batches=self.batches.live(), selection=None)
        return self._task_for(run, may_wait=False)

    def _task_for(self, run: RunContext, may_wait: bool) -> DiagnosisTask:
        def memory() -> tuple[History, Timeline]:
            return self.history, self.timeline

        return DiagnosisTask(
            run, self._options, self.record.state, memory, self._silencer, may_wait
        )

    def _between_measurements(self, action: Callable[..., None], *arguments: Any) -> None:
        """A failure is kept until the ranks next meet, where all of them learn of it."""
        if self._is_enabled:
            self._attempt(action, *arguments)

    def _check_loss(self, loss: Tensor, is_as_computed: bool) -> None:
        if self._incidents and self.record.recorder.has_inputs:
            self._incidents.on_loss()
        self._non_finite.on_loss(loss, self.record.on_loss(loss, is_as_computed=is_as_computed))

    def _check_gradients(self) -> None:
        self.record.after_backward(self.is_measuring)
        self._non_finite.on_gradients(self.record.recorder)

    def _check_update(self, optimizer: Optimizer) -> None:
        if self.record.on_update(optimizer, self.is_measuring):
            self._non_finite.on_gradients(self.record.recorder)
        self._non_finite.on_update()

    def _read_record(self, *, is_measured: bool = False) -> Reading | None:
        """All ranks pool their latest steps, and learn whether a measurement is called for."""
        record, has_caught = self.record, self._non_finite.event is not None
        share = self._attempt(record.share, has_caught, is_measured)
        pooled = self._combine(share, lambda s: record.pool(s, self.timeline, is_measured))
        if (reading := self._agreed(pooled, self.run.loop.step)) is None:
            return None
        self._attempt(record.receive, reading, self.timeline, is_measured)
        self._extra_step = reading.verdict_step
        points = list(self._curves.points(reading.rows))
        self._write(lambda writer: writer.write_steps(reading.rows, points))
        return reading

    @override
    def _conclude(self, task: Task, step: int) -> None:
        share = self._end(task)
        if self._read_record(is_measured=True):
            self._assemble(task, share, step)
            self._evidence = getattr(task, "evidence", None) or self._evidence

    def _report_non_finite(self) -> None:
        """All ranks have agreed that some rank has one."""
        loop, (event, task) = self.run.loop, self._non_finite.take_event()
        if loop.may_skip_steps:  # One skipped step is no fault, so see whether the next are too.
            self._is_requested = True
            return
        if task is None:
            self._attempt((task := self._new_rerun()).trace, None)
        self.record.state.non_finite, self._is_extra = event, False
        self._conclude(task, loop.step)

    def _judge_validation(self, result: Callable[[], Validation]) -> None:
        def judge() -> None:
            self.history.validations += 1
            self._report_apart(track_validation(result(), self.history, self._silencer))

        self._between_measurements(judge)

    def _judge_end(self, shares: list[None]) -> tuple[list[Finding], History]:
        if self._evidence is None:
            return [], self.history
        evidence = replace(self._evidence, history=self.history, timeline=self.timeline)
        return track_end(evidence, self._silencer)

    @override
    def _receive(self, result: Progress | Snapshot, step: int) -> None:
        check = self._non_finite
        check.take_event()
        self.record.state.non_finite = None
        if isinstance(result, Snapshot):
            super()._receive(result, step)
            self._steps_waited, self._is_requested = self._steps_waited + 1, True
            return
        self.diagnosis, self.history, self._steps_waited = result.diagnosis, result.history, 0
        if result.needs_more_batches and not self.batches.is_fixed:
            self._extra_step = step
        check.is_on = not self.history.is_standing("non_finite")
        if not check.is_on:
            check.stop_tracing(for_good=True)
        if result.new_findings or not self._is_extra:  # The logs keep to the user's steps.
            super()._receive(result.diagnosis.snapshot, step)
            self._write(lambda writer: writer.write_scalars(result.curves, step))
        self._report(result.new_findings, step)
        self._write_incidents(result.new_findings)
        error = next((f for f in result.diagnosis.findings if f.severity == "error"), None)
        if self._stop_on_error and error:
            if not self._has_stopped:
                reason = f"since stop_on_error is set and {error.rule} is an error"
                self._print(f"lightning-glorot: Stopping the run, {reason}.")
            self._has_stopped = True
            self.run.loop.stop()

    def _report_apart(self, findings: list[Finding]) -> None:
        """Report what no measurement has found, and add it to the latest diagnosis."""
        if self.diagnosis and findings:
            everything = sorted([*self.diagnosis.findings, *findings], key=level, reverse=True)
            self.diagnosis = replace(self.diagnosis, findings=everything)
        self._report(findings, self.run.loop.step)

    def _report(self, findings: list[Finding], step: int) -> None:
        for finding in findings:
            self._print(f"lightning-glorot, at step {step}:\n{finding}")
        texts = {f"diagnosis/{finding.rule}": str(finding) for finding in findings}
        self._reported += findings
        if texts:
            self._write(lambda writer: writer.write_texts(texts, step))
        if diagnosis := self.diagnosis:
            self._write(lambda writer: writer.write_verdict(diagnosis, self.history.findings, step))

    def _summarize(self) -> None:
        """Only what this process has reported, so that a resumed run repeats nothing."""
        self._write(lambda writer: writer.attach_report(lambda folder: report(folder).html))
        if self._reported:
            folder = self.writer and self.writer.run_folder
            command = f"\nTo see them in a browser, run: glorot report {_quoted(folder)}"
            self._print(summary_as_text(self._reported) + (command if folder else ""))

    def _write_incidents(self, findings: list[Finding]) -> None:
        if self._incidents and (write := self._incidents.prepare(findings, self.timeline)):
            command = "lightning-glorot: To see more, run: glorot diagnose "
            self.guard_output("incident files", lambda: self._print(command + _quoted(write())))

    def _print(self, text: str) -> None:
        if self.run.loop.rank == 0:
            self.guard_output("the terminal", partial(self.run.loop.print, text))


def _quoted(path: object) -> str:
    return printable(shlex.quote(str(path)))
