"""A diagnosis at each measurement of a run, and what in it is news."""

import copy
from dataclasses import replace
from typing import NamedTuple

from lightning_glorot.diagnosis import time_rules
from lightning_glorot.diagnosis.evidence import Evidence, rms
from lightning_glorot.diagnosis.findings import SEVERITIES, Diagnosis, Finding
from lightning_glorot.diagnosis.history import History
from lightning_glorot.diagnosis.remedies import sets_weights
from lightning_glorot.diagnosis.verdict import conclude, symptoms

_OVER_TIME = time_rules.sinking_sigmoid, time_rules.climbing_saturation, time_rules.dying_units
_REMEMBERED = ("activation_mean", "saturation", "dead_units")


class Progress(NamedTuple):
    diagnosis: Diagnosis
    news: list[Finding]
    history: History


def follow(evidence: Evidence, history: History, rate: float | None) -> Progress:
    """``rate`` is the largest learning rate now. The history that is passed stays as it is."""
    history, is_first = copy.deepcopy(history), not history.measurements
    found = symptoms(evidence)
    if is_first:
        _remember_start(evidence, history, found, rate)
    history.measurements += 1
    pace = time_rules.learning_rate(evidence, history, rate)
    if not is_first:
        found = _over_time(evidence, history, found, rate)
    if pace:  # It is the cause, unless the network was in trouble before the first step.
        is_cause = not history.born_with and all(f.rule != "non_finite" for f in found)
        found = [pace, *found] if is_cause else [*found, pace]

    diagnosis = conclude(evidence, found)
    news = [finding for finding in diagnosis.findings if _is_news(finding, history)]
    for finding in news:
        told = [finding, *finding.consequences] if is_first else [finding]
        history.told |= {part.rule: finding.severity for part in told}
    return Progress(diagnosis, news, history)


def _remember_start(
    evidence: Evidence, history: History, found: list[Finding], rate: float | None
) -> None:
    history.first_rate = rate
    history.born_with = [finding.rule for finding in found if finding.severity != "info"]
    history.from_zero = [n for n, s in evidence.snapshot.parameters.items() if not rms(s.weights)]
    for name, stats in evidence.snapshot.layers.items():
        values = {field: getattr(stats, field) for field in _REMEMBERED}
        history.start[name] = {field: v for field, v in values.items() if v is not None}


def _over_time(
    evidence: Evidence, history: History, found: list[Finding], rate: float | None
) -> list[Finding]:
    """Put what has changed first. If training did the harm, new weights will not mend it."""
    rules = {finding.rule: finding for finding in found}
    changes: dict[str, Finding] = {}
    for change in filter(None, (rule(evidence, history) for rule in _OVER_TIME)):
        severity = rules.get(change.rule, change).severity
        changes.setdefault(change.rule, replace(change, severity=severity))
    found = [*changes.values(), *(finding for finding in found if finding.rule not in changes)]
    found.sort(key=lambda finding: finding.rule != "non_finite")
    if history.born_with:
        return found
    slower = f"lr = {rate / 10:.3g}  # " if rate else "# Lower the rate. "
    remedy = f"{slower}It started healthy. Check the weight decay too."
    return [replace(f, remedy=remedy) if sets_weights(f.remedy) else f for f in found]


def _is_news(finding: Finding, history: History) -> bool:
    told = history.told.get(finding.rule)
    return told is None or (told == SEVERITIES[0] != finding.severity)
