"""What the core needs to know about a training loop. Each adapter implements this."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils.terminal import show
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.measure.record.recorder import BatchPosition
from lightning_glorot.measure.side_pass import copy_for
from lightning_glorot.writers.writer import Writer


class TrainingLoop(ABC):
    """The defaults describe a plain loop.

    Attributes:
        model: The user's module, without wrappers such as DDP.
        can_repeat_step: Whether the model has a ``training_step`` that only computes a loss.
        has_one_backward: Whether every rank makes just one backward pass for each batch.
        shows_every_loss: Whether ``on_loss`` comes at every step, and not only at measured ones.
        shows_end_of_backward: Whether ``after_backward`` comes right after each backward pass.
        flattens_parameters: Whether the weights are kept in flat buffers, as under FSDP1.
        optimizer_source: Where the user's code makes the optimizers, if the loop knows that.
        planned_steps: The length of the run, likewise.
        position: Where the current batch stands in the data.
    """

    model: nn.Module
    rank: int
    world_size: int
    can_repeat_step = False
    has_one_backward = True
    shows_every_loss = True
    shows_end_of_backward = False
    flattens_parameters = False
    optimizer_source: str | None = None
    planned_steps: int | None = None
    position = BatchPosition()

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of the step that is running, which is the x axis of the logs."""

    @property
    @abstractmethod
    def optimizers(self) -> OptimizerView: ...

    @property
    @abstractmethod
    def scaler(self) -> Any:
        """The loop's GradScaler, or ``None``."""

    @property
    @abstractmethod
    def loss_divisor(self) -> int:
        """What the loop has divided the loss by, for accumulation, before it showed it to us."""

    @property
    @abstractmethod
    def is_loss_scaled(self) -> bool:
        """Whether it has also multiplied it by the loss scale."""

    @abstractmethod
    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        """The loss scale that is still in the gradients, just before this optimizer's step."""

    @abstractmethod
    def open_writer(self, start: int, run_id: str | None, show: Callable[[str], None]) -> Writer:
        """The arguments are those of ``Writer``."""

    def print(self, text: str) -> None:
        """Show a finding to the user. Only rank 0 is asked to."""
        show(text)

    def note(self, text: str) -> None:
        """Likewise, for what matters less."""
        show(text)

    @abstractmethod
    def stop(self) -> None:
        """Ask the loop to end after this step. All ranks are asked together."""

    @property
    def device(self) -> torch.device:
        return next(
            (parameter.device for parameter in self.model.parameters()), torch.device("cpu")
        )

    @property
    def may_skip_steps(self) -> bool:
        """Whether a loss scaler skips the updates that are not finite."""
        return self.scaler is not None

    @property
    def default_probe_batch(self) -> Callable[[], Any] | None:
        """What makes a probe batch, if a side pass is allowed and the user has given none."""
        return None

    def settings(self) -> dict[str, Any]:
        """What a report compares between runs."""
        count = sum(p.numel() for p in self.model.parameters() if not nn.parameter.is_lazy(p))
        found = {"model": type(self.model).__name__, "parameters": f"{count:,}"}
        return found | {"ranks": str(self.world_size)} | self.optimizers.description

    def is_step_complete(self) -> bool:
        """At the end of a batch: whether it was the last of its step."""
        return True

    def logs_this_step(self) -> bool:
        """Whether the user has asked for logs at this step, and so expects the ranks to meet."""
        return False

    def loss_factor(self) -> float | Tensor:
        """What undoes that dividing and scaling."""
        scale = self.loss_scale() if self.is_loss_scaled else None
        return self.loss_divisor if scale is None else self.loss_divisor / scale

    def loss_scale(self) -> Tensor | None:
        """The GradScaler's factor, on the device: ``get_scale`` would wait for it."""
        return self.scaler and self.scaler.scale(torch.ones((), device=self.device))

    def prepare_probe_batch(self, batch: Any) -> Any:
        """Move and cast a probe batch, as the loop does a training batch."""
        return copy_for(self.model, batch)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which the loop runs its forward pass."""
        return nullcontext()

    def not_measured(self) -> list[NotMeasured]:
        """What the loop keeps us from seeing at this step."""
        return []
