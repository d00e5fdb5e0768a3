"""The course of the run up to this measurement, and the optimizers' settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.measure.optimizers import OptimizerSettings
from lightning_glorot.measure.training import NonFiniteStep


@dataclass(frozen=True)
class Run:
    """Outside a run the lists are empty. See ``RunState`` and ``Training`` for the fields.

    Attributes:
        losses, learning_rates: Pairs of step and value, for the latest steps.
    """

    settings: OptimizerSettings
    planned_steps: int | None
    optimizer_source: str | None
    loss_scale: float | None
    non_finite: NonFiniteStep | None = None
    losses: list[tuple[int, float]] = field(default_factory=list)
    learning_rates: list[tuple[int, float]] = field(default_factory=list)

    @property
    def finite_losses(self) -> list[float]:
        return [loss for _, loss in self.losses if math.isfinite(loss)]

    def with_record(self, rows: np.ndarray) -> "Run":
        def known(column: str) -> list[tuple[int, float]]:
            return rows[["step", column]][~np.isnan(rows[column])].tolist()

        return replace(self, losses=known("loss"), learning_rates=known("learning_rate"))


class RunCollector(Collector[Run]):
    """It also fetches the waiting part of the per-step record, so that one wait serves both."""

    subject = "run"

    def finish(self) -> None:
        state = self.training.state
        for index, vector in enumerate(state.recorder.on_device() if state else ()):
            self.keep(index, Tensor.detach, vector)
        if self.training.loss_scale is not None:
            self.keep("loss_scale", torch.clone, self.training.loss_scale)

    def result(self, kept: Kept) -> Run:
        training = self.training
        (scale,) = kept.get("loss_scale", [None])
        if training.state:
            training.state.recorder.receive([v for key, v in kept.items() if key != "loss_scale"])
        return Run(
            training.optimizers.settings,
            training.planned_steps,
            training.optimizer_source,
            scale,
            training.state.non_finite if training.state else None,
        )

    @staticmethod
    def merge(ranks: Sequence[Run]) -> Run:
        """All ranks get a NaN gradient from the one that has seen where it came from."""
        events = [rank.non_finite for rank in ranks if rank.non_finite]
        first = min(
            events, key=lambda e: (e.step, e.origin.stage, not e.origin.operation), default=None
        )
        return replace(ranks[0], non_finite=first)
