"""Writes the Snapshots of all monitors of one run."""

import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import describe
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.measure.snapshot import Snapshot, caveats
from lightning_glorot.writers.events import add_summary
from lightning_glorot.writers.run_file import RunFile
from lightning_glorot.writers.tags import Tags, chart_layout
from lightning_glorot.writers.trackers import Tracker, tracker_for

_STEPS_BETWEEN_PICTURES = 100


class Writer:
    """The monitors of a run share one, so that there is one numbering and no tag comes twice.

    Args:
        loggers: Lightning's loggers, if any.
        folder: Gives the place for an event file of our own, unless a logger has one to share.
        show: Shows a note to the user.
        start, settings: For the run file: the first step, and what sets this run apart from others.
    """

    def __init__(
        self,
        loggers: Sequence[Any],
        folder: Callable[[], str] | None,
        show: Callable[[str], None],
        start: int = 0,
        settings: Callable[[], dict[str, str]] = dict,
    ) -> None:
        self._start, self._settings = start, settings
        self._trackers = list(filter(None, map(tracker_for, loggers)))
        self._run_file: RunFile | None = None
        self._boards = [x for x in loggers if is_instance_of(x, "TensorBoardLogger")]
        self._others = [x for x in loggers if x not in self._boards]
        self._folder, self._show = folder, show
        self._own_events: Any = None
        self._tags = Tags()
        self._charts: set[str] = set()
        self._shown_notes: set[str] = set()
        self._first: dict[str, Snapshot] = {}
        self._written_at: dict[str, int] = {}
        self._failed: set[int] = set()
        self._failures: list[tuple[str, Exception]] = []

    def report_failures(self, *, strict: bool) -> None:
        """Warn of each destination that has failed, once; or raise its error."""
        while self._failures:
            name, error = self._failures.pop(0)
            if strict:
                raise error
            warnings.warn(
                f"lightning-glorot stopped writing to {name}, and training goes on. The cause: "
                f"{describe(error)} (strict=True raises it instead).",
                RuntimeWarning,
                stacklevel=2,
            )

    def write(self, source: str, snapshot: Snapshot, step: int, *, everything: bool) -> None:
        """Write a monitor's snapshot: every layer, or an even sample if there are too many."""
        if self._folder is None:
            self._show_new(caveats(snapshot))
            return
        scalars, histograms, remarks = self._tags.of(snapshot, everything=everything)
        scalars = {tag: value for tag, value in scalars.items() if self._claim(tag, step)}
        histograms = {tag: value for tag, value in histograms.items() if self._claim(tag, step)}
        for logger in self._others:
            self._attempt(logger, partial(logger.log_metrics, _valid_for(logger, scalars), step))

        picture, notes_tag = self._picture(source, snapshot, step), f"notes/{source}"
        notes = self._show_new(caveats(snapshot) | remarks)
        charts = self._charts | scalars.keys()

        def add(events: Any) -> None:
            if charts != self._charts:
                events.add_custom_scalars(chart_layout(charts))
            add_summary(events, step, scalars, histograms, picture)

        self._write_events(add)
        self._write_run_file(lambda file: file.add_snapshot(snapshot, step))
        self._write_trackers(lambda tracker: tracker.add_media(histograms, picture, step))
        self._charts = charts
        if notes:
            self.write_texts({notes_tag: "\n".join(textwrap.fill(n, 100) for n in notes)}, step)

    def write_scalars(self, scalars: dict[str, float], step: int) -> None:
        scalars = {tag: value for tag, value in scalars.items() if self._claim(tag, step)}
        if not (scalars and self._folder):
            return
        for logger in self._others:
            self._attempt(logger, partial(logger.log_metrics, _valid_for(logger, scalars), step))
        self._write_events(lambda events: add_summary(events, step, scalars, {}, {}))

    def write_texts(self, texts: dict[str, str], step: int) -> None:
        """Each is indented into a code block, so that no name in it can act as Markdown."""

        def add(events: Any) -> None:
            for tag, text in texts.items():
                events.add_text(tag, textwrap.indent(text, "    "), step)

        if texts and self._folder:
            self._write_events(add)
            self._write_trackers(lambda tracker: tracker.add_texts(texts, step))

    def write_steps(self, rows: np.ndarray, points: Sequence[tuple[int, dict[str, float]]]) -> None:
        """Rows of the record, and the points that they add to its curves."""
        self._write_run_file(lambda file: file.add_steps(rows))
        for step, scalars in points:
            self.write_scalars(scalars, step)

    def write_verdict(self, diagnosis: Diagnosis, findings: Sequence[Finding], step: int) -> None:
        self._write_run_file(lambda file: file.add_verdict(diagnosis, findings, step))

    def attach_report(self, make_page: Callable[[str], str]) -> None:
        """Give it to the loggers that take files. ``make_page`` gets the folder of the run."""
        if (folder := self.run_folder) and "://" not in folder:
            page = cache(partial(make_page, folder))
            self._write_trackers(lambda tracker: tracker.add_report(page()))

    @property
    def run_folder(self) -> str | None:
        """Where the event files are, and the run file beside them."""
        return str(self._boards[0].log_dir) if self._boards else self._folder and self._folder()

    def close(self) -> None:
        files = self._run_file, self._own_events
        self._run_file = self._own_events = None
        for file in filter(None, files):
            file.close()

    def _write_run_file(self, add: Callable[[RunFile], None]) -> None:
        def write() -> None:
            if self._run_file is None:
                self._run_file = RunFile(str(self.run_folder), self._start, self._settings())
            try:
                add(self._run_file)
            except OSError:
                file, self._run_file = self._run_file, None
                with suppress(OSError):  # It would try to write the rest, and fail again.
                    file.close()
                raise

        if self._folder:
            self._attempt(RunFile, write, "its run file")

    def _write_trackers(self, add: Callable[[Tracker], None]) -> None:
        for tracker in self._trackers:
            self._attempt(tracker, partial(add, tracker), type(tracker.logger).__name__)

    def _picture(self, source: str, snapshot: Snapshot, step: int) -> dict[str, Any]:
        """A picture costs as much as all the rest, so after the first steps it is drawn rarely."""
        tag = f"by_depth/{source}"
        last = self._written_at.get(tag, -1)
        if step < min(2 * last, last + _STEPS_BETWEEN_PICTURES) or not self._claim(tag, step):
            return {}
        from lightning_glorot.measure.picture import by_depth  # Pillow is slow to import.

        picture = by_depth(snapshot, self._first.get(source))
        self._first.setdefault(source, snapshot)
        return {tag: picture} if picture else {}

    def _claim(self, tag: str, step: int) -> bool:
        is_new = self._written_at.get(tag) != step
        self._written_at[tag] = step
        return is_new

    def _show_new(self, notes: dict[str, str]) -> list[str]:
        """Show each kind of note once, however its counts and names change."""
        new = [note for kind, note in notes.items() if kind not in self._shown_notes]
        self._shown_notes.update(notes)
        for note in new:
            self._show(f"lightning-glorot: {note}")
        return new

    def _write_events(self, add: Callable[[Any], None]) -> None:
        def write(board: Any) -> None:
            events = board.experiment if board else self._open_own_events()
            try:
                add(events)
                events.flush()
            except OSError:
                # The file's writer would raise again, at the user's next self.log or at our close.
                self._own_events = None
                if board:
                    lightning_internals.discard_further_events(board)
                raise

        # TensorBoard follows one file a run, so share the logger's wherever there is one.
        for board in self._boards or [None]:
            self._attempt(board, partial(write, board), "" if board else "its event file")

    def _open_own_events(self) -> Any:
        if self._own_events is None and self._folder:
            from torch.utils.tensorboard import SummaryWriter

            self._own_events = SummaryWriter(self._folder())
        return self._own_events

    def _attempt(self, destination: Any, write: Callable[[], None], name: str = "") -> None:
        """A destination that fails gets no more writes, and the others go on."""
        if id(destination) in self._failed:
            return
        try:
            write()
        except Exception as error:
            self._failed.add(id(destination))
            self._failures.append((name or type(destination).__name__, error))


def _valid_for(logger: Any, scalars: dict[str, float]) -> dict[str, float]:
    """MLflow takes few characters and no long names. The layer's number keeps the tags apart."""
    if not is_instance_of(logger, "MLFlowLogger"):
        return dict(scalars)
    return {re.sub(r"[^\w/. -]", "-", tag, flags=re.A)[:250]: v for tag, v in scalars.items()}
