"""Sets of examples from which any indices can be taken at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lightning_glorot.datamodules.shapes import shapeset

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PixelScale:
    """Maps bytes to floats: (byte − shift) / divisor, with one number or one for each channel."""

    shift: float | Tensor = 0.0
    divisor: float | Tensor = 255.0

    def __call__(self, images: Tensor) -> Tensor:
        return images.float().sub_(self.shift).div_(self.divisor)

    def statistics(self) -> list[list[float]]:
        """The shifts and the divisors, if they were measured for each channel."""
        return [x.flatten().tolist() for x in (self.shift, self.divisor) if isinstance(x, Tensor)]


class LabelledImages(Dataset[Batch]):
    """Images in memory, uint8 ``[n, channels, height, width]``, with int64 labels ``[n]``."""

    def __init__(self, images: Tensor, labels: Tensor, scale: PixelScale) -> None:
        self.images, self.labels, self.scale = images, labels, scale

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        return self.scale(self.images[index]), self.labels[index]

    def take(self, indices: np.ndarray) -> Batch:
        rows = torch.from_numpy(indices)
        return self.scale(self.images.index_select(0, rows)), self.labels.index_select(0, rows)


class ShapesetStream(IterableDataset[Batch]):
    """Endless Shapeset, from index ``first`` on. In a DataLoader, workers take strides."""

    def __init__(self, key: int, first: int, scale: PixelScale) -> None:
        self._key, self._first, self._scale = key, first, scale

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for start in count(offset, 500 * stride):
            yield from zip(*self.take(start + stride * np.arange(500)), strict=True)

    def take(self, indices: np.ndarray) -> Batch:
        images, labels = shapeset(self._key, self._first + indices)
        return self._scale(torch.from_numpy(images)[:, None]), torch.from_numpy(labels)
