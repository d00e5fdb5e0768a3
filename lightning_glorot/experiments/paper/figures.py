"""Figures 1 to 12, from saved results."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lightning_glorot.datamodules.shapes import CLASS_NAMES, shapeset
from lightning_glorot.experiments.costs import cost_surface
from lightning_glorot.experiments.paper.protocol import DATA, SIDE
from lightning_glorot.experiments.paper.saved import Saved
from lightning_glorot.experiments.plotting import panels, shades

_INITIALIZATIONS = ("Tanh", "Tanh N")


def samples(saved: Saved) -> Figure:
    images, labels = shapeset(0, np.arange(400))
    figure = Figure((12, 3.3), dpi=100, layout="constrained")
    for label, column in enumerate(figure.subplots(2, len(CLASS_NAMES)).T):
        column[0].set_title(CLASS_NAMES[label].replace("+", " +\n"), fontsize=10)
        for axis, image in zip(column, images[labels == label], strict=False):
            axis.imshow(image, "gray", vmin=0, vmax=255)
            axis.axis("off")
    return figure


def sinking_sigmoid(saved: Saved) -> Figure:
    figure, axes = panels(1, 2)
    for axis, name in zip(axes, ("Sigmoid, depth 4", "Sigmoid"), strict=True):
        rows = saved.recorded(f"Shapeset/{name}", "layers")
        steps, stds = [row["step"] for row in rows], _by_layer(rows, "activation_std")
        for (mean, style), std in zip(
            _styled(_by_layer(rows, "activation_mean")), stds, strict=True
        ):
            axis.plot(steps, mean, **style)
            axis.fill_between(steps, mean - std, mean + std, color=style["color"], alpha=0.15, lw=0)
        axis.set_xscale("symlog", linthresh=100)
        _finish(axis, name, "updates", "activation: mean ± std", xlim=(0, None), ylim=(-0.05, 1.05))
    return figure


def saturation(saved: Saved, suffix: str) -> Figure:
    figure, axes = panels(1, 2)
    for axis, name in zip(axes, (f"Tanh{suffix}", f"Softsign{suffix}"), strict=True):
        rows = saved.recorded(f"Shapeset/{name}", "layers")
        steps, stds = [row["step"] for row in rows], _by_layer(rows, "activation_std")
        for (top, style), std in zip(_styled(_by_layer(rows, "activation_p98")), stds, strict=True):
            axis.plot(steps, top, **style)
            axis.plot(steps, std, ":", color=style["color"])
        _finish(axis, name, "updates", "98th percentile; std dotted", ylim=(0, 1.02))
    return figure


def histograms(saved: Saved, names: Sequence[str], family: str | None, label: str) -> Figure:
    """Of this family at the start, or with none of the activations at the end."""
    figure, axes = panels(1, 2, sharex=family in (None, "activations"))
    for axis, name in zip(axes, names, strict=True):
        recorded = saved.recorded(f"Shapeset/{name}", "start" if family else "end")
        layers = recorded[family] if family and recorded else recorded
        for found, style in _styled(layers):
            counts = np.array(found["counts"])
            edges = np.linspace(found["low"], found["high"], len(counts) + 1)
            axis.stairs(counts / counts.sum() / np.diff(edges), edges, **style)
        _finish(axis, name, label, "density")
        axis.ticklabel_format(scilimits=(-2, 3))
        if layers and family and "gradients" in family:
            widest = max(found["std"] for found in layers)
            axis.set_xlim(-3 * widest, 3 * widest)
    return figure


def surfaces() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    generator, weights = torch.Generator().manual_seed(0), torch.linspace(-4, 4, 81)
    x, y = torch.randn(200, generator=generator), torch.rand(200, generator=generator).round()
    return weights, {
        c: cost_surface(c, weights, weights, x, y) for c in ("cross_entropy", "quadratic")
    }


def costs(saved: Saved) -> Figure:
    figure = Figure((9, 4), dpi=100, layout="constrained")
    weights, found = surfaces()
    axes: Any = figure.subplots(1, 2, subplot_kw={"projection": "3d"})
    for axis, (name, surface) in zip(axes, found.items(), strict=True):
        axis.plot_surface(
            *np.meshgrid(weights.numpy(), weights.numpy(), indexing="ij"),
            surface.numpy(),
            cmap="viridis",
        )
        axis.set(title=name.replace("_", "-"), xlabel="w₁", ylabel="w₂")
    return figure


def weight_gradients(saved: Saved) -> Figure:
    figure, axes = panels(1, 2, sharey=True)
    for axis, name in zip(axes, _INITIALIZATIONS, strict=True):
        rows = saved.recorded(f"Shapeset/{name}", "layers")
        for stds, style in _styled(_by_layer(rows, "weight_gradient_std")):
            axis.semilogy([row["step"] for row in rows], stds, **style)
        _finish(axis, name, "updates", "std of the weight gradients")
    return figure


def errors(saved: Saved, groups: Sequence[str]) -> Figure:
    figure, axes = panels(1, len(groups), squeeze=False)
    side = [f"{SIDE}/Tanh{name}" for name in (", depth 5", " N, depth 5", ", pre-trained")]
    for axis, group in zip(axes[0], groups, strict=True):
        for trial in side if group == SIDE else saved.trials:
            if trial.startswith(f"{group}/") and (curve := saved.recorded(trial, "test_error")):
                steps, error = np.array(curve).T
                axis.plot(10 * steps, 100 * error, label=trial.partition("/")[2])
        title = f"Shapeset, width {saved.budget['side_width']}" if group == SIDE else group
        if group == "Shapeset":  # The four-layer sigmoid may run far longer than the others.
            axis.set_xscale("log")
        if group == "MNIST":  # Its errors run from 90% down to under 2%.
            axis.set_yscale("log")
            axis.yaxis.set_major_formatter("{x:g}")
            axis.set_yticks([2, 5, 10, 20, 50])
        _finish(axis, title, "examples seen", "test error, %")
    return figure


def _by_layer(rows: list[dict[str, Any]], field: str) -> np.ndarray:
    return np.array([row[field] for row in rows], float).T


def _styled(layers: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    for number, (layer, colour) in enumerate(zip(layers, shades(len(layers)), strict=True), 1):
        yield layer, {"color": colour, "label": f"layer {number}"}


def _finish(axis: Any, title: str, xlabel: str, ylabel: str, **options: Any) -> None:
    axis.set(title=title, xlabel=xlabel, ylabel=ylabel, **options)
    if axis.get_xscale() == "linear":
        axis.ticklabel_format(axis="x", scilimits=(-2, 4))
        axis.locator_params("x", nbins=6)
    if axis.has_data():  # Below, since the lines leave no corner free.
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False}
        axis.legend(fontsize=8, ncols=3, **below)
    else:
        axis.axis("off")
        axis.text(0.5, 0.5, "not run", ha="center", transform=axis.transAxes)


_at_start = partial(histograms, names=_INITIALIZATIONS)
FIGURES: dict[str, Callable[[Saved], Figure]] = {
    "Samples of Shapeset": samples,
    "Sigmoid layers over time": sinking_sigmoid,
    "Saturation under the standard initialization": partial(saturation, suffix=""),
    "Activations after training": partial(
        histograms, names=("Tanh", "Softsign"), family=None, label="activation"
    ),
    "The two costs": costs,
    "Activations at the start": partial(_at_start, family="activations", label="activation"),
    "Back-propagated gradients at the start": partial(
        _at_start, family="backprop_gradients", label="∂cost/∂s"
    ),
    "Weight gradients at the start": partial(
        _at_start, family="weight_gradients", label="∂cost/∂W"
    ),
    "Weight gradients over time": weight_gradients,
    "Saturation under the normalized initialization": partial(saturation, suffix=" N"),
    "Test error on Shapeset": partial(errors, groups=("Shapeset", SIDE)),
    "Test error on the other data sets": partial(errors, groups=list(DATA)[1:]),
}
