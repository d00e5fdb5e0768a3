"""Finding tensors in nested batches, and the plain local values behind special ones."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif is_record(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of the same structure, with ``function`` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key in value:
            mapping[key] = map_tensors(function, value[key])
        return mapping
    if is_record(value):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_tensors(function, getattr(value, field.name, None))
            object.__setattr__(record, field.name, item)  # It may be frozen.
        return record
    return value


def is_record(value: Any) -> bool:
    """Whether this is an instance of a dataclass."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_signal(value: Any) -> bool:
    """Whether this is a dense floating-point tensor with values to look at."""
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta)
        and value.ndim > 0
        and value.numel() > 0
    )


def first_signal(value: Any) -> Tensor | None:
    """The main tensor of an output: of a tuple, a dict or a PackedSequence, the first."""
    return next(filter(is_signal, tensors_in(value)), None)


def batch_size(batch: Any) -> int:
    """The length of the first tensor that has one, or 0."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Importing the class to ask would be slow."""
    return hasattr(tensor, "placements")


def local_values(tensor: Any) -> Tensor:
    """The real, dense values that this process holds, outside autograd."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
