"""Shapeset-3×2 (Glorot and Bengio 2010), as a pure function of a key and an index."""

from itertools import pairwise

import numpy as np

SIDE = 32
CLASS_NAMES = (
    "triangle",
    "parallelogram",
    "ellipse",
    "triangle+parallelogram",
    "parallelogram+ellipse",
    "triangle+ellipse",
    "two triangles",
    "two parallelograms",
    "two ellipses",
)

_CORNERS = np.array([3, 4, 20])
# By the first shape and the second, of which the last column means none.
_LABELS = np.array([[6, 3, 5, 0], [3, 7, 4, 1], [5, 4, 8, 2]])
# The second shape gets 50 tries. Few need the later ones, so those are made several at a time.
_TRIES = (0, 1, 4, 14, 50)


def shapeset(key: int, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The images, uint8 ``[n, 32, 32]``, and the labels, int64 ``[n]``, at these indices."""
    starts = _mix(_mix(np.array([key], np.uint64)) + indices.astype(np.uint64))
    u = _uniform(starts, 0, 16)
    shapes = (u[:, 0:2] * 3).astype(np.int64)
    first = _polygons(shapes[:, 0], u[:, 2:4], _uniform(starts, 16, 4))

    second, has_second = np.zeros_like(first), np.zeros(len(indices), bool)
    waiting = np.flatnonzero(u[:, 4] < 0.5)
    for tried, until in pairwise(_TRIES):
        if not len(waiting):
            break
        tries = until - tried
        rows = waiting.repeat(tries)
        drawn = _uniform(starts[waiting], 20 + 4 * tried, 4 * tries).reshape(-1, 4)
        candidates = _polygons(shapes[rows, 1], u[rows, 5:7], drawn)
        fits = ~_hides_too_much(first[rows], candidates, shapes[rows]).reshape(-1, tries)
        second[waiting] = candidates[np.arange(len(waiting)) * tries + fits.argmax(1)]
        has_second[waiting] = fits.any(1)
        waiting = waiting[~has_second[waiting]]

    dark, light = u[:, 7:10] * 115, 140 + u[:, 7:10] * 116
    is_light = (u[:, 10:11] < 0.5) ^ np.array([False, True, True])
    greys = np.where(is_light, light, dark).astype(np.uint8)[:, :, None, None]
    images = _painted(greys[:, 0], first, greys[:, 1])
    images[has_second] = _painted(images[has_second], second[has_second], greys[has_second, 2])
    return images, _LABELS[shapes[:, 0], np.where(has_second, shapes[:, 1], 3)]


def _painted(images: np.ndarray, polygons: np.ndarray, greys: np.ndarray) -> np.ndarray:
    """Bytes wrap round, so this is exact; and it is several times as fast as ``where``."""
    return images + fill(polygons).view(np.uint8) * (greys - images)


def fill(polygons: np.ndarray) -> np.ndarray:
    """Masks ``[n, y, x]`` of polygons ``[n, vertices]``, given as x + iy.

    Each row is filled between its outermost crossings. A level edge needs no care, since its
    neighbours end at its ends.
    """
    x, y = polygons.real.astype(np.int32), polygons.imag.astype(np.int32)
    next_x, next_y = np.roll(x, -1, 1), np.roll(y, -1, 1)
    rising = y < next_y
    x0, y0 = np.where(rising, x, next_x).ravel(), np.minimum(y, next_y).ravel()
    run, rise = np.where(rising, next_x - x, x - next_x).ravel(), np.abs(next_y - y).ravel()

    edge = np.repeat(np.arange(rise.size), rise + 1)  # Once for each row that it crosses.
    offset = np.arange(edge.size) - (np.cumsum(rise + 1) - rise - 1)[edge]
    crossing = x0[edge] + (offset * run[edge] / np.maximum(rise[edge], 1)).astype(np.int32)
    row = edge // polygons.shape[1] * SIDE + y0[edge] + offset
    left, right = np.full((2, len(polygons) * SIDE), [[SIDE], [-1]], np.int32)
    np.minimum.at(left, row, crossing)
    np.maximum.at(right, row, crossing)
    return _SPANS.take(left * (SIDE + 1) + right + 1, axis=0).reshape(-1, SIDE, SIDE)


# Every row that there can be, by its left end from 0 to 32 and its right end from −1 to 31.
_LEFT, _RIGHT, _X = np.ogrid[: SIDE + 1, -1:SIDE, :SIDE]
_SPANS = ((_LEFT <= _X) & (_X <= _RIGHT)).reshape(-1, SIDE)


def _regular(corners: int) -> np.ndarray:
    """A polygon standing on a side, with its first vertex repeated to make 20."""
    k = np.where(np.arange(20) < corners, np.arange(20), 0)
    return np.exp(1j * (np.pi * (2 * k + 1) / corners - np.pi / 2)) / 2


_REGULAR = np.stack([_regular(corners) for corners in _CORNERS])


def _polygons(shapes: np.ndarray, turns: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Turn, stretch, turn back, turn at random and place: vertices ``[n, 20]`` as x + iy."""
    theta = (2 * turns[:, :1] - 1) * np.pi / _CORNERS[shapes, None]
    scales = SIDE * (0.2 + 0.6 * u[:, :2])
    wide, high = scales.max(1, keepdims=True), scales.min(1, keepdims=True)
    z = _REGULAR[shapes] * np.exp(1j * theta)
    z = z.real * wide + 1j * z.imag * high
    z *= np.exp(1j * (2 * np.pi * turns[:, 1:] - np.arctan(high / wide * np.tan(theta))))

    def placed(values: np.ndarray, share: np.ndarray) -> np.ndarray:
        values = values - values.min(1, keepdims=True)
        return values + 1 + share * (SIDE - 2 - values.max(1, keepdims=True))

    return placed(z.real, u[:, 2:3]) + 1j * placed(z.imag, u[:, 3:4])


def _hides_too_much(first: np.ndarray, second: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The original's estimate of whether the second shape covers over half of the first."""
    pair = np.stack([first, second], 1)
    corners = _CORNERS[shapes]
    centres = (pair * (np.arange(20) < corners[..., None])).sum(2) / corners
    areas = np.abs((pair.conj() * np.roll(pair, -1, 2)).imag.sum(2))
    line = centres[:, 1] - centres[:, 0]
    distance = np.abs(line).clip(1e-9)
    along = ((pair - centres[..., None]) * (line / distance).conj()[:, None, None]).real
    reach = np.abs(along).max(2).sum(1)
    hidden = 1 - np.exp2(-(reach - distance).clip(0) / distance)
    return hidden * areas[:, 1] / areas[:, 0] > 0.5


def _uniform(starts: np.ndarray, first: int, count: int) -> np.ndarray:
    """Draws ``first`` to ``first + count`` of each example's own SplitMix64 sequence."""
    counters = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (_mix(starts[:, None] + counters) >> np.uint64(11)) * 2.0**-53


def _mix(z: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64 (Steele, Lea and Flood 2014): a bijection that looks random."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
