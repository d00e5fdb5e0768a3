"""Make the pictures in docs/images from real runs.

python scripts/make_pictures.py [--demo LOGS_OF_GLOROT_DEMO]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard_browser import open_tab, tensorboard

from lightning_glorot.datamodules.shapes import shapeset
from lightning_glorot.experiments import chains, isometry
from lightning_glorot.experiments.demo import demo

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def contrast(logs: Path) -> None:
    """The README's picture, from the values in the demo's event files."""
    figure = Figure((11, 3.1), dpi=100, layout="constrained")
    forward, backward, error = figure.subplots(1, 3)
    for init, colour in (("standard", "#d32f2f"), ("normalized", "#1565c0")):
        events = EventAccumulator(str(logs / init / "version_0")).Reload()
        for axis, family in ((forward, "activation_std/"), (backward, "backprop_std/")):
            tags = sorted(tag for tag in events.Tags()["scalars"] if tag.startswith(family))
            values = [events.Scalars(tag)[0].value for tag in tags]
            axis.semilogy(range(1, len(tags) + 1), values, "o-", color=colour, label=init)
        points = [(event.step, 100 * event.value) for event in events.Scalars("val_error")]
        error.plot(*np.transpose(points), "o-", color=colour)
    forward.set(title="Activation std at step 0", xlabel="layer")
    backward.set(title="Back-propagated gradient std at step 0", xlabel="layer")
    error.set(title="Validation error, %", xlabel="update")
    forward.legend(title="initialization")
    figure.savefig(IMAGES / "contrast.png")


def screenshot(logs: Path) -> None:
    with tensorboard(logs / "standard", 1500, 1250) as page:
        open_tab(page, "histograms")
        page.wait_for_timeout(6000)
        page.screenshot(path=IMAGES / "tensorboard_histograms.png")


def shapeset_sheet() -> None:
    """Twenty images of each class, a class to a row."""
    images, labels = shapeset(0, np.arange(1000))
    framed = np.pad(images, ((0, 0), (1, 1), (1, 1)), constant_values=128)
    sheet = np.block([list(framed[labels == label][:20]) for label in range(9)])
    Image.fromarray(sheet.repeat(2, 0).repeat(2, 1)).save(IMAGES / "shapeset.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, help="By default the demo is run afresh.")
    logs = parser.parse_args().demo
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if logs is None:
            demo(scratch)
        contrast(logs or Path(scratch))
        screenshot(logs or Path(scratch))
    shapeset_sheet()
    for study, names in (
        (isometry, ("phases", "correlation_relu", "edges_tanh", "fluctuation")),
        (chains, ("2_rules", "4_time_plain")),
    ):
        for name in names:
            study.FIGURES[name]().savefig(IMAGES / f"{name.lstrip('0123456789_')}.png")
