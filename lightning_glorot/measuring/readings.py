"""What one process saw, and how the readings of all processes become one Snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_glorot.clues import Clues
from lightning_glorot.records import LayerStats, ParameterStats, Snapshot
from lightning_glorot.statistics.summary import Summary, merge
from lightning_glorot.text import some


@dataclass
class Reading:
    """Summaries of one layer or parameter, by field."""

    summaries: dict[str, Summary] = field(default_factory=dict)
    kind: str = ""
    bounded: bool = False
    alive: np.ndarray | None = None
    shape: tuple[int, ...] = ()


@dataclass
class Readings:
    """One process's share of a measurement. ``not_measured`` maps a reason to where it holds."""

    layers: dict[str, Reading] = field(default_factory=dict)
    parameters: dict[str, Reading] = field(default_factory=dict)
    not_measured: dict[str, list[str]] = field(default_factory=dict)
    clues: Clues = field(default_factory=Clues)

    def discard(self, fields: Sequence[str], reason: str) -> None:
        for reading in (*self.layers.values(), *self.parameters.values()):
            reading.summaries = {k: v for k, v in reading.summaries.items() if k not in fields}
        self.not_measured[reason] = []


def assemble(ranks: Sequence[Readings]) -> Snapshot:
    """Pool the ranks by name. They need not have run the same layers."""
    reasons: dict[str, dict[str, None]] = {}
    for rank in ranks:
        for reason, names in rank.not_measured.items():
            reasons.setdefault(reason, {}).update(dict.fromkeys(names))
    layers = _by_name([rank.layers for rank in ranks])
    parameters = _by_name([rank.parameters for rank in ranks])
    return Snapshot(
        layers={name: _layer(readings) for name, readings in layers.items()},
        parameters={name: _parameter(readings) for name, readings in parameters.items()},
        not_measured=sentences({reason: list(names) for reason, names in reasons.items()}),
    )


def sentences(not_measured: dict[str, list[str]]) -> tuple[str, ...]:
    return tuple(f"{why} ({some(names)})" if names else why for why, names in not_measured.items())


def _by_name(ranks: list[dict[str, Reading]]) -> dict[str, list[Reading]]:
    grouped: dict[str, list[Reading]] = {}
    position: dict[str, int] = {}
    for rank in ranks:
        for index, (name, reading) in enumerate(rank.items()):
            grouped.setdefault(name, []).append(reading)
            position.setdefault(name, index)
    return {name: grouped[name] for name in sorted(grouped, key=position.__getitem__)}


def _pooled(readings: list[Reading], name: str) -> Summary | None:
    summaries = [reading.summaries[name] for reading in readings if name in reading.summaries]
    return merge(summaries) if summaries else None


def _layer(readings: list[Reading]) -> LayerStats:
    z, gradient = _pooled(readings, "activations"), _pooled(readings, "backprop_gradients")
    masks = [reading.alive for reading in readings if reading.alive is not None]
    comparable = len({mask.shape for mask in masks}) == 1
    return LayerStats(
        kind=readings[0].kind,
        activations=z.histogram() if z else None,
        activation_mean=z.mean if z else None,
        activation_std=z.std if z else None,
        activation_p98=z.percentile(0.98) if z else None,
        saturation=z.saturated / z.num if z and z.num and readings[0].bounded else None,
        dead_units=float(np.mean(~np.any(masks, axis=0))) if comparable else None,
        backprop_gradients=gradient.histogram() if gradient else None,
        backprop_std=gradient.std if gradient else None,
    )


def _parameter(readings: list[Reading]) -> ParameterStats:
    weights, gradient = _pooled(readings, "weights"), _pooled(readings, "weight_gradients")
    sample, update = _pooled(readings, "sample"), _pooled(readings, "update")
    return ParameterStats(
        shape=readings[0].shape,
        weights=weights.histogram() if weights else None,
        weight_gradients=gradient.histogram() if gradient else None,
        weight_gradient_std=gradient.std if gradient else None,
        update_ratio=update.rms / sample.rms if sample and update and sample.rms > 0 else None,
    )
