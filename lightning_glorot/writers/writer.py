"""Writes the Snapshots of all monitors of one run."""

import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from lightning_glorot._utils.errors import contain, describe
from lightning_glorot.diagnosis.findings import Diagnosis
from lightning_glorot.diagnosis.history import History
from lightning_glorot.measure.fingerprints import Fingerprints
from lightning_glorot.measure.metrics import Points
from lightning_glorot.measure.snapshot import Snapshot, caveats
from lightning_glorot.measure.validation import Validation
from lightning_glorot.writers.events import EventFile
from lightning_glorot.writers.run_file import Marks, RunFile
from lightning_glorot.writers.secrets import masked
from lightning_glorot.writers.summary import SUMMARY, rules_in_summary, save_summary
from lightning_glorot.writers.tags import Tags
from lightning_glorot.writers.trackers import Tracker, tracker_for

_STEPS_BETWEEN_PICTURES = 100


class Writer:
    """The monitors of a run share one, so that there is one numbering and no tag comes twice.

    Each output fails alone. A logger that has failed gets nothing more, and a file catches up.

    Args:
        folders: Each gets an event file, and the first also gets the run file.
        loggers: Those of Lightning's loggers that do not read event files.
        show: Shows a note to the user.
        start, run_id, settings: As for ``RunFile``.

    Attributes:
        reopen: Given ``start``, it makes a writer that adds to this run after it has ended.
    """

    def __init__(
        self,
        folders: Sequence[str],
        loggers: Sequence[Any],
        show: Callable[[str], None],
        start: int,
        run_id: str | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.run_folder = folders[0] if folders else None
        self.reopen = partial(
            Writer, folders[:1], [], print, run_id=run_id, settings=masked(settings)
        )
        self._event_files = [EventFile(folder, start) for folder in folders]
        self._run_files = [RunFile(folder, start, settings, run_id) for folder in folders[:1]]
        self._trackers, self._show = list(map(tracker_for, loggers)), show
        self._tags, self._monitors = Tags(), 1
        self._shown_notes: set[str] = set()
        self._first: dict[str, Snapshot] = {}
        self._written_at: dict[str, int] = {}
        self._failed: set[object] = set()
        self._failures: list[tuple[str, Exception]] = []

    def report_failures(self, *, strict: bool) -> None:
        """Warn of each output that has failed, once; or raise its error."""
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
        if self.run_folder is None:
            self._show_new(caveats(snapshot))
            return
        scalars, histograms, remarks = self._tags.of(snapshot, everything=everything)
        scalars = {tag: value for tag, value in scalars.items() if self._claim(tag, step)}
        histograms = {tag: value for tag, value in histograms.items() if self._claim(tag, step)}
        picture: dict[str, Any] = {}
        with self._failing_alone(source, "its pictures for now"):
            picture = self._picture(source, snapshot, step)
        self._write_run_file(lambda file: file.add_snapshot(snapshot, step))
        self._write_events(lambda file: file.add_values(step, scalars, histograms, picture))
        self._write_events(lambda file: file.add_charts(set(scalars)))
        self._write_trackers(lambda tracker: tracker.add_scalars(scalars, step))
        self._write_trackers(lambda tracker: tracker.add_media(histograms, picture, step))
        if notes := self._show_new(caveats(snapshot) | remarks):
            text = "\n".join(textwrap.fill(note, 100) for note in notes)
            self.write_texts({f"notes/{source}": text}, step)

    def write_scalars(self, scalars: dict[str, float], step: int) -> None:
        if scalars := {tag: value for tag, value in scalars.items() if self._claim(tag, step)}:
            self._write_events(lambda file: file.add_values(step, scalars, {}, {}))
            self._write_trackers(lambda tracker: tracker.add_scalars(scalars, step))

    def write_texts(self, texts: dict[str, str], step: int) -> None:
        """Each is indented into a code block, so that no name in it can act as Markdown."""
        blocks = {tag: textwrap.indent(text, "    ") for tag, text in texts.items()}
        self._write_events(lambda file: file.add_texts(step, blocks))
        self._write_trackers(lambda tracker: tracker.add_texts(texts, step))

    def write_steps(self, rows: np.ndarray, marks: Marks, points: Points) -> None:
        """Rows of the record, and the points that they add to its curves."""
        self._write_run_file(lambda file: file.add_steps(rows, marks))
        for step, scalars in points:
            self.write_scalars(scalars, step)

    def write_verdict(self, diagnosis: Diagnosis, history: History, step: int) -> None:
        self._write_run_file(lambda file: file.add_verdict(diagnosis, history, step))

    def withdraw_findings(self, kept: Collection[str], step: int) -> None:
        """Those of the steps that a resumed run has abandoned. A text replaces all later ones."""
        if self.run_folder and (rules := rules_in_summary(self.run_folder) - set(kept)):
            text = f"The run was resumed from step {step}, before this was found."
            self.write_texts({f"diagnosis/{rule}": text for rule in sorted(rules)}, step)

    def write_fingerprints(self, fingerprints: Fingerprints, step: int) -> None:
        self._write_run_file(lambda file: file.add_fingerprints(fingerprints, step))

    def write_validation(self, validation: Validation, step: int) -> None:
        self._write_run_file(lambda file: file.add_validation(validation, step))

    def write_metrics(self, points: Points) -> None:
        self._write_run_file(lambda file: file.add_metrics(points))

    def write_facts(self, facts: dict[str, Any], step: int) -> None:
        self._write_run_file(lambda file: file.add_facts(facts, step))

    def write_summary(self, summary: dict[str, Any]) -> None:
        if folder := self.run_folder:
            with self._failing_alone(folder, SUMMARY):
                save_summary(summary, folder)

    def attach_report(self, make_page: Callable[[str], str]) -> None:
        """Give it to the loggers that take files. ``make_page`` gets the folder of the run."""
        if (folder := self.run_folder) and "://" not in folder:
            page = cache(partial(make_page, folder))
            self._write_trackers(lambda tracker: tracker.add_report(page))

    def shared(self) -> "Writer":
        """For one more monitor. The last to close it closes the files."""
        self._monitors += 1
        return self

    def close(self) -> None:
        self._monitors -= 1
        if not self._monitors:
            self._write_run_file(RunFile.close)
            self._write_events(EventFile.close)

    def _write_run_file(self, add: Callable[[RunFile], None]) -> None:
        for file in self._run_files:
            with self._failing_alone(file, "its run file for now"):
                add(file)

    def _write_events(self, add: Callable[[EventFile], None]) -> None:
        for file in self._event_files:
            with self._failing_alone(file, "its event file for now"):
                add(file)

    def _write_trackers(self, add: Callable[[Tracker], None]) -> None:
        for tracker in self._trackers:
            if tracker not in self._failed:
                with self._failing_alone(tracker, type(tracker.logger).__name__):
                    add(tracker)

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

    @contextmanager
    def _failing_alone(self, output: object, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            contain(error)
            if output not in self._failed:
                self._failed.add(output)
                self._failures.append((name, error))
