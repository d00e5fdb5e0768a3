"""Which runs a trial needs, given the results so far. It reads no test error."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_glorot.experiments.paper.protocol import Budget, Trial
from lightning_glorot.sweeps.results import choose, settings_of
from lightning_glorot.sweeps.runs import Run
from lightning_glorot.sweeps.spec import Sweep

_FAST_PATH = {"class_path": "lightning_glorot.experiments.DirectUpdates", "init_args": {}}


class Search:
    def __init__(self, trial: Trial, budget: Budget, out: Path) -> None:
        self._trial, self._budget, self._out = trial, budget, out
        self._grid = self._runs(trial.grid, trial.tuning_steps)

    def so_far(self, given_up: Container[str] = ()) -> tuple[list[Run], list[Run]]:
        """The runs that choose; and, once they have ended, a full run for each seed.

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
            is_spent = len(tuning) == len(self._grid) + trial.further
            if is_spent or min(tried) < rate < max(tried):
                return tuning, self._runs(point, trial.steps, trial.seeds)
            further = rate * 3 if rate == max(tried) else rate / 3
            tuning += self._runs(point | {key: [float(f"{further:.2g}")]}, trial.tuning_steps)
        return tuning, []

    def _axes_off_the_middle(self, run: Run) -> int:
        """Breaks ties. Runs that are still at chance all tie, and the middle is the best guess."""
        grid = self._trial.grid
        return sum(run.values[name] != axis[len(axis) // 2] for name, axis in grid.items())

    def _runs(self, grid: dict[str, list[Any]], steps: int, seeds: int = 1) -> list[Run]:
        config = self._trial.config(steps, self._budget.evaluated)
        runs = Sweep(grid, [*range(seeds)]).runs(config, self._out)
        # The two paths agree to rounding, so a saved result of the ordinary one stands.
        return [_fast(r) if self._trial.is_mlp and not r.is_settled() else r for r in runs]


def _fast(run: Run) -> Run:
    trainer = run.config["trainer"]
    trainer = {**trainer, "callbacks": [*trainer.get("callbacks", []), _FAST_PATH]}
    return replace(run, config={**run.config, "trainer": trainer})
