"""Apply a strategy to any model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.no_trace import is_lazy
from lightning_glorot.errors import InputError, one_of
from lightning_glorot.initialization.critical import Critical
from lightning_glorot.initialization.strategies import Orthogonal, Strategy, VarianceScaling
from lightning_glorot.initialization.weights import Weight, is_left_out, weights_of
from lightning_glorot.selection import Layers, Selection
from lightning_glorot.tensors import is_sharded
from lightning_glorot.text import some

STRATEGIES: dict[str, Strategy] = {
    "standard": VarianceScaling("in", 1 / math.sqrt(3)),
    **dict.fromkeys(("normalized", "glorot", "xavier"), VarianceScaling("mean")),
    "lecun": VarianceScaling("in", 1.0, "normal"),
    "he": VarianceScaling("in", math.sqrt(2), "normal"),
    "orthogonal": Orthogonal(),
    "critical": Critical(),
}


@dataclass(frozen=True)
class InitializationReport:
    """What ``initialize`` did.

    Attributes:
        changed: The names of the parameters that it set.
        skipped: Weights that it left although they were selected, with the reason for each.

    Example:
        >>> print(initialize(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "he"))
        Set 2 parameters: 1.weight, 1.bias.
        Left 0: its fans are not known.
    """

    changed: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"Set {len(self.changed)} parameters: {some(self.changed) or 'none'}."]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"Left {some(names)}: {reason}.")
        return "\n".join(lines)


def initialize(
    model: nn.Module,
    strategy: str | Strategy,
    batch: Any = None,
    loss_fn: LossFn | None = None,
    layers: Layers | None = None,
    exclude: Layers | None = None,
    generator: torch.Generator | None = None,
) -> InitializationReport:
    """Set the dense, convolutional, recurrent and attention layers of a model, in place.

    Frozen parameters, embeddings and normalization layers stay as they are, and ties hold.

    Args:
        model: Any module.
        strategy: "standard", "normalized" (or "glorot", "xavier"), "lecun", "he", "orthogonal",
            "critical", or an object with options, such as ``VarianceScaling(fan="out")``.
        batch: As for ``probe``. Only a strategy that looks at the forward pass uses it.
        loss_fn: Likewise.
        layers: Name globs or module types to set, with all that is inside them. By default, all.
        exclude: Name globs or module types to spare.
        generator: The source of randomness; by default torch's global one.

    Example:
        >>> net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        >>> initialize(net, "normalized", exclude="2").changed
        ('0.weight', '0.bias')
    """
    strategy = resolve(strategy)
    if is_lazy(model) or any(map(is_sharded, model.parameters())):
        raise InputError(
            "Expected whole weights, got lazy or sharded ones. Initialize a lazy model after one "
            "forward pass, and a sharded one before it is sharded."
        )
    chosen = _chosen(model, layers, exclude)
    names = {parameter: name for name, parameter in model.named_parameters()}
    skipped = {
        name: "it is frozen" for p, name in names.items() if p in chosen and not p.requires_grad
    }
    weights: dict[nn.Parameter, list[Weight]] = {}
    for name, module in model.named_modules():
        if is_left_out(module) and not chosen.isdisjoint(module.parameters()):
            skipped[name or "model"] = "its fans are not known"
        for weight in weights_of(module):
            if weight.parameter in chosen and weight.parameter.requires_grad:
                weights.setdefault(weight.parameter, []).append(weight)

    plan = strategy.plan(model, batch, loss_fn)
    rules = {parameter: plan(uses[0]) for parameter, uses in weights.items()}  # Before any change.
    changed: dict[str, None] = {}
    with torch.no_grad():
        for parameter, uses in weights.items():
            values = _blank(parameter, generator)
            for block in uses[0].split(values):
                rules[parameter].fill(block, uses[0], generator)
            parameter.copy_(values)
            changed[names[parameter]] = None
            for bias in (use.bias for use in uses):
                if bias is not None and bias in chosen and bias.requires_grad:
                    rules[parameter].fill_bias(values := _blank(bias, generator), generator)
                    bias.copy_(values)
                    changed[names[bias]] = None
    return InitializationReport(tuple(changed), skipped)


def resolve(strategy: str | Strategy) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    return STRATEGIES[one_of("initialization", strategy, STRATEGIES)]


def _chosen(model: nn.Module, layers: Layers | None, exclude: Layers | None) -> set[nn.Parameter]:
    def parameters(which: Layers, argument: str) -> set[nn.Parameter]:
        selection = Selection(which, argument)
        selection.check(model)
        return selection.parameters(model)

    chosen = set(model.parameters()) if layers is None else parameters(layers, "layers")
    return chosen if exclude is None else chosen - parameters(exclude, "exclude")


def _blank(parameter: nn.Parameter, generator: torch.Generator | None) -> torch.Tensor:
    """Room to draw in: where the generator lives, and in full precision."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.empty(parameter.shape, dtype=dtype, device=(generator or parameter).device)
