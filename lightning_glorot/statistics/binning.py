"""Counting values into bins on the device, and reading the counts on the host."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_glorot.statistics.summary import BINS, Summary

# Percentiles count the top bits of |x|: 256 bins an octave, for 32 octaves below the largest.
_DROPPED_BITS = 15
_MAGNITUDE_BINS = 256 * 32


class Binning:
    """The narrowest bins, a power of two wide, that cover the finite values of one tensor."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        limits = torch.finfo(low.dtype)
        self._largest = torch.maximum(-low, high)
        narrowest = (self._largest * limits.eps).clamp_(min=limits.tiny)
        needed = high / (BINS - 2) - low / (BINS - 2)
        self._width = torch.maximum(needed, narrowest).log2_().ceil_().exp2_()
        self._first = (low / self._width).floor_()

    def count(self, x: Tensor, percentiles: bool) -> Tensor:
        """One row: the width, the first bin, the counts with NaN and inf last, the magnitudes."""
        x = x.nan_to_num(math.nan, math.nan, math.nan)
        bins = (x / self._width).floor_().sub_(self._first).clamp_(0, BINS - 1).nan_to_num_(BINS)
        row = [torch.stack([self._width, self._first]), _count(bins.int(), BINS + 1)]
        del bins
        if percentiles:
            row.append(self._magnitudes(x.abs_()))
        return torch.cat(row)

    def _magnitudes(self, magnitudes: Tensor) -> Tensor:
        """The values themselves if they are few, else their counts in falling bins, NaN first."""
        if len(magnitudes) <= _MAGNITUDE_BINS:
            return magnitudes
        # NaN has higher bits than any number.
        bins = _top_bits(magnitudes).neg_().add_(_top_bits(self._largest.abs()) + 1)
        return _count(bins.clamp_(0, _MAGNITUDE_BINS), _MAGNITUDE_BINS + 1)


def _top_bits(magnitudes: Tensor) -> Tensor:
    """A float's exponent and first eight bits of mantissa: nearly its logarithm."""
    if magnitudes.dtype == torch.float64:
        return magnitudes.view(torch.int64) >> (_DROPPED_BITS + 29)
    return magnitudes.view(torch.int32) >> _DROPPED_BITS


def _count(bins: Tensor, size: int) -> Tensor:
    if bins.is_cpu:
        return bins.bincount(minlength=size).float()
    # There, bincount would wait for the device, and histc is refused in deterministic mode.
    counts = bins.new_zeros(size, dtype=torch.float32)
    return counts.scatter_add_(0, bins.long(), counts.new_ones(()).expand(len(bins)))


def decode(moments: Summary, rows: list[np.ndarray]) -> Summary:
    """Add the bins to a summary. Those of a sample are scaled up to all the values."""
    if not (rows and moments.num):
        return moments
    width, first_bin = 2.0 ** round(math.log2(rows[0][0])), int(rows[0][1])
    counts = np.sum([row[2 : 2 + BINS] for row in rows], 0)
    largest = max(-moments.low, moments.high)
    magnitudes = np.concatenate([_decode_magnitudes(row[3 + BINS :], largest) for row in rows])
    if counts.sum() < moments.num:
        ends = np.array([moments.low, moments.high]) // width - first_bin
        counts = _scaled(counts, moments.num, np.unique(ends.astype(int).clip(0, BINS - 1)))
        if len(magnitudes):
            magnitudes[:, 1] *= moments.num / magnitudes[:, 1].sum()
    return replace(
        moments,
        width=width,
        first_bin=first_bin,
        counts=counts.astype(np.int64),
        magnitudes=magnitudes,
    )


def _scaled(counts: np.ndarray, total: int, extremes: np.ndarray) -> np.ndarray:
    """Whole counts with this total. The extremes are known, though the sample may miss them."""
    known = np.bincount(extremes, minlength=BINS)
    shares = np.cumsum(counts if counts.any() else known)
    return known + np.diff(np.round(shares / shares[-1] * (total - known.sum())), prepend=0)


def _decode_magnitudes(tail: np.ndarray, largest: float) -> np.ndarray:
    if len(tail) <= _MAGNITUDE_BINS:
        values = tail[~np.isnan(tail)]
        return np.column_stack([values, np.ones_like(values)])
    filled, shift = np.flatnonzero(tail[1:]), _DROPPED_BITS + 29
    bits = (np.float64(largest).view(np.int64) >> shift) - filled
    centres = ((bits.clip(0) << shift) + (1 << (shift - 1))).view(np.float64)
    centres[(filled == _MAGNITUDE_BINS - 1) | (largest == 0)] = 0
    return np.column_stack([centres, tail[1:][filled]])
