"""The base of the collectors."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.tensors import is_sharded, plain_arithmetic
from lightning_glorot.capture.hooks import Call
from lightning_glorot.capture.layer_finder import LayerCall, LayerFinder
from lightning_glorot.measure.tensor_recorder import TensorRecorder
from lightning_glorot.measure.training import Training
from lightning_glorot.statistics.reduce import Measure

Result = TypeVar("Result")
Kept = Mapping[Hashable, list[float]]


class Collector(ABC, Generic[Result]):
    """Follows the measured pass, and turns what it sees into plain values that ranks can send.

    Attributes:
        subject: What to call it, if one of its measures fails.
    """

    subject: ClassVar[str]

    def __init__(self, finder: LayerFinder, tensors: TensorRecorder, training: Training) -> None:
        # The finder holds us. A cycle would keep the model's memory until a garbage collection.
        self.finder: LayerFinder = weakref.proxy(finder)
        self._tensors, self.training = tensors, training
        self._kept: set[Hashable] = set()

    def on_batch(self, tensor: Tensor) -> None:
        """One of the tensors that the pass starts from."""

    def on_output(self, layer: LayerCall, z: Tensor) -> None:
        """A layer's output."""

    def on_module(self, module: str) -> None:
        """A module of the model is about to run."""

    def on_entry(self, module: str, args: Sequence[Any]) -> None:
        """The positional arguments of the model, or of a part that no other part has called."""

    def on_outermost_output(self, module: str, z: Tensor) -> None:
        """The output of the model, or of a part that was called from outside it."""

    def on_weights(self, module: str, tensors: Sequence[Tensor], owner: nn.Module) -> None:
        """The floating-point arguments of a call that applies a module's weights."""

    def on_attention(self, module: str, call: Call) -> None:
        """The call that weighs the keys: a softmax, or a fused attention."""

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        """Any torch function that returned a tensor, with the first of those."""

    def on_loss(self, loss: Tensor) -> None:
        """The loss of the pass, perhaps scaled."""

    def on_real_loss(self, loss: Tensor) -> None:
        """The training loop is about to back-propagate this loss, which may be of another pass."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete, and this optimizer is about to step."""

    def finish(self) -> None:
        """The last chance to call ``keep``. In a run, the update has been made."""

    @abstractmethod
    def result(self, kept: Kept) -> Result:
        """The evidence, given the values of everything that was passed to ``keep``."""

    @staticmethod
    def merge(ranks: Sequence[Result]) -> Result:
        """One result from those of all ranks. By default the first rank speaks for all."""
        return ranks[0]

    @staticmethod
    def lasts(result: Result) -> bool:
        """Whether this tells of the graph and not of the values, so that it holds for a while."""
        return False

    def keep(self, key: Hashable, measure: Callable[..., Tensor], *tensors: Tensor) -> None:
        """Keep ``measure(*tensors)``, once for each key, in full precision and outside autograd."""
        self._once(key, tensors, lambda: self._tensors.keep(type(self), key, measure(*tensors)))

    def keep_row(self, key: Hashable, measure: Measure, tensor: Tensor, sample: Measure) -> None:
        """Like ``keep``, but ``measure`` takes a stack of many ``sample(tensor)``, a row each."""
        self._once(
            key, [tensor], lambda: self._tensors.measure(type(self), key, measure, sample(tensor))
        )

    def _once(self, key: Hashable, tensors: Sequence[Tensor], keep: Callable[[], None]) -> None:
        if key in self._kept or any(t.is_nested or is_sharded(t) or not t.numel() for t in tensors):
            return
        self._kept.add(key)
        try:
            with plain_arithmetic(tensors[0].device):
                keep()
        except (RuntimeError, TypeError, IndexError) as error:
            contain(error)  # One odd call must not cost all the rest.
            self.finder.note(f"the diagnosis's {self.subject} check, on an unusual call")
