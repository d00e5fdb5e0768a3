"""A copy of a model, or of its data, that can be run and trained without changing the original.

``copy.deepcopy`` will not do. It fails on locks, open files and tensors that are no leaves, it
parts tensors that share their memory, and it copies every byte of a data set.
"""

import copy
import functools
import inspect
import io
import mmap
import multiprocessing.queues
import queue
import random
import sys
import warnings
import weakref
from array import array as packed
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, get_worker_info

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.tensors import tensors_in

RANDOM_GENERATORS = (
    *(torch.Generator, random.Random),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
FILES = (io.IOBase, mmap.mmap)
QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})

# Sharing memory slows every operation, so this many bytes are copied before any are shared.
_COPIED_FREELY = 2**24
_SMALLEST_SHARED, _LARGEST_MAP_COPIED = 2**10, 2**28
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, SimpleNamespace, object)
# Python's other objects are constants, or stand for something outside, such as a thread.
_COPIED_FROM_PYTHON = {"builtins", "collections", "types", "argparse"}
_READING_METHODS = ("__next__", "send", "get", "read", "seek")
_LOGGERS = {
    *("torch.SummaryWriter", "tensorboardX.SummaryWriter", "wandb.Run"),
    *("lightning.Logger", "lightning_fabric.Logger", "_csv.writer"),
}


