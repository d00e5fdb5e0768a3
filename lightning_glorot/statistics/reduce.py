"""Reduce tensors where they lie: nothing here waits for the device until ``Ledger.fetch``."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_glorot.statistics.summary import BINS, Summary, merge
from lightning_glorot.tensors import local_values

# A chunk bounds the scratch memory, stays in a CPU's cache, and keeps counts exact in float32.
_CHUNK_ON_CPU = 2**17
_CHUNK_ELSEWHERE = 2**22

# Percentiles count the top bits of |x|: 256 bins an octave, for 32 octaves below the largest.
_DROPPED_BITS = 15
_MAGNITUDE_BINS = 256 * 32


class Ledger:
    """Takes tensors one by one, keeps a few numbers of each, and brings all home at once."""

    def __init__(self) -> None:
        self._rows: list[tuple[Hashable, Tensor]] = []
        self._vectors: list[tuple[Hashable, Tensor]] = []

    def summarize(
        self,
        key: Hashable,
        tensor: Tensor,
        *,
        factor: float | Tensor | None = None,
        unsaturated: tuple[float, float] | None = None,
        percentiles: bool = False,
    ) -> None:
        """Summarize ``tensor * factor``, counting values outside the ``unsaturated`` range."""
        for chunk in _chunks(local_values(tensor)):
            x = chunk.to(torch.promote_types(chunk.dtype, torch.float32))
            if factor is not None:
                x = x * factor
            self._rows.append((key, _reduce(x, unsaturated, percentiles)))

    def keep(self, key: Hashable, vector: Tensor) -> None:
        """Bring a small vector home as it is."""
        self._vectors.append((key, local_values(vector).flatten().float()))

    def fetch(self) -> tuple[dict[Any, Summary], dict[Any, np.ndarray]]:
        """The summaries and the vectors, by key, in one transfer a device."""
        arrays = _to_host([tensor for _, tensor in (*self._rows, *self._vectors)])
        chunks = defaultdict(list)
        for key, _ in self._rows:
            chunks[key].append(_decode(next(arrays).astype(np.float64)))
        vectors = {key: next(arrays).copy() for key, _ in self._vectors}
        self._rows, self._vectors = [], []
        return {key: merge(parts) for key, parts in chunks.items()}, vectors


def summarize(tensor: Tensor) -> Summary:
    """The summary of one tensor, at once."""
    ledger = Ledger()
    ledger.summarize(None, tensor)
    return ledger.fetch()[0][None]


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Flat pieces in memory order, so that a permuted tensor is not copied."""
    size = _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ELSEWHERE
    if tensor.numel():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        yield from tensor.permute(order).reshape(-1).split(size)


def _reduce(x: Tensor, unsaturated: tuple[float, float] | None, percentiles: bool) -> Tensor:
    """One row: seven numbers, the bins with NaN and inf last, then the magnitudes."""
    inf, nan, limits = math.inf, math.nan, torch.finfo(x.dtype)
    x = x.nan_to_num(nan, nan, nan)
    low, high = x.nan_to_num(inf).amin(), x.nan_to_num(-inf).amax()
    largest = torch.maximum(-low, high)
    narrowest = (largest * limits.eps).clamp(min=limits.tiny)
    width = torch.maximum(high / (BINS - 2) - low / (BINS - 2), narrowest).log2().ceil().exp2()
    first_bin = (low / width).floor()

    scaled = x / width  # Exact, and of a size that can be squared whatever x is.
    counts = _count(scaled.floor().sub_(first_bin).clamp_(0, BINS - 1).nan_to_num_(BINS), BINS + 1)
    num = len(x) - counts[BINS]
    mean = scaled.nansum() / num
    residuals = scaled.sub_(mean)
    drift = residuals.nansum() / num  # What rounding left of the mean.
    variance = residuals.square_().nansum() / num - drift**2

    saturated = torch.zeros_like(low)
    if unsaturated is not None:
        saturated = ((x < unsaturated[0]) | (x > unsaturated[1])).sum().to(x.dtype)
    row = [torch.stack([low, high, width, first_bin, mean + drift, variance, saturated]), counts]
    if percentiles:
        row.append(_magnitudes(x.abs_(), largest))
    return torch.cat(row)


def _magnitudes(magnitudes: Tensor, largest: Tensor) -> Tensor:
    """The values themselves if they are few, else their counts in falling bins, NaN last."""
    if len(magnitudes) <= _MAGNITUDE_BINS:
        return magnitudes
    bins = (_top_bits(largest) - _top_bits(magnitudes)).clamp_(0, _MAGNITUDE_BINS - 1)
    return _count(bins.masked_fill_(magnitudes.isnan(), _MAGNITUDE_BINS), _MAGNITUDE_BINS + 1)


def _top_bits(magnitudes: Tensor) -> Tensor:
    """A float's exponent and first eight bits of mantissa: nearly its logarithm."""
    if magnitudes.dtype == torch.float64:
        return magnitudes.view(torch.int64) >> (_DROPPED_BITS + 29)
    return magnitudes.view(torch.int32) >> _DROPPED_BITS


def _count(bins: Tensor, size: int) -> Tensor:
    # bincount would wait for the device, and histc is refused in deterministic mode.
    counts = bins.new_zeros(size, dtype=torch.float32)
    return counts.scatter_add_(0, bins.long(), counts.new_ones(()).expand(len(bins)))


def _to_host(tensors: list[Tensor]) -> Iterator[np.ndarray]:
    pieces = {}
    for device in {tensor.device for tensor in tensors}:
        there = [tensor for tensor in tensors if tensor.device == device]
        ends = np.cumsum([len(tensor) for tensor in there])
        pieces[device] = iter(np.split(torch.cat(there).cpu().numpy(), ends))
    return (next(pieces[tensor.device]) for tensor in tensors)


def _decode(row: np.ndarray) -> Summary:
    low, high, width, first_bin, mean, variance, saturated = row[:7].tolist()
    counts, non_finite, tail = row[7 : 7 + BINS], int(row[7 + BINS]), row[8 + BINS :]
    if not counts.any():
        return Summary(non_finite)
    return Summary(
        non_finite=non_finite,
        saturated=int(saturated),
        low=low,
        high=high,
        mean=min(max(mean * width, low), high),
        std=math.sqrt(max(variance, 0)) * width if high > low else 0.0,
        width=2.0 ** round(math.log2(width)),
        first_bin=int(first_bin),
        counts=counts.astype(np.int64),
        magnitudes=_decode_magnitudes(tail, max(-low, high)),
    )


def _decode_magnitudes(tail: np.ndarray, largest: float) -> np.ndarray:
    if len(tail) <= _MAGNITUDE_BINS:
        values = tail[~np.isnan(tail)]
        return np.column_stack([values, np.ones_like(values)])
    filled, shift = np.flatnonzero(tail[:-1]), _DROPPED_BITS + 29
    bits = (np.float64(largest).view(np.int64) >> shift) - filled
    centres = ((bits.clip(0) << shift) + (1 << (shift - 1))).view(np.float64)
    centres[(filled == _MAGNITUDE_BINS - 1) | (largest == 0)] = 0
    return np.column_stack([centres, tail[filled]])
