"""One initialization in progress: what it may set, what it has set, and how to take that back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.tensors import at_least_float32
from lightning_glorot._utils.torch_internals import has_sharded_weights
from lightning_glorot.capture.isolation import is_lazy, isolated_pass, uncached_casts
from lightning_glorot.capture.layer_finder import LayerFinder
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers, Selection
from lightning_glorot.initialization.weights import Weight, is_left_out, weights_of
from lightning_glorot.measure.side_pass import prepare

_CAN_DRAW = ("cpu", "cuda", "meta")  # Orthogonal weights need QR, which Apple's MPS lacks.


class InitializationTarget:
    """
    Attributes:
        weights: Each matrix or kernel that may be set, with its uses; a tied one has several.
        before: A copy, on the host, of each parameter that has been set.
        trained: The names of the trained parameters, if they were judged at an earlier time.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        layers: Layers | None = None,
        exclude: Layers | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if generator is not None and generator.device.type not in _CAN_DRAW:
            seed = torch.randint(2**31, (), generator=generator, device=generator.device)
            generator = torch.Generator().manual_seed(int(seed))
        self.model, self.batch, self.loss_fn, self.generator = model, batch, loss_fn, generator
        if is_lazy(model) or has_sharded_weights(model):
            raise InputError(
                "Expected whole weights, got lazy or sharded ones. Initialize a lazy model after "
                "one forward pass, and a sharded one before it is sharded."
            )
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.before: dict[nn.Parameter, Tensor] = {}
        self.trained: set[str] | None = None
        self.has_selection = layers is not None
        self._spared: dict[nn.Parameter, str] = {}
        self._chosen = set(self.names) if layers is None else self._select(layers, "layers")
        self._chosen -= set() if exclude is None else self._select(exclude, "exclude")
        self.weights: dict[nn.Parameter, list[Weight]] = {}
        for weight in (weight for module in model.modules() for weight in weights_of(module)):
            if self.may_set(weight.parameter):
                self.weights.setdefault(weight.parameter, []).append(weight)

    def spare(self, names: Iterable[str], reason: str) -> None:
        """Leave these parameters alone too. One that is left already keeps its reason."""
        for parameter in filter(self.may_set, map(self.model.get_parameter, names)):
            self._spared[parameter] = reason
            self._chosen.remove(parameter)
        self.weights = {p: uses for p, uses in self.weights.items() if p in self._chosen}

    def may_set(self, parameter: Any) -> bool:
        return parameter in self._chosen and parameter.requires_grad

    def blank(self, parameter: Tensor) -> Tensor:
        """Room to draw in: in full precision, and where the generator lives if that has a QR."""
        device = (self.generator or parameter).device
        device = device if device.type in _CAN_DRAW else torch.device("cpu")
        return torch.empty(parameter.shape, dtype=at_least_float32(parameter.dtype), device=device)

    def put(self, parameter: Any, values: Tensor) -> None:
        if self.may_set(parameter):
            if parameter not in self.before:
                host = None if parameter.is_meta else "cpu"
                self.before[parameter] = parameter.detach().to(host, copy=True)
            parameter.detach().copy_(values)

    def undo(self) -> None:
        for parameter, values in self.before.items():
            parameter.detach().copy_(values)
        self.before = {}

    def watch(self, finder: LayerFinder) -> None:
        """Show the finder an isolated pass on the batch, which changes nothing in the model."""
        side = prepare(self.model, self.batch, self.loss_fn, None)[2]
        with isolated_pass(self.model), uncached_casts():
            finder.run(side.loss_fn, side.make_batch())

    def skipped(self) -> dict[str, str]:
        """What was selected and left, with the reason."""
        frozen = (n for p, n in self.names.items() if p in self._chosen and not p.requires_grad)
        skipped = dict.fromkeys(frozen, "it is frozen")
        skipped |= {name: self._spared[p] for p, name in self.names.items() if p in self._spared}
        for name, module in self.model.named_modules():
            if not is_left_out(module) or self._chosen.isdisjoint(module.parameters()):
                continue
            if not any(p in self.before for p in module.parameters(recurse=False)):
                skipped[name or "model"] = "its fans are not known"
        return skipped

    def _select(self, which: Layers, argument: str) -> set[nn.Parameter]:
        selection = Selection(which, argument)
        selection.check(self.model)
        return selection.parameters(self.model)
