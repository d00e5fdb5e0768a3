"""Finding tensors in nested batches, and the plain local values behind special ones."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Leaf = TypeVar("Leaf")
_SCALARS = frozenset({type(None), bool, int, float, str})  # Most arguments of most calls.


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists, mappings and dataclasses, in order."""
    return [value] if isinstance(value, Tensor) else leaves_in(value, Tensor)


def leaves_in(value: Any, kind: type[Leaf]) -> list[Leaf]:
    if isinstance(value, kind):
        return [value]
    if not isinstance(value, tuple | list):
        if isinstance(value, Mapping):
            value = value.values()
        elif is_record(value):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        else:
            return []
    found = []
    for item in value:
        if type(item) is kind:
            found.append(item)
        elif type(item) not in _SCALARS:
            found += leaves_in(item, kind)
    return found


def is_parameter(tensor: Tensor) -> bool:
    """``isinstance`` runs Python code to ask, and most tensors are of no special class."""
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)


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


def copy_with_tensors(
    value: Any, copy_tensor: Callable[[Tensor], Tensor], in_place: dict[int, Any] | None = None
) -> Any:
    """A deep copy of any object, since a model may change its input, such as an attention cache.

    ``copy_tensor`` copies each tensor, and ``in_place`` gives what stands for some objects, by id.
    """
    with _CopyingTensors(copy_tensor):
        return copy.deepcopy(value, dict(in_place or {}))


class _CopyingTensors(TorchFunctionMode):
    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self._copy_tensor(args[0])
        return func(*args, **(kwargs or {}))


def leaf_copy(tensor: Tensor) -> Tensor:
    """A copy outside the tensor's graph, which requires a gradient if the tensor does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@functools.cache
def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """torch refuses to promote float8, so the narrow types are handled here."""
    return torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32


def in_full_precision(tensor: Tensor) -> Tensor:
    """The tensor itself, or a float32 copy if its dtype is narrower."""
    dtype = at_least_float32(tensor.dtype)
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def plain_arithmetic(device: torch.device) -> AbstractContextManager[None]:
    """Without autograd or autocast. Entering autocast is slow, even to leave it off."""
    is_on = torch.is_autocast_enabled(device.type)
    return _without_autocast(device.type) if is_on else torch.set_grad_enabled(False)


@contextmanager
def _without_autocast(device_type: str) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device_type, enabled=False):
        yield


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


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a dense tensor of real numbers, and of no special class."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_complex()


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Importing the class to ask would be slow."""
    return hasattr(tensor, "placements")


def local_values(tensor: Any) -> Tensor:
    """The real values that this process stores, outside autograd; a sparse tensor omits zeros."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if is_sharded(tensor):
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sampled_values(tensor: Tensor, most: int) -> Tensor:
    """Evenly spaced values in at least float32."""
    values = local_values(tensor).flatten()
    stride = sampling_stride(values.numel(), most)
    return in_full_precision(values[::stride] if stride > 1 else values)


def sampling_stride(count: int, most: int) -> int:
    """It has no factor in common with the count, so it visits every column."""
    stride = math.ceil(count / most) or 1
    while math.gcd(stride, count or 1) > 1:
        stride += 1
    return stride


def evenly_spaced(items: Sequence[Leaf], most: int) -> list[Leaf]:
    """At most so many of the items, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(n * (len(items) - 1) / max(most - 1, 1))] for n in range(most)]


def to_host(vectors: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """The vectors as arrays, in one transfer for each device."""
    pieces = {}
    for device in {vector.device for vector in vectors}:
        there = [vector for vector in vectors if vector.device == device]
        values, ends = torch.cat(there).cpu().numpy(), accumulate(map(Tensor.numel, there))
        pieces[device] = iter([values[start:end] for start, end in pairwise([0, *ends])])
    return (next(pieces[vector.device]) for vector in vectors)
