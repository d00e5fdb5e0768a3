"""Notes each step on the device, and turns many steps at a time into rows on the host."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import is_sharded, tensors_in, to_host
from lightning_glorot.measure.optimizers import OptimizerView, visible_gradients
from lightning_glorot.measure.record.blocks import WEIGHTS_IN_A_BLOCK, BlockSample, spread_sample
from lightning_glorot.measure.record.rows import MOST_BLOCKS, finite_or_inf, unknown_rows

_MOST_STEPS, _MOST_BATCHES = 128, 1024  # Far more than a run makes between two reads, or in a step.
_INPUT_VALUES = 4096


class BatchPosition(NamedTuple):
    """Where a batch stands in the data. What the loop does not know is -1."""

    epoch: int = -1
    batch_idx: int = -1


class _Values:
    """A few numbers. They stay on an accelerator until those of many steps are fetched at once."""

    __slots__ = ("on_device", "on_host")

    def __init__(self, values: Tensor) -> None:
        self.on_device: Tensor | None = None if values.is_cpu else values.float().flatten()
        self.on_host: Any = values.tolist() if values.is_cpu else None

    @property
    def number(self) -> float:
        return float(self.on_host if isinstance(self.on_host, int | float) else self.on_host[0])


class _Batch(NamedTuple):
    position: BatchPosition
    loss: _Values | None
    loss_factor: float
    loss_is_scaled: bool
    inputs: (
        tuple[_Values, int, bool] | None
    )  # A norm, of how many values, and if they are integers.


@dataclass
class _Gradients:
    present: list[int]
    norms: _Values  # Any loss scale follows them.
    holds_scale: bool
    exact: tuple[list[int], _Values] | None = None  # The block and the norm of every gradient.


@dataclass
class _Step:
    number: int
    learning_rate: float | None = None
    weights: _Values | None = None
    batches: deque[_Batch] = field(default_factory=lambda: deque(maxlen=_MOST_BATCHES))
    updates: dict[Optimizer, _Gradients] = field(default_factory=dict)

    def values(self) -> Iterator[_Values | None]:
        yield self.weights
        for gradients in self.updates.values():
            yield from (gradients.norms, gradients.exact and gradients.exact[1])
        for batch in self.batches:
            yield from (batch.loss, batch.inputs and batch.inputs[0])


class StepRecorder:
    """It never waits for the device, except in ``rows``, and never talks to other ranks.

    Attributes:
        has_inputs: Whether the inputs of the current batch have been noted.
    """

    def __init__(self, model: nn.Module, rank: int) -> None:
        self._model, self._rank = model, rank
        self._steps: deque[_Step] = deque(maxlen=_MOST_STEPS)
        self._sample: BlockSample | None = None
        self._inputs: tuple[_Values, int, bool] | None = None
        self._gradients: _Gradients | None = None
        self._last_weights: Any = None
        self._corrections = np.ones(MOST_BLOCKS + 1)
        self._backward_passes, self._usual_backward_passes = 0, 1

    @property
    def block_names(self) -> list[str]:
        return self._sample.names if self._sample else []

    @property
    def is_sharded(self) -> bool:
        return self._sample is not None and self._sample.is_sharded

    @property
    def has_inputs(self) -> bool:
        return self._inputs is not None

    @property
    def expects_update(self) -> bool:
        """Whether there have been as many losses since the last update as there were before it."""
        return self._backward_passes >= self._usual_backward_passes

    def note_inputs(self, batch: Any) -> None:
        """The batch of the next loss. Its first tensor with two or more axes is the input."""
        if (x := _main_tensor(batch)) is None:
            return
        is_integer, count = not x.is_floating_point(), min(x.numel(), _INPUT_VALUES)
        with torch_internals.unobserved():
            if x.numel() > count:
                x = spread_sample(x.contiguous(), count)
            norm = torch.linalg.vector_norm(x.float())
            self._inputs = _Values(norm), count, is_integer

    def note_loss(
        self, step: int, loss: Tensor, factor: float, is_scaled: bool, position: BatchPosition
    ) -> float | None:
        """The true loss is ``loss * factor``, over any scale. Returns ``loss`` if it is at hand."""
        values = None
        if loss.numel() == 1 and not (is_sharded(loss) or loss.is_complex()):
            with torch_internals.unobserved():  # The loop may go on to divide it in place.
                values = _Values(loss if loss.is_cpu and not loss.ndim else loss.sum())
        inputs, self._inputs, self._gradients = self._inputs, None, None
        self._step(step).batches.append(_Batch(position, values, factor, is_scaled, inputs))
        self._backward_passes += 1
        return values.on_host if values else None

    def note_gradients(
        self, step: int, optimizers: OptimizerView, scale: Tensor | None, holds_scale: bool
    ) -> None:
        """Read the gradients and the weights. The gradients may still hold the loss scale."""
        current = self._step(step)
        with torch_internals.unobserved():
            sample = self._sample = self._sample or BlockSample(self._model, optimizers)
            if current.weights is None and (weights := sample.read_weights()) is not None:
                current.weights = _Values(weights)
            present, norms = sample.read_gradients()
            if scale is not None:
                norms = [*norms, scale.to(sample.device, non_blocking=True)]
            if present:
                self._gradients = _Gradients(present, _Values(torch.stack(norms)), holds_scale)

    def calibrate(self, optimizers: OptimizerView) -> None:
        """Read the same gradients in full, to correct the estimates from the sample."""
        if not (self._sample and self._gradients) or self._sample.is_exact:
            return
        with torch_internals.unobserved(), ExitStack() as stack:
            for optimizer in optimizers.optimizers:
                stack.enter_context(visible_gradients(optimizer))
            blocks, norms = self._sample.read_all_gradients()
            self._gradients.exact = blocks, _Values(torch.stack(norms))

    @property
    def has_gradients(self) -> bool:
        """Whether the gradients have been read since the last loss."""
        return self._gradients is not None

    def are_gradients_finite(self) -> bool:
        """Of the latest read. On an accelerator, this waits."""
        if self._gradients is None:
            return True
        norms = self._gradients.norms
        return math.isfinite(sum(norms.on_host or norms.on_device.tolist()))  # type: ignore[union-attr]

    def note_update(self, step: int, optimizer: Optimizer, optimizers: OptimizerView) -> None:
        current = self._step(step)
        if current.learning_rate is None:
            current.learning_rate = optimizers.learning_rate_on_host
        if self._gradients:
            current.updates.setdefault(optimizer, self._gradients)
        if self._backward_passes:
            self._usual_backward_passes, self._backward_passes = self._backward_passes, 0

    def end_batch(self) -> None:
        self._gradients = None

    def on_device(self) -> list[Tensor]:
        """The vectors that ``rows`` would have to wait for."""
        return [v.on_device for v in self._waiting() if v.on_device is not None]

    def receive(self, vectors: Sequence[Sequence[float]]) -> None:
        """The values of ``on_device``, which something else has fetched."""
        for values, vector in zip(self._waiting(), vectors, strict=True):
            values.on_device, values.on_host = None, list(vector)

    def rows(self) -> np.ndarray:
        """The steps since the last ``clear``, as this rank has seen them."""
        with torch_internals.unobserved():
            self.receive([vector.tolist() for vector in to_host(self.on_device())])
        rows = unknown_rows(len(self._steps))
        rows["step"], rows["rank"] = [step.number for step in self._steps], self._rank
        rows["learning_rate"] = [step.learning_rate for step in self._steps]
        with np.errstate(all="ignore"):
            if self._sample and self._steps:
                self._fill_gradients(rows, self._sample)
                self._fill_weights(rows, self._sample)
            self._fill_batches(rows)
        return rows

    def clear(self, *, choose_again: bool) -> None:
        """Forget the steps. Parameters that are unfrozen or replaced need a new sample."""
        last = self._steps[-1].weights if self._steps else None
        self._last_weights = last and last.on_host
        self._steps.clear()
        if self._sample and (choose_again or self._sample.has_old_weights):
            self._sample = self._gradients = self._last_weights = None

    def _step(self, number: int) -> _Step:
        if not self._steps or self._steps[-1].number != number:
            self._steps.append(_Step(number))
        return self._steps[-1]

    def _waiting(self) -> list[_Values]:
        every = dict.fromkeys(values for step in self._steps for values in step.values())
        return [values for values in every if values and values.on_device is not None]

    def _fill_gradients(self, rows: np.ndarray, sample: BlockSample) -> None:
        norms, scales = np.full((len(rows), sample.size), np.nan), np.full(len(rows), np.nan)
        for index, step in enumerate(self._steps):
            for optimizer, gradients in step.updates.items():
                read, values = np.full(sample.size, np.nan), gradients.norms.on_host
                read[gradients.present] = list(map(finite_or_inf, values[: len(gradients.present)]))
                if gradients.exact:
                    self._correct(sample, sample.block_norms(read[None])[0], *gradients.exact)
                if len(values) > len(gradients.present):
                    scales[index] = values[-1]
                    read /= values[-1] if gradients.holds_scale else 1
                np.copyto(norms[index], read, where=sample.held_by(optimizer))
        blocks = sample.block_norms(norms)
        if not sample.is_exact:
            blocks *= self._corrections[: len(sample.names)]
        factor = 1 if sample.is_exact else self._corrections[-1]
        rows["gradient_norm"] = factor * sample.total_norms(blocks)
        rows["block_gradient_norms"][:, : len(sample.names)], rows["loss_scale"] = blocks, scales

    def _correct(
        self, sample: BlockSample, estimates: np.ndarray, blocks: list[int], norms: _Values
    ) -> None:
        """There is a factor for each block, and a last one for the whole model."""
        true = np.bincount(blocks, np.square(norms.on_host), len(estimates)) ** 0.5
        factors = np.ones_like(self._corrections)
        factors[: len(true)] = true / estimates
        factors[-1] = (
            np.linalg.norm(true)
            / sample.total_norms(np.where(np.isnan(estimates), np.nan, true)[None])[0]
        )
        np.copyto(self._corrections, factors, where=np.isfinite(factors) & (factors > 0))

    def _fill_weights(self, rows: np.ndarray, sample: BlockSample) -> None:
        if sample.has_old_weights or not (blocks := sample.watched_blocks):
            return
        unknown = [math.nan] * len(blocks) * WEIGHTS_IN_A_BLOCK
        known = [self._last_weights, *(s.weights and s.weights.on_host for s in self._steps)]
        weights = np.array([values or unknown for values in known])
        weights = weights.reshape(len(known), len(blocks), WEIGHTS_IN_A_BLOCK)
        change, size = (np.linalg.norm(w, axis=2) for w in (np.diff(weights, axis=0), weights[:-1]))
        rows["block_weight_changes"][:, blocks] = np.where(change == 0, 0, change / size)

    def _fill_batches(self, rows: np.ndarray) -> None:
        names = ["loss", "highest_loss", "epoch", "batch_idx", "input_size", "input_is_integer"]
        scales = rows["loss_scale"].tolist()
        columns = zip(*map(_of_batches, self._steps, scales), strict=True)
        for name, column in zip(names, columns, strict=False):
            rows[name] = column


def _of_batches(step: _Step, scale: float) -> tuple[float, float, int, int, float, bool]:
    losses = [
        (finite_or_inf(loss.number) * factor / (scale if is_scaled and scale else 1), position)
        for position, loss, factor, is_scaled, _ in step.batches
        if loss
    ]
    mean = sum(loss for loss, _ in losses) / len(losses) if losses else math.nan
    unknown = math.nan, step.batches[0].position if step.batches else BatchPosition()
    highest, position = max(losses, key=lambda pair: pair[0], default=unknown)
    inputs = [batch.inputs for batch in step.batches if batch.inputs]
    if not inputs:
        return mean, highest, *position, math.nan, False
    norm = math.hypot(*(finite_or_inf(values.number) for values, _, _ in inputs))
    return mean, highest, *position, norm / sum(n for _, n, _ in inputs) ** 0.5, inputs[0][2]


def _main_tensor(batch: Any) -> Tensor | None:
    vector = None
    for tensor in tensors_in(batch):
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if is_dense and tensor.numel() and not (tensor.is_complex() or is_sharded(tensor)):
            if tensor.ndim > 1:
                return tensor
            vector = tensor if vector is None and tensor.ndim else vector
    return vector
