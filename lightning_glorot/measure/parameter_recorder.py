"""Records the weights, their gradients, and what one optimizer step does to them."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_nodes
from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.tensors import in_full_precision, is_plain, is_sharded, sampled_values
from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.capture.selection import Selection
from lightning_glorot.measure.tensor_recorder import TensorRecorder
from lightning_glorot.statistics.statistic import Reads

_UPDATE_SAMPLE = 2**16


class ParameterRecorder:
    """Each tensor counts the first time that it is offered.

    Attributes:
        unreadable: The parameters whose values are codes, offloaded, or hidden by their class.
    """

    def __init__(
        self, model: nn.Module, selection: Selection | None, tensors: TensorRecorder, rank: int
    ) -> None:
        self.unreadable: list[str] = []
        self._model, self._selection, self._tensors, self._rank = model, selection, tensors, rank
        self._recorded: set[tuple[str, Reads]] = set()
        self._samples: dict[str, Tensor] = {}
        self._seen_without_gradient: dict[str, None] = {}

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The real parameters, which must not be asked for during a side pass."""
        return self._selected()

    @property
    def has_gradients(self) -> bool:
        return any(reads is Reads.WEIGHT_GRADIENTS for _, reads in self._recorded)

    @property
    def without_gradient(self) -> list[str]:
        """The trainable parameters whose gradient was ``None`` whenever we looked."""
        names = self._seen_without_gradient
        return [name for name in names if (name, Reads.WEIGHT_GRADIENTS) not in self._recorded]

    def free_side_gradients_early(self, hooks: Hooks, loss: Tensor, factor: Any) -> None:
        """Record each matrix's gradient as it arrives, so that they never all exist at once."""
        # A custom function may run a backward pass of its own, which adds to the same gradients.
        if any(isinstance(node, BackwardCFunction) for node in graph_nodes([loss])):
            return

        def take(name: str, stand_in: Tensor) -> None:
            self._record(name, Reads.WEIGHT_GRADIENTS, stand_in.grad, factor)
            stand_in.grad = None

        for name, stand_in in self._selected().items():
            if is_plain(stand_in) and stand_in.ndim > 1 and stand_in.requires_grad:
                hooks.on_accumulated(stand_in, partial(take, name))

    def record_side_gradients(self, factor: Any) -> None:
        """Record the gradients of the stand-ins, at the end of a side pass."""
        with self._tensors.borrowing():
            for name, stand_in in self._selected().items():
                self._record_gradient(name, stand_in, factor)

    def before_update(self, updated: Iterable[Tensor], *, gradients: bool, factor: Any) -> None:
        """An optimizer is about to change these parameters."""
        ids = set(map(id, updated))
        new = {n: p for n, p in self.parameters.items() if id(p) in ids and n not in self._samples}
        with self._tensors.borrowing():
            for name, parameter in new.items():
                self._record(name, Reads.WEIGHTS, parameter)
                if gradients:
                    self._record_gradient(name, parameter, factor)
            moving = {name: p for name, p in new.items() if self._may_move(name, p)}
            samples = torch_internals.copies(list(map(_sample, moving.values())))
            self._samples |= zip(moving, samples, strict=True)

    def finish(self, call_order: Mapping[nn.Module, int]) -> dict[str, nn.Parameter]:
        """Record the updates and the remaining weights. Returns the parameters in depth order."""
        parameters, samples = self._in_depth_order(call_order), self._samples
        with self._tensors.borrowing():
            for name, parameter in parameters.items():
                self._record(name, Reads.WEIGHTS, parameter)
            now = [_sample(parameters[name]) for name in samples]
            torch_internals.subtract_in_place(list(samples.values()), now)
            for name, update in samples.items():
                self._tensors.record(name, Reads.UPDATE, update, bins=False)
        return parameters

    def _may_move(self, name: str, parameter: Tensor) -> bool:
        can_sample = parameter.layout == torch.strided and name not in self.unreadable
        return parameter.grad is not None and can_sample and self._is_counted_here(parameter)

    def _record_gradient(self, name: str, parameter: Tensor, factor: Any) -> None:
        self._record(name, Reads.WEIGHT_GRADIENTS, parameter.grad, factor)
        if parameter.requires_grad and parameter.grad is None:
            self._seen_without_gradient[name] = None

    def _record(self, name: str, reads: Reads, tensor: Tensor | None, factor: Any = None) -> None:
        if tensor is None or (name, reads) in self._recorded:
            return
        self._recorded.add((name, reads))
        try:
            if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
                self.unreadable.append(name)
            elif self._is_counted_here(tensor):
                self._tensors.record(name, reads, tensor, factor)
        except Exception as error:  # Quantized subclasses implement few operators.
            if type(tensor) in (Tensor, nn.Parameter):
                raise
            contain(error)
            self.unreadable.append(name)

    def _is_counted_here(self, tensor: Any) -> bool:
        """Of the ranks that hold the same values, only the first counts them."""
        if not is_sharded(tensor):
            return self._rank == 0
        position = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        return not any(placement.is_replicate() and index for placement, index in position)

    def _selected(self) -> dict[str, nn.Parameter]:
        # A selection of activations alone says nothing about parameters.
        selected = self._selection.parameters(self._model) if self._selection else None
        return {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if (not selected or parameter in selected) and not nn.parameter.is_lazy(parameter)
        }

    def _in_depth_order(self, call_order: Mapping[nn.Module, int]) -> dict[str, nn.Parameter]:
        """By when the module was first called. One that never was follows its neighbour."""
        order: dict[nn.Parameter, int] = {}
        latest = -1
        for module in self._model.modules():
            latest = call_order.get(module, latest)
            for parameter in torch_internals.own_parameters(module):
                order[parameter] = min(latest, order.get(parameter, latest))
        return dict(sorted(self.parameters.items(), key=lambda item: order.get(item[1], 0)))


def _sample(parameter: Tensor) -> Tensor:
    """A small parameter is its own sample, which takes no operation."""
    if is_plain(parameter) and parameter.numel() <= _UPDATE_SAMPLE:
        return in_full_precision(parameter)
    return sampled_values(parameter, _UPDATE_SAMPLE)
