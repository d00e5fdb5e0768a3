"""Shapeset-3×2, endless or finite."""

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_glorot._utils.errors import whole_number
from lightning_glorot.datamodules.base import BaseDataModule, Splits
from lightning_glorot.datamodules.examples import LabelledImages, ShapesetStream
from lightning_glorot.datamodules.preparation import Preparation
from lightning_glorot.datamodules.shapes import CLASS_NAMES, SIDE, shapeset

# The three splits have indices of their own, so they cannot meet even under one key.
_VALIDATION, _TEST, _TRAIN = 0, 2**32, 2**33
_HELD_OUT = 10_000


class ShapesetDataModule(BaseDataModule):
    """One or two triangles, parallelograms or ellipses in a grey ``[1, 32, 32]`` image; 9 classes.

    The training set is endless, so give the Trainer ``max_steps`` and ``val_check_interval``.
    Validation and test have 10,000 images each. Nothing is downloaded.

    Args:
        train_size: Makes the training set finite; the paper's finite form has 100,000.

    Example:
        >>> images, labels = next(iter(ShapesetDataModule(batch_size=4).train_dataloader()))
        >>> images.shape, labels.shape
        (torch.Size([4, 1, 32, 32]), torch.Size([4]))

    Reference: Glorot and Bengio (2010).
    """

    def __init__(
        self,
        batch_size: int = 10,
        seed: int = 0,
        num_workers: int = 0,
        *,
        split_seed: int = 0,
        pixels: str = "unit",
        train_size: int | None = None,
    ) -> None:
        super().__init__(batch_size, seed, num_workers, split_seed=split_seed, pixels=pixels)
        if train_size is not None:
            whole_number("train_size", train_size, 1, 10_000_000)
        self.train_size = train_size

    @override
    def _load(self, stored: Preparation) -> Splits:
        sample = self._generate(_TRAIN, self.train_size or 1)
        is_measured = self.pixels == "standardized" and not self.train_size
        scale = self._scale(
            (self._generate(_TRAIN, _HELD_OUT) if is_measured else sample)[0], stored
        )
        return Splits(
            LabelledImages(*sample, scale)
            if self.train_size
            else ShapesetStream(self.seed, _TRAIN, scale),
            LabelledImages(*self._generate(_VALIDATION, _HELD_OUT), scale),
            LabelledImages(*self._generate(_TEST, _HELD_OUT), scale),
            CLASS_NAMES,
            Preparation(settings={"split_seed": self.split_seed}),
        )

    def _generate(self, first: int, size: int) -> tuple[Tensor, Tensor]:
        images, labels = np.empty((size, SIDE, SIDE), np.uint8), np.empty(size, np.int64)
        for start in range(0, size, 1000):
            rows = np.arange(start, min(start + 1000, size))
            images[rows], labels[rows] = shapeset(self.split_seed, first + rows)
        return torch.from_numpy(images)[:, None], torch.from_numpy(labels)
