"""Short trials find the best learning rate for their length, which is then scaled to the run's."""

import math
from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple, Protocol

import numpy as np

from lightning_glorot.tuning.result import LearningRateSearch, Trial
from lightning_glorot.tuning.schedule import Schedule

LEAST_BUDGET = 40
# The ramp multiplies the learning rate at each update, until the loss has risen by this share.
RAMP, RISEN = [1e-7 * 5**power for power in range(15)], 0.5
# The first trial is this far below the ramp's best, and later ones are this far from each other.
BELOW_THE_RAMP, SPACING, TRIALS = 3, 3, 5
# A difference between two trials is real if it is this many standard errors.
SIGNIFICANT = 2
# These are shares of the best trial's fall in the loss: a near tie, and still good.
NEAR_TIE, GOOD = 0.08, 0.2
# The best learning rate falls as a power of the run's length. The power is larger if lower rates
# made little progress in the trials, and if the schedule ends high, so that noise sets the end.
POWER, POWER_IF_HURRIED, POWER_IF_ENDING_HIGH = 0.1, 0.3, 0.1
HURRIED_AT = 4  # This is by what factor "lower" is.
FEWEST_TELLING_STEPS = 15


class Runner(Protocol):
    schedule: Schedule

    def ramp(self, rates: list[float], has_risen: Callable[[list[float]], bool]) -> list[float]: ...
    def run(self, lr: float, steps: int) -> list[float]: ...


class _Scores(NamedTuple):
    """The losses of the same batches, before training and after each trial."""

    before: list[float]
    after: dict[float, list[float]]

    def loss(self, lr: float) -> float:
        return _mean(self.after[lr])

    @property
    def best(self) -> float:
        return min(sorted(self.after), key=self.loss)

    @property
    def fall(self) -> float:
        return _mean(self.before) - self.loss(self.best)

    def error(self, other: list[float]) -> float:
        """The standard error of the difference between the best trial and these losses."""
        gaps = [b - a for a, b in zip(self.after[self.best], other, strict=True)]
        gaps = [gap for gap in gaps if math.isfinite(gap)]
        return stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else 0

    def is_worse(self, lr: float) -> bool:
        margin = max(SIGNIFICANT * self.error(self.after[lr]), NEAR_TIE * self.fall)
        return not self.loss(lr) - self.loss(self.best) <= margin


def default_budget(max_steps: int) -> int:
    return min(max(max_steps // 10, 200), 2000)


def search(runner: Runner, max_steps: int, budget: int) -> LearningRateSearch:
    losses = runner.ramp(RAMP, lambda so_far: so_far[-1] > so_far[0] + RISEN * abs(so_far[0]))
    # A loss is known before its update, so the lowest shows the rate of the update before.
    lr: float | None = RAMP[max(int(np.fmin(losses, math.inf).argmin()) - 1, 0)] / BELOW_THE_RAMP
    steps = min((budget - len(losses)) // TRIALS, max_steps)
    scores = _Scores(runner.run(0, steps), {})
    while lr and len(scores.after) < TRIALS:
        scores.after[lr] = runner.run(lr, steps)
        lr = _next_rate(scores)
    return _conclude(scores, runner.schedule, steps, max_steps, len(losses))


def _next_rate(scores: _Scores) -> float:
    """Bracket the best rate, and then halve the gap to its better neighbour."""
    rates = sorted(scores.after)
    index = rates.index(best := scores.best)
    if index == 0:
        return best / (SPACING if scores.fall > 0 or len(rates) == 1 else SPACING**2)
    if not scores.is_worse(rates[-1]):
        return rates[-1] * SPACING
    return math.sqrt(best * min(rates[index - 1], rates[index + 1], key=scores.loss))


def _conclude(
    scores: _Scores, schedule: Schedule, steps: int, max_steps: int, ramp_steps: int
) -> LearningRateSearch:
    rates, start = sorted(scores.after), _mean(scores.before)
    trials = tuple(Trial(lr, steps, scores.loss(lr)) for lr in rates)
    scale = max(scores.fall, SIGNIFICANT * scores.error(scores.before)) or 1
    # On a fine grid: how far each rate is behind the best, as a share of the best one's fall.
    behind = np.nan_to_num([(t.loss - scores.loss(scores.best)) / scale for t in trials], nan=2)
    grid = np.linspace(math.log(rates[0]), math.log(rates[-1]), 200)
    curve = np.interp(grid, np.log(rates), behind.clip(max=2))
    centre = float(np.average(grid, weights=np.exp(-curve / NEAR_TIE)))

    hurry = min(float(np.interp(centre - math.log(HURRIED_AT), grid, curve)), 1)
    power = POWER + POWER_IF_HURRIED * hurry + POWER_IF_ENDING_HIGH * schedule.final_share
    if schedule.starts_with_large_steps:  # Those limit the rate, however long the run is.
        power = 0
    factor, good = (steps / max_steps) ** power, np.exp(grid[curve <= curve.min() + GOOD])
    lr = rounded(math.exp(centre) * factor)
    return LearningRateSearch(
        lr=lr,
        low=min(rounded(good[0] * factor), rounded(lr / 2)),
        high=max(rounded(good[-1] * factor), lr),
        trials=trials,
        doubt=_doubt(scores, steps),
        updates=ramp_steps + steps * len(trials),
        max_steps=max_steps,
        first_loss=start,
        best_in_trials=math.exp(centre),
    )


def _doubt(scores: _Scores, steps: int) -> str | None:
    rates = sorted(scores.after)
    if steps < FEWEST_TELLING_STEPS:
        return f"the trials had only {steps} updates each"
    if not scores.fall > SIGNIFICANT * scores.error(scores.before):
        return "no trial lowered the loss by more than its noise"
    if scores.best == rates[0] or not scores.is_worse(rates[-1]):
        return "the trials did not reach both sides of the best learning rate"
    return None


def rounded(lr: float) -> float:
    """To 1, 2 or 5 times a power of ten, which is as exact as the search is."""
    power = math.floor(math.log10(lr))
    near = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return min(near, key=lambda value: abs(math.log(value / lr)))


def _mean(losses: list[float]) -> float:
    """A batch that the step skips has no loss."""
    return fmean([loss for loss in losses if not math.isnan(loss)] or [math.inf])
