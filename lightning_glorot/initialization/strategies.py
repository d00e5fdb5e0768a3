"""Rules for drawing weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_glorot._utils.errors import number_between, one_of
from lightning_glorot.initialization.orthogonal import orthogonal_
from lightning_glorot.initialization.target import InitializationTarget
from lightning_glorot.initialization.weights import Weight


class Sampler(ABC):
    """How to draw one layer."""

    @abstractmethod
    def fill(self, block: Tensor, weight: Weight, generator: torch.Generator | None) -> None:
        """Draw one block of a weight, in place."""

    def fill_bias(self, bias: Tensor, generator: torch.Generator | None) -> None:
        bias.zero_()


class Strategy(ABC):
    """The base of the strategies, by which a YAML file can name one."""

    needs_data: ClassVar[bool] = False

    @abstractmethod
    def apply(self, target: InitializationTarget) -> None:
        """Set the parameters."""


def draw(target: InitializationTarget, sampler_for: Callable[[Weight], Sampler]) -> None:
    """Draw each weight and its biases. A tied weight follows its first use."""
    for parameter, uses in target.weights.items():
        sampler, values = sampler_for(uses[0]), target.blank(parameter)
        for block in uses[0].split(values):
            sampler.fill(block, uses[0], target.generator)
        target.put(parameter, values)
        for bias in (use.bias for use in uses):
            if bias is not None and target.may_set(bias):
                sampler.fill_bias(values := target.blank(bias), target.generator)
                target.put(bias, values)


class _Everywhere(Strategy, Sampler):
    """A strategy that is one sampler for all layers."""

    def apply(self, target: InitializationTarget) -> None:
        draw(target, lambda weight: self)


@dataclass(frozen=True)
class VarianceScaling(_Everywhere):
    """Independent weights, and zero biases.

    Var[W] = gain² / fan

    Args:
        fan: "in", "out", or their "mean".
        gain: The factor on the standard deviation.
        distribution: "uniform", "normal", or "truncated_normal" (cut at two deviations).

    Example:
        >>> layer = nn.Linear(400, 900)
        >>> _ = initialize(layer, VarianceScaling(fan="out", gain=3.0))
        >>> round(layer.weight.std().item(), 2)
        0.1

    Reference: Glorot and Bengio (2010), for the defaults.
    """

    fan: str = "mean"
    gain: float = 1.0
    distribution: str = "uniform"

    def __post_init__(self) -> None:
        object.__setattr__(self, "gain", number_between("gain", self.gain))
        distributions = ("uniform", "normal", "truncated_normal")
        object.__setattr__(self, "fan", one_of("fan", self.fan, ("in", "out", "mean")))
        object.__setattr__(
            self, "distribution", one_of("distribution", self.distribution, distributions)
        )

    def fill(self, block: Tensor, weight: Weight, generator: torch.Generator | None) -> None:
        fans = {"in": weight.fan_in, "out": weight.fan_out}
        std = self.gain / math.sqrt(fans.get(self.fan, (weight.fan_in + weight.fan_out) / 2))
        if self.distribution == "uniform":
            nn.init.uniform_(block, -math.sqrt(3) * std, math.sqrt(3) * std, generator=generator)
        elif self.distribution == "normal":
            nn.init.normal_(block, std=std, generator=generator)
        else:
            nn.init.trunc_normal_(block, generator=generator).mul_(std / _TRUNCATED_STD)


@dataclass(frozen=True)
class Orthogonal(_Everywhere):
    """Weights whose singular values all equal ``gain``, and zero biases.

    A kernel ``[out, in, ...]`` counts as the matrix ``[out, in × ...]``.

    Example:
        >>> layer = nn.Linear(4, 4)
        >>> _ = initialize(layer, Orthogonal(gain=2.0))
        >>> torch.allclose(layer.weight @ layer.weight.T, 4 * torch.eye(4), atol=1e-5)
        True

    Reference: Saxe, McClelland and Ganguli (2014).
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "gain", number_between("gain", self.gain))

    def fill(self, block: Tensor, weight: Weight, generator: torch.Generator | None) -> None:
        orthogonal_(block, generator).mul_(self.gain)


# The deviation of a standard normal that is cut at ±2.
_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
