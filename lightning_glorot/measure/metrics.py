"""The numbers that a program logs, such as its validation loss."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from lightning_glorot._utils import torch_internals

Points = Sequence[tuple[int, dict[str, float]]]
_MOST_NAMES, _LONGEST_NAME = 1000, 200


class Metrics:
    """A value on a device stays there until ``take``, so that logging it needs no wait.

    Attributes:
        latest: The last value of each metric that has been taken.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._waiting: list[tuple[int, dict[str, Any]]] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """What is not a number is left out."""
        with torch_internals.without_function_modes():
            numbers = {str(n)[:_LONGEST_NAME]: _kept(v) for n, v in values.items() if is_number(v)}
        if numbers:
            self._waiting.append((step, numbers))

    def take(self) -> Points:
        """Those that have been added since the last call."""
        points = []
        for step, values in self._waiting:
            kept = {}
            for name, value in values.items():
                if name in self.latest or len(self.latest) < _MOST_NAMES:
                    self.latest[name] = kept[name] = float(value)
            points.append((step, kept))
        self._waiting = []
        return points


def _kept(value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu else value.detach().clone()
    return float(value)


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not (value.is_complex() or value.is_meta)
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, Real)
