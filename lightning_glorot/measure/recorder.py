"""Reduces each layer's tensors the moment that they appear, so that none is kept."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_glorot._utils.tensors import is_signal, local_values
from lightning_glorot.capture.hooks import Call
from lightning_glorot.capture.layer_finder import LayerCall, LayerFinder
from lightning_glorot.capture.selection import Selection
from lightning_glorot.measure.collectors.collector import Collector
from lightning_glorot.measure.slopes import HasSlope, any_by_unit
from lightning_glorot.measure.tensor_recorder import TensorRecorder
from lightning_glorot.measure.training import Training
from lightning_glorot.statistics.statistic import Reads


class LayerRecorder(LayerFinder):
    """Records the tensors of each layer that it finds, and shows the pass to the collectors.

    Args:
        margin: The saturation margin, or ``None`` to record no activations.

    Attributes:
        gradient_factor: What undoes loss scaling and the division for accumulation.
    """

    def __init__(
        self,
        model: nn.Module,
        selection: Selection | None,
        tensors: TensorRecorder,
        *,
        live: bool,
        margin: float | None,
        gradients: bool,
        collectors: Sequence[type[Collector[Any]]],
        training: Training,
    ) -> None:
        super().__init__(model, selection, live=live)
        self.gradient_factor: float | Tensor | None = None
        self.collectors = [collector(self, tensors, training) for collector in collectors]
        self._tensors, self._margin, self._gradients = tensors, margin, gradients

    def unscale(self, loss: Tensor, factor: float | Tensor) -> None:
        """Multiply the gradients by ``factor``, and undo any later scaling of this loss.

        DeepSpeed and a plain loop scale the loss after we see it. Its gradient shows by how much.
        """

        def receive(scale: Tensor) -> None:
            self.gradient_factor = factor / scale.float().reshape(())
            self._tensors.keep(LayerRecorder, "later_scale", scale)

        self.gradient_factor = factor
        if loss.numel() == 1:
            self.hooks.on_gradient(loss, receive)

    def on_batch(self, tensor: Tensor) -> None:
        for collector in self.collectors:
            collector.on_batch(tensor)

    def on_input(self, layer: LayerCall, s: Tensor) -> None:
        axis = self.dataflow.unit_axis(s)
        is_custom = layer.kind == "activation"
        if self._margin is not None and layer.function and not is_custom:
            self._tensors.record_measured(layer, Reads.HAS_SLOPE, HasSlope(layer.function, axis), s)

        def receive(gradient: Tensor) -> None:
            if layer.in_pass:
                layer.in_pass.is_reached = True
            if layer.dropped:
                return
            self._tensors.record(layer, Reads.BACKPROP_GRADIENTS, gradient, self.gradient_factor)
            if is_custom and self._margin is not None:
                # A user's module may not be safe to call again, so judge by what it let through.
                has_slope = any_by_unit(local_values(gradient)[None], axis)
                self._tensors.record(layer, Reads.HAS_SLOPE, has_slope)

        if self._gradients:
            self.hooks.on_gradient(s, receive)

    def on_state(self, layer: LayerCall, h: Tensor) -> None:
        def receive(gradient: Tensor) -> None:
            owner = final_state_of(layer)
            self._tensors.record(owner, Reads.BACKPROP_GRADIENTS, gradient, self.gradient_factor)

        if self._gradients:
            self.hooks.on_gradient(h, receive)

    def on_output(self, layer: LayerCall, z: Tensor) -> None:
        if self._margin is not None:
            unsaturated = None
            if layer.asymptotes:
                low, high = layer.asymptotes
                unsaturated = low + self._margin * (high - low), high - self._margin * (high - low)
            self._tensors.record(
                layer, Reads.ACTIVATIONS, z, unsaturated=unsaturated, percentiles=True
            )
        for collector in self.collectors:
            collector.on_output(layer, z)

    def on_weights(self, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        super().on_weights(module, tensors)
        if name := self.known_name(module):
            signals = list(filter(is_signal, tensors))
            for collector in self.collectors:
                collector.on_weights(name, signals, module)

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if name := self.known_name(module):
            for collector in self.collectors:
                collector.on_module(name)
        super().enter(module, args)

    def on_entry(self, module: nn.Module, args: Sequence[Any]) -> None:
        for collector in self.collectors:
            collector.on_entry(self.name_of(module), args)

    def on_outermost_output(self, module: nn.Module, z: Tensor) -> None:
        for collector in self.collectors:
            collector.on_outermost_output(self.name_of(module), z)

    def on_attention(self, module: nn.Module, call: Call) -> None:
        if name := self.known_name(module):
            for collector in self.collectors:
                collector.on_attention(name, call)

    def after_call(self, call: Call, result: Any) -> None:
        for collector in self.collectors if call.results else ():
            collector.after_call(call, call.arguments, call.results[0])
        super().after_call(call, result)

    def on_loss(self, loss: Tensor) -> None:
        super().on_loss(loss)
        for collector in self.collectors:
            collector.on_loss(loss)


def final_state_of(layer: LayerCall) -> tuple[LayerCall, str]:
    """The owner under which the gradient of a recurrent layer's final state is recorded."""
    return layer, "final state"
