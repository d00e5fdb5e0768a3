"""A broken run, its finding, the fix and the report, in under a minute and with no download."""

import functools
import logging
import shlex
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_glorot._utils.errors import whole_number
from lightning_glorot.callbacks.glorot import GlorotMonitor
from lightning_glorot.initialization.initialize import initialize
from lightning_glorot.models.mlp import MLP
from lightning_glorot.viewer.report import report

_DEPTH, _WIDTH, _SIDE, _BATCH_SIZE, _TEST_SIZE = 12, 128, 16, 64, 2048


def demo(out: str = "lightning_logs/demo", steps: int = 600) -> None:
    """Train a deep network that fails, apply the fix that its finding gives, and compare the two.

    Args:
        out: The folder for the logs and the report.
        steps: Updates for each of the two runs.
    """
    whole_number("steps", steps)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, more threads would spin while they wait.
    try:
        print(
            f"1. Training {_DEPTH} tanh layers, with PyTorch's default weights, to read digits.\n"
        )
        broken = _train("broken", out, steps)
        print('\n2. Training them again after the fix: initialize(model, "auto", batch)')
        fixed = _train("fixed", out, steps)
    finally:
        torch.set_num_threads(threads)
    page = Path(out, "report.html")
    report(broken, fixed).save(page)
    tensorboard = Path(sys.executable).with_name("tensorboard")
    command = [str(tensorboard) if tensorboard.exists() else "tensorboard", "--logdir", out]
    print(f"\n3. Open the report that compares the two:\n   {page.absolute().as_uri()}")
    print(f"   The same page is TensorBoard's Glorot tab:\n   {shlex.join(command)}")


def _train(name: str, out: str, steps: int) -> str:
    """Returns the folder of the logs."""
    seed_everything(0, verbose=False)
    model = MLP(_SIDE**2, 10, [_WIDTH] * _DEPTH, init="standard", lr=0.03)
    test = _digits(_TEST_SIZE)
    if name == "fixed":
        initialize(model, "auto", _digits(256))
    logger = TensorBoardLogger(out, name, default_hp_metric=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Its advice on loaders and devices.
        trainer = Trainer(
            max_steps=steps,
            callbacks=[GlorotMonitor()],
            logger=logger,
            accelerator="cpu",
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(range(steps), collate_fn=lambda _: _digits(_BATCH_SIZE)))  # type: ignore[arg-type]
    with torch.no_grad():
        accuracy = (model(test[0]).argmax(1) == test[1]).float().mean()
    print(f"\n   The {name} network reads {accuracy:.0%} of new digits. Guessing gets 10%.")
    return logger.log_dir


def _digits(count: int) -> tuple[Tensor, Tensor]:
    """Printed digits ``[count, 1, 16, 16]``, shifted, skewed and noisy, and their labels."""
    labels = torch.randint(10, (count,))
    warps = torch.eye(2, 3) + 0.12 * torch.randn(count, 2, 3)
    grid = F.affine_grid(warps, [count, 1, _SIDE, _SIDE], align_corners=False)
    images = F.grid_sample(_glyphs()[labels], grid, align_corners=False)
    return 3 * images + 0.3 * torch.randn_like(images) - 0.5, labels


def _glyph(digit: int) -> np.ndarray:
    image, font = Image.new("L", (_SIDE, _SIDE)), ImageFont.load_default(_SIDE)
    ImageDraw.Draw(image).text(
        (_SIDE / 2, _SIDE / 2), str(digit), 255, font, "mm", stroke_width=0.4
    )
    return np.asarray(image, np.float32)[None] / 255


@functools.cache
def _glyphs() -> Tensor:
    return torch.from_numpy(np.stack([_glyph(digit) for digit in range(10)]))
