"""The statistics of one training step, and what they mean."""

from dataclasses import replace

from typing_extensions import override

from lightning_glorot.capture.loss import can_repeat_training_step
from lightning_glorot.capture.non_finite_tracer import NonFiniteOrigin
from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.rules import COLLECTORS
from lightning_glorot.diagnosis.tracking import Progress, track
from lightning_glorot.measure.collectors.run import RunCollector
from lightning_glorot.measure.collectors.step_facts import StepFactsCollector
from lightning_glorot.measure.collectors.trace import TraceCollector
from lightning_glorot.measure.fingerprints import Fingerprints, fingerprints_of
from lightning_glorot.measure.measurement import MeasurementOptions
from lightning_glorot.measure.rank_results import LossKind, RankResults
from lightning_glorot.measure.side_pass import SidePass
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.measure.training import RunState, Training
from lightning_glorot.monitoring.options import Options
from lightning_glorot.monitoring.results import Results
from lightning_glorot.monitoring.statistics_task import StatisticsTask
from lightning_glorot.monitoring.task import RunContext

# Where measurements are closer together than this, they share what was found about the graph.
_LASTING_STEPS = 50


class DiagnosisTask(StatisticsTask):
    """
    Args:
        results: They are read only at the end, since a validation and this step add to them first.
        may_postpone: Whether to leave a step unjudged if it was skipped, not fully seen or a spike.
            The result is then a bare Snapshot.

    Attributes:
        evidence: What the rules were given, on the rank that ran them.
        fingerprints: Those of the step, likewise.
    """

    def __init__(
        self,
        run: RunContext,
        options: Options,
        state: RunState,
        results: Results,
        may_postpone: bool,
    ) -> None:
        loop = run.loop
        training = Training(
            loop.optimizers, state, loop.planned_steps, loop.loss_scale(), loop.optimizer_source
        )
        self._state = state
        self._lasting = {
            collector: result
            for collector, (step, result) in state.lasting.items()
            if 0 < loop.step - step < _LASTING_STEPS
        }
        measured = MeasurementOptions(
            margin=options.margin,
            exact_histograms=options.exact_histograms,
            collectors=[c for c in (*COLLECTORS, TraceCollector) if c not in self._lasting],
        )
        super().__init__(run, measured, training)
        self._results, self._silencer, self._may_postpone = results, options.silencer, may_postpone
        self.evidence: Evidence | None = None
        self.fingerprints: Fingerprints | None = None
        self._is_first, self._is_rerun = state.is_first, False
        self._step, self._learning_rate = loop.step, loop.optimizers.learning_rate

    def trace(self, side: SidePass | None) -> NonFiniteOrigin | None:
        """In place of ``begin``: run the batch that gave NaN again, if there is one to run."""
        self._measurement, self._is_rerun = self._new_measurement(live=False), True
        if side:
            return self._measurement.trace(side)
        self._measurement.recorder.hooks.detach()  # They and the recorder hold each other.
        return None

    @override
    def end(self) -> RankResults:
        results = super().end()
        if results.backward.loss_kind is LossKind.USUAL and not self._is_first:
            for collector, result in results.collected.items():
                if collector.lasts(result):
                    self._state.lasting[collector] = self._step, result
        results.collected |= self._lasting
        return results

    @override
    def assemble(self, shares: list[RankResults]) -> Progress | Snapshot:
        loop, history, timeline = self.run.loop, self._results.history, self._results.timeline
        snapshot = replace(super().assemble(shares), step=self._step)
        evidence = Evidence.of(snapshot, shares)
        if not self._is_rerun:
            found = fingerprints_of(snapshot, shares[0])
            self.fingerprints = found if self._is_first else found.compact()
        self._results.facts.add_measurement(
            snapshot, evidence[StepFactsCollector], self._is_on_fixed_batch
        )
        run = replace(evidence.run, rows=timeline.rows)
        if loop.may_skip_steps and evidence.loss.is_finite:  # The NaN was that of a skipped step.
            run = replace(run, non_finite=None)
        evidence = replace(
            evidence,
            collected={**evidence.collected, RunCollector: run},
            history=history,
            learning_rate=self._learning_rate,
            timeline=timeline,
            world_size=loop.world_size,
            batches=self._results.facts.batches,
            clips=self._results.facts.clips,
        )
        loss_kind = max(share.backward.loss_kind for share in shares)
        was_skipped = loss_kind is not LossKind.USUAL or (
            loop.may_skip_steps and not evidence.loss.is_finite
        )
        is_incomplete = was_skipped or any(note.is_temporary for note in snapshot.not_measured)
        is_incomplete |= timeline.is_in_new_spike() and evidence.loss.is_finite
        is_urgent = evidence.run.non_finite is not None and not loop.may_skip_steps
        if self._may_postpone and is_incomplete and not is_urgent:
            return snapshot
        if loss_kind is LossKind.CONSTANT and history.measurements:
            evidence = replace(evidence, without_gradient=[])  # Other steps have had gradients.
        self.evidence = evidence
        can_run = hasattr(loop.model, "training_step") or "model" in evidence.graph.entry_points
        return track(evidence, self._silencer, can_run and can_repeat_training_step(loop.model))
