"""The record of a run's latest steps, and the excursions in it."""

import base64
import io
import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import filterfalse
from statistics import median
from typing import Any

import numpy as np

from lightning_glorot.diagnosis.excursions import (
    FEWEST_STEPS,
    LONG_STRETCH,
    RECENT_STEPS,
    SUSPICIOUS_SCORE,
    USUAL_RANGE,
    Excursion,
    Landmarks,
    Signal,
    Spread,
    start_of_rise,
)
from lightning_glorot.measure.record.rows import between, joined, unknown_rows

STEPS_KEPT = 1024  # This covers the longest gap between two measurements of the default schedule.
STEPS_SAVED = 256
# After this many steps, a new level is the usual one, so that the next change shows too.
SETTLED_AFTER = 100
FIRST_LOSSES, EXCURSIONS_KEPT = 5, 32
# A spike is this many times as far above the median as all but a tenth of the steps before it,
# and this many times as far as all of them but one.
SPIKE_OVER_NOISE, SPIKE_OVER_EXTREMES = 8, 2
# It also reaches these shares of the first loss, and of the highest usual gradient norm.
SPIKE_SHARE = {Signal.LOSS: 0.5, Signal.GRADIENT: 4}
# Excursions that begin within this many steps of each other belong to one event.
NEARBY = 50
# These change by themselves in many healthy runs, and any harm that they do shows in the loss.
_OFTEN_HARMLESS = (Signal.GRADIENT, Signal.INPUTS)
_SIGNALS = tuple(Signal)
_RISING = (Signal.LOSS, Signal.GRADIENT)


