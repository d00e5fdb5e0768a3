"""Save the Python state of a model, so that an extra pass can be undone."""

import argparse
import copy
import functools
import random
from collections import Counter, OrderedDict, deque
from contextlib import ExitStack
from enum import Enum
from inspect import getmembers, ismemberdescriptor
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.source import is_users_module
from lightning_glorot._utils.tensors import is_record, is_sharded
from lightning_glorot.capture.copy_on_write import CopyOnWrite
from lightning_glorot.capture.hooks import Hooks

_FRAMEWORKS = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_glorot"}
# A dict that sets its items in another way may well be frozen.
_PLAIN_SETTERS = (dict.__setitem__, OrderedDict.__setitem__, Counter.__setitem__)
# A larger NumPy array is most likely data, so it is made read-only for the pass and not copied.
_LARGEST_COPIED_ARRAY = 2**24


class SavedState:
    """A context that restores the modules, containers and helper objects reachable from a model.

    Containers are restored in place, because hooks and closures may refer to them too. Each tensor
    is replaced by a stand-in that shares its memory, but has a gradient and hooks of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._undo, self._writes = ExitStack(), CopyOnWrite()
        self._visited: dict[int, tuple[Any, Any]] = {}  # Holding each value keeps its id unique.
        self._model_packages = {_package(type(module)) for module in model.modules()} - _FRAMEWORKS

    def __enter__(self) -> "SavedState":
        with self._undo:
            self._undo.callback(self._writes.restore)
            self._visit(self._model)
            self._undo.enter_context(self._writes)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with Hooks.paused():
            self._undo.close()
        self._visited.clear()

    def _visit(self, value: Any) -> Any:
        """Save what the value holds, and return what the pass is to use in its place."""
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._visited:
            self._visited[id(value)] = value, value  # This is what a cycle finds.
            self._visited[id(value)] = value, self._save(value)
        return self._visited[id(value)][1]

    def _save(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._stand_in(value)
        if isinstance(value, np.ndarray):
            return _array_stand_in(value)
        if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            items = tuple(map(self._visit, value))
            return items if type(value) is tuple else value

        if isinstance(value, dict) and type(value).__setitem__ in _PLAIN_SETTERS:
            self._undo.callback(_refill_dict, value, dict(value))
            _refill_dict(value, {key: self._visit(item) for key, item in list(value.items())})
        elif type(value) in (list, deque):
            self._undo.callback(_refill_sequence, value, list(value))
            _refill_sequence(value, list(map(self._visit, list(value))))
        elif type(value) is set:
            self._undo.callback(value.update, set(value))
            self._undo.callback(value.clear)
        elif isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif isinstance(value, torch.jit.ScriptModule):
            self._save_scripted(value)
        elif self._holds_state(value):
            self._visit(getattr(value, "__dict__", None))
            cls: type = type(value)
            for name in _slots(cls):
                self._save_attribute(value, name)
        return value

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if is_sharded(tensor):  # FSDP2 keeps its own references, so these cannot be replaced.
            if tensor.is_leaf:
                set_gradient_aside(tensor, self._undo)
            return tensor
        stand_in = torch_internals.alias(tensor)
        self._writes.protect(stand_in)
        return stand_in

    def _save_attribute(self, owner: Any, name: str) -> None:
        if hasattr(owner, name):
            self._undo.callback(object.__setattr__, owner, name, getattr(owner, name))
            object.__setattr__(owner, name, self._visit(getattr(owner, name)))

    def _save_scripted(self, module: nn.Module) -> None:
        """TorchScript keeps its state in C++, behind ``setattr``."""
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in (*own, ("training", module.training)):
            self._undo.callback(setattr, module, name, value)
            setattr(module, name, self._visit(value))
        for child in module.children():
            self._visit(child)

    def _holds_state(self, value: Any) -> bool:
        """Modules and the user's own helpers do. A Trainer, a logger or a client is left alone."""
        if isinstance(value, nn.Module | argparse.Namespace | SimpleNamespace):
            return True
        cls = type(value)
        if isinstance(value, type | Enum) or not _FRAMEWORKS.isdisjoint(map(_package, cls.__mro__)):
            return False
        is_own = _package(cls) in self._model_packages or is_users_module(cls.__module__)
        return is_own or is_record(value)


def set_gradient_aside(tensor: Tensor, undo: ExitStack) -> None:
    undo.callback(setattr, tensor, "grad", tensor.grad)
    tensor.grad = None


def _array_stand_in(array: np.ndarray) -> np.ndarray:
    if array.nbytes <= _LARGEST_COPIED_ARRAY:
        return array.copy("K")
    view = array.view()
    view.flags.writeable = False
    return view


def _refill_dict(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    """It is cleared only if its keys differ, since a caller may be iterating over it."""
    if list(mapping) != list(items):
        mapping.clear()
    for key, item in items.items():
        if key not in mapping or mapping[key] is not item:
            mapping[key] = item


def _refill_sequence(sequence: Any, items: list[Any]) -> None:
    if list(map(id, sequence)) != list(map(id, items)):
        sequence.clear()
        sequence.extend(items)


@functools.lru_cache(1024)
def _slots(cls: type) -> list[str]:
    return [name for name, _ in getmembers(cls, ismemberdescriptor) if not name.startswith("__")]


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
