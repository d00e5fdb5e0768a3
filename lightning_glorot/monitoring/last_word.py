"""What is said of a run when it has ended."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, ClassVar

from lightning_glorot._utils.terminal import show
from lightning_glorot.measure.metrics import Points
from lightning_glorot.writers.summary import summary_as_text
from lightning_glorot.writers.writer import Writer


class LastWord:
    """It outlives the monitor.

    Attributes:
        listeners: Each gets the summary of every run that ends in this process.
        summary: It is empty for a run without steps.
    """

    listeners: ClassVar[list[Callable[[dict[str, Any]], None]]] = []

    def __init__(self) -> None:
        self.summary: dict[str, Any] = {}
        self.is_shown = False
        self._folder: str | None = None
        self._reopen: Callable[..., Writer] | None = None

    def write(self, writer: Writer, facts: dict[str, Any]) -> None:
        self.summary["facts"], self._folder, self._reopen = facts, writer.run_folder, writer.reopen
        writer.write_facts(facts, self.summary["steps"])
        writer.write_summary(self.summary)

    def add_metrics(self, points: Points) -> None:
        """For those that are logged after the end, as a test error often is."""
        if self._reopen:
            with closing(self._reopen(start=self.summary["steps"] + 1)) as writer:
                writer.write_metrics(points)
                writer.write_summary(self.summary)

    def announce(self) -> None:
        for listener in self.listeners:
            listener(self.summary)

    def show(self) -> None:
        if self.summary and not self.is_shown:
            self.is_shown = True
            show(summary_as_text(self.summary, self._folder), "stderr")
