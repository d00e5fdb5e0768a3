"""Deep scalar linear networks, where the stable learning rate is known exactly."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy  # It loads each of its slow submodules on first use.
from numpy.typing import ArrayLike

from lightning_glorot._utils.errors import InputError, number_between, whole_number


@dataclass(frozen=True)
class ScalarChain:
    """L scalar weights that fit y from x, under half the mean squared error.

    The total weight is ∏w for ``block=0``, ∏(1 + w/√L) for ``block=1`` and ∏(1 + w²/L) for
    ``block=2``. It should reach r = μyx/μxx, and α is its share of r. With the rate η = 1/(τS),
    time t counts steps::

        τ·dα/dt = α^(2−2/L)·(1 − α),   times ((αr)^(1/L) − 1)/(r^(1/L) − 1) for blocks of two

    Args:
        depth: L, which may be ``math.inf``.
        mu_yx: mean(yx).
        mu_xx: mean(x²).
        block: 0 for a plain chain, else the weights in a residual block.

    Example:
        >>> chain = ScalarChain(8, mu_yx=3.0, mu_xx=1.5)
        >>> round(chain.sharpness, 4), round(chain.time_to(0.9, alpha0=0.01), 4)
        (40.363, 45.3276)

    Reference: Zhang, Latham, Vankadara and Saxe (2026).
    """

    depth: float
    mu_yx: float = 1.0
    mu_xx: float = 1.0
    block: int = 0

    def __post_init__(self) -> None:
        if self.depth != math.inf:
            whole_number("depth (or math.inf)", self.depth)
        whole_number("block", self.block, 0, 2)
        number_between("mu_xx", self.mu_xx)
        least = 1 if self.block == 2 else 0
        if not least < self.r < math.inf:
            why = "blocks of two cannot go below 1" if least else "equal weights cannot cross 0"
            raise InputError(f"Expected r = mu_yx/mu_xx above {least}, got {self.r:g}: {why}.")

    @classmethod
    def from_data(cls, x: ArrayLike, y: ArrayLike, depth: float, block: int = 0) -> "ScalarChain":
        """The chain for examples ``x [n]`` and ``y [n]``."""
        x, y = np.asarray(x, float).ravel(), np.asarray(y, float).ravel()
        if not 0 < len(x) == len(y):
            raise InputError(f"Expected as many x as y, and some, got {len(x)} and {len(y)}.")
        return cls(depth, float(np.mean(y * x)), float(np.mean(x * x)), block)

    @property
    def r(self) -> float:
        """The total weight at the minimum."""
        return self.mu_yx / self.mu_xx

    @property
    def sharpness(self) -> float:
        """S, the top eigenvalue of the Hessian at the minimum."""
        by_block = (self.depth, 1, 4 * math.expm1(math.log(self.r) / self.depth))
        return self.mu_xx * self.r ** (2 - 2 / self.depth) * by_block[self.block]

    def learning_rate(self, tau: float = 1.0) -> float:
        """η = 1/(τS). Descent is monotonic for τ ≥ 1, and never settles for τ ≤ ½."""
        tau = number_between("tau", tau)
        return 1 / (tau * self.sharpness) if self.sharpness else math.inf

    def transfer(self, learning_rate: float, depth: float) -> float:
        """The learning rate at another depth that has the same τ as this one here."""
        self._finite_depth()
        tau = 1 / (number_between("learning_rate", learning_rate) * self.sharpness)
        return replace(self, depth=depth).learning_rate(tau)

    def exponent(self, depth: int) -> float:
        """The p for which η ∝ L^−p carries a learning rate between this depth and that one."""
        if whole_number("depth", depth) == self._finite_depth():
            raise InputError(f"An exponent needs two different depths, got {depth} twice.")
        return -math.log(self.transfer(1.0, depth)) / math.log(depth / self.depth)

    def time_to(self, alpha: float, alpha0: float, tau: float = 1.0) -> float:
        """How long gradient flow takes from ``alpha0`` to ``alpha``."""
        if number_between("alpha", alpha, 0, 1) < self._start(alpha0):
            raise InputError(f"α only rises, so it never goes from {alpha0:g} to {alpha:g}.")
        return number_between("tau", tau) * self._time(
            scipy.special.logit(alpha0), scipy.special.logit(alpha)
        )

    def alpha(self, t: ArrayLike, alpha0: float, tau: float = 1.0) -> np.ndarray | float:
        """α under gradient flow, with the shape of ``t``."""
        times, alpha0 = np.asarray(t, float) / number_between("tau", tau), self._start(alpha0)
        if not (times >= 0).all():
            raise InputError(f"Expected times of at least 0, got {t!r}.")
        if self.depth == math.inf and self.block != 2:
            beta = -times + 1 / alpha0 + math.log(1 / alpha0 - 1) - 1
            return 1 / (1 + scipy.special.wrightomega(beta))  # W₀(e^β), where e^β would overflow.
        start, end = scipy.special.logit(alpha0), 40.0  # There α is 1 to the last bit.
        whole = self._time(start, end)

        def at(time: float) -> float:
            return (
                end
                if time >= whole
                else scipy.optimize.brentq(lambda u: self._time(start, u) - time, start, end)
            )

        return scipy.special.expit(np.vectorize(at, otypes=[float])(times))

    def plateau_time(self, alpha0: float, tau: float = 1.0) -> float:
        """About the time to α = ½ from a small ``alpha0``; ``time_to`` has it exactly."""
        alpha0, power = self._start(alpha0), 1 - 2 / self.depth
        if self.block == 2 or self.depth == 1:  # These have no simpler form.
            return self.time_to(0.5, alpha0, tau)
        return number_between("tau", tau) * (alpha0**-power / power if power else -math.log(alpha0))

    def convergence_time(self, epsilon: float, tau: float = 1.0) -> float:
        """About the time from the plateau's end to within ε of 1: τ·ln(1/ε), at any depth."""
        return -number_between("tau", tau) * math.log(number_between("epsilon", epsilon, 0, 1))

    def equal_weights(self, total: float) -> np.ndarray:
        """The equal weights ``[L]`` that have this total weight."""
        depth = self._finite_depth()
        factor = number_between("total", total, int(self.block == 2)) ** (1 / depth)
        if self.block:
            factor = math.sqrt(depth) * (factor - 1) ** (1 / self.block)
        return np.full(depth, factor)

    def total_weight(self, weights: ArrayLike) -> np.ndarray:
        """``[..., L]`` → ``[...]``."""
        with np.errstate(over="ignore"):
            return self._factors(weights)[0].prod(-1)

    def loss(self, weights: ArrayLike) -> np.ndarray:
        """The loss above its minimum, ½·μxx·(total − r)²: ``[..., L]`` → ``[...]``."""
        with np.errstate(over="ignore"):
            return self.mu_xx * (self.total_weight(weights) - self.r) ** 2 / 2

    def descend(self, weights: ArrayLike, learning_rate: ArrayLike, steps: int) -> np.ndarray:
        """Gradient descent on all L weights, equal or not: ``[steps + 1, ..., L]``.

        ``weights [..., L]`` and ``learning_rate [...]`` broadcast. A run that diverges goes to
        ``inf`` and stays there.
        """
        rate = np.asarray(learning_rate, float)[..., None]
        path = [np.asarray(weights, float) + np.zeros_like(rate)]
        if not ((rate > 0).all() and np.isfinite(path[0] + rate).all()):
            raise InputError("Expected finite weights and a finite, positive learning rate.")
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(whole_number("steps", steps, 0, 10**7)):
                factors, slopes = self._factors(path[-1])
                residual = self.mu_xx * factors.prod(-1, keepdims=True) - self.mu_yx
                w = path[-1] - rate * residual * slopes * _product_of_others(factors)
                path.append(np.where(np.isfinite(w).all(-1, keepdims=True), w, np.inf))
        return np.stack(path)

    def conserved(self, weights: ArrayLike) -> np.ndarray:
        """What gradient flow keeps: each layer's balance less the first's, ``[..., L]``."""
        w, depth = self._weights(weights), self.depth
        if self.block == 2 and not w.all():
            raise InputError("For blocks of two the balance holds ln|w|, so no weight may be 0.")
        balance = (w + math.sqrt(depth) * (self.block == 1)) ** 2
        if self.block == 2:
            balance += 2 * depth * np.log(np.abs(w))
        return balance - balance[..., :1]

    def _time(self, start: float, end: float) -> float:
        """t/τ between two values of u = logit α, in which the integrand is smooth at any depth."""

        def slowness(u: float) -> float:
            log_alpha, log_r = scipy.special.log_expit(u), math.log(self.r)
            gate = (
                self._root_less_one(log_alpha + log_r) / self._root_less_one(log_r)
                if self.block == 2
                else 1
            )
            return math.exp((2 / self.depth - 1) * log_alpha) / gate

        # Blocks of two start ever more slowly towards α = 1/r.
        near_start = [start + step for step in np.geomspace(1e-8, 1, 9) if start + step < end]
        return scipy.integrate.quad(
            slowness, start, end, epsabs=0, epsrel=1e-10, limit=200, points=near_start or None
        )[0]

    def _root_less_one(self, log_x: float) -> float:
        """x^(1/L) − 1, or at infinite depth what that is proportional to."""
        return log_x if self.depth == math.inf else math.expm1(log_x / self.depth)

    def _start(self, alpha0: float) -> float:
        if self.block == 2:
            return number_between(
                "alpha0, since the total weight is above 1,", alpha0, 1 / self.r, 1
            )
        return number_between("alpha0", alpha0, 0, 1)

    def _factors(self, weights: ArrayLike) -> tuple[np.ndarray, np.ndarray | float]:
        """Each layer's factor, and its derivative."""
        w, root = self._weights(weights), math.sqrt(self.depth)
        if self.block == 2:
            return 1 + (w / root) ** 2, 2 * w / self.depth
        return (1 + w / root, 1 / root) if self.block else (w, 1.0)

    def _weights(self, weights: ArrayLike) -> np.ndarray:
        w = np.asarray(weights, float)
        if w.shape[-1:] != (self._finite_depth(),):
            raise InputError(f"Expected weights of shape [..., {self.depth}], got {list(w.shape)}.")
        return w

    def _finite_depth(self) -> int:
        if self.depth == math.inf:
            raise InputError("This needs a chain of finite depth.")
        return int(self.depth)


def _product_of_others(factors: np.ndarray) -> np.ndarray:
    """Without dividing, since a factor may be 0."""
    ones = np.ones_like(factors[..., :1])
    before = np.cumprod(np.concatenate([ones, factors[..., :-1]], -1), -1)
    after = np.cumprod(np.concatenate([ones, factors[..., :0:-1]], -1), -1)
    return before * after[..., ::-1]
