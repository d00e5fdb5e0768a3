"""Sketches of a pass's batch and buffers, and at a run's first measurement of each operation."""

import math
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_glorot._utils.source import calling_line, user_line
from lightning_glorot._utils.tensor_map import TensorMap
from lightning_glorot._utils.tensors import is_plain
from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.statistics.sketch import WIDTH, Sketched, sample, scaled, sketch

_MOST_TENSORS, _MOST_OPERATIONS = 16, 20_000
# Of a longer pass, so many are kept from its start and from its end.
_FIRST_OPERATIONS, _LAST_OPERATIONS = 1200, 600
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "multinomial", "gumbel", "uniform", "rrelu")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


class Operation(NamedTuple):
    """
    Attributes:
        module: The innermost of the model's that was running, or ``None`` outside them all.
        inputs: The numbers of the operations that made its arguments.
        draws: For one that draws random numbers, a checksum of its options. Else it is 0.
        options: A checksum of its keywords that are switches or fractions, such as ``is_causal``.
    """

    number: int
    name: str
    source: str | None
    module: str | None
    shape: Sequence[int]
    inputs: Sequence[int]
    has_weights: bool
    draws: int
    options: int


@dataclass(frozen=True)
class Trace:
    """
    Attributes:
        values, gradients: The sketches of each operation's result, and of the gradient that it got.
    """

    examples: int
    data: list[Sketched]
    buffers: list[Sketched]
    operations: list[Operation]
    values: list[np.ndarray]
    gradients: list[np.ndarray]


class TraceCollector(Collector[Trace]):
    subject = "fingerprint"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_tracing = self._is_first = bool(
            self.training.state and self.training.state.is_first
        )
        self._operations, self._numbers = (
            list[Operation](),
            TensorMap[int](self.finder.model.buffers()),
        )
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        self._tensors_in_batch = 0
        for name, buffer in self.finder.model.named_buffers() if self._is_first else ():
            if not nn.parameter.is_lazy(buffer):
                self._add("buffer", name, buffer)

    def on_batch(self, tensor: Tensor) -> None:
        """The norm of a number or two would give them away."""
        if self._tensors_in_batch < _MOST_TENSORS and not tensor.is_nested and tensor.numel() > 2:
            self._tensors_in_batch += 1
            self._add(
                "data",
                str(tensor.dtype).removeprefix("torch.") + f" #{self._tensors_in_batch}",
                tensor,
            )

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        if not self._is_tracing or (number := len(self._operations)) == _MOST_OPERATIONS:
            return
        if isinstance(result, nn.Parameter) or nn.parameter.is_lazy(result) or result.is_nested:
            return
        finder = self.finder
        self._operations.append(
            Operation(
                number,
                call.name,
                user_line() or calling_line(),
                finder.known_name(finder.running_module) if finder.is_in_module else None,
                tuple(result.shape),
                [n for n in map(self._numbers.get, arguments) if n is not None],
                any(isinstance(tensor, nn.Parameter) for tensor in arguments),
                _draws(call),
                _options(call),
            )
        )
        for tensor in call.results:
            self._numbers[tensor] = number
        if result.numel() > 2 or result.requires_grad:
            self._sketch(number, result)
        finder.hooks.on_gradient(result, lambda gradient: self._on_gradient(number, gradient))

    def result(self, kept: Kept) -> Trace:
        def sketch_of(key: Hashable, shape: Sequence[int]) -> np.ndarray:
            return scaled(kept[key], math.prod(shape)) if key in kept else np.full(WIDTH, np.nan)

        def sketched(kind: str) -> list[Sketched]:
            shapes = self._shapes.items()
            return [
                (key[1], shape, sketch_of(key, shape)) for key, shape in shapes if key[0] == kind
            ]

        # What no gradient has reached, and feeds nothing that one has, is no part of the loss.
        used = {op.number for op in self._operations if ("gradient", op.number) in kept}
        for operation in reversed(self._operations):
            used.update(operation.inputs if operation.number in used else ())
        operations = [op for op in self._operations if op.number in used or not used]
        del operations[_FIRST_OPERATIONS:-_LAST_OPERATIONS]
        return Trace(
            self.finder.examples,
            sketched("data"),
            sketched("buffer"),
            operations,
            [sketch_of(op.number, op.shape) for op in operations],
            [sketch_of(("gradient", op.number), op.shape) for op in operations],
        )

    def _add(self, kind: str, name: str, tensor: Tensor) -> None:
        self._shapes[kind, name] = tuple(tensor.shape)
        self._sketch((kind, name), tensor)

    def _on_gradient(self, number: int, gradient: Tensor) -> None:
        self._sketch(("gradient", number), gradient, getattr(self.finder, "gradient_factor", None))

    def _sketch(self, key: Hashable, tensor: Tensor, factor: Any = None) -> None:
        def sampled(values: Tensor) -> Tensor:
            return sample(values) if factor is None else sample(values) * factor

        if is_plain(tensor) and not (tensor.is_meta or tensor.is_quantized):
            self.keep_row(key, sketch, tensor, sampled)


def _options(call: Call) -> int:
    options = {k: v for k, v in call.kwargs.items() if type(v) in (bool, float) and k != "inplace"}
    return zlib.crc32(repr(sorted(options.items())).encode()) % 2**16


def _draws(call: Call) -> int:
    options = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, int | float)]
    drops = call.name in _ATTENTION and any(type(x) is float and 0 < x < 1 for x in options)
    is_random = drops or (
        any(word in call.name for word in _RANDOM) and "normalize" not in call.name
    )
    return is_random and zlib.crc32(repr(options).encode()) | 1
