"""Notes each step on the device, and turns many steps at a time into rows on the host.

The ``note`` methods run at every step, so they call as little as they can.
"""

import functools
import math
import zlib
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import is_sharded, tensors_in, to_host
from lightning_glorot.measure.optimizers import OptimizerView, visible_gradients
from lightning_glorot.measure.record.blocks import WEIGHTS_IN_A_BLOCK, BlockSample, spread_sample
from lightning_glorot.measure.record.rows import MOST_BLOCKS, unknown_rows

_MOST_BATCHES = 1024  # Far more than a run makes in a step.
_INPUT_VALUES = 4096

# A few numbers. From an accelerator the list is empty, until those of many steps are fetched.
Values = list[float]
# The norm of some inputs, how many they are, whether they are integers, and a checksum if they
# are data and not a layer's output.
_Inputs = tuple[Values, int, bool, Values]
# Which of the sample's gradients were there, their norms, whether those hold the loss scale, and
# at a measured step the block and the norm of every gradient.
_Gradients = tuple[list[int], Values, bool, tuple[list[int], Values] | None]


@dataclass(slots=True)
class _Batch:
    """Its loss is ``loss * factor``, over any loss scale. It counts once it is back-propagated."""

    position: tuple[int, int]
    loss: Values
    factor: float
    is_scaled: bool
    is_observed: bool
    inputs: _Inputs | None
    is_counted: bool = False


@dataclass(slots=True)
class _Step:
    batches: list[_Batch]
    updates: dict[Optimizer, _Gradients | None]
    number: int = -1
    learning_rates: Sequence[Values] = ()
    weights: Values | None = None
    scale: Values | None = None


