"""Counting values into bins on the device, and reading the counts on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_glorot.statistics.summary import BINS, Summary

# Percentiles count the top bits of |x|: 256 bins an octave, for 32 octaves below the largest.
_DROPPED_BITS = 15
_MAGNITUDE_BINS = 256 * 32


class Binning:
    """For each row, the narrowest bins, a power of two wide, that cover its finite values.

    Args:
        low, high: The extremes, ``[rows, 1]``.
    """

    def __init__(self, low: Tensor, high: Tensor) -> None:
        limits = torch.finfo(low.dtype)
        self._largest = torch.maximum(-low, high)
        narrowest = (self._largest * limits.eps).clamp_(min=limits.tiny)
        needed = high / (BINS - 2) - low / (BINS - 2)
        self._width = torch.maximum(needed, narrowest).log2_().ceil_().exp2_()
        self._first = (low / self._width).floor_()

    def count(self, rows: Tensor, percentiles: bool) -> Tensor:
        """For each: the width, the first bin, the counts with NaN and inf last, the magnitudes."""
        bins = (rows / self._width).floor_().sub_(self._first).nan_to_num_(BINS, BINS, BINS)
        columns = [self._width, self._first, _count(bins.int(), BINS + 1)]
        del bins
        if percentiles:
            columns.append(self._magnitudes(rows.abs()))
        return torch.cat(columns, 1)

    def _magnitudes(self, magnitudes: Tensor) -> Tensor:
        """The values themselves if they are few, else their counts in falling bins, NaN first."""
        if magnitudes.shape[1] <= _MAGNITUDE_BINS:
            return magnitudes
        # NaN and inf have higher bits than any number.
        bins = _top_bits(magnitudes).neg_().add_(_top_bits(self._largest.abs()) + 1)
        return _count(bins, _MAGNITUDE_BINS + 1)


def _top_bits(magnitudes: Tensor) -> Tensor:
    """A float's exponent and first eight bits of mantissa: nearly its logarithm."""
    if magnitudes.dtype == torch.float64:
        return magnitudes.view(torch.int64) >> (_DROPPED_BITS + 29)
    return magnitudes.view(torch.int32) >> _DROPPED_BITS


def _count(bins: Tensor, size: int) -> Tensor:
    """``[rows, size]``. It overwrites the bins."""
    rows, bins = len(bins), bins.clamp_(0, size - 1)
    if bins.is_cpu:
        bins += torch.arange(0, rows * size, size, dtype=bins.dtype, device="cpu")[:, None]
        return bins.flatten().bincount(minlength=rows * size).view(rows, size).float()
    # There, bincount would wait for the device, and histc is refused in deterministic mode.
    counts = bins.new_zeros((rows, size), dtype=torch.float32)
    return counts.scatter_add_(1, bins.long(), counts.new_ones(()).expand(bins.shape))


def decode(summaries: list[Summary], chunks: list[np.ndarray]) -> None:
    """Give each summary its row's bins. Those of a sample are scaled up to all the values."""
    if not chunks:
        return
    counts = np.array([chunk[:, 2 : 2 + BINS] for chunk in chunks], np.int64).sum(0)
    heads, totals = chunks[0][:, :2].tolist(), counts.sum(1).tolist()
    for row, summary in enumerate(summaries):
        if not summary.num:
            continue
        width, first_bin = 2.0 ** round(math.log2(heads[row][0])), int(heads[row][1])
        summary.width, summary.first_bin, summary.counts = width, first_bin, counts[row]
        if chunks[0].shape[1] > 3 + BINS:
            largest = max(-summary.low, summary.high)
            parts = [_decode_magnitudes(chunk[row, 3 + BINS :], largest) for chunk in chunks]
            summary.magnitudes = np.concatenate(parts, dtype=np.float64)
        if totals[row] < summary.num:
            ends = np.array([summary.low, summary.high]) // width - first_bin
            extremes = np.unique(ends.astype(int).clip(0, BINS - 1))
            summary.counts = _scaled(counts[row], summary.num, extremes).astype(np.int64)
            if len(summary.magnitudes):
                summary.magnitudes[:, 1] *= summary.num / summary.magnitudes[:, 1].sum()


def _scaled(counts: np.ndarray, total: int, extremes: np.ndarray) -> np.ndarray:
    """Whole counts with this total. The extremes are known, though the sample may miss them."""
    known = np.bincount(extremes, minlength=BINS)
    shares = np.cumsum(counts if counts.any() else known)
    return known + np.diff(np.round(shares / shares[-1] * (total - known.sum())), prepend=0)


def _decode_magnitudes(tail: np.ndarray, largest: float) -> np.ndarray:
    if len(tail) <= _MAGNITUDE_BINS:
        values = np.sort(tail[np.isfinite(tail)])
        return np.column_stack([values, np.ones_like(values)])
    filled, shift = np.flatnonzero(tail[1:] > 0)[::-1], _DROPPED_BITS + 29
    bits = (np.float64(largest).view(np.int64) >> shift) - filled
    centres = ((bits.clip(0) << shift) + (1 << (shift - 1))).view(np.float64)
    centres[(filled == _MAGNITUDE_BINS - 1) | (largest == 0)] = 0
    return np.column_stack([centres, tail[1:][filled]])