class PrivateCopy(ExitStack):
    """A context in which ``of`` makes copies. They must not be used after it.

    Large tensors share the original's memory until an operation writes to them, and large NumPy
    arrays are read-only views. A logger is muted, and a stream that cannot be copied refuses to be
    read. Functions and classes are not copied, and neither are the variables that they refer to.

    Args:
        share_weights: Also share the memory of tensors that require gradients.
        share_arrays: Whether large NumPy arrays are shared. Huge memory maps always are.
        share_streams: Let the copies read from the original's streams, which uses those up.

    Attributes:
        code: The functions and classes that the copies share with the originals.
    """

    _copies_gradient_hooks = True

    def __init__(
        self, *, share_weights: bool = False, share_arrays: bool = True, share_streams: bool = False
    ) -> None:
        super().__init__()
        self.code: set[Any] = set()
        self._share_weights, self._share_arrays = share_weights, share_arrays
        self._share_streams, self._streams_met = share_streams, 0
        self._bytes_seen, self._memory = 0, _SharedMemory()
        self._is_sharing = False
        # Holding each original keeps its id unique. Seeding must still reach the global generators.
        kept: Any = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
        self._copies = {id(x): (x, x) for x in (*kept, sys.stdout, sys.stderr)}

    def of(self, value: Any) -> Any:
        """The copy. An object that is reached twice, in this call or another, is copied once."""
        try:
            with torch_internals.without_dispatch_modes():
                twin = self._copy(value)
        except RecursionError:
            raise InputError("The model or the data is nested too deeply to be copied.") from None
        if self._memory.is_shared and not self._is_sharing:
            self._is_sharing = True
            self.enter_context(self._memory)
            self.enter_context(warnings.catch_warnings())  # Collating a shared array would warn.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return twin

    def has_copied(self, value: Any) -> bool:
        return id(value) in self._copies and self._copies[id(value)][1] is not value

    @property
    def nbytes(self) -> int:
        """How much memory the copies' dense tensors have to themselves."""
        return self._memory.private_bytes

    def _copy(self, value: Any) -> Any:
        if type(value) in IMMUTABLE:
            return value
        if type(value) is tuple and IMMUTABLE.issuperset(map(type, value)):
            return value  # A data set may have millions of these.
        if id(value) not in self._copies:
            self._remember(value, self._make(value))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin

    def _make(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls in (dict, list):
            return self._copy_items(value, self._remember(value, cls()), cls)
        if cls in weakref.ProxyTypes:  # It passes on every attribute, this method too.
            return weakref.proxy(self._copy(value.__repr__.__self__))
        if cls in (Muted, _Unreadable):
            return value
        if cls is weakref.ref:
            return value if value() is None else weakref.ref(self._copy(value()))
        if issubclass(cls, type | FunctionType | MethodType | BuiltinMethodType):
            return self._callable(value)
        self.code.add(cls)
        if is_logger(cls):
            return Muted(cls)
        if issubclass(cls, Tensor):
            return self._tensor(value)
        if issubclass(cls, np.ndarray):
            return self._array(value)
        if issubclass(cls, (*RANDOM_GENERATORS, io.StringIO, io.BytesIO, bytearray)):
            with suppress(NotImplementedError, ValueError):  # It has no state, or is closed.
                return copy.deepcopy(value)
            return value
        if issubclass(cls, FILES):
            return self._file(value)
        if issubclass(cls, QUEUES):
            return self._stream(value)
        if issubclass(cls, torch.jit.ScriptModule):
            return self._scripted(value)
        if issubclass(cls, tuple):
            return self._tuple(value)
        return self._object(value)

    def _callable(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self.code.add(value)
            original = torch_internals.uncompiled_function(value)
            return value if original is None else self._copy(original)
        owner = self._copy(value.__self__)
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), owner)
        return value if owner is value.__self__ else getattr(owner, value.__name__)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        twin = self._remember(tensor, torch_internals.alias(tensor))
        if torch_internals.has_dense_memory(twin):
            is_new = self._memory.add(twin)
            fits = is_new and self._fits(twin.untyped_storage().nbytes())
            if fits or (twin.requires_grad and not self._share_weights):
                self._memory.make_private(twin)
        elif not torch_internals.wraps_tensors(twin):
            twin.data = twin.data.clone()
        self._copy_attributes(twin, twin)
        if self._copies_gradient_hooks:
            torch_internals.copy_gradient_hooks(tensor, twin, self._copy)
        return twin

    def _array(self, array: np.ndarray) -> np.ndarray:
        is_huge_map = isinstance(array, np.memmap) and array.nbytes > _LARGEST_MAP_COPIED
        if self._fits(array.nbytes) or not (self._share_arrays or is_huge_map):
            return array.copy("K")
        start, spans = array.ctypes.data, np.subtract(array.shape, 1) * array.strides
        self._memory.array_bounds.extend(
            start + spans[side].sum() for side in (spans < 0, spans > 0)
        )
        view = array.view()
        view.flags.writeable = False
        return view

    def _fits(self, size: int) -> bool:
        """Whether memory of this size is better copied than shared."""
        self._bytes_seen += size
        return size < _SMALLEST_SHARED or self._bytes_seen <= _COPIED_FREELY

    def _file(self, file: Any) -> Any:
        """There is only one of each open file, so its position is put back."""
        if file.closed:
            return file
        if isinstance(file, io.IOBase) and not file.readable():
            return Muted(type(file))
        try:
            self.callback(file.seek, file.tell())
        except OSError:  # It is a pipe, or its lines are being iterated over.
            return self._stream(file)
        return file

    def _iterator(self, iterator: Any) -> Any:
        """One that draws from a stream, as a ``cycle`` of a loader does, is a stream itself."""
        streams = self._streams_met
        with suppress(TypeError, NotImplementedError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of pickling itertools.
            twin = self._rebuilt(iterator)
            if self._streams_met == streams:
                return twin
        return self._stream(iterator)

    def _stream(self, stream: Any) -> Any:
        self._streams_met += 1
        return stream if self._share_streams else _Unreadable(stream)

    def _scripted(self, module: nn.Module) -> nn.Module:
        """TorchScript keeps its state in C++, which only its own deep copy can reach."""
        twin = copy.deepcopy(module)
        for part, own in zip(module.modules(), twin.modules(), strict=True):
            self._remember(part, own)
            for name, tensor in (*part.named_parameters("", False), *part.named_buffers("", False)):
                setattr(own, name, self._copy(tensor))
        return twin

    def _tuple(self, value: tuple[Any, ...]) -> tuple[Any, ...]:
        items = [self._copy(item) for item in value]
        if all(twin is item for twin, item in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _object(self, value: Any) -> Any:
        cls: Any = type(value)
        if issubclass(cls, functools.partial | nn.parallel.DistributedDataParallel):
            return self._rebuilt(value)
        if issubclass(cls, Iterator) and (_is_pythons(cls) or _package(cls) == "torch"):
            return self._iterator(value)
        is_constant = cls is object or issubclass(cls, Enum | ModuleType)
        if is_constant or (_is_pythons(cls) and _package(cls) not in _COPIED_FROM_PYTHON):
            return value
        base: Any = next(base for base in _CONTAINERS if issubclass(cls, base))
        try:
            twin = self._remember(value, base.__new__(cls))
        except TypeError:  # It is written in C, as a tokenizer or an Arrow table is.
            return self._stream(value) if issubclass(cls, Iterator) else value
        if hasattr(cls, "__del__"):  # That would close or delete what the original still uses.
            self.callback(object.__setattr__, twin, "__class__", _without_finalizer(cls))
        self._copy_attributes(value, twin)
        if issubclass(cls, DataLoader):
            torch_internals.forget_workers(twin)
            self.callback(torch_internals.forget_workers, twin)  # This ends those that it starts.
        return self._copy_items(value, twin, base)

    def _rebuilt(self, value: Any) -> Any:
        """A copy by the object's own recipe for pickling."""
        recipe: Any = (*value.__reduce_ex__(4), None)
        make, arguments, state = recipe[:3]
        twin = self._remember(value, make(*self._copy(arguments)))
        if state is not None:
            getattr(twin, "__setstate__", lambda s: vars(twin).update(s))(self._copy(state))
        return twin

    def _copy_attributes(self, value: Any, twin: Any) -> None:
        """This goes around ``__setattr__`` and ``__getstate__``, which may refuse or omit some."""
        cls: Any = type(value)
        if cls.__dictoffset__:
            own, attributes = (object.__getattribute__(x, "__dict__") for x in (twin, value))
            own.update(attributes)  # A cycle may need the copy's hash before it is complete.
            own.update({name: self._copy(item) for name, item in list(attributes.items())})
        for slot in _slots(cls):
            with suppress(AttributeError):  # It is empty.
                slot.__set__(twin, self._copy(slot.__get__(value)))

    def _copy_items(self, value: Any, twin: Any, base: Any) -> Any:
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(twin, self._copy(key), self._copy(item))
        elif base in (list, deque, set):
            items = [self._copy(item) for item in list(base.__iter__(value))]
            base.__init__(twin, items, *([value.maxlen] if base is deque else []))
        return twin


class _SharedMemory(torch_internals.DispatchMode):
    """Moves the copies of a tensor to memory of their own, just before the first write.

    Attributes:
        array_bounds: The first and last address of each read-only array. torch ignores that flag.
    """

    def __init__(self) -> None:
        super().__init__()
        self.array_bounds = packed("Q")
        self._tensors: dict[int, list[Tensor]] = {}
        # The original is held so that its id stays unique.
        self._private: dict[int, tuple[Any, Any]] = {}

    @property
    def is_shared(self) -> bool:
        return bool(self._tensors or self.array_bounds)

    @property
    def private_bytes(self) -> int:
        return sum(own.nbytes() for _, own in self._private.values())

    def add(self, tensor: Tensor) -> bool:
        """Watch a tensor that has an original's memory, and say whether that memory is new."""
        key = torch_internals.memory_id(tensor)
        if key in self._private:
            self.make_private(tensor)
            return False
        self._tensors.setdefault(key, []).append(tensor)
        return len(self._tensors[key]) == 1

    def make_private(self, tensor: Tensor) -> None:
        """Move it and all that share its memory, so that tied weights and views stay tied."""
        key = torch_internals.memory_id(tensor)
        if key in self._tensors:
            self._private[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        if key in self._private:
            for view in (tensor, *self._tensors.pop(key, ())):
                torch_internals.set_memory(view, self._private[key][1])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for tensor in torch_internals.written_tensors(func, args, kwargs or {}):
            is_wrapper = torch_internals.wraps_tensors(tensor)
            for part in tensors_in(vars(tensor)) if is_wrapper else [tensor]:
                self.make_private(part)
                if self._is_in_an_array(part):
                    raise ValueError("A tensor writes to a NumPy array that is read-only.")
        return func(*args, **(kwargs or {}))

    def _is_in_an_array(self, tensor: Tensor) -> bool:
        if not torch_internals.has_dense_memory(tensor) or tensor.untyped_storage().resizable():
            return False  # Only borrowed memory has a fixed size.
        starts, ends = np.reshape(self.array_bounds, (-1, 2)).T
        return bool(((starts <= tensor.data_ptr()) & (tensor.data_ptr() <= ends)).any())


class Muted:
    """Passes for a logger of the given class, and accepts every call without doing anything."""

    def __init__(self, cls: type | None = None, **attributes: Any) -> None:
        vars(self).update(attributes, _imitated=cls or Muted)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._imitated

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Muted()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Muted()

    __getitem__ = __setitem__ = __enter__ = __call__
    __iter__ = None

    def __exit__(self, *exception: Any) -> None:
        pass


class _Unreadable:
    """Stands in for a stream. A loader's worker may read it, since that has a copy already."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> "_Unreadable":
        return self

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __getattr__(self, name: str) -> Any:
        if name == "_stream":  # It is being unpickled.
            raise AttributeError(name)
        if name.startswith(_READING_METHODS) and get_worker_info() is None:
            raise InputError(
                f"The model or the data reads from a {type(self._stream).__name__} that is "
                "already open. It can be neither copied nor rewound, so your run would lose what "
                "is read. Make it anew in __iter__, or pass a list of batches that you can spare."
            )
        return getattr(self._stream, name)


@functools.lru_cache(1024)
def is_logger(cls: type) -> bool:
    return any(f"{_package(base)}.{base.__name__}" in _LOGGERS for base in cls.__mro__)


@functools.lru_cache(1024)
def _slots(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ for member in vars(base).items())
    return [x for name, x in members if inspect.ismemberdescriptor(x) and not name.startswith("__")]


@functools.lru_cache(1024)
def _without_finalizer(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda self: None, "__slots__": ()})


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_pythons(cls: type) -> bool:
    return _package(cls) in sys.stdlib_module_names
