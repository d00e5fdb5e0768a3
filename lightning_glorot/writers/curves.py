"""The curves of the per-step record."""

import math
from collections.abc import Callable, Iterator

import numpy as np

_COLUMNS = ("loss", "learning_rate", "gradient_norm")


class Curves:
    """Each has its value at the logged step, and its largest since the logged step before."""

    def __init__(self, is_logged: Callable[[int], bool]) -> None:
        self._is_logged = is_logged
        self._largest: dict[str, float] = {}

    def points(self, rows: np.ndarray) -> Iterator[tuple[int, dict[str, float]]]:
        """For each logged step among these new rows, the values by tag."""
        for step, *values in rows[["step", *_COLUMNS]].tolist():
            known = {n: v for n, v in zip(_COLUMNS, values, strict=True) if math.isfinite(v)}
            self._largest |= {n: max(v, self._largest.get(n, v)) for n, v in known.items()}
            if self._is_logged(step):
                largest, self._largest = self._largest, {}
                tags = {f"run/{name}": value for name, value in known.items()}
                yield step, tags | {f"run/{name}_max": value for name, value in largest.items()}
