"""Rules that compare a measurement with the start of the run."""

import math
from statistics import median_low

from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.diagnosis.history import History

_USUAL_UPDATE = 3e-3


def sinking_sigmoid(evidence: Evidence, history: History) -> Finding | None:
    """Figure 2 of Glorot and Bengio (2010)."""
    if len(evidence.trunk) < 2 or "sigmoid" not in (top := evidence.trunk[-1]).stats.kind:
        return None
    then, now = history.start.get(top.name, {}).get("activation_mean"), top.stats.activation_mean
    if then is None or now is None or not now < min(0.1, then / 3):
        return None
    message = (
        f"The top sigmoid's mean has sunk from {then:.2f} to {now:.2f}: the output leans on its "
        "biases and pushes this layer to where it is flat."
    )
    return Finding("saturation", "warning", (top.name,), message, values={"mean": now})


def climbing_saturation(evidence: Evidence, history: History) -> Finding | None:
    """Figure 3 of the same."""
    risen = _risen(evidence, history, "saturation", by=0.25, to=0.3)
    if len(risen) < 2:
        return None
    share = next(iter(risen.values()))
    message = (
        f"Saturation has climbed through {len(risen)} layers, to {share:.0%} in the lowest, so "
        "less and less gradient passes."
    )
    remedy = "# Use softsign or a rectifier, a lower rate, or weight decay."
    return Finding("saturation", "warning", tuple(risen), message, remedy, {"saturation": share})


def dying_units(evidence: Evidence, history: History) -> Finding | None:
    if not (risen := _risen(evidence, history, "dead_units", by=0.4, to=0.75)):
        return None
    name, share = next(iter(risen.items()))
    message = (
        f"Dead units have gone from {history.start[name]['dead_units']:.0%} to {share:.0%}, and "
        "with no gradient they cannot come back."
    )
    return Finding("dead_units", "warning", tuple(risen), message, values={"dead_units": share})


def learning_rate(evidence: Evidence, history: History, rate: float | None) -> Finding | None:
    """It also counts this measurement in the history."""
    ratios = {
        name: stats.update_ratio
        for name, stats in evidence.snapshot.parameters.items()
        if len(stats.shape) > 1
        if stats.update_ratio is not None and math.isfinite(stats.update_ratio)
    }
    largest = max(ratios.values(), default=0)
    if not ratios or (largest == 0 and rate != 0):  # A loss scaler skipped the step.
        return None
    typical = median_low([r for name, r in ratios.items() if name not in history.from_zero] or [0])
    # Adam's first steps move every weight by the whole rate.
    is_large = typical > 0.1 and (evidence.snapshot.step or 0) >= 4
    history.large_updates = history.large_updates + 1 if is_large else 0
    is_tiny = largest < 3e-6 and rate == history.first_rate and history.tiny_updates >= 0
    history.tiny_updates = history.tiny_updates + 1 if is_tiny else -1

    if typical > 0.5 or history.large_updates >= 2:
        ratio, effect = typical, "so it overwrites what was learned"
    elif history.tiny_updates >= 3:
        ratio, effect = largest, "so they barely move"
    else:
        return None
    message = f"One step changes the weights by {ratio:.2g} of their size, {effect}."
    remedy = f"# {'Lower' if ratio > _USUAL_UPDATE else 'Raise'} the learning rate."
    if rate and ratio:
        remedy = f"lr = {rate * _USUAL_UPDATE / ratio:.0e}  # It is {rate:.3g}."
    layers = tuple(sorted(ratios, key=ratios.__getitem__, reverse=True))
    return Finding("learning_rate", "warning", layers, message, remedy, {"update_ratio": ratio})


def _risen(
    evidence: Evidence, history: History, field: str, by: float, to: float
) -> dict[str, float]:
    risen = {}
    for name, stats, _ in evidence.trunk:
        then, now = history.start.get(name, {}).get(field), getattr(stats, field)
        if then is not None and now is not None and now >= max(to, then + by):
            risen[name] = now
    return risen
