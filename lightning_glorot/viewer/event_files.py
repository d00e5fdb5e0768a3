"""Reads what the event files hold, for logs of the first release, which have no run file."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.measure.record.rows import finite_or_inf
from lightning_glorot.measure.snapshot import HISTOGRAMS
from lightning_glorot.statistics.catalog import PANELS
from lightning_glorot.viewer.run import Column, Run
from lightning_glorot.writers.run_file import HISTOGRAM, STEP, rebin

_NOTE = (
    "This run has only event files. They hold at most 24 layers, no record of every step, and no "
    "list of what was checked."
)
# The tags that Lightning's users and its LearningRateMonitor most often log.
_CURVES = {"loss": r"(train[_/])?loss(_step)?", "learning_rate": r"lr(-\w+)?"}


def read_event_files(name: str, paths: Sequence[Path]) -> Run | None:
    """``None`` if no monitor has written to them."""
    run, findings = Run(name, notes=[_NOTE]), []
    found: dict[tuple[str, int], dict[tuple[int, str], Any]] = defaultdict(dict)
    curves: dict[int, dict[str, float]] = defaultdict(dict)
    for step, value in _values(paths):
        if tag := re.fullmatch(r"(\w+)/(\d+)_(.*)", value.tag, re.S):
            if tag[1] in PANELS:
                found[tag[1], step][int(tag[2]), tag[3]] = finite_or_inf(value.simple_value)
            elif tag[1] in HISTOGRAMS:
                h = value.histo
                packed = rebin([(h.bucket_limit, h.bucket, h.min, h.max)])[0]
                found[tag[1], step][int(tag[2]), tag[3]] = packed
        elif value.tag.startswith("diagnosis/"):
            findings.append(_finding(value.tensor.string_val[0].decode(), step))
        for curve, pattern in _CURVES.items():
            if re.fullmatch(pattern, value.tag):
                curves[step][curve] = finite_or_inf(value.simple_value)
    for (statistic, step), by_layer in found.items():
        labels, dtype = sorted(by_layer), "<f4" if statistic in PANELS else HISTOGRAM
        load = partial(np.array, [by_layer[label] for label in labels], dtype)
        run.add(statistic, step, Column([layer for _, layer in labels], load))
    columns = (STEP.names or ())[1:]
    rows = [
        (step, *(c.get(name, math.nan) for name in columns)) for step, c in sorted(curves.items())
    ]
    run.add_steps(np.array(rows, STEP))
    run.verdicts = [
        {"findings": findings[: n + 1], "step": f["step"]} for n, f in enumerate(findings)
    ]
    return run if found else None


def _values(paths: Sequence[Path]) -> Iterator[tuple[int, Any]]:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for path in paths:
        for event in LegacyEventFileLoader(str(path)).Load():
            yield from ((event.step, value) for value in event.summary.value)


def _finding(text: str, step: int) -> dict[str, Any]:
    """From the text that the Text tab shows: a heading, and rows with a label each."""
    heading, *lines = (line.removeprefix("    ") for line in text.splitlines())
    rows: dict[str, str] = defaultdict(str)
    label = ""
    for line in lines:
        label = line[:9].strip() or label
        rows[label] = f"{rows[label]} {line[9:]}".strip()
    severity, _, rule = heading.partition(" ")
    later = rows["hence"].split(", ") if rows["hence"] else []
    return {
        "rule": rule.strip(),
        "severity": severity.lower(),
        "layers": list(filter(None, re.sub(r" and [\d,]+ more$", "", rows["at"]).split(", "))),
        "message": rows["what"],
        "remedy": rows["fix"],
        "values": {},
        "consequences": [Finding(name, severity.lower(), (), "").to_dict() for name in later],
        "step": step,
        "source": rows["line"] or None,
    }
