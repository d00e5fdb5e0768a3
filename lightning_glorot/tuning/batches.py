"""What the search accepts as data, and how it reads it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.lightning_internals import is_instance_of


def check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator) and not is_instance_of(loader, "CombinedLoader"):
        raise InputError(
            f"The data is a {type(loader).__name__}, which cannot be read again for each trial. "
            "Pass a DataLoader or a list of batches."
        )
    if not isinstance(loader, Iterable):
        raise InputError(f"Expected data to be a loader or a DataModule, got {loader!r}.")


def has_several_loaders(data: Any) -> bool:
    """Whether this is a dict or a list of loaders, and not a loader or a list of batches."""
    return isinstance(data, Mapping) or (isinstance(data, list | tuple) and _are_loaders(data))


def _are_loaders(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _are_loaders(list(value.values()))
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_are_loaders, value))
    # Tensors, arrays, graphs and text are iterable too.
    is_batch = isinstance(value, str | bytes) or hasattr(value, "to") or hasattr(value, "shape")
    return isinstance(value, Iterable) and not is_batch


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        batch = nothing = object()
        for batch in loader:
            yield batch
        if batch is nothing:
            raise InputError("The data gave no training batch.")
