"""Reduce tensors on their device. Only ``SummaryBatch.fetch`` waits for the device."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_glorot._utils.tensors import at_least_float32, local_values, to_host
from lightning_glorot.statistics.binning import Binning, decode
from lightning_glorot.statistics.summary import Summary, merge

EXACT_UP_TO, SAMPLE = 2**19, 2**16

# A chunk bounds the scratch memory, stays in a CPU's cache, and keeps counts exact in float32.
_CHUNK_ON_CPU = 2**17
_CHUNK_ELSEWHERE = 2**22


class SummaryBatch:
    """Takes tensors one by one, keeps a few numbers of each, and copies all to the host at once.

    Args:
        exact: Bin every value, however many there are.
    """

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact
        self._tensors: list[tuple[Hashable, Tensor, list[Tensor], bool]] = []
        self._vectors: list[tuple[Hashable, Tensor]] = []
        self._implicit_zeros: list[tuple[Hashable, int]] = []

    def summarize(
        self,
        key: Hashable,
        tensor: Tensor,
        *,
        factor: float | Tensor | None = None,
        unsaturated: tuple[float, float] | None = None,
        percentiles: bool = False,
        bins: bool = True,
    ) -> None:
        """Summarize ``tensor * factor``, counting values outside the ``unsaturated`` range."""
        values = _flat(local_values(tensor))
        if tensor.layout != torch.strided and (zeros := tensor.numel() - len(values)) > 0:
            self._implicit_zeros.append((key, zeros))
        if not len(values):
            return
        moments = torch.stack([_moments(x, unsaturated) for x in _chunks(values, factor)])
        rows = []
        if bins:
            binning = Binning(moments[:, 0].amin(), moments[:, 1].amax())
            counted = values if self._exact or len(values) <= EXACT_UP_TO else _sample(values)
            rows = [binning.count(x, percentiles) for x in _chunks(counted, factor)]
        self._tensors.append((key, moments.flatten(), rows, unsaturated is not None))

    def keep(self, key: Hashable, vector: Tensor) -> None:
        """Keep a small vector as it is."""
        self._vectors.append((key, local_values(vector).flatten().float()))

    def fetch(self) -> tuple[dict[Any, Summary], dict[Any, np.ndarray]]:
        """The summaries and the vectors, by key, in one transfer a device."""
        pieces = [piece for _, moments, rows, _ in self._tensors for piece in (moments, *rows)]
        arrays = to_host([*pieces, *(vector for _, vector in self._vectors)])
        parts = defaultdict(list)
        for key, _, rows, is_bounded in self._tensors:
            summary = merge([_as_summary(row) for row in next(arrays).reshape(-1, 8).tolist()])
            summary.is_bounded = is_bounded
            parts[key].append(decode(summary, [next(arrays).astype(np.float64) for _ in rows]))
        vectors = {key: next(arrays).copy() for key, _ in self._vectors}
        for key, count in self._implicit_zeros:
            parts[key].append(Summary.of_zeros(count))
        self._tensors, self._vectors, self._implicit_zeros = [], [], []
        return {key: merge(summaries) for key, summaries in parts.items()}, vectors


def summarize(tensor: Tensor) -> Summary:
    """The summary of one tensor, at once."""
    summaries = SummaryBatch()
    summaries.summarize(None, tensor)
    return summaries.fetch()[0][None]


def _flat(tensor: Tensor) -> Tensor:
    """In memory order, so that a permuted tensor is not copied."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


def _chunks(values: Tensor, factor: float | Tensor | None) -> Iterator[Tensor]:
    for chunk in values.split(_CHUNK_ON_CPU if values.is_cpu else _CHUNK_ELSEWHERE):
        x = chunk.to(at_least_float32(chunk.dtype))
        yield x if factor is None else x * factor


def _sample(values: Tensor) -> Tensor:
    return values[(_positions(values.device) * len(values)).bitwise_right_shift_(28)]


@functools.cache
def _positions(device: torch.device) -> Tensor:
    """One from each equal stretch of [0, 2²⁸): a fixed stride could fall in step with the rows."""
    stretch = 2**28 // SAMPLE
    offsets = np.random.default_rng(0).integers(stretch, size=SAMPLE)
    return torch.from_numpy(np.arange(SAMPLE) * stretch + offsets).to(device)


def _moments(x: Tensor, unsaturated: tuple[float, float] | None) -> Tensor:
    """Of the finite values: least, greatest, count, a unit, and mean and variance in that unit.

    Then the counts of the saturated values and of the others.
    """
    low, high = x.aminmax()
    num = size = x.new_full((), len(x))
    # A CPU can look without waiting, and so skip the masks where there is nothing to mask.
    if not (x.is_cpu and math.isfinite(high - low)):
        x = x.nan_to_num(math.nan, math.nan, math.nan)
        low, high = x.nan_to_num(math.inf).amin(), x.nan_to_num(-math.inf).amax()
        num = size - x.isnan().sum()
    largest = torch.maximum(-low, high).clamp_(min=torch.finfo(x.dtype).tiny * 2)
    unit = largest.log2_().floor_().sub_(1).exp2_()
    scaled = x / unit  # Exact, and of a size that can be squared whatever x is.
    mean = scaled.nansum() / num
    drift = scaled.sub_(mean).nansum() / num  # What rounding left of the mean.
    variance = scaled.square_().nansum() / num - drift * drift
    saturated = size * 0
    if unsaturated is not None:
        saturated = torch.clamp(x, *unsaturated, out=scaled).ne_(x).sum() - (size - num)
    return torch.stack([low, high, num, unit, mean + drift, variance, saturated, size - num])


def _as_summary(moments: list[float]) -> Summary:
    """One row of ``_moments``."""
    low, high, num, unit, mean, variance, saturated, non_finite = moments
    if not num:
        return Summary(non_finite=int(non_finite))
    return Summary(
        num=int(num),
        non_finite=int(non_finite),
        saturated=int(saturated),
        low=low,
        high=high,
        mean=min(max(mean * unit, low), high),
        std=math.sqrt(max(variance, 0)) * unit if high > low else 0.0,
    )
