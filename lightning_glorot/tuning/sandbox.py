"""Private copies for the search, which also reach the variables that the user's code refers to."""

import dis
import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.source import is_users, is_users_module
from lightning_glorot.capture.hooks import this_thread
from lightning_glorot.capture.private_copy import (
    FILES,
    IMMUTABLE,
    QUEUES,
    RANDOM_GENERATORS,
    PrivateCopy,
    is_logger,
)
from lightning_glorot.tuning.trial_copy import TrialCopy

Value = TypeVar("Value")
Assign = Callable[[Any], None]
Variable = tuple[Any, Assign]
_STATE = (
    *(Tensor, nn.Module, np.ndarray, GeneratorType),
    *(*RANDOM_GENERATORS, *FILES, *QUEUES, *weakref.ProxyTypes),
)
_WORTH_COLLECTING = 2**25  # Bytes. A full collection takes some tenths of a second.


class Sandbox:
    """A ``loss_fn`` or a method may reach weights or a generator by a name outside itself.

    Code cannot be copied, so such a variable refers to a copy for as long as the copies live.
    One that holds only plain numbers and text at first, such as a list of losses, is left alone.
    """

    def __init__(self, *, share_arrays: bool) -> None:
        self._share_arrays = share_arrays
        self._plain: dict[int, tuple[Any, set[Any]]] = {}  # Each with the code that it holds.
        self._open: list[PrivateCopy] = []
        self._has_garbage = False

    @contextmanager
    def copy_of(self, value: Value) -> Iterator[Value]:
        """The first copy is only set up for training, and each trial copies that copy."""
        self.free_memory()
        private = (
            TrialCopy(share_arrays=self._share_arrays)
            if self._open
            else PrivateCopy(share_weights=True, share_arrays=self._share_arrays)
        )
        with private:
            twin = private.of(value)
            for assign, original, own in self._copy_variables(private):
                private.callback(assign, original)
                assign(own)
            self._open.append(private)
            this_thread.searches += 1
            try:
                yield twin
            except ValueError as error:
                if self._share_arrays or "read-only" not in str(error):
                    raise
                raise InputError(
                    "The model or the data writes to a memory-mapped array that is too large to "
                    "copy, so the search would change its file. Copy each row before changing it."
                ) from error
            finally:
                this_thread.searches -= 1
                self._has_garbage |= self._open.pop().nbytes > _WORTH_COLLECTING

    def is_original(self, value: Any) -> bool:
        """Whether it has a copy that is to be used in its place."""
        return any(private.has_copied(value) for private in self._open)

    def free_memory(self) -> None:
        """A finished copy has cycles, so it would keep its memory for a long time."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()

    def _copy_variables(self, private: PrivateCopy) -> list[tuple[Assign, Any, Any]]:
        """Each copy may bring more code, which has variables of its own."""
        followed, copied = set[Any](), []
        while waiting := private.code - followed:
            followed |= waiting
            for value, assign in (found for code in waiting for found in _variables(code)):
                if id(value) not in self._plain and (code := _if_plain(value, private)) is not None:
                    self._plain[id(value)] = value, code
                if id(value) in self._plain and not private.has_copied(value):
                    private.code |= self._plain[id(value)][1]
                else:
                    copied.append((assign, value, private.of(value)))
        return copied


def _if_plain(value: Any, private: PrivateCopy) -> set[Any] | None:
    """The functions and classes in a value, or ``None`` if it holds state that needs a copy."""
    seen, waiting, code = set(), [value], set()
    while waiting:
        cls: Any = type(item := waiting.pop())
        if cls in IMMUTABLE or issubclass(cls, ModuleType) or id(item) in seen:
            continue
        seen.add(id(item))
        if private.has_copied(item) or issubclass(cls, _STATE) or is_logger(cls):
            return None
        if issubclass(cls, type | FunctionType):
            code.add(item)
        elif is_users_module(cls.__module__):
            return None
        else:
            waiting += [item()] if cls is weakref.ref else gc.get_referents(item)
    return code


def _variables(code: type | FunctionType) -> Iterator[Variable]:
    """The closure of any function, and the globals and class attributes of the user's own code."""
    if isinstance(code, type):
        for cls in code.__mro__:
            if is_users_module(cls.__module__):
                for name, value in list(vars(cls).items()):
                    if inspect.isroutine(value) or not name.startswith("__"):
                        yield value, functools.partial(type.__setattr__, cls, name)
        return
    for cell in code.__closure__ or ():
        with suppress(ValueError):  # The enclosing function has not assigned it yet.
            yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    if not is_users(code.__globals__.get("__name__", ""), code.__code__.co_filename):
        return
    for name in ("__defaults__", "__kwdefaults__"):
        yield getattr(code, name), functools.partial(setattr, code, name)
    names, attributes = _names(code.__code__)
    for value, assign in _named(code.__globals__, names):
        yield value, assign
        if type(value) is ModuleType and is_users_module(value.__name__):
            yield from _named(vars(value), attributes)


def _named(variables: dict[str, Any], names: set[str]) -> Iterator[Variable]:
    for name in names & variables.keys():
        yield variables[name], functools.partial(variables.__setitem__, name)


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that this code reads, and all the names in it, with those of nested functions."""
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    nested = [_names(part) for part in code.co_consts if isinstance(part, CodeType)]
    return names.union(*(n for n, _ in nested)), set(code.co_names).union(*(n for _, n in nested))
