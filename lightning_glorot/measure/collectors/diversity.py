"""How much the examples of a batch differ at one place in the network."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_EXAMPLES, _VALUES = 32, 2048  # A sample of this size bounds the cost.


class ExampleDiversity(NamedTuple):
    """
    Attributes:
        size: The root mean square of the values.
        spread: The part of it that differs between examples.
        rank: In how many directions they differ: the participation ratio of their covariance.
    """

    size: float
    spread: float
    rank: float


def examples_first(values: Tensor, examples: int) -> Tensor | None:
    """The tensor as ``[examples, ...]``, or ``None`` if none of its axes has that length."""
    if examples > 1 and values.ndim > 1 and examples in values.shape:
        axis = values.shape.index(examples)
        return values.movedim(axis, 0) if axis else values
    return None


def sample_of(examples: Tensor) -> Tensor:
    """The first few of ``[examples, ...]``, with evenly spaced values of each."""
    step = math.ceil((examples.shape[1:].numel() / _VALUES) ** (1 / (examples.ndim - 1)))
    return examples[(slice(_EXAMPLES), *[slice(None, None, step)] * (examples.ndim - 1))]


def diversities(samples: Tensor) -> Tensor:
    """``[n, fields of ExampleDiversity]``, from ``[n, examples, ...]``."""
    rows, axes = samples.flatten(2).float(), (1, 2)
    largest = rows.abs().amax(axes).clamp_(min=torch.finfo(rows.dtype).tiny)
    rows = rows / largest[:, None, None]  # So that squares neither overflow nor vanish.
    size = rows.square().mean(axes).sqrt_()
    gram = rows.sub_(rows.mean(1, keepdim=True)) @ rows.mT
    total = gram.diagonal(0, *axes).sum(1)
    spread = (total / ((rows.shape[1] - 1) * rows.shape[2])).sqrt_()
    rank = 1 / (gram / total[:, None, None]).square_().sum(axes)
    return torch.stack([size * largest, spread * largest, rank], 1)


def diversity(examples: Tensor) -> Tensor:
    """The fields of ``ExampleDiversity``, from ``[examples, ...]``."""
    return diversities(sample_of(examples)[None])[0]
