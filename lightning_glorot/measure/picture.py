"""The by-depth picture. Pillow draws it, since matplotlib costs as much as a measurement."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw, ImageFont

from lightning_glorot._utils.tensors import evenly_spaced
from lightning_glorot._utils.text import printable, shortened
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.statistics.catalog import PANELS, PARAMETER_STATISTICS

# TensorBoard scales a picture to this width, and crudely. So there is one column, which fits.
_WIDTH, _HEIGHT, _HEADER = 350, 280, 44
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 30, 8, 124
_MOST_NAMES, _LONGEST_NAME = 16, 17
_KINDS = ("#1565c0", "#e08a00", "#00897b", "#7b1fa2", "#5d4037")
_THEN, _BROKEN, _GRID, _INK = "#b0b0b0", "#d32f2f", "#e6e6e6", "#222222"


_Series = dict[str, float | None]


class _Panel(NamedTuple):
    title: str
    field: str
    histogram: str  # The one that counts this field's NaN and inf.
    is_share: bool


_PANELS = [_Panel(p.title, name, marks, p.is_share) for name, (p, marks) in PANELS.items()]


def by_depth(now: Snapshot, then: Snapshot | None = None, columns: int = 1) -> Image.Image | None:
    """A panel for each statistic that was measured, over all layers, with ``then`` in grey."""
    panels = [p for p in _PANELS if any(v is not None for v in _series(now, p).values())]
    if not panels:
        return None
    columns = min(len(panels), columns)
    size = (columns * _WIDTH, _HEADER + math.ceil(len(panels) / columns) * _HEIGHT)
    image = Image.new("RGB", size, "white")
    legend = [(f"step {now.step}", _INK)] * (now.step is not None)
    legend += [(f"step {then.step}", _THEN)] if then else []
    legend += _kind_colours(now).items()
    legend += [("x NaN or inf", _BROKEN)] if any(_broken(now, p) for p in panels) else []
    x, y = 10, 2
    for text, colour in legend:
        if x + (label := _label(text)).width > size[0]:
            x, y = 10, y + label.height
        image.paste(colour, (x, y), label)
        x += label.width + 14
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        image.paste(_draw(panel, now, then), (column * _WIDTH, _HEADER + row * _HEIGHT))
    return image.quantize(palette=_palette(), dither=Image.Dither.NONE)


@functools.cache
def _palette() -> Image.Image:
    """Each colour, and its tints for the edges of letters. A PNG of these is a third the size."""
    colours = [ImageColor.getrgb(c) for c in (*_KINDS, _THEN, _BROKEN, _INK)]
    tints = [255 - (255 - v) * n // 5 for n in range(6) for colour in colours for v in colour]
    palette = Image.new("P", (1, 1))
    palette.putpalette([*tints, *ImageColor.getrgb(_GRID)])
    return palette


def _is_of_weights(panel: _Panel) -> bool:
    return panel.field in PARAMETER_STATISTICS


def _series(snapshot: Snapshot, panel: _Panel) -> _Series:
    if _is_of_weights(panel):
        matrices = snapshot.parameters.items()
        return {name: getattr(s, panel.field) for name, s in matrices if len(s.shape) > 1}
    return {name: getattr(stats, panel.field) for name, stats in snapshot.layers.items()}


def _broken(snapshot: Snapshot, panel: _Panel) -> set[str]:
    return {name for name, count in snapshot.non_finite(panel.histogram).items() if count}


def _kind_colours(snapshot: Snapshot) -> dict[str, str]:
    kinds = dict.fromkeys(stats.kind for stats in snapshot.layers.values())
    return dict(zip(kinds, cycle(_KINDS)))


def _lines(panel: _Panel, now: Snapshot, earlier: _Series) -> list[tuple[_Series, set[str], str]]:
    """A line for each kind of layer: joining attention to residual sums would only zigzag."""
    current = _series(now, panel)
    groups = [(set(current), _INK)]
    if not _is_of_weights(panel):
        groups = [
            ({name for name, stats in now.layers.items() if stats.kind == kind}, colour)
            for kind, colour in _kind_colours(now).items()
        ]
    faded = [(earlier, names, _THEN) for names, _ in groups]
    return faded + [(current, names, colour) for names, colour in groups]


def _draw(panel: _Panel, now: Snapshot, then: Snapshot | None) -> Image.Image:
    current = _series(now, panel)
    earlier = _series(then, panel) if then else {}
    everything = (*current.values(), *earlier.values())
    values = [value for value in everything if value is not None and math.isfinite(value)]
    height_of, ticks = _percent_axis() if panel.is_share else _log_axis(values)

    def x(index: int) -> float:
        return _LEFT + (index + 0.5) / len(current) * (_WIDTH - _LEFT - _RIGHT)

    def y(height: float) -> float:
        return _HEIGHT - _BOTTOM - height * (_HEIGHT - _TOP - _BOTTOM)

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    image.paste(_INK, (_LEFT, 2), _label(panel.title, 17))
    for height, text in ticks:
        draw.line([(_LEFT, y(height)), (_WIDTH - _RIGHT, y(height))], _GRID)
        label = _label(text)
        image.paste(_INK, (_LEFT - 6 - label.width, round(y(height) - label.height / 2)), label)
    indices, names = zip(*evenly_spaced(list(enumerate(current)), _MOST_NAMES), strict=True)
    for index, short in zip(indices, shortened(names, _LONGEST_NAME), strict=True):
        label = _label(printable(short)).transpose(Image.Transpose.ROTATE_90)
        image.paste(_INK, (round(x(index) - label.width / 2), _HEIGHT - _BOTTOM + 8), label)

    for series, kind, colour in _lines(panel, now, earlier):
        of_kind = [(i, series.get(name)) for i, name in enumerate(current) if name in kind]
        points = [(x(i), y(height_of(v))) for i, v in of_kind if v is not None and math.isfinite(v)]
        if len(points) > 1:
            draw.line(points, colour, width=2)
        radius = 3 if len(current) <= 40 else 1
        for px, py in points:
            draw.ellipse([px - radius, py - radius, px + radius, py + radius], colour)
    broken = _broken(now, panel)
    for index, name in enumerate(current):
        if name in broken:
            image.paste(_BROKEN, (round(x(index)) - 4, _TOP - 12), _label("x", 17))
    return image


_Axis = tuple[Callable[[float], float], list[tuple[float, str]]]


def _log_axis(values: Sequence[float]) -> _Axis:
    """At least two decades, so that a level line looks level. Exact zeros get a line below."""
    exponents = [math.log10(value) for value in values if value > 0] or [0.0]
    high = math.ceil(max(exponents))
    low = min(math.floor(min(exponents)), high - 2)
    stride = math.ceil((high - low) / 5)
    floor = low - stride * (0 in values)

    def height_of(value: float) -> float:
        return (math.log10(value) - floor) / (high - floor) if value > 0 else 0.0

    ticks = [((e - floor) / (high - floor), f"1e{e}") for e in range(low, high + 1, stride)]
    return height_of, ticks + [(0.0, "0")] * (floor < low)


def _percent_axis() -> _Axis:
    return float, [(quarter / 4, f"{25 * quarter}%") for quarter in range(5)]


@functools.lru_cache(1024)
def _label(text: str, size: int = 14) -> Image.Image:
    """A mask of the text. Drawing letters is slow, and most are the same in the next picture."""
    font = ImageFont.load_default(size)
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, round(1.3 * size)))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask
