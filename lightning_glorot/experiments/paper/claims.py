"""The paper's claims, each with a test of it on the saved results."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean, variance
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_glorot.experiments.paper.figures import surfaces
from lightning_glorot.experiments.paper.protocol import ESCAPE, FINITE, FIXED, ROWS, SIDE, published
from lightning_glorot.experiments.paper.saved import Saved

_TANH = "Shapeset/Tanh", "Shapeset/Tanh N"
_SOFTSIGN = "Shapeset/Softsign", "Shapeset/Softsign N"
_SIGMOID, _RATES = "Shapeset/Sigmoid", ("hessian", "variance")
_ROWS_BUT_SIGMOID = [row for row in ROWS if row != "Sigmoid"]
_NEAR_CHANCE = 80  # On Shapeset, always guessing the most frequent class errs 83.3%.


class Outcome(NamedTuple):
    """Whether each part of a claim holds, and the figures that decide it."""

    parts: Sequence[bool]
    text: str


class _NotRun(Exception):
    pass


class _Results:
    """Like ``Saved``, but a trial without a result ends the claim that asks for it."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def errors(self, trial: str) -> list[float]:
        if not (found := self._saved.errors(trial)):
            raise _NotRun
        return found

    def error(self, trial: str) -> float:
        return fmean(self.errors(trial))

    def recorded(self, trial: str, key: str) -> Any:
        if not (self.errors(trial) and (found := self._saved.recorded(trial, key))):
            raise _NotRun
        return found

    def over_time(self, trial: str, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps, and the values ``[steps, layers]``."""
        rows = self.recorded(trial, "layers")
        return np.array([r["step"] for r in rows]), np.array([r[field] for r in rows], float)

    def at_end(self, trial: str, field: str) -> np.ndarray:
        return self.over_time(trial, field)[1][-1]

    def gain(self, before: str, after: str) -> "_Gain":
        """In the side table, how much lower the second error is."""
        a, b = self.errors(f"{SIDE}/{before}"), self.errors(f"{SIDE}/{after}")
        squared_error = sum(variance(seeds) / len(seeds) for seeds in (a, b) if len(seeds) > 1)
        return _Gain(fmean(a) - fmean(b), math.sqrt(squared_error))


class _Gain(NamedTuple):
    points: float
    standard_error: float

    @property
    def is_clear(self) -> bool:
        return self.points > 2 * self.standard_error

    def __str__(self) -> str:
        return f"{self.points:.1f} ± {self.standard_error:.1f}"


def verdicts(saved: Saved) -> Iterator[tuple[str, str, str]]:
    """Each claim, its verdict, and our result."""
    for claim, test in _CLAIMS.items():
        try:
            parts, text = test(_Results(saved))
        except _NotRun:
            yield claim, "Not run", ""
            continue
        partly = "In part" if any(parts) else "**Not reproduced**"
        yield claim, "Reproduced" if all(parts) else partly, re.sub(r"-(?=\d)", "−", text)


def _listed(values: Iterable[Any], form: str = "") -> str:
    *others, last = (format(value, form) for value in values)
    return f"{', '.join(others)} and {last}" if others else last


def _initialization_gains(results: _Results, *pairs: tuple[str, str]) -> list[float]:
    return [results.error(standard) - results.error(normalized) for standard, normalized in pairs]


def _tanh_gains(results: _Results) -> Outcome:
    (gain,) = _initialization_gains(results, _TANH)
    return Outcome([gain > 5], f"By {gain:.1f} points")


def _softsign_gains_little(results: _Results) -> Outcome:
    softsign, tanh = _initialization_gains(results, _SOFTSIGN, _TANH)
    text = f"N gains it {softsign:.1f} points, against {tanh:.1f} for tanh"
    return Outcome([softsign < tanh / 3], text)


def _top_layer_drops(results: _Results) -> Outcome:
    steps, means = results.over_time(_SIGMOID, "activation_mean")
    return Outcome(
        [means[1, -1] < 0.05, means[-1, :-1].min() >= 0.49],
        f"At depth 5 its mean is {means[1, -1]:.3f} after {steps[1]:,} updates. The others end at "
        f"{_listed(means[-1, :-1], '.2f')}",
    )


def _escapes(results: _Results) -> Outcome:
    """It learns, it starts within a factor of 2 of the paper's time, and its top layer leaves 0."""
    steps, means = results.over_time(ESCAPE, "activation_mean")
    top, errors = means[:, -1], results.recorded(ESCAPE, "test_error")
    first = next((step for step, error in errors if 100 * error < _NEAR_CHANCE), 0)
    when = f"first under {_NEAR_CHANCE}% at {first:,} updates" if first else "always near chance"
    return Outcome(
        [first > 0, 1_000_000 <= first <= 4_000_000, top[-1] >= 0.05],
        f"The test error is {when}, and {results.error(ESCAPE):.1f}% after {steps[-1]:,}. The top "
        f"layer's mean falls to {top.min():.3f}, and ends at {top[-1]:.3f}",
    )


def _stays_at_chance(results: _Results) -> Outcome:
    error = results.error(_SIGMOID)
    return Outcome([error > _NEAR_CHANCE], f"It errs {error:.1f}%, and chance level is 83.3%")


def _saturates_in_turn(results: _Results) -> Outcome:
    steps, tops = results.over_time(_TANH[0], "activation_p98")
    passed = [steps[top > 0.99].min(initial=steps[-1] + 1) for top in tops.T]
    shown = (f"{step:,}" if step <= steps[-1] else "never" for step in passed)
    return Outcome(
        [passed == sorted(passed) and passed[0] < passed[1] <= steps[-1]],
        f"The update at which the 98th percentile passes 0.99: {'; '.join(shown)}",
    )


def _saturates_less(results: _Results) -> Outcome:
    standard, normalized = (results.at_end(trial, "saturation") for trial in _TANH)
    return Outcome(
        [normalized.mean() < standard.mean()],
        f"At the end, {_listed(normalized, '.0%')} of the values are past ±0.95 under N, against "
        f"{_listed(standard, '.0%')}",
    )


def _softsign_moves_together(results: _Results) -> Outcome:
    tanh, softsign = (results.at_end(pair[0], "activation_p98") for pair in (_TANH, _SOFTSIGN))
    return Outcome(
        [np.ptp(softsign) < np.ptp(tanh), softsign.max() < tanh.max()],
        f"Their 98th percentiles end between {softsign.min():.2f} and {softsign.max():.2f}, and "
        f"those of tanh between {tanh.min():.2f} and {tanh.max():.2f}",
    )


def _shares_by_size(results: _Results, trial: str) -> np.ndarray:
    """``[layers, 10]``: the shares of the last activations in each tenth of the range of |z|."""

    def of_layer(counts: list[int], low: float, high: float, **others: Any) -> np.ndarray:
        edges, below = np.linspace(low, high, len(counts) + 1), np.cumsum([0, *counts])
        shares = np.diff(np.interp(np.linspace(-1, 1, 21), edges, below)) / below[-1]
        return shares[10:] + shares[9::-1]

    return np.array([of_layer(**layer) for layer in results.recorded(trial, "end")])


def _tanh_piles_up(results: _Results) -> Outcome:
    shares = _shares_by_size(results, _TANH[0])
    near_zero, between, near_ends = shares[:2, [0, 6, 9]].T
    return Outcome(
        [(near_ends > 2 * between).all(), (near_zero > 2 * between).all()],
        f"In the first two layers, {_listed(near_ends, '.0%')} of the values are past ±0.9, "
        f"{_listed(near_zero, '.0%')} within ±0.1, and {_listed(between, '.0%')} from ±0.6 to ±0.7",
    )


def _softsign_piles_up(results: _Results) -> Outcome:
    peaks = (_shares_by_size(results, _SOFTSIGN[0]).argmax(1) + 0.5) / 10
    return Outcome([*(peaks > 0.5)], f"The layers peak at sizes of about {_listed(peaks, '.2f')}")


def _has_plateaus(results: _Results) -> Outcome:
    def flat_share(surface: torch.Tensor) -> float:
        slope = torch.hypot(*torch.gradient(surface))
        return (slope < 0.01 * (surface.max() - surface.min())).float().mean().item()

    flat = {name: flat_share(surface) for name, surface in surfaces()[1].items()}
    return Outcome(
        [flat["quadratic"] > flat["cross_entropy"]],
        f"{flat['quadratic']:.0%} of its surface is flat, against {flat['cross_entropy']:.0%}. "
        "Flat means that a step of the grid moves the cost by under 1% of its range",
    )


def _spread_at_start(results: _Results, family: str, narrows: bool) -> Outcome:
    stds = ([h["std"] for h in results.recorded(trial, "start")[family]] for trial in _TANH)
    standard, normalized = (max(layers) / min(layers) for layers in stds)
    return Outcome(
        [standard > 4 if narrows else standard < 2, normalized < 2],
        f"The largest std is {standard:.2f} times the least, and {normalized:.2f} times under N",
    )


def _gradients_drift(results: _Results) -> Outcome:
    stds = (results.at_end(trial, "weight_gradient_std") for trial in _TANH)
    standard, normalized = (layers[0] / layers[-1] for layers in stds)
    text = f"At the end the first is {standard:.1f} times the last, against {normalized:.1f} times"
    return Outcome([standard > 2, normalized < 2], text)


def _singular_values(results: _Results) -> Outcome:
    standard, normalized = (fmean(results.recorded(t, "singular_values")[1:]) for t in _TANH)
    return Outcome(
        [abs(standard - 0.5) < 0.1, abs(normalized - 0.8) < 0.1],
        f"{standard:.2f} and {normalized:.2f}, over layers 2 to 5",
    )


def _column(
    data: str, limit: float, rows: Sequence[str] = _ROWS_BUT_SIGMOID
) -> Callable[[_Results], Outcome]:
    """``limit`` is how many points above the paper's errors ours may be."""

    def test(results: _Results) -> Outcome:
        gaps = [results.error(f"{data}/{row}") - published(data, row) for row in rows]
        text = f"Ours less the paper's: {_listed(gaps, '+.2f')} points. We allow {limit:+g}"
        return Outcome([gap <= limit for gap in gaps], text)

    return test


def _auto_beats_the_paper(results: _Results) -> Outcome:
    sets = "Shapeset", "MNIST", "CIFAR-10"
    gaps = [results.error(f"{data}/{FIXED}") - published(data, "Sigmoid") for data in sets]
    text = f"Ours less the paper's, in the table's order: {_listed(gaps, '+.2f')} points"
    return Outcome([gap < 0 for gap in gaps], text)


def _near_pretraining(results: _Results) -> Outcome:
    gain = results.gain("Tanh N, depth 5", "Tanh, pre-trained")
    return Outcome([gain.points < 5], f"Pre-training, which starts from N, gains {gain} points")


def _beats_the_svm(results: _Results) -> Outcome:
    network, svm = (results.error(f"{FINITE}/{name}") for name in ("Tanh N", "SVM"))
    text = f"{network:.2f}% against {svm:.2f}%. The paper has 50.47% against 59.47%"
    return Outcome([network < svm], text)


def _rates_help(results: _Results) -> Outcome:
    gains = [results.gain("Tanh, depth 5", f"Tanh, {name}") for name in _RATES]
    behind = [results.gain(f"Tanh, {name}", "Tanh N, depth 5") for name in _RATES]
    return Outcome(
        [gain.is_clear for gain in (*gains, *behind)],
        f"They gain it {_listed(map(str, gains))} points, and N gains "
        f"{_listed(map(str, behind))} more",
    )


def _rates_add(results: _Results) -> Outcome:
    gains = [results.gain("Tanh N, depth 5", f"Tanh N, {name}") for name in _RATES]
    return Outcome([g.is_clear for g in gains], f"They gain it {_listed(map(str, gains))} points")


def _widths_gain_alike(results: _Results) -> Outcome:
    names = "growing", "shrinking", "depth 5"
    *gains, even = (results.gain(f"Tanh, {name}", f"Tanh N, {name}") for name in names)
    return Outcome(
        [gain.is_clear and even.points / 2 < gain.points < 2 * even.points for gain in gains],
        f"N gains {_listed(map(str, gains))} points, against {even} at even widths",
    )


def _deepest_is_best(results: _Results) -> Outcome:
    def lead(row: str) -> tuple[int, _Gain]:
        rival = min(range(1, 5), key=lambda n: results.error(f"{SIDE}/{row}, depth {n}"))
        return rival, results.gain(f"{row}, depth {rival}", f"{row}, depth 5")

    (rival, standard), (rival_under_n, normalized) = lead("Tanh"), lead("Tanh N")
    return Outcome(
        [standard.is_clear, normalized.is_clear],
        f"Against the best other depth it gains {standard} points (depth {rival}), and "
        f"{normalized} under N (depth {rival_under_n})",
    )


_CLAIMS: dict[str, Callable[[_Results], Outcome]] = {
    "Table 1: on Shapeset, tanh N is far ahead of tanh": _tanh_gains,
    "Table 1: softsign hardly depends on the initialization": _softsign_gains_little,
    "Table 1: the five-layer sigmoid stays at chance on Shapeset": _stays_at_chance,
    "Table 1: the errors of softsign and tanh on MNIST": _column("MNIST", 0.5),
    "The same on CIFAR-10": _column("CIFAR-10", 2),
    "The same on Small-ImageNet": _column("Small-ImageNet", 2),
    "Table 1: the sigmoid's error on MNIST": _column("MNIST", 1.5, ["Sigmoid"]),
    "Its error on CIFAR-10": _column("CIFAR-10", 2, ["Sigmoid"]),
    'Our own claim: `init="auto"` beats the sigmoid\'s row': _auto_beats_the_paper,
    "Figure 2: the top sigmoid layer drops to 0, and the others stay above ½": _top_layer_drops,
    "Figure 2: at depth 4 it escapes, after 2 million updates": _escapes,
    "Figure 3: standard tanh saturates layer by layer, from the first": _saturates_in_turn,
    "Figure 3: softsign's layers move together, and saturate less": _softsign_moves_together,
    "Figure 4: tanh piles up at ±1 and 0": _tanh_piles_up,
    "Figure 4: softsign piles up at its knees, ±0.6 to ±0.8": _softsign_piles_up,
    "Figure 5: the quadratic cost has more plateaus": _has_plateaus,
    "Figure 6: activations narrow upward, but not under N": partial(
        _spread_at_start, family="activations", narrows=True
    ),
    "Figure 7: back-propagated gradients narrow downward, but not under N": partial(
        _spread_at_start, family="backprop_gradients", narrows=True
    ),
    "Figure 8: weight gradients are level under both": partial(
        _spread_at_start, family="weight_gradients", narrows=False
    ),
    "Figure 9: they drift apart, the lower ones larger, but not under N": _gradients_drift,
    "Figure 10: tanh saturates less under N": _saturates_less,
    "A layer's Jacobian has a mean singular value of 0.5, and of 0.8 under N": _singular_values,
    "Figure 11: tanh N comes near a pre-trained network": _near_pretraining,
    "Tanh N beats an RBF SVM on finite Shapeset": _beats_the_svm,
    "Learning rates for each parameter help standard tanh, but less than N does": _rates_help,
    "They add to N": _rates_add,
    "Widths that grow or shrink give the same gains": _widths_gain_alike,
    "The best depth is 5": _deepest_is_best,
}
