"""Decode a whole source, on all cores, into tensors."""

import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from typing_extensions import NotRequired

from lightning_glorot._utils.errors import InputError
from lightning_glorot.datamodules.files.decoding import (
    BrighterThanWhite,
    Unreadable,
    decode,
    usual_size,
)
from lightning_glorot.datamodules.files.source import Row, Source, folded, in_natural_order

MOST_BYTES = 32 * 2**30
_ROWS_A_TASK = 32
_ROWS_FOR_SIZE = 256


@dataclass(frozen=True)
class Options:
    """What, beside the source, decides the tensors."""

    size: tuple[int, int] | None
    channels: int | None
    skip_unreadable: bool


class Split(TypedDict):
    images: Tensor  # uint8 [n, channels, height, width]
    labels: Tensor  # int64 [n]
    checksums: Tensor  # int64 [n], of the pixels: a way to choose rows whatever their order
    keys: NotRequired[Tensor]  # int64 [n], as ``decode`` gives them. Not in a version 1 cache.


class Decoded(TypedDict):
    splits: dict[str, Split]
    class_names: list[str]
    unreadable: list[str]
    unlabelled: int
    whites: NotRequired[dict[str, float]]
    columns: NotRequired[dict[str, str]]
    header: NotRequired[list[str]]


def build(source: Source, options: Options) -> Decoded:
    """Read each split once. One without labels is left out."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # We have our own limit.
        whites = {"F": 1.0, "I": 255.0}
        while True:  # Each range can only grow, so this starts again at most three times.
            try:
                return _Builder(source, options, whites).build()
            except BrighterThanWhite as found:
                whites = {**whites, found.mode: found.white}


class _Builder:
    def __init__(self, source: Source, options: Options, whites: dict[str, float]) -> None:
        self._source, self._options, self._whites = source, options, whites
        self._sizes = source.sizes()
        self._size = options.size or (0, 0)
        self._channels = options.channels or 1
        self._count = self._unlabelled = 0
        self._unreadable: list[str] = []

    def build(self) -> Decoded:
        order: list[str] = [
            split for split in ("train", "validation", "test") if split in self._sizes
        ]
        read = {split: self._read(split) for split in order}
        placeholders = _placeholder(read["train"][1], read["test"][1]) if "test" in read else set()
        if placeholders:
            del read["test"]
        found = {label for _, labels, _ in read.values() for label in labels}
        names = [name for name in self._source.declared_classes() if name not in placeholders]
        names = names or sorted(sorted(found), key=_label_order)
        if unknown := found - set(names):
            raise InputError(f"The class {min(unknown)!r} is not among those of the train split.")
        index = {name: position for position, name in enumerate(names)}
        splits = {
            split: self._stacked(blocks, [index[label] for label in labels], keys)
            for split, (blocks, labels, keys) in read.items()
            if labels
        }
        if "train" not in splits:
            raise InputError("The source has no training image that is readable and has a label.")
        return Decoded(
            splits=splits,
            class_names=names,
            unreadable=self._unreadable,
            unlabelled=self._unlabelled,
            whites=self._whites,
            columns={option: folded(name) for option, name in self._source.columns.items()},
            header=list(self._source.header),
        )

    def _read(self, split: str) -> tuple[list[np.ndarray], list[str], list[int]]:
        blocks: list[np.ndarray] = []
        labels: list[str] = []
        keys: list[int] = []
        rows = self._labelled(split)
        if not all(self._size):
            first = list(islice(rows, _ROWS_FOR_SIZE))
            self._size, rows = usual_size(first), chain(first, rows)
        self._check_size()
        tasks = iter(lambda: list(islice(rows, _ROWS_A_TASK)), [])
        cores = os.cpu_count() or 1
        with ThreadPoolExecutor(cores) as pool:  # Pillow lets go of the interpreter lock.
            while wave := list(islice(tasks, 2 * cores)):
                for block, block_labels, block_keys, unreadable in pool.map(self._decode, wave):
                    blocks.append(block)
                    labels += block_labels
                    keys += block_keys
                    self._unreadable += unreadable
                    self._channels = max(self._channels, block.shape[1])
                    self._count += len(block)
                self._check_size()
        return blocks, labels, keys

    def _labelled(self, split: str) -> Iterator[Row]:
        rows: Iterable[Row] = tqdm(
            self._source.rows(split), f"Reading {split}", self._sizes[split], unit="image", delay=1
        )
        labelled = unlabelled = 0
        for row in rows:
            if row.label is None:
                unlabelled += 1
            else:
                labelled += 1
                yield row
        self._unlabelled += unlabelled if labelled else 0

    def _decode(self, rows: list[Row]) -> tuple[np.ndarray, list[str], list[int], list[str]]:
        images, labels, keys, unreadable = [], [], [], []
        for row in rows:
            try:
                image, key = decode(row, self._size, self._options.channels, self._whites)
                images.append(image)
                keys.append(key)
                labels.append(str(row.label))
            except Unreadable:
                if not self._options.skip_unreadable:
                    raise
                unreadable.append(row.name)
        channels = max((image.shape[2] for image in images), default=1)
        block = np.empty((len(images), channels, *self._size), np.uint8)
        for slot, image in zip(block, images, strict=True):
            slot[:] = image.transpose(2, 0, 1)
        return block, labels, keys, unreadable

    def _check_size(self) -> None:
        count = max(self._count, sum(size or 0 for size in self._sizes.values()))
        height, width = self._size
        if count * self._channels * height * width > MOST_BYTES:
            raise InputError(
                f"{count:,} images of {height}×{width} need more than {MOST_BYTES // 2**30} GiB "
                "of memory. Set a smaller image_size."
            )

    def _stacked(self, blocks: list[np.ndarray], labels: list[int], keys: list[int]) -> Split:
        images = np.empty((len(labels), self._channels, *self._size), np.uint8)
        end = len(images)
        while blocks:  # Free each as it is copied.
            block = blocks.pop()
            images[end - len(block) : end] = block
            end -= len(block)
        return Split(
            images=torch.from_numpy(images),
            labels=torch.tensor(labels),
            checksums=torch.tensor([zlib.crc32(image.data) for image in images]),
            keys=torch.tensor(keys),
        )


def _placeholder(train: list[str], test: list[str]) -> set[str]:
    """A test split's one label, if training lacks it: -1, or a folder such as test/unknown."""
    labels, known = set(test), set(map(folded, set(train)))
    return labels if len(labels) == 1 and folded(test[0]) not in known else set()


def _label_order(label: str) -> tuple[float, list[tuple[str, int]]]:
    is_integer = label.removeprefix("-").isdecimal()
    return int(label) if is_integer else float("inf"), in_natural_order(label)
