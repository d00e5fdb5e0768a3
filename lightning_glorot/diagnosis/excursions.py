"""Notices when a column of the per-step record leaves its usual range, and when it comes back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from lightning_glorot.measure.record.rows import between

# The usual range comes from this many recent steps, and needs at least that many.
RECENT_STEPS, FEWEST_STEPS = 48, 16
# A slow rise is compared with the best stretch of this many steps.
LONG_STRETCH = 200
# A step outside the range adds 1 to an excursion's score, and a step inside takes 1 away.
FULL_SCORE, LASTING_SCORE, SUSPICIOUS_SCORE = 8, 6, 3
# What is still outside after this many steps has not recovered.
PATIENCE = 22
# Noise does not reach this many times as far as the limit of the range.
FAR_OUT = 3

# The loss must rise by this many times its noise, by this share of itself, and of its fall so far.
LOSS_NOISE, LOSS_SHARE, FALL_SHARE = 2.5, 0.25, 0.15
# The factors by which the others must leave their recent range.
GRADIENT_FACTOR, INPUT_FACTOR, LEARNING_RATE_FACTOR = 4, 2, 3
# A learning rate under this share of its recent value has ended the training.
ENDED_SHARE = 2e-3
# A scaler halves its scale once in a while, or a few times in a row after a hard batch.
SCALE_FACTOR = 2**7


class Signal(str, Enum):
    LOSS = "loss"
    GRADIENT = "gradient_norm"
    INPUTS = "input_size"
    LEARNING_RATE = "learning_rate"
    LOSS_SCALE = "loss_scale"
    MOVING_BLOCKS = "moving_blocks"
    NON_FINITE = "non_finite"

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Its value at each step, or NaN."""
        if self is Signal.MOVING_BLOCKS:
            changes = rows["block_weight_changes"]
            return np.where(np.isnan(changes).all(1), np.nan, (changes > 0).sum(1))
        if self is Signal.NON_FINITE:  # Under a loss scaler, gradients overflow now and then.
            is_unscaled = np.isnan(rows["loss_scale"])
            return 1.0 * (np.isinf(rows["loss"]) | np.isinf(rows["gradient_norm"]) & is_unscaled)
        column = rows[self].copy()
        column[np.isinf(column)] = np.nan
        if self is Signal.INPUTS:
            column[rows["input_is_integer"]] = np.nan
        return column

    def known(self, rows: np.ndarray) -> list[float]:
        values = self.of(rows)
        return values[~np.isnan(values)].tolist()


class Spread(NamedTuple):
    """The quantiles of some values."""

    lowest: float
    low: float
    median: float
    high: float
    highest: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        ordered, last = sorted(values), len(values) - 1
        low, median, high = round(0.1 * last), round(0.5 * last), round(0.9 * last)
        return cls(ordered[0], ordered[low], ordered[median], ordered[high], ordered[last])


class Landmarks(NamedTuple):
    """What the ranges need to know of the whole run."""

    first_loss: float
    peak_learning_rate: float


Range = tuple[float, float]


def _range_of_loss(recent: Spread, run: Landmarks) -> Range:
    noise, fall = recent.high - recent.median, run.first_loss - recent.median
    high = recent.median + max(
        LOSS_NOISE * noise, LOSS_SHARE * abs(recent.median), FALL_SHARE * fall
    )
    # With the wrong sign, a loss that was positive runs away downwards.
    return -recent.low / 2 if recent.lowest > 0 else -math.inf, high


USUAL_RANGE: dict[Signal, Callable[[Spread, Landmarks], Range]] = {
    Signal.LOSS: _range_of_loss,
    Signal.GRADIENT: lambda recent, _: (0, GRADIENT_FACTOR * recent.high or math.inf),
    Signal.INPUTS: lambda recent, _: (recent.low / INPUT_FACTOR, INPUT_FACTOR * recent.high),
    Signal.LEARNING_RATE: lambda recent, run: (
        ENDED_SHARE * recent.median,
        LEARNING_RATE_FACTOR * run.peak_learning_rate or math.inf,
    ),
    Signal.LOSS_SCALE: lambda recent, _: (recent.lowest / SCALE_FACTOR, math.inf),
    Signal.MOVING_BLOCKS: lambda recent, _: (recent.low, math.inf),
    Signal.NON_FINITE: lambda *_: (0, 0),
}


@dataclass
class Excursion:
    """A stretch of steps in which one signal was mostly outside its usual range.

    Attributes:
        start: The first step outside.
        onset: Where the rise that took it there began.
        usual: The median before that.
        extreme: The value that was furthest from it.
        end: The step at which it was back, if it is.
        is_judged: Whether a measurement has seen it after it had lasted.
    """

    signal: Signal
    start: int
    onset: int
    usual: float
    low: float
    high: float
    extreme: float
    score: int = 1
    end: int | None = None
    is_judged: bool = False

    def follow(self, step: int, value: float) -> None:
        is_outside = not self.low <= value <= self.high
        self.score = min(self.score + (1 if is_outside else -1), FULL_SCORE)
        self.extreme = max(self.extreme, value, key=lambda v: abs(v - self.usual))
        self.end = None if self.score else step

    @property
    def verdict_step(self) -> int:
        """A NaN needs no patience."""
        if self.signal is Signal.NON_FINITE:
            return self.start
        return max(self.onset + PATIENCE, self.start + PATIENCE // 2)

    @property
    def is_far_out(self) -> bool:
        limit = self.high if self.extreme > self.usual else self.low
        return abs(self.extreme - self.usual) > FAR_OUT * abs(limit - self.usual)

    def has_lasted(self, step: int) -> bool:
        is_strong = self.score >= LASTING_SCORE or self.signal is Signal.NON_FINITE
        return self.end is None and is_strong and step >= self.verdict_step


def start_of_rise(rows: np.ndarray, signal: Signal, step: int, factor: float = 1) -> int:
    """Going back from a step: since when the signal has mostly been above its calmest stretch."""
    earlier = between(rows, step - LONG_STRETCH, step)
    earlier = earlier[~np.isnan(signal.of(earlier))]
    values, size = signal.of(earlier), min(2 * FEWEST_STEPS, len(earlier))
    if size < FEWEST_STEPS:
        return step
    stretches = np.lib.stride_tricks.sliding_window_view(values, size)
    calmest = int(np.median(stretches, 1).argmin())
    is_above = values[calmest:] > factor * Spread.of(stretches[calmest].tolist()).high
    votes = np.where(is_above, 1, -1)[::-1].cumsum()
    return int(earlier["step"][-1 - votes.argmax()]) if votes.max() > 0 else step
