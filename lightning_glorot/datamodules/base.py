"""What all our DataModules share."""

import math
from contextlib import suppress
from functools import cached_property
from pickle import UnpicklingError
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from torch import Tensor
from typing_extensions import override

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import InputError, check_version, one_of, whole_number
from lightning_glorot.callbacks.both_lightnings import LightningDataModule
from lightning_glorot.datamodules.examples import Batch, LabelledImages, PixelScale, ShapesetStream
from lightning_glorot.datamodules.loaders import EndlessLoader, EpochLoader, EvaluationLoader
from lightning_glorot.datamodules.preparation import (
    Preparation,
    check_compatible,
    data_state,
    mismatch,
)

STATE_VERSION = 2
_PROBE_EXAMPLES, _PROBE_VALUES = 300, 1_000_000


class Splits(NamedTuple):
    train: LabelledImages | ShapesetStream
    validation: LabelledImages
    test: LabelledImages
    class_names: tuple[str, ...]
    preparation: Preparation  # The part that only the subclass knows.
    validation_fault: str | None = None  # Why it may hold images that were trained on.


class BaseDataModule(LightningDataModule):
    """Batches of float32 images ``[batch, channels, height, width]`` and int64 labels ``[batch]``.

    Args:
        batch_size: Examples in a batch, on each rank.
        seed: Orders the training data.
        num_workers: Processes that make batches. It never changes them.
        split_seed: Fixes the validation and test sets.
        pixels: "unit" for [0, 1], "centered" for [−1, 1], or "standardized" to give each channel
            of the training set mean 0 and deviation 1.
    """

    def __init__(
        self,
        batch_size: int = 10,
        seed: int = 0,
        num_workers: int = 0,
        *,
        split_seed: int = 0,
        pixels: str = "unit",
    ) -> None:
        super().__init__()
        self.batch_size = whole_number("batch_size", batch_size, 1, 2**20)
        self.seed = whole_number("seed", seed, 0, 2**63)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self.split_seed = whole_number("split_seed", split_seed, 0, 2**63)
        self.pixels = one_of("pixels", pixels, ("unit", "centered", "standardized"))
        self._restored_batches, self._has_seen_checkpoint = 0, False
        self._stored = Preparation()

    def _load(self, stored: Preparation) -> Splits:
        """Make the splits, with what a checkpoint has stored in place of what the data give."""
        raise NotImplementedError

    @cached_property
    def _splits(self) -> Splits:
        return self._load(self._stored)

    @property
    def input_size(self) -> int:
        """How many values one image has."""
        return math.prod(self._splits.validation.images.shape[1:])

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each label."""
        return self._splits.class_names

    @property
    def num_classes(self) -> int:
        """How many labels there are."""
        return len(self.class_names)

    def probe_batch(self) -> Batch:
        """The same validation examples every time: 300, or as many as make a million values."""
        validation = self._splits.validation
        size = min(_PROBE_EXAMPLES, max(1, _PROBE_VALUES // self.input_size), len(validation))
        return validation.take(np.arange(size) * len(validation) // size)

    @override
    def setup(self, stage: str | None = None) -> None:
        # Lightning restores a checkpoint after this.
        self._restored_batches, self._has_seen_checkpoint = 0, False
        _ = self._splits

    @override
    def train_dataloader(self) -> EndlessLoader:
        train = self._splits_for_trainer().train
        loader = EpochLoader if isinstance(train, LabelledImages) else EndlessLoader
        return loader(train, *self._loading(), self.seed, self._batches_consumed)

    @override
    def val_dataloader(self) -> EvaluationLoader:
        if fault := self._splits_for_trainer().validation_fault:
            raise mismatch(fault)  # Only now, since testing on another source does not need it.
        return self._evaluation_loader(self._splits.validation)

    @override
    def test_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self._splits_for_trainer().test)

    @override
    def state_dict(self) -> dict[str, Any]:
        batches = self._batches_consumed() or 0
        return {"version": STATE_VERSION, "batches": batches, "preparation": self._preparation()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Prepare the data as they were for this state, or raise an error that names why not."""
        check_version("DataModule's state", state_dict.get("version"), STATE_VERSION)
        # Version 1 recorded nothing, and its splits were always stratified.
        stored, current = state_dict.get("preparation", Preparation(cuts=None)), self._preparation()
        check_compatible(current, stored)
        if {**current, **stored} != current or self._stored not in ({}, stored):
            self._splits = self._load(stored)
        self._stored = stored
        self._restored_batches, self._has_seen_checkpoint = state_dict["batches"], True

    def _preparation(self) -> Preparation:
        own, images = self._splits.preparation, self._splits.validation
        channels, *size = images.images.shape[1:]
        shape = {"input_size": self.input_size, "image_size": tuple(size), "channels": channels}
        return {
            "cuts": None,
            **own,
            "settings": {**shape, "pixels": self.pixels, **own["settings"]},
            "class_names": list(self.class_names),
            "statistics": images.scale.statistics(),
        }

    def _splits_for_trainer(self) -> Splits:
        """Lightning passes over a state that a DataModule of another class has saved."""
        path = self.trainer and self.trainer.ckpt_path
        if path and not self._has_seen_checkpoint:
            checkpoint = {}
            # Lightning also loads sharded folders and arbitrary objects, which we leave alone.
            with (
                suppress(OSError, RuntimeError, UnpicklingError),
                get_filesystem(path).open(str(path), "rb") as file,
            ):
                checkpoint = torch.load(file, "meta", weights_only=True)
            if state := data_state(checkpoint):
                self.load_state_dict(state)
            self._has_seen_checkpoint = True
        return self._splits

    def _batches_consumed(self) -> int | None:
        if self.trainer is None:
            return None
        # A loader may be started before Lightning has restored its own count.
        return max(self._restored_batches, lightning_internals.batches_consumed(self.trainer))

    def _loading(self) -> tuple[int, int, int, int, int]:
        rank = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return self.batch_size, self.input_size, self.num_workers, *rank

    def _evaluation_loader(self, dataset: LabelledImages) -> EvaluationLoader:
        if self.trainer and len(dataset) < self.trainer.world_size:
            raise InputError(
                f"A split of {len(dataset)} images cannot be shared by {self.trainer.world_size} "
                "ranks. Use fewer devices or more images."
            )
        return EvaluationLoader(dataset, *self._loading())

    def _scale(self, images: Tensor, stored: Preparation) -> PixelScale:
        """The scale for all splits, given training images."""
        if self.pixels != "standardized":
            return PixelScale(127.5, 127.5) if self.pixels == "centered" else PixelScale()
        if statistics := stored.get("statistics"):
            return PixelScale(*torch.tensor(statistics, dtype=torch.float32)[..., None, None])
        levels = torch.arange(256, dtype=torch.float64)
        counts = torch.zeros(images.shape[1], 256, dtype=torch.float64)
        for block in images.split(1024):
            counts += torch.stack([c.flatten().bincount(minlength=256) for c in block.unbind(1)])
        shares = counts / counts.sum(1, keepdim=True)
        mean = shares @ levels
        std = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
        return PixelScale(mean.float()[:, None, None], std.where(std > 0, 1).float()[:, None, None])
