"""Loaders in which batch number k is a pure function of k, so any process can make it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_glorot.datamodules.examples import Batch, LabelledImages, ShapesetStream

# Batches are made about this many values at a time: in tens, overhead would be most of the cost.
_BLOCK_VALUES = 2**19


@dataclass
class Loader:
    """Serves ``_indices()``. Not being a DataLoader, it gets no sampler from Lightning."""

    dataset: LabelledImages | ShapesetStream
    batch_size: int
    input_size: int
    num_workers: int
    rank: int
    world_size: int

    def _indices(self) -> Iterable[np.ndarray]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._indices())
        together = max(1, _BLOCK_VALUES // (self.batch_size * self.input_size))
        requests = iter(lambda: list(islice(batches, together)), [])
        blocks = DataLoader(
            _Blocks(self.dataset),
            batch_size=None,
            sampler=requests,
            num_workers=self.num_workers,
            generator=torch.Generator(),  # Or each epoch would draw from the global one.
        )
        return (
            batch
            for images, labels, sizes in blocks
            for batch in zip(images.split(sizes), labels.split(sizes), strict=True)
        )


@dataclass
class EndlessLoader(Loader):
    """Training batches. ``position`` says how many the Trainer has consumed, if there is one."""

    seed: int
    position: Callable[[], int | None]
    _served: int = field(default=0, init=False)

    def __iter__(self) -> Iterator[Batch]:
        position = self.position()
        self._served = self._fresh_start() if position is None else position
        return map(self._count, super().__iter__())

    def state_dict(self) -> dict[str, int]:
        position = self.position()
        return {"batches": self._served if position is None else position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._served = state["batches"]

    def _fresh_start(self) -> int:
        return self._served

    def _count(self, batch: Batch) -> Batch:
        self._served += 1
        return batch

    def _indices(self) -> Iterable[np.ndarray]:
        together = self.batch_size * self.world_size
        own = np.arange(self.rank, together, self.world_size)
        return (k * together + own for k in count(self._served))


class EpochLoader(EndlessLoader):
    """An endless chain of shuffles, served one epoch's length at a time.

    All ranks must take the same number of steps, so an epoch leaves out fewer examples than there
    are ranks.
    """

    dataset: LabelledImages

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) // self.world_size / self.batch_size)

    def _fresh_start(self) -> int:
        return math.ceil(self._served / max(len(self), 1)) * len(self)

    def _indices(self) -> Iterable[np.ndarray]:
        epoch, skip = divmod(self._served, max(len(self), 1))
        return [*self._epoch(epoch)[skip:], *(self._epoch(epoch + 1)[:skip] if skip else [])]

    def _epoch(self, epoch: int) -> list[np.ndarray]:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset))
        own = order[self.rank :: self.world_size][: len(order) // self.world_size]
        return _cut(np.ascontiguousarray(own), self.batch_size)


class EvaluationLoader(Loader):
    """Each example once, over all ranks together."""

    dataset: LabelledImages

    def __len__(self) -> int:
        return len(self._indices())

    def _indices(self) -> Sequence[np.ndarray]:
        size = len(self.dataset)
        batches = _cut(np.arange(self.rank, size, self.world_size), self.batch_size)
        # A rank that is one example short keeps in step with the others, if it can.
        most = math.ceil(math.ceil(size / self.world_size) / self.batch_size)
        if batches and len(batches) < most and self.batch_size > 1:
            batches[-1:] = np.array_split(batches[-1], 2)
        return batches


class _Blocks(Dataset[Any]):
    def __init__(self, dataset: LabelledImages | ShapesetStream) -> None:
        self._dataset = dataset

    def __getitem__(self, batches: list[np.ndarray]) -> tuple[Any, ...]:
        return *self._dataset.take(np.concatenate(batches)), [len(batch) for batch in batches]


def _cut(indices: np.ndarray, size: int) -> list[np.ndarray]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
