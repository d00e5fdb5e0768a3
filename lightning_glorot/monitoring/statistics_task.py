"""Activation and gradient statistics of one training step."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils.ranks import fail_together
from lightning_glorot.capture.compiled import NOT_REPLAYED, CompiledCalls
from lightning_glorot.capture.passes import Passes
from lightning_glorot.measure.measurement import Measurement, MeasurementOptions
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.optimizers import OptimizerView, visible_gradients
from lightning_glorot.measure.rank_results import RankResults, assemble
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.measure.training import Training
from lightning_glorot.monitoring.task import RunContext, Task
from lightning_glorot.statistics.statistic import Reads

UNSEEN_COMPILED_CODE = "layers inside compiled functions, at this step only"
_UNUSED_PASSES = "the training pass apart from those that no loss used, at this step only"
_LATE_RANKS = "the share of ranks that were late or had left"
_GRADIENTS = (Reads.BACKPROP_GRADIENTS, Reads.WEIGHT_GRADIENTS)


class StatisticsTask(Task):
    """Follows the real pass, unless the user has allowed a side pass."""

    def __init__(
        self, run: RunContext, options: MeasurementOptions, training: Training | None = None
    ) -> None:
        super().__init__(run)
        self._options, self._training = options, training
        self._compiled_calls: CompiledCalls | None = None  # Set while we follow the real pass.
        self._is_on_fixed_batch = self._has_loss = False
        self._updated: set[Optimizer] = set()

    @override
    def begin(self, batch: Any) -> None:
        loop, batches = self.run.loop, self.run.batches
        if batches.wants_side_pass(loop):
            with fail_together(self.run.ranks, loop.step):
                if side := batches.side_pass(loop, batch):
                    self._measurement = self._new_measurement(live=False)
                    self._is_on_fixed_batch = batches.is_fixed
                    self._measurement.run(side, weight_gradients=batches.is_fixed)
                    return
        self._measurement = self._new_measurement(live=True)
        recorder = self._measurement.recorder
        recorder.passes = Passes(self.run.unused_sites)
        if batch is None:
            recorder.infer_batch()
        recorder.feed(batch)
        self._compiled_calls = CompiledCalls(loop.model, self.run.compiled_callers)
        recorder.hooks.attach()
        self._compiled_calls.install()

    @override
    def on_loss(self, loss: Tensor, factor: float | Tensor) -> None:
        recorder = self._measurement.recorder
        if self._compiled_calls:
            if not self._has_loss or recorder.dataflow[loss].depth:  # Else it is a later batch's.
                recorder.on_loss(loss)
            recorder.unscale(loss, factor)
        if not self._is_on_fixed_batch:
            self._measurement.on_real_loss(loss)
        for collector in recorder.collectors:
            collector.on_real_loss(loss)
        self._has_loss = True

    @override
    def after_backward(self) -> None:
        self._measurement.recorder.hooks.run_deferred_backwards()
        self._end_passes()

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        self._end_passes()
        self._measurement.recorder.hooks.follow_functions(False)  # An update has no layers.
        if optimizer in self._updated:
            return
        self._updated.add(optimizer)
        if self.run.loop.flattens_parameters:
            return
        scale = self.run.loop.gradient_scale(optimizer)
        with visible_gradients(optimizer):
            self._measurement.before_update(
                OptimizerView([optimizer]).parameters,
                gradients=not self._is_on_fixed_batch,
                factor=None if scale is None else 1 / scale,
            )
            for collector in self._measurement.recorder.collectors:
                collector.before_update(optimizer)

    @override
    def detach_hooks(self) -> None:
        if not self._compiled_calls:
            return
        self._compiled_calls.remove()
        self._compiled_calls, recorder = None, self._measurement.recorder
        recorder.hooks.detach()
        # These modules called a compiled function that we did not know of, so its layers are
        # missing. From now on we replay such a module, unless that would repeat the user's step.
        for caller in recorder.compiled_callers:
            name = [recorder.name_of(caller)]
            if hasattr(caller, "training_step") or caller in self.run.compiled_callers:
                self.notes.append(NotMeasured(NOT_REPLAYED, name))
            else:
                self.notes.append(NotMeasured(UNSEEN_COMPILED_CODE, name, is_temporary=True))
                self.run.compiled_callers.add(caller)

    @override
    def end(self) -> RankResults:
        loop, passes = self.run.loop, self._measurement.recorder.passes
        results = self._measurement.results(parameters=not loop.flattens_parameters)
        results.not_measured += self.notes
        if passes and passes.learn():
            results.not_measured.append(NotMeasured(_UNUSED_PASSES, is_temporary=True))
        if loop.flattens_parameters and self._options.gradients:
            results.not_measured.append(
                NotMeasured("parameters, which FSDP1 and DeepSpeed flatten")
            )
        if self._is_on_fixed_batch and loop.rank:
            results.layers = {}  # Rank 0 has counted the same examples.
        return results

    @override
    def assemble(self, shares: list[RankResults]) -> Any:
        if absent := self.run.ranks.absent:
            shares[0].not_measured.append(NotMeasured(_LATE_RANKS, list(map(str, absent))))
        if self.run.loop.rank:  # It judges alone, and rank 0 counts the weights.
            shares[0].parameters = {}
        snapshot = assemble(shares)
        is_scaled = self.run.loop.may_skip_steps or shares[0].backward.was_scaled
        overflowed = any(_has_non_finite(snapshot, reads) for reads in _GRADIENTS)
        if is_scaled and overflowed and not _has_non_finite(snapshot, Reads.ACTIVATIONS):
            note = NotMeasured("gradients at steps where the loss scale overflowed")
            snapshot = assemble(shares, without=_GRADIENTS)
            return replace(snapshot, not_measured=(*snapshot.not_measured, note))
        return snapshot

    def _end_passes(self) -> None:
        """Later passes are those of further batches, unless the step trains several networks."""
        recorder, loop = self._measurement.recorder, self.run.loop
        if recorder.passes:
            recorder.passes.after_backward()
            if loop.has_one_update:
                recorder.hooks.stop_following()
            elif not loop.has_events:  # What the loop does next is not a pass.
                recorder.hooks.follow_functions(False)

    def _new_measurement(self, *, live: bool) -> Measurement:
        loop = self.run.loop
        return Measurement(
            loop.model,
            self.run.selection,
            self._options,
            live=live,
            rank=loop.rank,
            training=self._training,
        )


def _has_non_finite(snapshot: Snapshot, reads: Reads) -> bool:
    return any(snapshot.non_finite(reads.value).values())
