"""Which layers get tags, and what they are called."""

import re
from collections.abc import Sequence
from typing import Any

from lightning_glorot._utils.tensors import evenly_spaced
from lightning_glorot._utils.text import printable
from lightning_glorot.measure.snapshot import HISTOGRAMS, Snapshot
from lightning_glorot.statistics.catalog import PANELS, STATISTICS
from lightning_glorot.statistics.histogram import Histogram

# At up to 10 tags a layer and 4 a parameter, these keep a run under 500 tags.
MOST_LAYERS = 24
MOST_PARAMETERS = 50


class Tags:
    """Turns the Snapshots of one run into tagged values."""

    def __init__(self) -> None:
        self._layers, self._parameters = Labels(MOST_LAYERS), Labels(MOST_PARAMETERS)

    def of(
        self, snapshot: Snapshot, *, everything: bool
    ) -> tuple[dict[str, float], dict[str, Histogram], dict[str, str]]:
        """The scalars and the histograms by tag, and a note if some layers were left out."""
        matrices = [name for name, stats in snapshot.parameters.items() if len(stats.shape) > 1]
        layers = self._layers.assign(list(snapshot.layers), everything=everything)
        parameters = self._parameters.assign(
            list(snapshot.parameters), everything=everything, preferred=matrices
        )
        shown: list[tuple[str, Any]] = [
            *((label, snapshot.layers[name]) for name, label in layers.items()),
            *((label, snapshot.parameters[name]) for name, label in parameters.items()),
        ]
        scalars, histograms = {}, {}
        for label, stats in shown:
            for name, statistic in STATISTICS.items():
                if (value := getattr(stats, name, None)) is None:
                    continue
                if not statistic.is_histogram:
                    scalars[f"{name}/{label}{_suffix(getattr(stats, 'jacobian', None))}"] = value
                elif value.num:
                    histograms[f"{name}/{label}"] = value

        note = (
            f"Tags are an even sample by depth: {len(layers)} of {len(snapshot.layers)} layers and "
            f"{len(parameters)} of {len(snapshot.parameters)} parameters. The by-depth picture and "
            "monitor.snapshot have them all. Choose your own with layers=[...]."
        )
        is_complete = len(shown) == len(snapshot.layers) + len(snapshot.parameters)
        return (
            scalars | _of_whole_network(snapshot),
            histograms,
            {} if is_complete else {"tags": note},
        )


def _of_whole_network(snapshot: Snapshot) -> dict[str, float]:
    scalars: dict[str, Any] = {
        f"non_finite/{family}": sum(counts.values())
        for family in HISTOGRAMS
        if (counts := snapshot.non_finite(family))
    }
    scalars["sharpness/top_eigenvalue"] = snapshot.sharpness
    scalars["sharpness/stability_limit"] = snapshot.stability_limit
    scalars["preconditioned_sharpness/top_eigenvalue"] = snapshot.preconditioned_sharpness
    scalars["preconditioned_sharpness/stability_limit"] = snapshot.preconditioned_stability_limit
    if whole := snapshot.jacobian:
        for field in ("mean_square", "largest", "smallest", "rank"):
            scalars[f"jacobian/{field}{_suffix(whole)}"] = getattr(whole, field)
    return {tag: value for tag, value in scalars.items() if value is not None}


def _suffix(jacobian: Any) -> str:
    return "/estimated" if jacobian and jacobian.estimated else ""


def chart_layout(tags: set[str]) -> dict[str, dict[str, list[Any]]]:
    """For TensorBoard's Custom Scalars tab, with the statistics in the picture's order.

    That tab draws all lines of a run in one colour, so each layer also gets a chart of its own.
    """
    ordered = sorted(STATISTICS, key=lambda name: STATISTICS[name].panel or (len(STATISTICS),))
    families = {tag.partition("/")[0] for tag in tags}
    names = [n for n in (*ordered, "sharpness", "preconditioned_sharpness") if n in families]
    layout = {"All layers": {name: ["Multiline", [f"^{name}/"]] for name in names}}
    for name in (name for name in names if name in PANELS):
        own = sorted(tag for tag in tags if tag.startswith(f"{name}/"))[:MOST_PARAMETERS]
        charts = {tag.partition("/")[2]: ["Multiline", [f"^{re.escape(tag)}$"]] for tag in own}
        layout[f"{name}, layer by layer"] = charts
    return layout


class Labels:
    """Numbers the names by depth. Unless the user chose them, only so many get tags."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._labels: dict[str, str] = {}
        self._shown: set[str] = set()

    def assign(
        self, names: Sequence[str], *, everything: bool, preferred: Sequence[str] = ()
    ) -> dict[str, str]:
        """The label of each name that is shown. A name keeps its label and stays shown."""
        new = [name for name in names if name not in self._labels]
        digits = max(2, len(str(len(self._labels) + len(new))))
        for name in new:
            self._labels[name] = f"{len(self._labels) + 1:0{digits}}_{printable(name)}"
        if not everything:
            waiting = [name for name in names if name not in self._shown]
            room = self._limit - len(self._shown)
            if len(waiting) > room and preferred:
                waiting = [name for name in preferred if name not in self._shown]
            self._shown.update(evenly_spaced(waiting, room))
        return {name: self._labels[name] for name in names if everything or name in self._shown}
