"""The extremes, the mean and the variance of each row of a matrix."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_glorot._utils.tensors import at_least_float32
from lightning_glorot.statistics.summary import Summary

MOMENTS = 8
_SATURATED, _NON_FINITE = 6, 7  # The last two columns.
_SQUARES_SAFELY = 1e-12, 1e12
_BLOCK = 256  # torch's norm loses digits over more values than this, and its sum does not.
_LARGEST_SHARE_OF_MEAN = 0.75  # Of the mean square. Above it, a subtraction would lose digits.


def moments(rows: Tensor, unsaturated: tuple[float, float] | None) -> Tensor:
    """``[rows, MOMENTS]``, from ``[rows, values]``.

    Of the finite values: least, greatest, count, a unit, and mean and variance in that unit. Then
    the counts of the saturated values and of those that are not finite.
    """
    found = ordinary_moments(rows)
    found = _of_any(rows) if found is None else found
    if unsaturated is not None:
        found[:, _SATURATED] = rows.clamp(*unsaturated).ne_(rows.nan_to_num(*[math.nan] * 3)).sum(1)
        found[:, _SATURATED] -= found[:, _NON_FINITE]
    return found


def as_summary(row: list[float]) -> Summary:
    """One row of ``moments``."""
    low, high, num, unit, mean, variance, saturated, non_finite = row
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


def _of_any(rows: Tensor) -> Tensor:
    x = rows.nan_to_num(math.nan, math.nan, math.nan)
    low, high = x.nan_to_num(math.inf).amin(1), x.nan_to_num(-math.inf).amax(1)
    non_finite = x.isnan().sum(1, dtype=x.dtype)
    num = x.shape[1] - non_finite
    largest = torch.maximum(-low, high).clamp_(min=torch.finfo(x.dtype).tiny * 2)
    unit = largest.log2_().floor_().sub_(1).exp2_()
    x /= unit[:, None]  # Exact, and of a size that can be squared whatever the values are.
    mean = x.nansum(1) / num
    drift = x.sub_(mean[:, None]).nansum(1) / num  # What rounding left of the mean.
    variance = x.square_().nansum(1) / num - drift * drift
    return torch.stack([low, high, num, unit, mean + drift, variance, num * 0, non_finite], 1)


def ordinary_moments(rows: Tensor) -> Tensor | None:
    """A quick ``moments`` for finite, centred values of a usual size on the CPU, else ``None``."""
    # Only a CPU can look at a result without waiting.
    if not rows.is_cpu or rows.dtype != at_least_float32(rows.dtype):
        return None
    size = rows.shape[1]
    norms = torch.linalg.vector_norm(rows.unflatten(1, (-1, math.gcd(size, _BLOCK))), dim=2)
    sums = torch.stack([rows.amin(1), rows.amax(1), rows.sum(1), norms.square_().sum(1)])
    low, high, mean, mean_square = np.array(sums.tolist()) / [[1], [1], [size], [size]]
    largest, (least, most) = np.maximum(-low, high), _SQUARES_SAFELY
    with np.errstate(all="ignore"):
        is_centred = mean * mean <= _LARGEST_SHARE_OF_MEAN * mean_square
    if not ((largest == 0) | (largest > least) & (largest < most) & is_centred).all():
        return None
    found = np.zeros((MOMENTS, len(rows)))
    found[:2], found[2], found[3] = (low, high), size, 1
    found[4:6] = mean, mean_square - mean * mean
    return torch.from_numpy(found.T).to(rows.dtype)