class StepRecorder:
    """It never waits for the device, except in ``rows``, and never talks to other ranks.

    Attributes:
        inputs: Those of the next loss, once they have been noted.
        batches: Those since the last update.
        gradients: They are ``None`` unless they have been read since the last loss.
    """

    def __init__(self, model: nn.Module, optimizers: OptimizerView, rank: int) -> None:
        self._model, self._optimizers, self._rank = model, optimizers, rank
        self.inputs: _Inputs | None = None
        self.batches: deque[_Batch] = deque(maxlen=_MOST_BATCHES)
        self.gradients: _Gradients | None = None
        self._step, self._steps = _Step([], {}), list[_Step]()
        self._waiting: deque[tuple[Values, Tensor]] = deque(maxlen=64 * _MOST_BATCHES)
        self._sample: BlockSample | None = None
        self._last_weights: Values | None = None
        self._has_old_weights = False  # As of the latest ``rows``.
        self._corrections = np.ones(MOST_BLOCKS + 1)

    @property
    def block_names(self) -> list[str]:
        return self._sample.names if self._sample else []

    @property
    def is_sharded(self) -> bool:
        return self._sample is not None and self._sample.is_sharded

    def note_inputs(self, batch: Any) -> bool:
        """The batch's first tensor with two or more axes. Returns whether there was a tensor."""
        x = batch[0] if type(batch) in (tuple, list) and batch else None
        with torch_internals.without_function_modes():
            is_usual = type(x) is Tensor and x.ndim > 1 and x.is_cpu and not x.is_nested
            if not (is_usual and x.dtype is torch.float32 and x.layout is torch.strided):  # type: ignore[union-attr]
                x = _main_tensor(batch)
            if x is None or not (count := min(x.numel(), _INPUT_VALUES)):
                return False
            is_computed, x = x.grad_fn is not None, x.detach() if x.requires_grad else x
            some = x if x.numel() == count else spread_sample(x.contiguous(), count)
            checksum: Values
            if some.is_cpu:  # NumPy gets a copy, since what it has seen can no longer be resized.
                values = some.to(torch.float32, copy=True).numpy().ravel()
                wide = values.astype(float)
                norm, checksum = [math.sqrt(wide @ wide)], [zlib.crc32(values.data)]
            else:
                norm = self._later(torch.linalg.vector_norm(some := some.float()))
                checksum = self._later((_directions(count, some.device) * some.flatten()).sum(1))
            self.inputs = norm, count, not x.is_floating_point(), [] if is_computed else checksum
        return True

    def note_loss(
        self,
        loss: Tensor,
        factor: float,
        is_scaled: bool,
        is_observed: bool,
        position: tuple[int, int],
    ) -> float | None:
        """Returns the loss as a number, if that needs no wait."""
        with torch_internals.without_function_modes():  # The loop may go on to divide it in place.
            if loss.numel() != 1 or hasattr(loss, "placements") or loss.is_complex():
                values: Values = []
            else:
                values = [loss.item()] if loss.is_cpu else self._later(loss.detach().sum())
        self.batches.append(_Batch(position, values, factor, is_scaled, is_observed, self.inputs))
        self.inputs = self.gradients = None
        return values[0] if values else None

    def note_gradients(
        self, scaler: Any, holds_scale: bool, is_measured: bool, may_wait: bool
    ) -> bool:
        """Read a sample of the gradients and the weights. A measured step calibrates it.

        Returns false if they are known not to be finite.
        """
        step = self._step
        with torch_internals.without_function_modes():
            sample = self._sample = self._sample or BlockSample(self._model)
            if step.weights is None and sample.weights:
                weights = torch.cat(sample.weights)
                step.weights = weights.tolist() if weights.is_cpu else self._later(weights)
            if scaler and (scale := torch_internals.live_loss_scale(scaler)) is not None:
                step.scale = [scale.item()] if scale.is_cpu else self._later(scale.clone())
            present, norms = sample.read_gradients()
            if norms is not None:
                exact = self._read_exactly(sample) if is_measured and not sample.is_exact else None
                values = norms.tolist() if norms.is_cpu else self._later(norms)
                self.gradients = present, values, holds_scale, exact
                if may_wait and not values:
                    self._fetch()
                return math.isfinite(sum(values))
        return True

    def note_update(self, optimizer: Optimizer) -> None:
        step = self._step
        if not step.updates:
            step.learning_rates = self._optimizers.learning_rates(self._later)
        step.updates.setdefault(optimizer, self.gradients)
        step.batches += self.batches
        self.batches.clear()

    def end_step(self, number: int, is_late: bool) -> frozenset[Optimizer]:
        """Returns the optimizers that have stepped. If it is late, the latest batches stay."""
        step, self._step = self._step, _Step([], {})
        if not is_late:
            step.batches += self.batches
            self.batches.clear()
            self.gradients = None
        step.number = number
        self._steps.append(step)
        return frozenset(step.updates)

    def on_device(self) -> list[Tensor]:
        """The vectors that ``rows`` would have to wait for."""
        return [vector for _, vector in self._waiting]

    def receive(self, vectors: Sequence[Sequence[float]]) -> None:
        """The values of ``on_device``, which something else has fetched."""
        for vector in vectors:
            self._waiting.popleft()[0].extend(vector)

    def rows(self) -> np.ndarray:
        """The steps that have ended since the last ``clear``, as this rank has seen them."""
        self._fetch()
        rows = unknown_rows(len(self._steps))
        if self._steps:
            _fill_batches(rows, self._steps)
        rows["rank"] = self._rank
        if self._sample and self._steps:
            self._has_old_weights = self._sample.has_old_weights
            with np.errstate(all="ignore"):
                self._fill_gradients(rows, self._sample)
                self._fill_weights(rows, self._sample)
        return rows

    def marks(self) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """Checksums of what ``rows`` has just given. They are 0 where nothing was read.

        One is for the inputs of each batch, and two are for each step's inputs and sampled weights.
        """
        of_batches, of_steps = [], {}
        has_weights = self._sample is not None and not self._has_old_weights
        for step in self._steps:
            inputs, weights = array("d"), array("d", step.weights or () if has_weights else ())
            for batch in step.batches:
                if batch.is_counted and batch.inputs and batch.inputs[3]:
                    of_batches.append(hash((*batch.inputs[0], *batch.inputs[3])))
                    inputs.extend(batch.inputs[3])
            of_steps[step.number] = (
                zlib.crc32(inputs) % 0xFFFF + 1 if inputs else 0,
                zlib.crc32(weights) % 0xFFFF + 1 if weights else 0,
            )
        return of_batches, of_steps

    def clear(self, *, choose_again: bool) -> None:
        """Forget the steps. Parameters that are unfrozen or replaced need a new sample."""
        self._last_weights = self._steps[-1].weights if self._steps else None
        self._steps.clear()
        if self._sample and (choose_again or self._has_old_weights):
            self._sample = self.gradients = self._last_weights = self._step.weights = None

    def _later(self, tensor: Tensor) -> Values:
        values: Values = []
        self._waiting.append((values, tensor.float().flatten()))
        return values

    def _fetch(self) -> None:
        if self._waiting:
            with torch_internals.without_function_modes():
                self.receive([vector.tolist() for vector in to_host(self.on_device())])

    def _read_exactly(self, sample: BlockSample) -> tuple[list[int], Values]:
        with torch.no_grad(), ExitStack() as stack:
            for optimizer in self._optimizers.optimizers:
                stack.enter_context(visible_gradients(optimizer))
            blocks, norms = sample.read_all_gradients()
        return blocks, norms.tolist() if norms.is_cpu else self._later(norms)

    def _fill_gradients(self, rows: np.ndarray, sample: BlockSample) -> None:
        table, unknown = [], [-1.0] * sample.size  # A norm that is NaN will be stored as infinity.
        held_by = functools.cache(sample.held_by)
        factors = np.empty((len(self._steps), len(self._corrections)))
        for step in self._steps:
            table.append(row := unknown.copy())
            for optimizer, gradients in step.updates.items():
                present, values, holds_scale, exact = gradients or ((), (), False, None)
                if exact:
                    read = np.full((1, sample.size), np.nan)
                    read[0, present] = np.fmin(values, np.inf)
                    self._correct(sample, sample.block_norms(read)[0], *exact)
                scale = step.scale[0] or math.nan if step.scale and holds_scale else 1
                held = held_by(optimizer)
                for position, norm in zip(present, values, strict=True):
                    if position in held:
                        row[position] = norm / scale
            factors[len(table) - 1] = self._corrections  # A later step must not change this one.
        norms = np.fmin(table, np.inf)
        norms[norms < 0] = np.nan
        blocks = sample.block_norms(norms)
        if not sample.is_exact:
            blocks *= factors[:, : len(sample.names)]
        factor = 1 if sample.is_exact else factors[:, -1]
        rows["gradient_norm"] = factor * sample.total_norms(blocks)
        rows["block_gradient_norms"][:, : len(sample.names)] = blocks

    def _correct(
        self, sample: BlockSample, estimates: np.ndarray, blocks: list[int], norms: Values
    ) -> None:
        """There is a factor for each block, and a last one for the whole model."""
        true = np.bincount(blocks, np.square(norms), len(estimates)) ** 0.5
        factors = np.ones_like(self._corrections)
        factors[: len(true)] = true / estimates
        factors[-1] = (
            np.linalg.norm(true)
            / sample.total_norms(np.where(np.isnan(estimates), np.nan, true)[None])[0]
        )
        np.copyto(self._corrections, factors, where=np.isfinite(factors) & (factors > 0))

    def _fill_weights(self, rows: np.ndarray, sample: BlockSample) -> None:
        if self._has_old_weights or not (blocks := sample.watched_blocks):
            return
        unknown = [math.nan] * len(blocks) * WEIGHTS_IN_A_BLOCK
        known = [self._last_weights, *[step.weights for step in self._steps]]
        weights = np.array([values or unknown for values in known])
        weights = weights.reshape(len(known), len(blocks), WEIGHTS_IN_A_BLOCK)
        change, size = np.sqrt(np.square([weights[1:] - weights[:-1], weights[:-1]]).sum(3))
        rows["block_weight_changes"][:, blocks] = np.where(change == 0, 0, change / size)


