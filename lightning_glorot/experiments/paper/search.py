"""Which runs a trial needs, given the results so far. It reads no test error."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from lightning_glorot.experiments.paper.protocol import Budget, Trial
from lightning_glorot.sweeps.results import choose, settings_of
from lightning_glorot.sweeps.runs import Run
from lightning_glorot.sweeps.spec import Sweep


class Search:
    def __init__(self, trial: Trial, budget: Budget, out: Path) -> None:
        self._trial, self._budget, self._out = trial, budget, out
        self._grid = self._runs(trial.grid, trial.tuning_steps)

    def so_far(self, given_up: Container[str] = ()) -> tuple[list[Run], Run | None]:
        """The runs that choose; and, once they have ended, the chosen run of full length.

        Args:
            given_up: The names of runs not to wait for, since they have crashed.
        """
        trial, tuning = self._trial, list(self._grid)
        *_, key = trial.grid
        while all(run.name in given_up or run.is_settled() for run in tuning):
            middle_first = sorted(tuning, key=self._axes_off_the_middle)
            if not (best := choose(settings_of(middle_first), "val_error")):
                break
            point = {name: [value] for name, value in best.values.items()}
            rate, tried = best.values[key], [run.values[key] for run in tuning]
            is_spent = len(tuning) == len(self._grid) + self._budget.further
            if is_spent or min(tried) < rate < max(tried):
                return tuning, self._runs(point, trial.steps)[0]
            further = rate * 3 if rate == max(tried) else rate / 3
            tuning += self._runs(point | {key: [float(f"{further:.2g}")]}, trial.tuning_steps)
        return tuning, None

    def _axes_off_the_middle(self, run: Run) -> int:
        """Breaks ties. Runs that are still at chance all tie, and the middle is the best guess."""
        grid = self._trial.grid
        return sum(run.values[name] != axis[len(axis) // 2] for name, axis in grid.items())

    def _runs(self, grid: dict[str, list[Any]], steps: int) -> list[Run]:
        return Sweep(grid).runs(self._trial.config(steps, self._budget.evaluated), self._out)
