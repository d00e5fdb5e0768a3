"""The saved results of the study, by the names of its trials."""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from lightning_glorot._utils.errors import InputError, check_version
from lightning_glorot.sweeps.runs import Result, read_result

INDEX, INDEX_VERSION = "index.json", 1


class Saved:
    def __init__(self, folder: Path) -> None:
        try:
            index = json.loads((folder / INDEX).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} holds no readable study ({error}).") from error
        check_version("study's index", index.get("version"), INDEX_VERSION)
        self.budget: dict[str, Any] = index["budget"]
        self.left_out: dict[str, str] = index["left_out"]
        self.trials: list[str] = list(index["tuning"])
        self._tuning: dict[str, list[str]] = index["tuning"]
        self._folder, others = folder, index.get("other_seeds", {})
        self._seeds = {name: [run, *others.get(name, [])] for name, run in index["final"].items()}
        found = ((name, read_result(folder, run)) for name, run in index["final"].items())
        self.results: dict[str, Result] = {name: result for name, result in found if result}

    def seeds(self, trial: str) -> list[Result]:
        """The full runs with the chosen setting. ``results`` has the first of them."""
        return self._read(self._seeds.get(trial, []))

    def errors(self, trial: str) -> list[float]:
        """Each seed's test error in percent; empty unless all have one."""
        errors = [result["metrics"].get("test_error") for result in self.seeds(trial)]
        is_whole = len(errors) == len(self._seeds.get(trial, [])) and None not in errors
        return [100 * error for error in errors] if is_whole else []

    def every_result(self) -> list[Result]:
        return self._read({*chain(*self._tuning.values(), *self._seeds.values())})

    def tuning(self, trial: str) -> list[Result]:
        """The runs that chose the trial's settings."""
        return self._read(self._tuning[trial])

    def recorded(self, trial: str, key: str) -> Any:
        """What ``Watch`` wrote down; empty if the trial has not run."""
        return self.results.get(trial, {}).get("recorded", {}).get(key, [])

    def _read(self, runs: Iterable[str]) -> list[Result]:
        return list(filter(None, (read_result(self._folder, run) for run in runs)))
