"""What a measurement found. Plain values only; ``None`` means not measured, never zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_glorot.text import some, table


@dataclass(frozen=True)
class Histogram:
    """The distribution of a tensor's finite values, and a count of the others.

    Attributes:
        edges: The N + 1 bin edges.
        counts: The N counts. They sum to ``num``.
        num: How many values are finite, zeros included.
        non_finite: How many are NaN or infinite.
        min, max, mean, std: Of the finite values, or NaN if there are none. ``std`` divides by
            ``num``.

    Example:
        >>> layer = probe(nn.Tanh(), torch.tensor([[0.0, 1.0, float("nan")]])).layers["model"]
        >>> layer.activations.num, layer.activations.non_finite
        (2, 1)
    """

    edges: tuple[float, ...] = field(repr=False)
    counts: tuple[int, ...] = field(repr=False)
    num: int
    non_finite: int
    min: float
    max: float
    mean: float
    std: float

    @property
    def rms(self) -> float:
        """The root mean square of the finite values."""
        return math.hypot(self.mean, self.std)


@dataclass(frozen=True)
class Spectrum:
    """The min(outputs, inputs) singular values of a Jacobian at one example.

    Attributes:
        shape: ``(outputs, inputs)``.
        estimated: Whether the matrix was too large to build. If so, ``smallest``, ``rank`` and
            ``values`` are ``None``.
        values: All singular values, the largest first.

    Example:
        >>> whole = probe_jacobians(nn.Linear(5, 3), torch.randn(4, 5)).jacobian
        >>> whole.shape, whole.rank, whole.estimated
        ((3, 5), 3, False)
    """

    shape: tuple[int, int]
    estimated: bool
    mean_square: float
    mean: float | None = None
    largest: float | None = None
    smallest: float | None = None
    rank: int | None = None
    values: tuple[float, ...] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, values: Sequence[float], shape: tuple[int, int], eps: float) -> "Spectrum":
        """From all singular values, the largest first, of a matrix computed to precision eps."""
        # Independent rounding errors in the entries move a singular value by about this much.
        noise = values[0] * eps * math.sqrt(sum(shape))
        return cls(
            shape=shape,
            estimated=False,
            mean_square=sum(value * value for value in values) / len(values),
            mean=sum(values) / len(values),
            largest=values[0],
            smallest=values[-1],
            rank=sum(value > noise for value in values),
            values=tuple(values),
        )

    def __str__(self) -> str:
        names = ("mean_square", "largest", "smallest", "rank")
        known = [(name, value) for name in names if (value := getattr(self, name)) is not None]
        text = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in known)
        return f"{text} ({'estimated, ' * self.estimated}{self.shape[0]}×{self.shape[1]})"


@dataclass(frozen=True)
class LayerStats:
    """One layer, with z its output and s the activation's input. Fields are named as their tags.

    Attributes:
        kind: The activation function's name, or ``"activation"`` for one we do not know,
            ``"residual"``, ``"attention"``, ``"recurrent"`` or ``"output"``.
        activations: The values of z.
        saturation: For a bounded activation, the fraction of z near an asymptote.
        dead_units: The fraction of units or channels whose slope is zero on every example.
        activation_p98: The 98th percentile of |z|.
        backprop_gradients: ∂loss/∂s, or ∂loss/∂z for a layer that is no activation.
        jacobian: The spectrum of ∂z/∂(the layer before).

    Example:
        >>> probe(nn.Tanh(), torch.tensor([[0.0, 5.0]])).layers["model"].saturation
        0.5
    """

    kind: str
    activations: Histogram | None = None
    activation_mean: float | None = None
    activation_std: float | None = None
    activation_p98: float | None = None
    saturation: float | None = None
    dead_units: float | None = None
    backprop_gradients: Histogram | None = None
    backprop_std: float | None = None
    jacobian: Spectrum | None = None
    jacobian_spectrum: Histogram | None = None
    jacobian_mean_singular_value: float | None = None


@dataclass(frozen=True)
class ParameterStats:
    """One parameter. Fields are named as their tags.

    Attributes:
        update_ratio: ‖Δw‖/‖w‖ over one real optimizer step; ``None`` without one, or if w is 0.

    Example:
        >>> probe(nn.Linear(5, 3), torch.randn(4, 5)).parameters["weight"].weights.num
        15
    """

    shape: tuple[int, ...]
    weights: Histogram | None = None
    weight_gradients: Histogram | None = None
    weight_gradient_std: float | None = None
    update_ratio: float | None = None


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
        step: The logger's step, or ``None`` outside a Trainer.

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
    not_measured: tuple[str, ...] = ()
    step: int | None = None

    def __str__(self) -> str:
        layers = self.layers.items()
        columns = [c for c in _COLUMNS if any(getattr(s, c) is not None for _, s in layers)]
        rows = [[name, *(getattr(stats, c) for c in columns)] for name, stats in layers]
        lines = [table(["layer", *columns], rows)] if rows else []
        for name in ("jacobian", "sharpness", "stability_limit"):
            if (value := getattr(self, name)) is not None:
                lines.append(f"{name}: {value}")
        return "\n".join([*lines, *caveats(self)])

    def non_finite(self, family: str) -> dict[str, int]:
        """How many values are NaN or infinite in each histogram of a family, such as "weights"."""
        everything = [*self.layers.items(), *self.parameters.items()]
        found = ((name, getattr(stats, family, None)) for name, stats in everything)
        return {name: histogram.non_finite for name, histogram in found if histogram}


def caveats(snapshot: Snapshot) -> list[str]:
    """What the numbers alone would hide: NaN and inf, and what was not measured."""
    lines = []
    for family in HISTOGRAMS:
        if counts := {name: n for name, n in snapshot.non_finite(family).items() if n}:
            total, names = sum(counts.values()), some(list(counts))
            lines.append(f"NaN or inf: {total:,} {family.replace('_', ' ')} in {names}.")
    return [*lines, *(f"Not measured: {note}." for note in snapshot.not_measured)]


HISTOGRAMS = ("activations", "backprop_gradients", "weights", "weight_gradients")

_COLUMNS = (
    "kind",
    "activation_mean",
    "activation_std",
    "saturation",
    "dead_units",
    "backprop_std",
    "jacobian_mean_singular_value",
)