def _fill_batches(rows: np.ndarray, steps: list[_Step]) -> None:
    """A step's loss is the mean of the losses that were observed, or else the sum of the others."""
    table = []
    for step in steps:
        scale = step.scale[0] if step.scale else math.nan
        best, losses, position = (False, False), [math.nan], (-1, -1)
        highest, squares, count, is_integer = math.nan, 0.0, 0, False
        for batch in step.batches:
            if batch.inputs:
                (norm,), size, is_integer, _ = batch.inputs
                squares, count = squares + (norm * norm if norm == norm else math.inf), count + size
            # A loss that the loop dropped, or did not name, counts only where there is no other.
            if not batch.loss or (rank := (batch.is_counted, batch.is_observed)) < best:
                continue
            loss = batch.loss[0] * batch.factor / (scale if batch.is_scaled and scale > 0 else 1)
            loss = loss if math.isfinite(loss) else math.inf
            if rank > best:
                best, losses, highest = rank, [], math.nan
            losses.append(loss)
            if not loss <= highest:
                highest, position = loss, batch.position
        total = sum(losses) / (len(losses) if best[1] else 1)
        size_of_inputs = (squares / count) ** 0.5 if count else math.nan
        rate = max(step.learning_rates, default=[math.nan])[0]
        table.append(
            (step.number, total, highest, *position, size_of_inputs, is_integer, rate, scale)
        )
    for name, column in zip(_COLUMNS, zip(*table, strict=True), strict=True):
        rows[name] = column


_COLUMNS = (
    *("step", "loss", "highest_loss", "epoch", "batch_idx"),
    *("input_size", "input_is_integer", "learning_rate", "loss_scale"),
)


@functools.lru_cache(64)
def _directions(count: int, device: torch.device) -> Tensor:
    """Two fixed vectors without any pattern. They are made on the device, which needs no wait."""
    return torch.arange(2 * count, device=device).view(2, count).float().square().sin()


def _main_tensor(batch: Any) -> Tensor | None:
    vector = None
    for tensor in tensors_in(batch):
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if is_dense and tensor.numel() and not (tensor.is_complex() or is_sharded(tensor)):
            if tensor.ndim > 1:
                return tensor
            vector = tensor if vector is None and tensor.ndim else vector
    return vector
