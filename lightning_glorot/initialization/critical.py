"""Orthogonal weights on the critical line."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils.errors import InputError, number_between
from lightning_glorot._utils.text import printable
from lightning_glorot.capture.isolation import isolated_pass
from lightning_glorot.capture.layer_finder import Elementwise, LayerFinder
from lightning_glorot.capture.module_kinds import has_weights, may_be_activation
from lightning_glorot.initialization.orthogonal import orthogonal_
from lightning_glorot.initialization.strategies import Sampler, Strategy, draw
from lightning_glorot.initialization.target import InitializationTarget
from lightning_glorot.initialization.weights import CONVOLUTIONS, Weight, weights_of


@dataclass(frozen=True)
class Critical(Strategy):
    """For each layer, the σw² and σb² that put the activation after it at χ⊥ = 1.

    Weights are orthogonal and kernels delta-orthogonal. A layer with no activation after it gets
    σw² = 1. The activations are found in a forward pass on ``batch``, which an ``nn.Sequential``
    or a model that takes one plain tensor does not need.

    Args:
        q_star: The fixed point of the activations' inputs. By default 1/depth for activations like
            tanh, and the half-stable point for those like GELU. ReLU keeps any.

    Example:
        >>> net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU())
        >>> _ = initialize(net, Critical(q_star=0.57004788))
        >>> [round(net[i].weight.square().sum().item() / 8, 3) for i in (0, 2)]
        [1.761, 2.0]

    Reference: Pennington et al. (2017); Xiao et al. (2018).
    """

    q_star: float | None = None

    def __post_init__(self) -> None:
        if self.q_star is not None:
            object.__setattr__(self, "q_star", number_between("q_star", self.q_star))

    def apply(self, target: InitializationTarget) -> None:
        following = _activations_after_weights(target)
        names = {module: name for name, module in target.model.named_modules()}
        samplers: dict[tuple[float, ...], Sampler] = {}

        def sampler(weight: Weight) -> Sampler:
            if weight.module not in following:
                return _DeltaOrthogonal(1.0, 0.0)
            from lightning_glorot.theory.gaussian import Nonlinearity  # SciPy is slow to import.

            phi = Nonlinearity(following[weight.module])
            if (signature := phi.signature) not in samplers:
                samplers[signature] = self._sampler(phi, len(following), names[weight.module])
            return samplers[signature]

        draw(target, sampler)

    def _sampler(self, phi: Any, depth: int, name: str) -> Sampler:
        from lightning_glorot.theory.criticality import classify, critical_line

        kind, least_q = classify(phi)
        if kind in ("saturated", "none"):
            why = (
                "is critical only deep in saturation"
                if kind == "saturated"
                else "is never critical"
            )
            raise InputError(
                f"The activation after {printable(name)} has no usable critical point: it {why}. "
                'Use the strategy "auto", or spare the layer with exclude=.'
            )
        if kind == "half-stable" and self.q_star and self.q_star < least_q:
            raise InputError(
                f"For the activation after {printable(name)}, the critical point at q* = "
                f"{self.q_star:g} repels. Use a q_star of at least {least_q:.5g}."
            )
        field = critical_line(phi, self.q_star or max(least_q, 1 / depth))
        return _DeltaOrthogonal(field.weight_variance, field.bias_variance)


@dataclass(frozen=True)
class _DeltaOrthogonal(Sampler):
    """An orthogonal matrix at the centre of the kernel, and zeros around it."""

    weight_variance: float
    bias_variance: float

    def fill(self, block: Tensor, weight: Weight, generator: torch.Generator | None) -> None:
        module = weight.module
        if isinstance(module, CONVOLUTIONS):
            fan_in = module.in_channels / module.groups
            # Upsampling needs a tap for each output position that one input covers.
            spans = (
                map(min, module.stride, block.shape[2:]) if module.transposed else [1] * block.ndim
            )
            centre = [
                slice((k - n) // 2, (k + n) // 2)
                for k, n in zip(block.shape[2:], spans, strict=False)
            ]
        else:
            fan_in, centre = weight.fan_in, []
        matrix = block.new_empty(block.shape[:2] if centre else block.shape)
        orthogonal_(matrix, generator)
        matrix *= math.sqrt(self.weight_variance / fan_in) / matrix.square().mean().sqrt()
        block.zero_()[(slice(None),) * 2 + tuple(centre)] = matrix.view(
            *matrix.shape, *[1] * len(centre)
        )

    def fill_bias(self, bias: Tensor, generator: torch.Generator | None) -> None:
        bias.normal_(0, math.sqrt(self.bias_variance), generator=generator)


def _activations_after_weights(target: InitializationTarget) -> dict[nn.Module, Elementwise]:
    """For each module with weights, the first activation that its output meets."""
    model, batch = target.model, target.batch
    if batch is None and _is_sequence(model):
        return dict(reversed(list(_in_sequence(model))))
    finder = LayerFinder(model, None, live=False)
    if batch is not None:
        target.watch(finder)
    else:
        try:
            with isolated_pass(model):
                finder.run(lambda model, x: model(x), _made_up_input(model))
        except Exception as error:  # Whatever a model does with an input that does not suit it.
            raise InputError(
                "Finding this model's activations needs a forward pass. Pass batch= as well."
            ) from error
    layers = reversed(finder.layers().values())
    return {
        layer.source: layer.function
        for layer in layers
        if layer.source is not None and layer.function is not None
    }


def _is_sequence(module: nn.Module) -> bool:
    """Whether the modules run in the order in which they are listed, and call no function."""
    if type(module) is nn.Sequential:
        return all(map(_is_sequence, module))
    return type(module).__module__.startswith("torch.") and not any(module.children())


def _in_sequence(model: nn.Module) -> Iterator[tuple[nn.Module, Elementwise]]:
    source = None
    for _, module in model.named_modules(remove_duplicate=False):
        if has_weights(module):
            source = module
        elif source is not None and may_be_activation(module):
            yield source, module


def _made_up_input(model: nn.Module) -> Tensor:
    first = next(weight for module in model.modules() for weight in weights_of(module))
    if isinstance(first.module, CONVOLUTIONS):
        return first.parameter.new_ones(
            2, first.module.in_channels, *[32] * len(first.module.stride)
        )
    return first.parameter.new_ones(2, int(first.fan_in))
