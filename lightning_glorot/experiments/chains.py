"""The figures of Zhang, Latham, Vankadara and Saxe (2026), from ``ScalarChain``."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lightning_glorot.experiments.plotting import panels, shades
from lightning_glorot.theory import ScalarChain

_NAMES = ("plain chain", "blocks of one", "blocks of two")
_DEPTHS = (2, 4, 8, 16, 32, 64)


def _chain(depth: int, block: int) -> ScalarChain:
    return ScalarChain(depth, mu_yx=2.0 if block else 1.0, block=block)


def landscape(block: int) -> Figure:
    """The loss along equal weights; for the plain chain, descent on it too."""
    figure, axes = panels(1, 1 if block else 3, squeeze=False)
    w = np.linspace((0, -1.5, -1.3)[block], 1.3, 400)
    for depth, colour in zip(_DEPTHS, shades(len(_DEPTHS)), strict=True):
        loss = _chain(depth, block).loss(np.outer(w, np.ones(depth)))
        axes[0, 0].plot(w, loss, color=colour, label=f"L = {depth}")
    axes[0, 0].set(
        xlabel="w", ylabel="loss", title=_NAMES[block], ylim=(0, 2.2 if block == 1 else 0.7)
    )
    axes[0, 0].legend(fontsize=8)
    chain = _chain(8, block)
    for axis, tau in zip(axes[0, 1:], (1.0, 0.5), strict=False):
        path = chain.descend(chain.equal_weights(0.1), chain.learning_rate(tau), 30)
        axis.plot(w, chain.loss(np.outer(w, np.ones(8))), "0.7")
        axis.plot(path[:, 0], chain.loss(path), "o-", markersize=4, linewidth=1)
        axis.set(
            xlabel="w", title=f"descent at τ = {tau:g}, L = 8", xlim=(0.7, 1.12), ylim=(-0.02, 0.5)
        )
    return figure


def rules() -> Figure:
    """Under the right rule, the valleys of all depths line up."""
    figure, axes = panels(3, 4, sharey=True)
    for block, row in enumerate(axes):
        power, simple = ((-1, "η·L"), (0, "η"), (1, "η/L"))[block]
        for r, pair in zip(
            (1.2, 2.0) if block == 2 else (0.5, 2.0), (row[:2], row[2:]), strict=True
        ):
            for depth, colour in zip(_DEPTHS, shades(len(_DEPTHS)), strict=True):
                chain = ScalarChain(depth, r, block=block)
                start = np.full(depth, 0.01) if block else chain.equal_weights(0.1)
                inverse_tau = np.geomspace(0.03, 4, 500)
                rates = inverse_tau * chain.learning_rate()
                loss = chain.loss(chain.descend(start, rates, 30)[-1]).clip(1e-12, 10)
                pair[0].loglog(rates / depth**power, loss, color=colour, label=f"L = {depth}")
                pair[1].loglog(inverse_tau, loss, color=colour)
            pair[0].set(xlabel=f"{simple} (ignores the data)", title=f"{_NAMES[block]}, r = {r:g}")
            pair[1].set(xlabel="η·S = 1/τ", title=f"{_NAMES[block]}, r = {r:g}")
        row[0].set_ylabel("loss after 30 steps")
    axes[0, 0].legend(fontsize=8)
    return figure


def stability() -> Figure:
    figure, axes = panels(1, 4, sharey=True)
    for axis, inverse_tau in zip(axes, (1, 1.5, 1.95, 2.05), strict=True):
        for depth, colour in zip(_DEPTHS[::2], shades(3), strict=True):
            chain = _chain(depth, 0)
            path = chain.descend(
                chain.equal_weights(0.01), chain.learning_rate(1 / inverse_tau), 120
            )
            axis.plot(chain.total_weight(path), color=colour, linewidth=1, label=f"L = {depth}")
        axis.set(xlabel="step", title=f"1/τ = {inverse_tau:g}")
    axes[0].set_ylabel("α")
    axes[0].legend()
    return figure


def time_course(block: int) -> Figure:
    """Real descent at 1/τ = 0.1, as dots, on the exact curves of gradient flow."""
    starts = (0.501, 0.51, 0.6) if block == 2 else (0.01, 0.03, 0.1)
    figure, axes = panels(1 if block else 2, 3, squeeze=False, sharey="row")
    for column, alpha0 in zip(axes.T, starts, strict=True):
        steps = np.linspace(0, 1.3 * _chain(64, block).time_to(0.99, alpha0, 10), 70).astype(int)
        for depth, colour in zip(_DEPTHS, shades(len(_DEPTHS)), strict=True):
            chain = _chain(depth, block)
            path = chain.descend(
                chain.equal_weights(alpha0 * chain.r), chain.learning_rate(10), steps[-1]
            )
            alphas = np.stack(
                [chain.total_weight(path[steps]) / chain.r, chain.alpha(steps, alpha0, 10)]
            )
            losses = (chain.r * (1 - alphas)) ** 2 / 2
            for axis, (found, exact) in zip(column, (losses, alphas), strict=False):
                axis.plot(steps, exact, color=colour, label=f"L = {depth}")
                axis.plot(steps, found, ".", color=colour, markersize=4)
        column[0].set_title(f"{_NAMES[block]}, α₀ = {alpha0:g}")
        column[-1].set_xlabel("step")
    for row, label in zip(axes, ("loss", "α"), strict=False):
        row[0].set_ylabel(label)
    axes[0, -1].legend(fontsize=8)
    return figure


FIGURES: dict[str, Callable[[], Figure]] = {
    "1_landscape_plain": partial(landscape, 0),
    "2_rules": rules,
    "3_stability": stability,
    "4_time_plain": partial(time_course, 0),
    "5_landscape_blocks_of_one": partial(landscape, 1),
    "6_time_blocks_of_one": partial(time_course, 1),
    "7_landscape_blocks_of_two": partial(landscape, 2),
    "8_time_blocks_of_two": partial(time_course, 2),
}
