"""What a search for the learning rate has found, as values, as text and as a plot."""

import base64
import io
import math
import textwrap
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from lightning_glorot._utils.text import table
from lightning_glorot.diagnosis.findings import Finding

_WIDTH = 88


class Trial(NamedTuple):
    """One short run, and its loss on batches that it has not trained on."""

    lr: float
    steps: int
    loss: float


@dataclass(frozen=True, repr=False)
class LearningRateSearch:
    """What ``find_learning_rate`` returns. It prints its reasons, and shows a plot in a notebook.

    Attributes:
        lr: The suggestion: the peak of the schedule, in the group with the largest learning rate.
            It is ``None`` if no learning rate can help, and then ``findings`` says why.
        low, high: The range that should train well too.
        trials: By learning rate.
        doubt: Why the budget was too small to tell, or ``None``.
        findings: The warnings and errors of a diagnosis before the first trial.
        updates: How many the search has spent.
        first_loss: The loss before any training.
        best_in_trials: The best learning rate for a run as short as the trials.
    """

    lr: float | None = None
    low: float | None = None
    high: float | None = None
    trials: tuple[Trial, ...] = ()
    doubt: str | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    updates: int = 0
    max_steps: int = 0
    first_loss: float = math.nan
    best_in_trials: float = math.nan

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for strict JSON."""
        plain = {n: getattr(self, n) for n in ("lr", "low", "high", "doubt", "updates", "notes")}
        trials = [t._replace(loss=t.loss if math.isfinite(t.loss) else None) for t in self.trials]  # type: ignore[arg-type]
        findings = [finding.to_dict() for finding in self.findings]
        return {**plain, "trials": [t._asdict() for t in trials], "findings": findings}

    def __repr__(self) -> str:
        findings = list(map(str, self.findings))
        if self.lr is None:
            return "\n\n".join(["No learning rate can help until this is fixed.", *findings])
        rows = [["none", self.first_loss], *([f"{t.lr:.2g}", t.loss] for t in self.trials)]
        sentences = (textwrap.fill(text, _WIDTH) for text in (self._reason(), *self.notes))
        trials = table(["trial's learning rate", "loss"], rows)  # type: ignore[arg-type]
        return "\n\n".join([self._headline(), *sentences, trials, *findings])

    def _repr_html_(self) -> str:
        text = f'<pre class="tex2jax_ignore mathjax_ignore">{escape(repr(self))}</pre>'
        if self.lr is None:
            return text
        self.plot().savefig(png := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return f'{text}<img alt="Loss by learning rate" src="{source}">'

    def plot(self) -> Any:
        """A Matplotlib figure of the trials, the suggestion and its range."""
        from matplotlib.figure import Figure  # It is slow to import.

        figure = Figure((6.4, 3.6), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="Peak learning rate", ylabel="Loss")
        lowest = min((trial.loss for trial in self.trials), default=self.first_loss)
        top = self.first_loss + max(abs(self.first_loss - lowest), abs(self.first_loss) / 20) / 2
        if self.lr and self.low and self.high:
            rates, losses = [t.lr for t in self.trials], [min(t.loss, top) for t in self.trials]
            axes.axvspan(self.low, self.high, color="C1", alpha=0.15, label="Range that works")
            axes.axvline(self.lr, color="C1", label=f"{self.lr:g}, for {self.max_steps:,} updates")
            axes.plot(rates, losses, "o-", label=f"Trials of {self.trials[0].steps} updates")
            if worse := [trial.lr for trial in self.trials if trial.loss > top]:
                axes.plot(worse, [top] * len(worse), "^", color="C3", ms=9, label="Off the chart")
        axes.axhline(self.first_loss, color="grey", linestyle=":", label="Before training")
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
        return figure

    def _headline(self) -> str:
        found = f"lr = {self.lr:g}  # From {self.low:g} to {self.high:g} should work."
        doubt = f"This is only a guess, since {self.doubt}. Raise the budget to be sure."
        return f"{found}\n\n{textwrap.fill(doubt, _WIDTH)}" if self.doubt else found

    def _reason(self) -> str:
        steps = self.trials[0].steps
        reason = f"Trials of {steps:,} updates did best near {self.best_in_trials:.1g}."
        if (self.lr or 0) < self.best_in_trials / 1.5:
            reason += f" A run of {self.max_steps:,} has more time, and ends better with less."
        return f"{reason} The search took {self.updates:,} updates."
