"""What a monitor does during a step that it measures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot.capture.selection import Selection
from lightning_glorot.monitoring.batch_source import BatchSource
from lightning_glorot.monitoring.loop import TrainingLoop


@dataclass(frozen=True)
class RunContext:
    """What all measurements of one monitor in one run share.

    Attributes:
        compiled_callers: The modules that have been seen to call a compiled function.
        graphs_at_start: How many graphs torch.compile had made before the run.
    """

    loop: TrainingLoop
    batches: BatchSource
    selection: Selection | None
    compiled_callers: set[nn.Module] = field(default_factory=set)
    graphs_at_start: int = field(default_factory=torch_internals.graphs_compiled)

    @property
    def has_compiled(self) -> bool:
        """Whether torch.compile has made a graph during the run."""
        return torch_internals.graphs_compiled() > self.graphs_at_start

    @property
    def may_hook_often(self) -> bool:
        """Hooks that come and go would make torch compile its graphs again."""
        return not (self._has_compiled_modules or self.has_compiled)

    @cached_property
    def _has_compiled_modules(self) -> bool:
        return torch_internals.is_compiled(self.loop.model)


class Task(ABC):
    """One measurement in progress. It begins before a batch and ends after an optimizer step."""

    def __init__(self, run: RunContext) -> None:
        self.run = run

    @abstractmethod
    def begin(self, batch: Any) -> None:
        """The first batch of the step is about to run. It is ``None`` if the loop cannot say."""

    def on_loss(self, loss: Tensor) -> None:
        """The loop is about to back-propagate this loss."""

    def after_backward(self) -> None:
        """A backward pass has ended."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete and not yet clipped."""

    def detach_hooks(self) -> None:
        """Stop following forward passes. It may be called more than once."""

    def forget_layers_since_update(self) -> None:
        """The layers that ran after the last optimizer step belong to the next step."""

    @abstractmethod
    def end(self) -> Any:
        """This rank's share of the result."""

    def assemble(self, shares: list[Any]) -> Any:
        """The result, from the shares of all ranks. It runs on rank 0."""
        return shares[0]
