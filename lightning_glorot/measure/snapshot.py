"""What a measurement found. Plain values only; ``None`` means not measured, never zero."""

from dataclasses import dataclass, field

from lightning_glorot._utils.text import some, table
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.statistics.catalog import LAYER_STATISTICS, LayerStats, ParameterStats
from lightning_glorot.theory.spectrum import Spectrum

# The histograms of a training pass. NaN and inf are counted in each.
HISTOGRAMS = ("activations", "backprop_gradients", "weights", "weight_gradients")
_OF_THE_WHOLE = (
    *("jacobian", "sharpness", "stability_limit"),
    *("preconditioned_sharpness", "preconditioned_stability_limit"),
)
_COLUMNS = ("kind", *(name for name, statistic in LAYER_STATISTICS.items() if statistic.in_table))


@dataclass(frozen=True)
class Snapshot:
    """One measurement of a network. Printing it gives a table by layer.

    Attributes:
        layers: By name, in the order of the forward pass.
        parameters: Likewise.
        jacobian: The whole input-output Jacobian, where it was asked for.
        sharpness: The Hessian's top eigenvalue, likewise.
        stability_limit: The sharpness past which the optimizer diverges, where that is known.
        not_measured: One sentence for each thing that could not be observed.
        step: The logger's step, or ``None`` outside a run.
        preconditioned_sharpness, preconditioned_stability_limit: Those two as Adam feels them.

    Example:
        >>> net = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 2))
        >>> list(probe(net, torch.randn(4, 5)).layers)
        ['1']
    """

    layers: dict[str, LayerStats] = field(default_factory=dict)
    parameters: dict[str, ParameterStats] = field(default_factory=dict)
    jacobian: Spectrum | None = None
    sharpness: float | None = None
    stability_limit: float | None = None
    not_measured: tuple[NotMeasured, ...] = ()
    step: int | None = None
    preconditioned_sharpness: float | None = None
    preconditioned_stability_limit: float | None = None

    def __str__(self) -> str:
        layers = self.layers.items()
        columns = [c for c in _COLUMNS if any(getattr(s, c) is not None for _, s in layers)]
        rows = [[name, *(getattr(stats, c) for c in columns)] for name, stats in layers]
        lines = [table(["layer", *columns], rows)] if rows else []
        for name in _OF_THE_WHOLE:
            if (value := getattr(self, name)) is not None:
                lines.append(f"{name}: {value}")
        return "\n".join([*lines, *caveats(self).values()])

    def non_finite(self, family: str) -> dict[str, int]:
        """How many values are NaN or infinite in each histogram of a family, such as "weights"."""
        everything = [*self.layers.items(), *self.parameters.items()]
        found = ((name, getattr(stats, family, None)) for name, stats in everything)
        return {name: histogram.non_finite for name, histogram in found if histogram}


def caveats(snapshot: Snapshot) -> dict[str, str]:
    """Sentences on NaN and inf and on what was not measured, by a key that names their kind."""
    sentences = {}
    for family in HISTOGRAMS:
        if counts := {name: n for name, n in snapshot.non_finite(family).items() if n}:
            total, names = sum(counts.values()), some(list(counts))
            sentences[family] = f"NaN or inf: {total:,} {family.replace('_', ' ')} in {names}."
    return sentences | {note.reason: f"Not measured: {note}." for note in snapshot.not_measured}
