"""Runs short trials from the same weights on the same batches, each on a copy of its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot.diagnosis.diagnose import diagnose
from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.tuning.batches import endless
from lightning_glorot.tuning.learner import Learner
from lightning_glorot.tuning.sandbox import Sandbox
from lightning_glorot.tuning.schedule import Schedule

_DEPENDS_ON_THE_RATE = ["weight_decay"]
SCORED_BATCHES = 8


class TrialRunner:
    """
    Args:
        sandbox: It copies the learner for each trial.
        on_update: Called after each update, for a progress bar.
    """

    def __init__(
        self, learner: Learner, sandbox: Sandbox, max_steps: int, on_update: Callable[[], Any]
    ) -> None:
        self._learner, self._sandbox, self._on_update = learner, sandbox, on_update
        self.schedule = Schedule.of(learner.optimizer, learner.schedulers, max_steps)

    def findings(self) -> tuple[Finding, ...]:
        """The warnings and errors of a diagnosis on the first batch."""
        with self._trial() as (learner, batches):
            with forked_generators(learner.model):
                batch = learner.prepare(next(batches))
            diagnosis = diagnose(
                learner.model,
                batch,
                learner.loss_fn,
                optimizer=learner.optimizer,
                ignore=_DEPENDS_ON_THE_RATE,
            )
            self._check_is_private(learner.loss(batch))
        return tuple(finding for finding in diagnosis.findings if finding.severity != "info")

    def ramp(self, rates: list[float], has_risen: Callable[[list[float]], bool]) -> list[float]:
        """Update on one batch at each rate in turn. Returns the loss before each update."""
        losses = []
        with self._trial() as (learner, batches):
            fixed = list(islice(batches, learner.batches_in_a_step))
            for lr in rates:
                self.schedule.apply_peak(learner.optimizer, lr)
                losses.append(_number(learner.update(fixed)))
                self._on_update()
                if has_risen(losses):
                    break
        return losses

    def run(self, lr: float, steps: int) -> list[float]:
        """Train through the whole schedule in so many steps, and score the batches that follow.

        At a rate of 0 it only reads the batches.
        """
        with self._trial() as (learner, batches):
            for step in range(steps):
                own = list(islice(batches, learner.batches_in_a_step))
                if not lr:
                    continue
                self.schedule.apply(learner.optimizer, lr, step, steps)
                loss = _number(learner.update(own))
                self._on_update()
                if loss == math.inf:
                    return [math.inf] * SCORED_BATCHES
            with torch.no_grad():
                scored = islice(batches, SCORED_BATCHES)
                return [_number(learner.loss(learner.prepare(batch))) for batch in scored]

    def _check_is_private(self, loss: Tensor | None) -> None:
        for leaf in graph_leaves([] if loss is None else [loss]):
            if self._sandbox.is_original(leaf):
                raise InputError(
                    f"The loss reaches a weight of shape {list(leaf.shape)} in a way that the "
                    "search cannot lead to its copy, such as a cache or a library's registry. "
                    "Reach it through the model, or through a variable."
                )

    @contextmanager
    def _trial(self) -> Iterator[tuple[Learner, Iterator[Any]]]:
        with (
            # The learner's own copy guards its memory by a mode, which would only slow this one.
            torch_internals.without_dispatch_modes(),
            forked_generators(self._learner.model),
            self._sandbox.copy_of(self._learner) as learner,
        ):
            yield learner, endless(learner.loader)


def _number(loss: Tensor | None) -> float:
    """A skipped batch gives NaN, and a loss that is not finite gives infinity."""
    if loss is None:
        return math.nan
    return value if math.isfinite(value := loss.item()) else math.inf
