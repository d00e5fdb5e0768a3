"""Pictures of signal propagation and dynamical isometry."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

import lightning_glorot.theory as theory
from lightning_glorot.experiments.plotting import panels, shades
from lightning_glorot.theory import MeanField
from lightning_glorot.theory.finite_width import simulate_relu_moments

_DEPTH = 64


def magnitude(activation: str, critical: float) -> Figure:
    figure, axis = panels(1, 1)
    for scale in (0.5, 1.0, 1.5):
        field = MeanField(activation, scale * critical)
        axis.semilogy(field.moments(1.0, _DEPTH), label=f"σw² = {scale * critical:g}")
    axis.set(xlabel="layer", ylabel="q", title=f"{activation}: the size of one input")
    axis.legend()
    return figure


def correlation(activation: str, bias_variance: float) -> Figure:
    field = theory.critical_point(activation, bias_variance)
    figure, axes = panels(1, 2, sharey=True)
    for axis, width in zip(axes, (32, 256), strict=True):
        runs = theory.simulate_correlations(field, 0.5, width, _DEPTH, networks=1024)
        band = np.percentile(runs, [10, 90], axis=0)
        axis.fill_between(range(_DEPTH + 1), *band, alpha=0.25, label="10–90% of networks")
        axis.plot(runs.mean(0), label="their mean")
        axis.plot(field.correlations(0.5, _DEPTH), "k--", label="infinite width")
        axis.set(xlabel="layer", title=f"critical {activation}, width {width}")
    axes[0].set_ylabel("correlation of two inputs")
    axes[1].legend()
    return figure


def _linear_and_relu(depth: int) -> dict[str, tuple[str, MeanField | None]]:
    return {
        "Gaussian, linear": ("gaussian", None),
        "orthogonal, linear": ("orthogonal", None),
        "Gaussian, ReLU": ("gaussian", MeanField("relu", 2.0)),
    }


def _tanh(depth: int) -> dict[str, tuple[str, MeanField | None]]:
    near_linear, curved = (
        theory.critical_line("tanh", 1 / depth),
        theory.critical_point("tanh", 0.05),
    )
    return {
        "Gaussian tanh, q* = 1/L": ("gaussian", near_linear),
        "orthogonal tanh, q* = 1/L": ("orthogonal", near_linear),
        "orthogonal tanh, q* = 0.57": ("orthogonal", curved),
    }


_Networks = Callable[[int], dict[str, tuple[str, MeanField | None]]]
_FLOOR = 1e-16


def spectra(networks: _Networks) -> Figure:
    figure, axes = panels(1, 3, sharey=True)
    for axis, (title, (weights, field)) in zip(axes, networks(12).items(), strict=True):
        found = theory.product_spectrum(24, 12, weights, field, seed=6214)
        axis.semilogy(range(1, 25), np.maximum(found.values or (), _FLOOR), "o")
        summary = f"mean square {found.mean_square:.2f}, rank {found.rank}"
        axis.set(xlabel="index", title=f"{title}\n{summary}")
    axes[0].set_ylabel("singular value (12 layers of 24)")
    return figure


def edges(networks: _Networks) -> Figure:
    depths, measures = (1, 2, 4, 8, 16, 32), ("mean_square", "largest", "smallest")
    figure, axes = panels(1, 3)
    by_depth = [networks(depth) for depth in depths]
    for label in by_depth[0]:
        found = [
            [theory.product_spectrum(24, depth, *cases[label], seed=seed) for seed in range(100)]
            for depth, cases in zip(depths, by_depth, strict=True)
        ]
        for axis, measure in zip(axes, measures, strict=True):
            values = np.maximum([[getattr(s, measure) for s in seeds] for seeds in found], _FLOOR)
            axis.loglog(depths, np.median(values, 1), "o-", label=label)
            axis.fill_between(depths, *np.percentile(values, [10, 90], axis=1), alpha=0.2)
            axis.set(xlabel="depth (width 24)", title=measure.replace("_", " "))
    axes[0].set_ylabel("singular values: median and\n10–90% of 100 seeds")
    axes[0].legend()
    return figure


def fluctuation() -> Figure:
    width, depths = 512, range(0, 129, 16)
    figure, axis = panels(1, 1)
    ratios = np.divide(depths, width)
    exact, tangent, limit = np.transpose([theory.relu_fluctuation(width, d) for d in depths])
    simulated = [simulate_relu_moments(width, d, 200_000).var() for d in depths]
    axis.plot(ratios, exact, label="(1 + 5/n)^L − 1")
    axis.plot(ratios, limit, "k:", label="e^(5L/n) − 1")
    axis.plot(ratios, tangent, "--", label="5L/n")
    axis.plot(ratios, simulated, "o", label="200,000 networks")
    axis.set(xlabel="L/n", ylabel="variance of q_L/q_0", title="critical ReLU, width 512")
    axis.legend()
    return figure


def phases() -> Figure:
    figure, axes = panels(1, 3, sharey=True)
    cases = (("tanh", 1e-4, 3, 4), ("gelu", 1e-4, 40, 4.2), ("silu", 1e-4, 20, 4.2))
    for axis, (name, low, high, right), colour in zip(axes, cases, shades(3), strict=True):
        qs = np.geomspace(low, high * 2, 120)
        line = [theory.critical_line(name, q) for q in qs]
        x, y = np.transpose([(field.weight_variance, field.bias_variance) for field in line])
        repels = np.array([field.slope_at(q) > 1 for field, q in zip(line, qs, strict=True)])
        axis.plot(x[~repels], y[~repels], color=colour, label="χ⊥ = 1, attracting")
        if repels.any():
            axis.plot(x[repels], y[repels], "--", color=colour, label="χ⊥ = 1, repelling")
            axis.plot(x[~repels][0], y[~repels][0], "ko", label="half-stable point")
        axis.text(0.04, 0.55, "ordered", transform=axis.transAxes)
        axis.text(
            0.97,
            0.3,
            "exploding" if repels.any() else "chaotic",
            transform=axis.transAxes,
            ha="right",
        )
        axis.set(xlabel="σw²", title=name, xlim=(0.5, right), ylim=(0, 0.9))
        axis.legend(loc="upper right" if repels.any() else "upper left", fontsize=8)
    axes[0].set_ylabel("σb²")
    return figure


FIGURES: dict[str, Callable[[], Figure]] = {
    "magnitude_relu": partial(magnitude, "relu", 2.0),
    "magnitude_tanh": partial(magnitude, "tanh", 1.0),
    "correlation_relu": partial(correlation, "relu", 0.0),
    "correlation_tanh": partial(correlation, "tanh", 0.05),
    "spectra": partial(spectra, _linear_and_relu),
    "spectra_tanh": partial(spectra, _tanh),
    "edges": partial(edges, _linear_and_relu),
    "edges_tanh": partial(edges, _tanh),
    "fluctuation": fluctuation,
    "phases": phases,
}
