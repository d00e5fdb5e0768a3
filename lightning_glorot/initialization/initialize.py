"""Apply a strategy to any model."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from lightning_glorot._utils.errors import InputError, one_of
from lightning_glorot._utils.ranks import combine, fail_together, share_parameters
from lightning_glorot._utils.text import some
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers
from lightning_glorot.diagnosis.diagnose import diagnose
from lightning_glorot.diagnosis.findings import Diagnosis
from lightning_glorot.diagnosis.remedies import NewWeights, Remedy
from lightning_glorot.initialization.auto import Auto
from lightning_glorot.initialization.critical import Critical
from lightning_glorot.initialization.good_weights import spare_good_weights
from lightning_glorot.initialization.lsuv import LSUV
from lightning_glorot.initialization.strategies import Orthogonal, Strategy, VarianceScaling
from lightning_glorot.initialization.target import InitializationTarget
from lightning_glorot.measure.side_pass import prepare

STRATEGIES: dict[str, Strategy] = {
    "standard": VarianceScaling("in", 1 / math.sqrt(3)),
    **dict.fromkeys(("normalized", "glorot", "xavier"), VarianceScaling("mean")),
    "lecun": VarianceScaling("in", 1.0, "normal"),
    "he": VarianceScaling("in", math.sqrt(2), "normal"),
    "orthogonal": Orthogonal(),
    "critical": Critical(),
    "lsuv": LSUV(),
    "auto": Auto(),
}
# Calling initialize again would leave the same weights. The key is a word of the reason for that.
_INSTEAD = {
    "trained": Remedy(comment="Name the layers that are new in layers=, and pass overwrite=True."),
    "fans": Remedy(comment="Set the weights that were left yourself, with torch.nn.init."),
}


@dataclass(frozen=True)
class InitializationReport:
    """What ``initialize`` did.

    Attributes:
        changed: The names of the parameters that it set.
        skipped: Weights that it left although they were selected, with the reason for each.
        diagnosis: After "auto" or "lsuv", what is still wrong.

    Example:
        >>> print(initialize(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "he"))
        Set 2 parameters: 1.weight, 1.bias.
        Left 0: its fans are not known.
    """

    changed: tuple[str, ...]
    skipped: dict[str, str]
    diagnosis: Diagnosis | None = None

    def __str__(self) -> str:
        lines = [f"Set {len(self.changed)} parameters: {some(self.changed) or 'none'}."]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            lines.append(f"Left {some(names)}: {reason}.")
        if self.diagnosis:  # The rules that take a run or an optimizer are beside the point here.
            findings, reasons = self.diagnosis.findings, " ".join(self.skipped.values())
            if instead := next((_INSTEAD[word] for word in _INSTEAD if word in reasons), None):
                findings = [
                    replace(f, remedy=instead) if isinstance(f.remedy, NewWeights) else f
                    for f in findings
                ]
            lines.append(f"Now: {replace(self.diagnosis, findings=findings, checked=())}")
        return "\n".join(lines)


def initialize(
    model: nn.Module,
    strategy: str | Strategy,
    batch: Any = None,
    loss_fn: LossFn | None = None,
    layers: Layers | None = None,
    exclude: Layers | None = None,
    generator: torch.Generator | None = None,
    *,
    overwrite: bool = False,
) -> InitializationReport:
    """Set the dense, convolutional, recurrent and attention layers of a model, in place.

    Frozen parameters stay as they are, ties hold, and if it fails nothing has changed. Only "auto"
    sets embeddings and normalization layers too. In a process group, every rank must call "auto"
    or "lsuv", and all get the same weights.

    "auto" and "lsuv" leave the weights that look trained, and those that they build on. "auto"
    also acts only if ``diagnose`` blames the weights, and restores the old ones unless it then
    finds fewer faults. The result says what was left, and why.

    Args:
        model: Any module.
        strategy: "standard", "normalized" (or "glorot", "xavier"), "lecun", "he", "orthogonal",
            "critical", "lsuv", "auto", or an object such as ``VarianceScaling(fan="out")``.
        batch: As for ``probe``. "auto" and "lsuv" need it, and "critical" may.
        loss_fn: Likewise.
        layers: Name globs or module types to set, with all that is inside them. By default, all.
        exclude: Name globs or module types to spare.
        generator: The source of randomness; by default torch's global one.
        overwrite: Let "auto" and "lsuv" set trained and healthy weights too, as the others do.

    Example:
        >>> net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        >>> initialize(net, "normalized", exclude="2").changed
        ('0.weight', '0.bias')
        >>> initialize(net, "auto", torch.randn(64, 8)).diagnosis.healthy
        True
    """
    strategy = resolve(strategy)
    if strategy.needs_data and batch is None:
        raise InputError("This strategy sets the scale of each layer on real data. Pass batch=.")
    target = InitializationTarget(
        prepare(model, batch, loss_fn, None)[0], batch, loss_fn, layers, exclude, generator
    )
    return apply_strategy(strategy, target, together=strategy.needs_data, overwrite=overwrite)


def apply_strategy(
    strategy: Strategy, target: InitializationTarget, *, together: bool, overwrite: bool = False
) -> InitializationReport:
    """All or nothing. Ranks that work ``together`` end with the first one's weights."""
    jointly = fail_together if together else nullcontext
    is_careful = strategy.needs_data and not overwrite
    only_faults = is_careful and isinstance(strategy, Auto)

    def examine(is_wanted: bool) -> Diagnosis | None:
        with jointly():
            return diagnose(target.model, target.batch, target.loss_fn) if is_wanted else None

    if before := examine(is_careful):
        spare_good_weights(target, before, only_faults=only_faults)
        if not any(map(target.may_set, target.names)):
            return InitializationReport((), target.skipped(), before)
    try:
        with jointly():
            strategy.apply(target)
        if together:
            share_parameters(target.model)
        after = examine(strategy.needs_data)
    except BaseException:
        target.undo()
        raise
    changed = tuple(name for parameter, name in target.names.items() if parameter in target.before)
    if only_faults and before and after and _fault_counts(after) >= _fault_counts(before):
        skipped = target.skipped() | dict.fromkeys(changed, "new weights were no better")
        target.undo()
        return InitializationReport((), skipped, before)
    return InitializationReport(changed, target.skipped(), after)


def _fault_counts(diagnosis: Diagnosis) -> tuple[int, int]:
    """How many errors and warnings all ranks have, consequences included."""
    findings = [part for root in diagnosis.findings for part in (root, *root.consequences)]
    severities = combine([f.severity for f in findings], lambda ranks: list(chain(*ranks)))
    return severities.count("error"), severities.count("warning")


def resolve(strategy: str | Strategy) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    return STRATEGIES[one_of("initialization", strategy, STRATEGIES)]
