"""Finds out which tensor of one run is which of the other."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lightning_glorot.measure.fingerprints import Table
from lightning_glorot.statistics.sketch import distances

_ROWS_AT_ONCE = 256


class Pairs(NamedTuple):
    """``names`` and ``shapes`` are the second run's. ``unpaired`` has the rest of both runs."""

    names: list[str]
    shapes: list[tuple[int, ...]]
    first: np.ndarray
    second: np.ndarray
    unpaired: list[str]

    def norms(self, rows: object = slice(None)) -> tuple[float, float]:
        first, second = (np.nansum(x[rows, 0] ** 2) ** 0.5 for x in (self.first, self.second))  # type: ignore[index]
        return float(first), float(second)


def paired(a: Table, b: Table) -> Pairs:
    """By name. Modules that have been renamed keep their shapes and their order."""
    rows = dict(zip(zip(a.names, a.shapes, strict=True), range(len(a.names)), strict=True))
    partners = {
        n: rows[key] for n, key in enumerate(zip(b.names, b.shapes, strict=True)) if key in rows
    }
    if len(partners) < len(b.names):
        is_renamed = sorted(a.shapes) == sorted(b.shapes)
        partners = {} if is_renamed else partners
        left: dict[tuple[int, ...], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (table, taken) in enumerate(((a, set(partners.values())), (b, set(partners)))):
            for n in sorted(set(range(len(table.names))) - taken):
                left[table.shapes[n]][side].append(n)
        for own, theirs in left.values():
            if len(own) == len(theirs):
                partners |= dict(zip(theirs, own, strict=True))
    order, used = sorted(partners), set(partners.values())
    unpaired = [name for n, name in enumerate(b.names) if n not in partners]
    unpaired += [name for n, name in enumerate(a.names) if n not in used]
    names, shapes = [b.names[n] for n in order], [b.shapes[n] for n in order]
    return Pairs(
        names, shapes, a.sketches[[partners[n] for n in order]], b.sketches[order], unpaired
    )


def nearest(sketches: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the distance to the most similar other one, and that one's index."""
    among = np.where(np.isnan(among[:, :1]), -1.0, among)  # Else an unknown would match them all.
    if not (len(among) and len(sketches)):
        return np.full(len(sketches), np.inf), np.zeros(len(sketches), int)
    starts = range(0, len(sketches), _ROWS_AT_ONCE)
    blocks = (distances(sketches[n : n + _ROWS_AT_ONCE, None], among[None]) for n in starts)
    least, indices = zip(*((block.min(1), block.argmin(1)) for block in blocks), strict=True)
    return np.concatenate(least), np.concatenate(indices)
