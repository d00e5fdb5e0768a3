"""How a wide random network carries one input, and a pair of inputs, through depth."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy  # It loads each of its slow submodules on first use.

from lightning_glorot._utils.errors import InputError, number_between, whole_number
from lightning_glorot.theory.gaussian import Activation, nonlinearity

# Limits at q = 0 and q = ∞ are taken here.
TINY, HUGE = 1e-20, 1e20
MOST_LAYERS = 1_000_000
Q_GRID = np.geomspace(1e-12, 1e12, 97)
_NOISE = 1e-13


class FixedPoint(float):
    """A value of q that a layer keeps.

    Attributes:
        stability: "stable", "unstable", "half-stable" (it attracts from one side), or "marginal"
            (every q is kept, and 1 stands for them all).
    """

    stability: str

    @classmethod
    def at(cls, q: float, stability: str) -> "FixedPoint":
        point = cls(q)
        point.stability = stability
        return point

    def __repr__(self) -> str:
        return f"{float(self):.6g} ({self.stability})"


class MeanField:
    """An infinitely wide network at its initialization.

    With q the second moment of the activation's input, c the correlation of two inputs, and Z, u
    and v normal::

        q′ = σw²·E[φ(√q Z)²] + σb²          q′c′ = σw²·E[φ(u)φ(v)] + σb²

    Args:
        activation: φ: a name, a module, or a function of a float64 tensor.
        weight_variance: σw²; a weight's variance is this over the fan-in.
        bias_variance: σb².

    Example:
        >>> field = MeanField("tanh", 1.76095464, 0.05)
        >>> round(field.q_star, 6), round(field.chi_parallel, 6), round(field.chi_perp, 6)
        (0.570048, 0.518186, 1.0)

    Reference: Poole et al. (2016); Schoenholz et al. (2017).
    """

    def __init__(
        self, activation: Activation, weight_variance: float, bias_variance: float = 0.0
    ) -> None:
        self.activation = nonlinearity(activation)
        self.weight_variance = number_between("weight_variance", weight_variance)
        self.bias_variance = not_negative("bias_variance", bias_variance)

    def __repr__(self) -> str:
        return f"MeanField(σw²={self.weight_variance:.6g}, σb²={self.bias_variance:.6g})"

    def next_moment(self, q: float) -> float:
        """The moment map, q ↦ q′."""
        phi, within = self.activation, _within_limits(not_negative("q", q, math.inf))
        square = phi.expect(lambda s: phi(s) ** 2, within)
        # Beyond the limits, φ is constant or grows in proportion.
        is_flat = phi(np.zeros(1))[0] != 0 if q < TINY else phi.asymptotes is not None
        return self.weight_variance * square * (1 if is_flat else q / within) + self.bias_variance

    def next_correlation(self, c: float, q: float | None = None) -> float:
        """The correlation map, c ↦ c′, for inputs of second moment q; by default q*."""
        if not -1 <= c <= 1:
            raise InputError(f"Expected a correlation from -1 to 1, got {c!r}.")
        q = self._q if q is None else _within_limits(not_negative("q", q, math.inf))
        product = self.activation.expect_product(self.activation, q, c)
        covariance = self.weight_variance * product + self.bias_variance
        return 1.0 if c == 1 else min(max(covariance / self.next_moment(q), -1.0), 1.0)

    def moments(self, q0: float, depth: int) -> np.ndarray:
        """q at each layer, ``[depth + 1]``."""
        return _iterate(self.next_moment, not_negative("q0", q0), depth)

    def correlations(self, c0: float, depth: int) -> np.ndarray:
        """c at each layer, at q*, ``[depth + 1]``."""
        return _iterate(self.next_correlation, c0, depth)

    @cached_property
    def fixed_points(self) -> tuple[FixedPoint, ...]:
        """The finite q with q′ = q, rising. Each is a float with a ``stability``."""
        if self.activation.is_scale_invariant:
            return self._fixed_points_of_a_line()
        # Two fixed points may lie closer than the grid, but the slope crosses 1 between them.
        turns = roots(lambda q: self.slope_at(q) - 1, Q_GRID)
        touching = [q for q in turns if abs(self._growth(q)) < _NOISE * 10]
        grid = np.sort([*Q_GRID, *(q for q in turns if q not in touching)])
        points = [FixedPoint.at(q, "half-stable") for q in touching]
        for q in roots(self._growth, grid):
            points.append(FixedPoint.at(q, "stable" if self.slope_at(q) < 1 else "unstable"))
        if self.next_moment(0) == 0:
            growth = next((g for g in map(self._growth, Q_GRID) if abs(g) > _NOISE), 0)
            points.append(FixedPoint.at(0, "stable" if growth < 0 else "unstable"))
        return tuple(sorted(points))

    @cached_property
    def q_star(self) -> float:
        """Where q goes from 1. It may be 0 or ``inf``."""
        growth, points = self._growth(1.0), self.fixed_points
        if abs(growth) <= _NOISE:
            return 1.0
        if growth > 0:
            return float(min((q for q in points if q > 1), default=math.inf))
        return float(max((q for q in points if q < 1), default=0.0))

    def slope_at(self, q: float) -> float:
        """dq′/dq = σw²·E[φ(s)φ′(s)·s]/q."""
        phi, q = self.activation, _within_limits(q)
        return self.weight_variance * phi.expect(lambda s: phi(s) * phi.slope(s) * s, q) / q

    @property
    def chi_parallel(self) -> float:
        """χ∥, the slope of the moment map at q*: does a change of size fade?"""
        return self.slope_at(self._q)

    @property
    def chi_perp(self) -> float:
        """χ⊥ = σw²·E[φ′(√q* Z)²]. Below 1 inputs merge and gradients vanish; above, chaos."""
        phi = self.activation
        return self.weight_variance * phi.expect(lambda s: phi.slope(s) ** 2, self._q)

    @property
    def moment_depth_scale(self) -> float:
        """Over how many layers q nears q* by a factor of e: −1/ln χ∥, and ``inf`` from χ∥ = 1."""
        return _depth_scale(self.chi_parallel)

    @property
    def correlation_depth_scale(self) -> float:
        """Likewise for c: −1/ln χ⊥ in order, and in chaos by the slope at c's own fixed point."""
        if self.chi_perp <= 1 + 1e-7 or self.activation.is_scale_invariant:
            return _depth_scale(self.chi_perp / max(1, self.chi_parallel))
        fixed = roots(lambda c: self.next_correlation(c) - c, 1 - np.geomspace(1.01, 1e-9, 19))
        slopes = self.activation.expect_product(
            self.activation.slope, self._q, min(fixed, default=1)
        )
        return _depth_scale(self.weight_variance * slopes)

    @property
    def _q(self) -> float:
        scale_is_moot = self.activation.is_scale_invariant and not self.bias_variance
        return 1.0 if scale_is_moot else _within_limits(self.q_star)

    def _growth(self, q: float) -> float:
        return self.next_moment(q) / q - 1

    def _fixed_points_of_a_line(self) -> tuple[FixedPoint, ...]:
        """q′ = χq + σb²."""
        chi = self.slope_at(1.0)
        if abs(chi - 1) <= _NOISE:
            return () if self.bias_variance else (FixedPoint.at(1, "marginal"),)
        if chi > 1:
            return () if self.bias_variance else (FixedPoint.at(0, "unstable"),)
        return (FixedPoint.at(self.bias_variance / (1 - chi), "stable"),)


def roots(f: Callable[[float], float], grid: np.ndarray) -> list[float]:
    """Where f changes sign between points of the grid, rounding noise aside."""
    clear = [(x, value) for x in grid.tolist() if abs(value := f(x)) > _NOISE]
    return [
        scipy.optimize.brentq(f, a, b, xtol=1e-14 * max(abs(a), abs(b)))
        for (a, before), (b, after) in pairwise(clear)
        if before * after < 0
    ]


def not_negative(what: str, value: float, *also: float) -> float:
    return float(value) if value in (0, *also) else number_between(f"{what} to be 0, or", value)


def _within_limits(q: float) -> float:
    return min(max(q, TINY), HUGE)


def _iterate(step: Callable[[float], float], start: float, depth: int) -> np.ndarray:
    values = [float(start)]
    for _ in range(whole_number("depth", depth, 0, MOST_LAYERS)):
        settled = len(values) > 1 and values[-1] == values[-2]
        values.append(values[-1] if settled else step(values[-1]))
    return np.array(values)


def _depth_scale(chi: float) -> float:
    if chi >= 1 - _NOISE:
        return math.inf
    return -1 / math.log(chi) if chi > 0 else 0.0
