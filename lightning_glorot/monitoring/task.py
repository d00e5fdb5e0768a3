"""What a monitor does during a step that it measures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.rank_exchange import RankExchange
from lightning_glorot.capture.selection import Selection
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.monitoring.batch_source import BatchSource
from lightning_glorot.monitoring.loop import Loop


@dataclass(frozen=True)
class RunContext:
    """What all measurements of one monitor in one run share.

    Attributes:
        compiled_callers: The modules that have been seen to call a compiled function.
        unused_sites: See ``Passes``.
    """

    loop: Loop
    batches: BatchSource
    selection: Selection | None
    ranks: RankExchange
    compiled_callers: set[nn.Module] = field(default_factory=set)
    unused_sites: set[int] = field(default_factory=set)
    _graphs_at_start: int = field(default_factory=torch_internals.graphs_compiled)

    def is_eager(self) -> bool:
        """If not, hooks that come and go at every step would make torch compile graphs again."""
        has_compiled = torch_internals.graphs_compiled() > self._graphs_at_start
        return not (has_compiled or self._has_compiled_modules)

    @cached_property
    def _has_compiled_modules(self) -> bool:
        return torch_internals.is_compiled(self.loop.wrapper)


class Task(ABC):
    """One measurement in progress. It begins before a batch and ends after an optimizer step."""

    def __init__(self, run: RunContext) -> None:
        self.run, self.notes = run, list[NotMeasured]()

    @abstractmethod
    def begin(self, batch: Any) -> None:
        """The first batch of the step is about to run. It is ``None`` if the loop cannot say."""

    def on_loss(self, loss: Tensor, factor: float | Tensor) -> None:
        """It is about to be back-propagated. ``factor`` undoes any scaling and dividing."""

    def after_backward(self) -> None:
        """A backward pass has ended."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete and not yet clipped."""

    def detach_hooks(self) -> None:
        """Stop following forward passes. It may be called more than once."""

    @abstractmethod
    def end(self) -> Any:
        """This rank's share of the result."""

    def assemble(self, shares: list[Any]) -> Any:
        """The result, from the shares of all ranks. It runs on rank 0."""
        return shares[0]