@dataclass
class Timeline:
    """
    Attributes:
        blocks: The names of the blocks that the rows have columns for.
        excursions: Those that are going on, and the latest that have lasted.
        spikes: How many short, large excursions of the loss or the gradient have ended.
        largest_spike: The one that was furthest out.
        peak_gradient_norm: The highest median of any recent stretch.
        lowest_loss_limit: The top of the loss's usual range in the run's best stretch.
        judged: For each signal, how many of its excursions have lasted.
    """

    rows: np.ndarray = field(default_factory=lambda: unknown_rows(0))
    blocks: list[str] = field(default_factory=list)
    excursions: list[Excursion] = field(default_factory=list)
    spikes: int = 0
    largest_spike: Excursion | None = None
    was_spike_measured: bool = False
    first_loss: float | None = None
    peak_learning_rate: float = 0.0
    peak_gradient_norm: float = 0.0
    lowest_loss_limit: float = math.inf
    judged: dict[str, int] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return int(self.rows["step"][-1]) if len(self.rows) else -1

    def add(self, new: np.ndarray) -> None:
        """Append rows, and follow each signal through them."""
        if not len(new):
            return
        if new["step"][0] <= self.step:  # The loop has gone back.
            self.rows = between(self.rows, 0, new["step"][0])
            self.excursions = [e for e in self.excursions if e.start < new["step"][0]]
        recent = self.rows[-RECENT_STEPS:]
        self.rows = joined(self.rows[len(new) - STEPS_KEPT :], new)
        if self.first_loss is None and len(losses := Signal.LOSS.known(self.rows)) >= FIRST_LOSSES:
            self.first_loss = median(losses[:FIRST_LOSSES])
        both, steps, landmarks = joined(recent, new), new["step"].tolist(), self._landmarks()
        for signal in _SIGNALS:
            values = signal.of(both).tolist()
            past = list(filterfalse(math.isnan, values[: len(recent)]))
            self._follow(signal, past, recent, steps, values[len(recent) :], landmarks)
        self.peak_learning_rate = max([self.peak_learning_rate, *Signal.LEARNING_RATE.known(new)])
        if self.step // RECENT_STEPS > (self.step - len(new)) // RECENT_STEPS:
            self._note_best_stretch()
        kept = [e for e in self.excursions if e.end is None or e.is_judged]
        self.excursions = kept[-EXCURSIONS_KEPT:]

    def current(self, signal: Signal) -> Excursion | None:
        """The signal's excursion that is going on, and has not yet become the usual."""
        latest = next((e for e in reversed(self.excursions) if e.signal is signal), None)
        if latest is None or latest.end is not None:
            return None
        is_usual = self.step >= latest.start + SETTLED_AFTER and signal is not Signal.NON_FINITE
        return None if is_usual else latest

    def all_current(self) -> list[Excursion]:
        return list(filter(None, map(self.current, _SIGNALS))) if self.excursions else []

    def next_verdict(self) -> int | None:
        """The step at which an excursion that looks serious should be measured."""
        steps = [
            e.verdict_step
            for e in self.all_current()
            if not e.is_judged and self._deserves_measurement(e)
            if e.has_lasted(self.step)
            or (self.step < e.verdict_step and e.score >= SUSPICIOUS_SCORE)
        ]
        is_first_spike = self.spikes > 0 and not self.was_spike_measured
        return self.step if is_first_spike else min(steps, default=None)

    def note_measurement(self) -> None:
        self.was_spike_measured = self.spikes > 0
        for excursion in self.all_current():
            if excursion.has_lasted(self.step) and not excursion.is_judged:
                excursion.is_judged = True
                self.judged[excursion.signal.value] = self.judged.get(excursion.signal.value, 0) + 1

    def is_in_new_spike(self) -> bool:
        """Whether the latest step may be one bad batch, which says little about the run."""
        found = filter(None, map(self.current, (Signal.LOSS, Signal.INPUTS)))
        return any(e.score == self.step - e.start + 1 < SUSPICIOUS_SCORE for e in found)

    def is_still_off(self, onset: int) -> bool:
        """Whether something that began to move at about this step has not come back."""
        return any(
            e.end is None and e.onset - NEARBY < onset < e.start + NEARBY
            for e in self.excursions
            if e.signal is not Signal.GRADIENT
        )

    def state_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON. The latest rows are a NumPy file in Base64."""
        np.save(file := io.BytesIO(), self.rows[-STEPS_SAVED:])
        return {f.name: getattr(self, f.name) for f in fields(self)} | {
            "rows": base64.b64encode(file.getvalue()).decode(),
            "excursions": list(map(_to_dict, self.excursions)),
            "largest_spike": self.largest_spike and _to_dict(self.largest_spike),
            "judged": dict(self.judged),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Timeline":
        rebuilt = {
            "rows": np.load(io.BytesIO(base64.b64decode(state["rows"])), allow_pickle=False),
            "excursions": list(map(_from_dict, state["excursions"])),
            "largest_spike": state["largest_spike"] and _from_dict(state["largest_spike"]),
            "judged": dict(state["judged"]),
        }
        return cls(**state | rebuilt)

    def _follow(
        self,
        signal: Signal,
        past: list[float],
        recent: np.ndarray,
        steps: list[int],
        values: list[float],
        landmarks: Landmarks,
    ) -> None:
        """``past`` has the signal's known values in the ``recent`` rows, and the rest is new."""
        past = [0.0] * FEWEST_STEPS if signal is Signal.NON_FINITE else past
        if len(past) < FEWEST_STEPS:
            return
        spread, excursion = Spread.of(past), None
        if signal is Signal.GRADIENT:
            self.peak_gradient_norm = max(self.peak_gradient_norm, spread.median)
        for earlier in self.excursions:
            if earlier.signal is not signal or earlier.end is not None:
                continue
            if steps[0] <= earlier.start + SETTLED_AFTER or signal is Signal.NON_FINITE:
                excursion = earlier
            elif earlier.low <= spread.median <= earlier.high:
                earlier.end = self.step
            elif signal is Signal.LOSS and recent["step"][0] < earlier.start + LONG_STRETCH:
                self.lowest_loss_limit = math.inf
        low, high = USUAL_RANGE[signal](spread, landmarks)
        high = min(high, self.lowest_loss_limit) if signal is Signal.LOSS else high
        for step, value in zip(steps, values, strict=True):
            if math.isnan(value):
                continue
            if excursion:
                excursion.follow(step, value)
                if excursion.end is not None:
                    self._count_if_spike(excursion)
                    excursion = None
            elif not low <= value <= high:
                excursion = Excursion(signal, step, step, spread.median, low, high, value)
                self.excursions.append(excursion)
        if excursion and signal in _RISING and excursion.onset == excursion.start:
            excursion.onset = start_of_rise(self.rows, signal, excursion.start)

    def _landmarks(self) -> Landmarks:
        return Landmarks(self.first_loss or 0, self.peak_learning_rate)

    def _note_best_stretch(self) -> None:
        losses = Signal.LOSS.known(self.rows[-LONG_STRETCH:])
        if len(losses) == LONG_STRETCH and not self.current(Signal.LOSS):
            _, limit = USUAL_RANGE[Signal.LOSS](Spread.of(losses), self._landmarks())
            self.lowest_loss_limit = min(self.lowest_loss_limit, limit)

    def _count_if_spike(self, ended: Excursion) -> None:
        if ended.signal not in _RISING or ended.is_judged:
            return
        before = ended.signal.known(between(self.rows, 0, ended.start))
        if len(before) < FEWEST_STEPS:
            return
        noise = Spread.of(before[-LONG_STRETCH:]).high - ended.usual
        second = sorted(before[FEWEST_STEPS // 2 :][-STEPS_SAVED:])[-2] - ended.usual
        # Once a run has converged, the least hiccup is far beyond its noise.
        scale = self.first_loss if ended.signal is Signal.LOSS else self.peak_gradient_norm
        least = max(SPIKE_OVER_NOISE * noise, SPIKE_OVER_EXTREMES * second)
        if (largest := self.largest_spike) and largest.signal is ended.signal:
            least = min(least, (largest.extreme - largest.usual) / 2)  # Spikes hide one another.
        if ended.extreme < max(ended.usual + least, SPIKE_SHARE[ended.signal] * abs(scale or 0)):
            return
        # A bad batch throws both up, and the loss is followed first.
        is_known = ended.signal is Signal.GRADIENT and any(
            e.signal is Signal.LOSS and e.start <= self.step and (e.end or self.step) > ended.start
            for e in self.excursions
        )
        if not is_known:
            self.spikes += 1
            self.largest_spike = max(filter(None, [self.largest_spike, ended]), key=_height)

    def _deserves_measurement(self, excursion: Excursion) -> bool:
        """Of the kinds that are often harmless, the first, second, fourth and so on do."""
        earlier = self.judged.get(excursion.signal.value, 0)
        return excursion.signal not in _OFTEN_HARMLESS or (earlier + 1).bit_count() == 1


def _height(spike: Excursion) -> tuple[bool, float]:
    return spike.signal is Signal.LOSS, (spike.extreme - spike.usual) / (abs(spike.usual) or 1)


def _to_dict(excursion: Excursion) -> dict[str, Any]:
    return asdict(excursion) | {"signal": excursion.signal.value}


def _from_dict(stored: dict[str, Any]) -> Excursion:
    return replace(Excursion(**stored), signal=Signal(stored["signal"]))
