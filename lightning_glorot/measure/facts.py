"""What a run really did, added up as it goes. docs/facts.md describes each entry."""

import math
import operator
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import filterfalse
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.files import strict
from lightning_glorot._utils.provenance import commit, versions
from lightning_glorot._utils.tensors import local_values, to_host
from lightning_glorot.measure.collectors.step_facts import StepFacts
from lightning_glorot.measure.snapshot import Snapshot

_MOST_BATCHES, _MOST_NAMES = 100_000, 20


class Batches(NamedTuple):
    """How many steps had inputs, how many repeated the step before, and the distinct batches."""

    steps: int = 0
    repeats: int = 0
    distinct: int = 0


class Facts:
    """The steps' facts come from every step, and the others from the measured ones."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}
        self._weights, self._passes = _Weights(), Counter[tuple[int, int]]()
        self._batches, self._distinct = 0, set[int]()
        self._steps = self._repeats = self._last_mark = 0
        self._clipped: list[tuple[Tensor, float]] = []

    @property
    def batches(self) -> Batches:
        return Batches(self._steps, self._repeats, len(self._distinct))

    @property
    def clips(self) -> bool:
        return "clipping" in self._known

    def begin(self, ranks: int) -> None:
        self._known |= {"seed": self._known.get("seed", torch.initial_seed()), "ranks": ranks}

    def add_steps(
        self, rows: np.ndarray, batch_marks: list[int], step_marks: Iterable[int]
    ) -> None:
        for name in ("loss", "learning_rate"):
            if values := list(filterfalse(math.isnan, rows[name].tolist())):
                known = self._known.setdefault(name, {})
                known.setdefault("first", values[0])
                known |= {"peak": max(*values, known.get("peak", -math.inf)), "last": values[-1]}
        counted = batch_marks[: _MOST_BATCHES - self._batches]
        self._batches += len(counted)
        self._distinct.update(counted)
        for mark in filter(None, step_marks if counted else ()):
            self._steps, self._repeats = self._steps + 1, self._repeats + (mark == self._last_mark)
            self._last_mark = mark
        if self._clipped:
            self._count_clipping()

    def add_clipping(self, kind: str, limit: Any, norm: Tensor | None) -> None:
        clipping = self._known.setdefault("clipping", {"calls": 0, "acted": 0})
        clipping["by"], clipping["limit"] = kind, float(limit)
        clipping["calls"] += 1
        if norm is None or clipping["acted"] is None:
            clipping["acted"] = None
        elif type(norm) is Tensor and norm.is_cpu:
            clipping["acted"] += norm.item() > clipping["limit"]
        else:  # Reading it now would wait for the device.
            self._clipped.append((norm, clipping["limit"]))

    def add_validation(self, is_training: bool, has_gradients: bool) -> None:
        counts = self._known.setdefault("validation", Counter[str]())
        counts.update(count=1, in_training_mode=is_training + 0, with_gradients=has_gradients + 0)

    def add_measurement(self, snapshot: Snapshot, step: StepFacts, has_probe_batch: bool) -> None:
        known = self._known
        known["has_probe_batch"] = has_probe_batch or known.get("has_probe_batch", False)
        if "start" not in known:
            known |= {"start": _scales(snapshot), **commit()}
        known |= {"model": step.model, "autocast": step.autocast or known.get("autocast")}
        for name, tensors in (("inputs", step.inputs), ("targets", step.targets)):
            if not any(note.is_temporary for note in snapshot.not_measured):
                known[name] = _widened(known.get(name, []), tensors)
        if step.loss_source:
            known.setdefault("loss", {})["source"] = step.loss_source
        classes = [
            [x["class"] for x in found] for found in (known.get("optimizers", []), step.optimizers)
        ]
        if classes[0] != classes[1]:
            known["optimizers"] = step.optimizers
        self._passes.update(step.backward_passes)
        self._weights.add(snapshot, step)

    def to_dict(self, *, has_scaler: bool) -> dict[str, Any]:
        known = dict(self._known)
        if model := known.get("model"):
            known["model"] = model | self._weights.to_dict()
            known["precision"] = {
                "weights": known["model"].pop("dtypes"),
                "device": known["model"].pop("device"),
                "autocast": known.pop("autocast"),
                "loss_scaler": has_scaler,
            }
        if self._batches:
            known["batches"] = {"seen": self._batches, "distinct": len(self._distinct)}
        if self._passes:  # The usual case, and of several such the one that loses most.
            made, reached = max(self._passes, key=lambda p: (self._passes[p], p[0] - p[1], p[0]))
            known["backward_passes"] = {"made": made, "reached_update": reached}
        return strict(known | {"versions": versions()})

    def _count_clipping(self) -> None:
        clipped, self._clipped = self._clipped, []
        if self._known["clipping"]["acted"] is not None:
            norms, limits = zip(*clipped, strict=True)
            with torch_internals.without_function_modes():
                values = to_host([local_values(norm).float().flatten() for norm in norms])
            self._known["clipping"]["acted"] += sum(map(operator.gt, map(np.max, values), limits))


class _Weights:
    """A tensor counts with all its weights once any of them has had a gradient, or has moved."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._at_first: dict[str, tuple[float, float]] = {}
        self._trainable, self._with_gradient, self._moved = set[str](), set[str](), set[str]()

    def add(self, snapshot: Snapshot, step: StepFacts) -> None:
        self._trainable = step.trainable
        self._with_gradient |= step.left_out & snapshot.parameters.keys()
        for name, stats in snapshot.parameters.items():
            self._sizes[name] = math.prod(stats.shape)
            if (gradients := stats.weight_gradients) and (gradients.rms or gradients.non_finite):
                self._with_gradient.add(name)
            now = (stats.weights.mean, stats.weights.std) if stats.weights else (0.0, 0.0)
            first = self._at_first.setdefault(name, now)
            is_close = partial(math.isclose, rel_tol=1e-5, abs_tol=1e-5 * first[1])
            # Weights that start at zero have no ratio, and their first update shows only later.
            if stats.update_ratio or not all(map(is_close, first, now)):
                self._moved.add(name)

    def to_dict(self) -> dict[str, Any]:
        if not self._sizes:
            return {}
        trainable = [name for name in self._sizes if name in self._trainable]
        return {
            "got_gradients": sum(self._sizes[name] for name in self._with_gradient),
            "moved": sum(self._sizes[name] for name in self._moved),
            "without_gradient": [n for n in trainable if n not in self._with_gradient][
                :_MOST_NAMES
            ],
            "unmoved": [name for name in trainable if name not in self._moved][:_MOST_NAMES],
        }


def _scales(snapshot: Snapshot) -> dict[str, Any] | None:
    """Of the weight matrices, in units of 1/√fan-in."""
    scales = [
        stats.weights.rms * math.prod(stats.shape[1:]) ** 0.5
        for stats in snapshot.parameters.values()
        if stats.weights and stats.weights.num and len(stats.shape) > 1
    ]
    if not scales:
        return None
    spread = [scale for scale in scales if scale] or [0.0]
    extremes = {"lowest": min(spread), "median": median(spread), "highest": max(spread)}
    return {"matrices": len(scales), "zero": scales.count(0), **extremes}


def _widened(known: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first shapes stay, the ranges grow, and the share that is ignored is the mean."""
    if [x["dtype"] for x in known] != [x["dtype"] for x in new]:
        return known or new
    for old, tensor in zip(known, new, strict=True):
        count = old["batches"] = old.get("batches", 1) + 1
        old |= {
            "min": np.minimum(old["min"], tensor["min"]),
            "max": np.maximum(old["max"], tensor["max"]),
        }
        if "ignored" in old and "ignored" in tensor:
            old["ignored"] += (tensor["ignored"] - old["ignored"]) / count
    return known
