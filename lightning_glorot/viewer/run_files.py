"""Reads the run files of one folder."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_glorot._utils.errors import InputError, check_version
from lightning_glorot.viewer.run import Column, Run, axis_of
from lightning_glorot.writers.run_file import FORMAT_VERSION, HISTOGRAM, STEP, decode


def read_run_files(name: str, paths: Sequence[Path]) -> Run:
    """The paths are in the order in which they were written."""
    run, verdicts = Run(name), list[dict[str, Any]]()
    for path in paths:
        names: dict[str, list[str]] = {}
        for record in _records(path, run):
            try:
                if record["kind"] == "start":
                    run.forget_from(record["step"])
                    verdicts = [v for v in verdicts if v["step"] < record["step"]]
                    run.settings = record["settings"]
                elif record["kind"] == "names":
                    names = record
                elif record["kind"] == "measurement":
                    _add_measurement(run, record, names)
                elif record["kind"] == "steps":
                    run.steps.append(decode(record["rows"], STEP))
                elif record["kind"] == "verdict":
                    verdicts.append(record)
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{path} is damaged: it has a bad {error}.") from error
    run.verdict = verdicts[-1] if verdicts else None
    return run


def _add_measurement(run: Run, record: dict[str, Any], names: dict[str, list[str]]) -> None:
    for part, dtype in (("values", "<f4"), ("histograms", HISTOGRAM)):
        for statistic, text in record[part].items():
            column = Column(names[axis_of(statistic)], partial(decode, text, dtype))
            if len(text) != 4 * math.ceil(len(column.names) * np.dtype(dtype).itemsize / 3):
                raise ValueError(f"length of {statistic}")
            run.add(statistic, record["step"], column)


def _records(path: Path, run: Run) -> Iterator[dict[str, Any]]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
            except ValueError as error:
                if line.endswith(b"\n"):
                    raise InputError(f"Line {number} of {path} is damaged.") from error
                run.notes.append(
                    f"{path.name} is cut off in line {number}, as happens when a run is killed or "
                    "is still writing. The report has everything before that."
                )
                return
            if number == 1:
                found = record.get("version") if isinstance(record, dict) else None
                check_version(f"run file {path}", found, FORMAT_VERSION)
            yield record
