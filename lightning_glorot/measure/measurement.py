"""One measurement: a pass through the layers, then the parameters and their update."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.tensors import is_sharded
from lightning_glorot.capture.isolation import contained_backward, isolated_pass
from lightning_glorot.capture.loss import scalar_loss
from lightning_glorot.capture.non_finite_tracer import NonFiniteOrigin, NonFiniteTracer
from lightning_glorot.capture.selection import Selection
from lightning_glorot.measure.collectors.collector import Collector
from lightning_glorot.measure.collectors.trace import TraceCollector
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.parameter_recorder import ParameterRecorder
from lightning_glorot.measure.rank_results import BackwardPass, LossKind, RankResults
from lightning_glorot.measure.recorder import LayerRecorder, final_state_of
from lightning_glorot.measure.side_pass import SidePass
from lightning_glorot.measure.tensor_recorder import TensorRecorder
from lightning_glorot.measure.training import Training
from lightning_glorot.statistics.statistic import Reads

DEFAULT_MARGIN = 0.025
_MOST_LOSSES = 8  # Each holds on to its graph.

_UNREACHED = (
    "gradients of layers that are frozen, apart from the loss or inside a reentrant checkpoint"
)
_CLEARED = "weight gradients that were used and cleared during the backward pass"
_NO_BACKWARD = "gradients, since the step made no backward pass"
_UNREADABLE = "weights that are quantized, offloaded, or of a tensor subclass that hides its values"


@dataclass(frozen=True)
class MeasurementOptions:
    """What to measure. One pass serves it all. The weights go with the gradients."""

    activations: bool = True
    gradients: bool = True
    margin: float = DEFAULT_MARGIN
    exact_histograms: bool = False
    collectors: Sequence[type[Collector[Any]]] = ()


class Measurement:
    """Collects on the device, until ``results`` copies everything to the host."""

    def __init__(
        self,
        model: nn.Module,
        selection: Selection | None,
        options: MeasurementOptions,
        *,
        live: bool,
        rank: int = 0,
        training: Training | None = None,
    ) -> None:
        self._model, self._options = model, options
        self._tensors = TensorRecorder(
            options.exact_histograms, sketches=TraceCollector in options.collectors
        )
        self._weights = ParameterRecorder(model, selection, self._tensors, rank)
        self._losses: deque[Tensor] = deque(maxlen=_MOST_LOSSES)
        self._loss_kind = LossKind.NONE
        self.recorder = LayerRecorder(
            model,
            selection,
            self._tensors,
            live=live,
            margin=options.margin if options.activations else None,
            gradients=options.gradients,
            collectors=options.collectors,
            training=training or Training(),
        )

    def run(self, side: SidePass, *, weight_gradients: bool = True) -> None:
        """Measure the layers in a side pass. The weights' gradients may come from the real one."""
        self._run(side, weight_gradients, None)

    def trace(self, side: SidePass) -> NonFiniteOrigin | None:
        """Do the same, and find where the NaN or inf in the loss or the gradients comes from."""
        tracer = NonFiniteTracer(self._model)
        self._run(side, True, tracer)
        return tracer.origin

    def _run(self, side: SidePass, weight_gradients: bool, tracer: NonFiniteTracer | None) -> None:
        model, recorder = self._model, self.recorder
        weight_gradients &= self._options.gradients
        # FSDP2 shards its weights again only in a backward pass.
        needs_backward = self._options.gradients or any(map(is_sharded, model.parameters()))
        with isolated_pass(model):
            batch = side.make_batch()
            recorder.feed(batch)
            listeners: list[LayerRecorder | NonFiniteTracer] = (
                [recorder, tracer] if tracer else [recorder]
            )
            for listener in listeners:
                listener.hooks.attach()
            try:
                with side.autocast():
                    loss = scalar_loss(model, batch, side.loss_fn)
                if loss is not None:
                    for listener in listeners:
                        listener.on_loss(loss)
                    if needs_backward and loss.requires_grad:
                        self._backward(loss, side.loss_scale, weight_gradients)
            finally:
                for listener in listeners:
                    listener.hooks.detach()
            if weight_gradients:
                self._loss_kind = LossKind.NONE if loss is None else self._kind_of(loss)
                with torch_internals.hidden_from_modes():  # The guard on writes is slow.
                    self._weights.record_side_gradients(recorder.gradient_factor)

    def on_real_loss(self, loss: Tensor) -> None:
        """The training loop is about to back-propagate this loss."""
        self._losses.append(loss)
        self._loss_kind = max(self._loss_kind, self._kind_of(loss))

    def before_update(self, updated: Iterable[Tensor], *, gradients: bool, factor: Any) -> None:
        """An optimizer is about to change these parameters. Only the first call counts for each."""
        if self._options.gradients:
            self._weights.before_update(updated, gradients=gradients, factor=factor)

    def results(self, *, parameters: bool = True) -> RankResults:
        """End the measurement. A default device is a function mode, and must not move our work."""
        with torch_internals.without_function_modes():
            return self._results(parameters)

    def _results(self, parameters: bool) -> RankResults:
        recorder = self.recorder
        if recorder.hooks.fault:
            raise recorder.hooks.fault
        has_weights = parameters and self._options.gradients
        weights = self._weights.finish(recorder.entered) if has_weights else {}
        for collector in recorder.collectors:
            collector.finish()
        found, layers = self._tensors.fetch(), recorder.layers()
        notes = [NotMeasured(reason, names) for reason, names in recorder.not_measured.items()]

        # Many models use an RNN's final state and not its sequence, which then has no gradient.
        by_layer = {n: found[final_state_of(layer)] | found[layer] for n, layer in layers.items()}
        unreached = [name for name in layers if Reads.BACKPROP_GRADIENTS not in by_layer[name]]
        if unreached and self._options.gradients:
            notes.append(NotMeasured(_UNREACHED, unreached))
        backward = self._backward_pass(found[LayerRecorder].get("later_scale", [1])[0] > 1, notes)
        if self._weights.unreadable:
            notes.append(NotMeasured(_UNREADABLE, self._weights.unreadable))
        return RankResults(
            layers={name: (layer.kind, by_layer[name]) for name, layer in layers.items()},
            parameters={name: (tuple(p.shape), found[name]) for name, p in weights.items()},
            not_measured=notes,
            backward=backward,
            collected={
                type(collector): collector.result(
                    {k: v.tolist() for k, v in found[type(collector)].items()}
                )
                for collector in recorder.collectors
            },
        )

    def _backward(self, loss: Tensor, loss_scale: Tensor | None, weight_gradients: bool) -> None:
        if loss_scale is not None:
            self.recorder.gradient_factor = 1 / loss_scale
            loss = loss * loss_scale
        if weight_gradients and not torch_internals.has_sharded_weights(self._model):
            with torch_internals.hidden_from_modes():
                hooks, factor = self.recorder.hooks, self.recorder.gradient_factor
                self._weights.free_side_gradients_early(hooks, loss, factor)
        # A plain loop may have called us from inside its own autocast.
        with contained_backward(self._model, loss), torch.autocast(loss.device.type, enabled=False):
            loss.backward()

    def _kind_of(self, loss: Tensor) -> LossKind:
        has_weights = any(isinstance(leaf, nn.Parameter) for leaf in graph_leaves([loss]))
        is_constant = not (has_weights or self.recorder.dataflow[loss].depth)
        return LossKind.CONSTANT if is_constant else LossKind.USUAL

    def _backward_pass(self, was_scaled: bool, notes: list[NotMeasured]) -> BackwardPass:
        """Separate gradients that never arrived from those that were not to be expected."""
        missing = self._weights.without_gradient
        kind = LossKind.USUAL if self._weights.has_gradients else self._loss_kind
        reached = set(graph_leaves(self._losses)) if missing else set()
        if reached and any(self._weights.parameters.get(name) in reached for name in missing):
            notes.append(NotMeasured(_CLEARED, missing))
            return BackwardPass(LossKind.USUAL, [], was_scaled)
        if missing and kind is LossKind.NONE:
            notes.append(NotMeasured(_NO_BACKWARD))
            return BackwardPass(kind, [], was_scaled)
        return BackwardPass(kind, missing, was_scaled)
