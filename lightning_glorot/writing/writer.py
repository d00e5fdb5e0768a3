"""Writes the Snapshots of all monitors of one run."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_glorot import private
from lightning_glorot.records import HISTOGRAMS, Histogram, Snapshot, caveats
from lightning_glorot.writing.events import add_summary
from lightning_glorot.writing.tags import MOST_LAYERS, MOST_PARAMETERS, Labels

_SCALARS = (
    "activation_std",
    "backprop_std",
    "saturation",
    "dead_units",
    "activation_mean",
    "activation_p98",
    "weight_gradient_std",
    "update_ratio",
    "jacobian_mean_singular_value",
)


class Writer:
    """Shared by the monitors, so that there is one numbering, one layout and no tag twice."""

    def __init__(self, loggers: Sequence[Any], default_dir: str) -> None:
        self._boards = [logger for logger in loggers if _is_a(logger, "TensorBoardLogger")]
        self._others = [
            logger for logger in loggers if not _is_a(logger, "TensorBoardLogger", "DummyLogger")
        ]
        self._default_dir = default_dir
        self._own_events: Any = None
        self._layers, self._parameters = Labels(MOST_LAYERS), Labels(MOST_PARAMETERS)
        self._charts: set[str] = set()
        self._said: set[str] = set()
        self._first: dict[str, Snapshot] = {}
        self._written_at: dict[str, int] = {}

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Keep a failed write of ours from ending the run at the user's next one."""
        try:
            yield
        except OSError:
            for logger in self._boards:
                private.discard_further_events(logger)
            raise

    def write(self, source: str, snapshot: Snapshot, step: int, *, everything: bool) -> None:
        """Write a monitor's snapshot: every layer, or an even sample if there are too many."""
        if not (self._boards or self._others):
            return
        scalars, histograms, remarks = self._tagged(snapshot, everything)
        scalars = {tag: value for tag, value in scalars.items() if self._claim(tag, step)}
        histograms = {tag: value for tag, value in histograms.items() if self._claim(tag, step)}
        for logger in self._others:
            logger.log_metrics(scalars, step)

        picture, notes_tag = self._picture(source, snapshot, step), f"notes/{source}"
        notes = self._new_notes([*caveats(snapshot), *remarks])
        charts = self._charts | {tag.partition("/")[0] for tag in scalars}
        for events in self._event_writers():
            if charts != self._charts:
                events.add_custom_scalars(_layout(charts))
            add_summary(events, step, scalars, histograms, picture)
            events.flush()
        self._charts = charts
        if notes:
            self.write_texts({notes_tag: "\n".join(textwrap.fill(n, 100) for n in notes)}, step)

    def write_texts(self, texts: dict[str, str], step: int) -> None:
        """Indented, each is a code block, in which no name can act as Markdown."""
        for events in self._event_writers() if texts and (self._boards or self._others) else ():
            for tag, text in texts.items():
                events.add_text(tag, textwrap.indent(text, "    "), step)
            events.flush()

    def close(self) -> None:
        events, self._own_events = self._own_events, None
        if events:
            events.close()

    def _picture(self, source: str, snapshot: Snapshot, step: int) -> dict[str, Any]:
        """It costs as much as the rest, so it waits for the step to double or move on by 100."""
        tag = f"by_depth/{source}"
        last = self._written_at.get(tag, -1)
        if step < min(2 * last, last + 100) or not self._claim(tag, step):
            return {}
        from lightning_glorot.writing.picture import by_depth  # Pillow is slow to import.

        picture = by_depth(snapshot, self._first.get(source))
        self._first.setdefault(source, snapshot)
        return {tag: picture} if picture else {}

    def _tagged(
        self, snapshot: Snapshot, everything: bool
    ) -> tuple[dict[str, float], dict[str, Histogram], list[str]]:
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
            estimated = getattr(stats, "jacobian", None) and stats.jacobian.estimated
            for family in _SCALARS:
                if (value := getattr(stats, family, None)) is not None:
                    scalars[f"{family}/{label}{'/estimated' if estimated else ''}"] = value
            for family in (*HISTOGRAMS, "jacobian_spectrum"):
                if (histogram := getattr(stats, family, None)) and histogram.num:
                    histograms[f"{family}/{label}"] = histogram
        for family in HISTOGRAMS:
            if counts := snapshot.non_finite(family):
                scalars[f"non_finite/{family}"] = sum(counts.values())
        curvature = {
            "top_eigenvalue": snapshot.sharpness,
            "stability_limit": snapshot.stability_limit,
        }
        scalars |= {f"sharpness/{name}": v for name, v in curvature.items() if v is not None}
        if whole := snapshot.jacobian:
            for field in ("mean_square", "largest", "smallest", "rank"):
                if (value := getattr(whole, field)) is not None:
                    scalars[f"jacobian/{field}{'/estimated' if whole.estimated else ''}"] = value

        total = len(snapshot.layers) + len(snapshot.parameters)
        remark = (
            f"Tags are an even sample by depth: {len(layers)} of {len(snapshot.layers)} layers and "
            f"{len(parameters)} of {len(snapshot.parameters)} parameters. The by-depth picture and "
            "monitor.snapshot have them all. Choose your own with layers=[...]."
        )
        return scalars, histograms, [remark] * (len(shown) < total)

    def _claim(self, tag: str, step: int) -> bool:
        is_new = self._written_at.get(tag) != step
        self._written_at[tag] = step
        return is_new

    def _new_notes(self, notes: list[str]) -> list[str]:
        """Say each kind of thing once, however its counts and names change."""
        new = []
        for note in notes:
            gist = "".join(c for c in note.partition("(")[0].partition(" in ")[0] if c.isalpha())
            if gist not in self._said:
                self._said.add(gist)
                new.append(note)
                rank_zero_info(f"lightning-glorot: {note}")
        return new

    def _event_writers(self) -> list[Any]:
        # TensorBoard follows one file a run, so share the logger's wherever there is one.
        if self._boards:
            return [logger.experiment for logger in self._boards]
        if self._own_events is None:
            from torch.utils.tensorboard import SummaryWriter

            logger = self._others[0]
            run = Path(logger.save_dir or self._default_dir, str(logger.name), str(logger.version))
            self._own_events = SummaryWriter(str(logger.log_dir or run))
        return [self._own_events]


def _is_a(value: object, *class_names: str) -> bool:
    """By name, since lightning.pytorch and pytorch_lightning each have their own classes."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def _layout(families: set[str]) -> dict[str, dict[str, list[Any]]]:
    names = [name for name in (*_SCALARS, "sharpness") if name in families]
    charts = {name: ["Multiline", [f"^{name}/"]] for name in names}
    return {"All layers": charts}
