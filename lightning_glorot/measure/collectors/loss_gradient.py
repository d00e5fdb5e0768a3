"""Recognizes a cross-entropy by its gradient at the logits, however it is written.

That gradient is a multiple of (probabilities − targets), so its negative entries are the labels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.collectors.loss_values import baseline, loss_values

_OVER_CLASSES, _BINARY = ("softmax", "log_softmax", "logsumexp"), ("sigmoid", "log_sigmoid")
FITS = 0.999  # The cosine between the gradient at some logits and that of a cross-entropy.
_MOST_VALUES, _FEWEST_ROWS, _IGNORED = 2**20, 256, -100


class Logits(NamedTuple):
    """``values`` may be the input of this loss. ``axis`` is that of its classes, if it has any."""

    loss: str
    values: Tensor
    axis: int | None

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the output and of the targets, as torch's function would get them."""
        if self.axis is None:
            return tuple(self.values.shape), tuple(self.values.shape)
        rows = self.values.numel() // (classes := self.values.shape[self.axis])
        return (rows, classes), (rows,)


def logits_of(call: Call, x: Tensor) -> Logits | None:
    if call.name in _BINARY and x.ndim:
        return Logits("binary_cross_entropy_with_logits", x, None)
    axis = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else None)
    is_over_classes = call.name in _OVER_CLASSES and isinstance(axis, int) and x.ndim > 1
    return Logits("cross_entropy", x, axis) if is_over_classes else None


def as_loss(logits: Logits, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its baseline, its values, and then its part of the loss and how well the gradient fits.

    The fit is a cosine, and it is negative for a cross-entropy with the wrong sign.
    """
    z, g = (_rows(x.detach(), logits.axis) for x in (logits.values, gradient))
    p = z.sigmoid() if (is_binary := logits.axis is None) else z.softmax(1)
    (targets, factor, fit), flipped = (_fit(p, g, sign, is_binary) for sign in (1, -1))
    # Where all probabilities are even, both signs fit two classes.
    is_flipped = (fit < FITS) & (-flipped[2] > fit)
    targets, factor, fit = (
        b.where(is_flipped, a) for a, b in zip((targets, factor, fit), flipped, strict=True)
    )
    each = getattr(F, logits.loss)
    part = factor * each(z, targets, reduction="sum") * logits.values.numel() / z.numel()
    return (
        baseline(logits.loss, {}, z, targets, each(z, targets)),
        loss_values(logits.loss, {}, z, targets),
        torch.stack([part, fit]),
    )


def _fit(p: Tensor, g: Tensor, sign: int, is_binary: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The labels that the gradient shows, the loss's factor, and the cosine with its gradient."""
    if is_binary:
        targets = (sign * g < 0).float()
        expected = p - targets
    else:
        is_counted = g.any(1)
        targets = (sign * g).argmin(1).where(is_counted, _IGNORED)
        is_label = torch.arange(p.shape[1], device=p.device) == targets[:, None]
        expected = (p - is_label.float()) * is_counted[:, None]
    factor = (g * expected).sum() / expected.square().sum()
    return targets, factor, factor * expected.norm() / g.norm()


def _rows(x: Tensor, axis: int | None) -> Tensor:
    rows = x if axis is None else x.movedim(axis, -1).flatten(0, -2)
    step = min(math.ceil(rows.numel() / _MOST_VALUES), math.ceil(len(rows) / _FEWEST_ROWS))
    return rows[::step].float()
