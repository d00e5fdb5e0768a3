"""What the figures share."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    """A figure apart from pyplot, so that no window opens and no state is shared."""
    figure = Figure((4 * columns, 3.3 * rows), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for axis in np.ravel(axes):
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def shades(count: int) -> np.ndarray:
    """Colours for an ordered family, such as depths."""
    return colormaps["viridis"](np.linspace(0, 0.9, count))
