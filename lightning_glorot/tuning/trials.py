"""Runs short trials from the same weights on the same batches, and undoes each."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot._utils.tensors import map_tensors
from lightning_glorot.capture.host_backup import HostBackup
from lightning_glorot.tuning.batches import endless, position_kept
from lightning_glorot.tuning.learner import Learner
from lightning_glorot.tuning.schedule import Schedule

SCORED_BATCHES = 8


class TrialRunner:
    """
    Args:
        on_update: Called after each update, for a progress bar.
    """

    def __init__(self, learner: Learner, max_steps: int, on_update: Callable[[], Any]) -> None:
        self._learner, self._on_update = learner, on_update
        self.schedule = Schedule.of(learner.optimizer, learner.schedulers, max_steps)
        self._fresh = [
            (part, copy.deepcopy(map_tensors(Tensor.cpu, part.state_dict())))
            for part in (learner.optimizer, learner.scaler)
            if part is not None
        ]

    def first_batch(self) -> Any:
        with self._undone() as batches:
            return self._learner.prepare(next(batches))

    def ramp(self, rates: list[float], has_risen: Callable[[list[float]], bool]) -> list[float]:
        """Update on one batch at each rate in turn. Returns the loss before each update."""
        learner, losses = self._learner, []
        with self._undone() as batches:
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
        learner = self._learner
        with self._undone() as batches:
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

    @contextmanager
    def _undone(self) -> Iterator[Iterator[Any]]:
        model = self._learner.model
        for part, state in self._fresh:
            part.load_state_dict(copy.deepcopy(state))
        with (
            forked_generators(model),
            HostBackup(model),
            position_kept(self._learner.loader) as loader,
        ):
            yield endless(loader)


def _number(loss: Tensor | None) -> float:
    """A skipped batch gives NaN, and a loss that is not finite gives infinity."""
    if loss is None:
        return math.nan
    return value if math.isfinite(value := loss.item()) else math.inf
