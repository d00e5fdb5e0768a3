"""A measurement, arranged as the rules read it: in chains of layers that feed one another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from lightning_glorot.clues import Clues, Place
from lightning_glorot.records import Histogram, LayerStats, ParameterStats, Snapshot


class Layer(NamedTuple):
    name: str
    stats: LayerStats
    place: Place


Chain = list[Layer]
Series = Sequence[tuple[str, float | None]]


class Trend(NamedTuple):
    """The largest rise along a series.

    Attributes:
        layers: Those that it passes, from the first steep step on.
    """

    factor: float = 1.0
    steps: int = 0
    layers: tuple[str, ...] = ()

    @property
    def per_layer(self) -> float:
        return self.factor ** (1 / max(self.steps, 1))


@dataclass(frozen=True)
class Evidence:
    snapshot: Snapshot
    clues: Clues

    @cached_property
    def layers(self) -> dict[str, Layer]:
        measured = self.snapshot.layers
        return {n: Layer(n, measured[n], p) for n, p in self.clues.places.items() if n in measured}

    @cached_property
    def chains(self) -> list[Chain]:
        """The most direct path to the output first, then each branch apart.

        Depth is only compared within a chain, so a quiet branch says nothing about the trunk.
        """
        left, chains = dict(self.layers), []
        # A teacher's layers may come last, and are not the path that learns.
        ends = [name for name in (self.clues.last, *reversed(left)) if name in left]
        for end in sorted(ends, key=lambda name: left[str(name)].stats.backprop_std is None):
            by_source: dict[object, Layer] = {}  # A block's ReLU, or a loop, counts once.
            name: str | None = end
            while name in left:
                layer = left.pop(str(name))
                if layer.place.hidden or layer.stats.kind in _NOT_ACTIVATIONS:
                    by_source.setdefault((layer.place.source, layer.place.weights), layer)
                name = layer.place.after
            if by_source:
                chains.append(list(reversed(by_source.values())))
        return chains

    @property
    def trunk(self) -> Chain:
        return self.chains[0] if self.chains else []

    @property
    def has_learned(self) -> bool:
        """Whether the loss is a quarter below what guessing gets."""
        return self.clues.fit is not None and self.clues.fit.loss < 0.75 * self.clues.fit.guessing

    @cached_property
    def waking(self) -> list[str]:
        """Factors that start at zero and get a gradient. What lies before them gets one next."""
        return [
            name
            for name, stats in self.snapshot.parameters.items()
            if rms(stats.weights) == 0
            and rms(stats.weight_gradients)
            and "bias" not in name.rpartition(".")[2]
        ]

    def recurrent_weights(self, layer: str) -> list[ParameterStats]:
        """The matrices that read a recurrent layer's own state."""
        _, stats, place = self.layers[layer]
        parameters = self.snapshot.parameters.items() if stats.kind == "recurrent" else ()
        return [s for n, s in parameters if module_of(n) == place.source and "weight_hh" in n]


_NOT_ACTIVATIONS = ("residual", "attention", "recurrent", "output")


def rise(series: Series) -> Trend:
    """Values that are missing, zero or not finite are passed over."""
    points = [(name, math.log(v)) for name, v in series if v and math.isfinite(v)]
    lowest = first = last = 0
    for index, (_, value) in enumerate(points):
        lowest = index if value < points[lowest][1] else lowest
        if value - points[lowest][1] > points[last][1] - points[first][1]:
            first, last = lowest, index
    if first == last:
        return Trend()
    steps = [(name, b - a) for (_, a), (name, b) in pairwise(points[first : last + 1])]
    steep = max(step for _, step in steps) / 2
    onset = next(index for index, (_, step) in enumerate(steps) if step >= steep)
    factor = math.exp(min(points[last][1] - points[first][1], 700))
    return Trend(factor, len(steps), tuple(name for name, _ in steps[onset:]))


def inverse(series: Series) -> Series:
    return [(name, value and 1 / value) for name, value in series]


def rms(histogram: Histogram | None) -> float | None:
    return histogram.rms if histogram else None


def norm(histogram: Histogram | None) -> float | None:
    return histogram.rms * histogram.num**0.5 if histogram else None


def has_shortcuts(chain: Chain) -> bool:
    return any(layer.stats.kind == "residual" for layer in chain)


def depth(chain: Chain) -> int:
    return sum(layer.place.levels for layer in chain)


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or "model"
