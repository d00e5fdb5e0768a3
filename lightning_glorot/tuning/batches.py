"""The same batches for every trial, from a loader that stays where it was."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError
from lightning_glorot.capture.host_backup import HostBackup


def check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator):
        raise InputError(
            f"The data is a {type(loader).__name__}, which cannot be read again for each trial. "
            "Pass a DataLoader or a list of batches."
        )
    if not isinstance(loader, Iterable):
        raise InputError(f"Expected data to be a loader or a DataModule, got {loader!r}.")


@contextmanager
def position_kept(loader: Any) -> Iterator[Any]:
    """Yields a loader to read in place of this one. Its generators and samplers are put back."""
    if isinstance(loader, list | tuple | None):
        yield loader
        return
    twin, parts = copy.copy(loader), [loader]
    if isinstance(loader, DataLoader):
        torch_internals.forget_workers(twin)
        stream = loader.dataset if isinstance(loader.dataset, IterableDataset) else None
        inner = getattr(loader.batch_sampler, "sampler", None)
        parts = [loader, loader.sampler, loader.batch_sampler, inner, stream]
    with HostBackup([*parts, *(getattr(part, "generator", None) for part in parts)]):
        yield twin


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        batch = nothing = object()
        for batch in loader:
            yield batch
        if batch is nothing:
            raise InputError("The data gave no training batch.")
