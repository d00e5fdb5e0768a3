"""The curves of the per-step record."""

import math
from collections.abc import Callable

import numpy as np

_COLUMNS = ("loss", "learning_rate", "gradient_norm")
_STEPS_BETWEEN_POINTS = 50  # This is also the default of Lightning's log_every_n_steps.


class Curves:
    """Each has its value at the logged step, and its largest since the logged step before.

    Args:
        interval: The user's ``every_n_steps``.
        next_measured: Gives the first measured step from a step on.
    """

    def __init__(self, interval: int | None, next_measured: Callable[[int], int]) -> None:
        self._interval, self._next_measured = interval or _STEPS_BETWEEN_POINTS, next_measured
        self._largest: dict[str, float] = {}

    def points(self, rows: np.ndarray) -> list[tuple[int, dict[str, float]]]:
        """For each logged step among these new rows, the values by tag."""
        points, measured = [], -1
        for step, *values in zip(*[rows[n].tolist() for n in ("step", *_COLUMNS)], strict=True):
            tags = {"run/loss": math.nan} if math.isinf(values[0]) else {}
            for name, value in zip(_COLUMNS, values, strict=True):
                if math.isfinite(value):
                    tags[f"run/{name}"], largest = value, f"run/{name}_max"
                    self._largest[largest] = max(value, self._largest.get(largest, value))
            measured = measured if measured >= step else self._next_measured(step)
            if step % self._interval == 0 or step == measured:
                points.append((step, tags | self._largest))
                self._largest = {}
        return points
