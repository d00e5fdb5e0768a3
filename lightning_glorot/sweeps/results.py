"""Choose by validation, and lay the results out as tables."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some, table
from lightning_glorot.sweeps.metrics import split_of
from lightning_glorot.sweeps.runs import RESULT_VERSION, Result, Run
from lightning_glorot.writers.secrets import without_secrets


@dataclass
class Setting:
    """One point of the grid, over its seeds."""

    values: dict[str, Any]
    results: list[Result]
    is_chosen: bool = False

    @property
    def shown(self) -> dict[str, Any]:
        return without_secrets(self.values)

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.results if result["status"] == "finished"]

    @property
    def first_findings(self) -> list[str]:
        """The rules that first warned in its runs."""
        return list(dict.fromkeys(filter(None, (r.get("first_finding") for r in self.results))))

    def spread(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and the standard deviation over the seeds that finished."""
        found = [v for r in self.finished if (v := r["metrics"].get(metric)) is not None]
        return fmean(found) if found else None, stdev(found) if len(found) > 1 else None


def settings_of(runs: Sequence[Run]) -> list[Setting]:
    settings: dict[str, Setting] = {}
    for run in runs:
        setting = settings.setdefault(json.dumps(run.values), Setting(run.values, []))
        setting.results += filter(None, [run.result()])
    return list(settings.values())


def choose(settings: Sequence[Setting], metric: str, mode: str = "min") -> Setting | None:
    """The best mean among those that lost the fewest seeds."""

    def rank(setting: Setting) -> tuple[int, float]:
        mean = setting.spread(metric)[0] or 0.0
        return len(setting.results) - len(setting.finished), mean if mode == "min" else -mean

    return min((s for s in settings if s.spread(metric)[0] is not None), key=rank, default=None)


def metric_names(settings: Sequence[Setting]) -> list[str]:
    return list(
        {name: None for s in settings for result in s.finished for name in result["metrics"]}
    )


def validation_metric(settings: Sequence[Setting], asked: str | None) -> str:
    names = metric_names(settings)
    for name in [asked] if asked else ["val_error", "val_loss"]:
        if name in names:
            return name
    raise InputError(
        f"No run logged {asked or 'val_error or val_loss'}, so none can be chosen. They logged: "
        f"{some(names, 20) or 'nothing'}. Set sweep.metric; the results are kept."
    )


def runs_as_csv(settings: Sequence[Setting]) -> str:
    rows = [
        {"run": r["run"], **s.shown, "seed": r["seed"], "status": r["status"], **r["metrics"]}
        | {"seconds": r.get("seconds"), "error": r.get("error")}
        | {"first_finding": r.get("first_finding")}
        for s in settings
        for r in s.results
    ]
    return _csv(rows)


def summary_as_csv(settings: Sequence[Setting]) -> str:
    rows, names = [], metric_names(settings)
    for s in settings:
        row = {
            **s.shown,
            "chosen": s.is_chosen,
            "seeds": len(s.results),
            "finished": len(s.finished),
        }
        for name in names:
            row[f"{name}_mean"], row[f"{name}_std"] = s.spread(name)
        rows.append(row)
    return _csv(rows)


def summary_as_text(settings: Sequence[Setting], metric: str) -> str:
    """Test figures are shown for the chosen alone, so that they tempt nobody to choose by them."""

    def figure(setting: Setting, name: str) -> str | None:
        mean, std = setting.spread(name)
        return None if mean is None else f"{mean:.4g}" + ("" if std is None else f" ± {std:.2g}")

    tests = [name for name in metric_names(settings) if split_of(name) == "test"]
    rows = [
        [
            "chosen" * s.is_chosen,
            *map(as_text, s.shown.values()),
            f"{len(s.finished)} of {len(s.results)}",
            figure(s, metric),
            *(figure(s, name) if s.is_chosen else "" for name in tests),
            ", ".join(s.first_findings) or None,
        ]
        for s in settings
    ]
    return table(["", *settings[0].values, "finished", metric, *tests, "first finding"], rows)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _csv(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if value is None or (isinstance(value, int | float) and math.isfinite(value)):
            return value
        text = as_text(value)  # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text

    rows = [{**row, "version": RESULT_VERSION} for row in rows]
    columns = list({key: None for row in rows for key in row})
    writer = csv.writer(text := io.StringIO())
    writer.writerows([map(cell, columns), *([cell(row.get(c)) for c in columns] for row in rows)])
    return text.getvalue()
