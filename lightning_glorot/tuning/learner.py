"""What the search needs of a training loop, and that for a plain module."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot.capture.loss import LossFn, scalar_loss
from lightning_glorot.measure.side_pass import copy_for
from lightning_glorot.tuning.schedule import Scheduler


class Learner(ABC):
    """
    Attributes:
        batches_in_a_step: More than one under gradient accumulation.
        loss_fn: What ``diagnose`` needs to compute the same loss.
    """

    model: nn.Module
    optimizer: Optimizer
    schedulers: Sequence[Scheduler]
    loader: Iterable[Any]
    batches_in_a_step = 1
    loss_fn: Any

    def prepare(self, batch: Any) -> Any:
        """Move a batch to the device, as the loop would."""
        return copy_for(self.model, batch)

    @abstractmethod
    def loss(self, batch: Any) -> Tensor | None:
        """The loss of a prepared batch, or ``None`` if the step skips it."""

    @abstractmethod
    def update(self, batches: Sequence[Any]) -> Tensor | None:
        """Train on the batches of one step. Returns their loss before the update."""


class PlainLearner(Learner):
    def __init__(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        optimizer: Optimizer,
        scheduler: Any,
        loss_fn: LossFn | None,
    ) -> None:
        self.model, self.loader, self.optimizer, self.loss_fn = model, loader, optimizer, loss_fn
        self.schedulers = [] if scheduler is None else [Scheduler(scheduler)]

    @override
    def loss(self, batch: Any) -> Tensor | None:
        return scalar_loss(self.model, batch, self.loss_fn)

    @override
    def update(self, batches: Sequence[Any]) -> Tensor | None:
        losses: list[Any] = []

        @torch.enable_grad()  # Adafactor, for one, calls it under no_grad.
        def closure() -> Any:
            self.optimizer.zero_grad()
            losses.append(loss := self.loss(self.prepare(batches[0])))
            if loss is not None:
                loss.backward()
            return loss

        self.optimizer.step(closure)
        return losses[0]
