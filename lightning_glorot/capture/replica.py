"""A private copy for a pass that the user did not ask for. Nothing has to be restored after it."""

import functools
import inspect
import random
from collections.abc import Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot._utils.source import is_users, is_users_module
from lightning_glorot._utils.tensors import tensors_in
from lightning_glorot.capture.private_copy import PrivateCopy

_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class Replica(PrivateCopy):
    """It shares the weights, and has its own generators and its own copy of the user's code.

    A copied function or class refers to copies of its variables, so it cannot change those either.
    """

    _copies_gradient_hooks = False

    def __init__(self) -> None:
        super().__init__(share_weights=True)

    def __enter__(self) -> "Replica":
        self.enter_context(_OwnGenerators())
        return self

    @override
    def _make(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is FunctionType:
            return self._function(value)
        if cls in (staticmethod, classmethod):
            return cls(self._copy(value.__func__))
        if cls is property:
            return property(*map(self._copy, (value.fget, value.fset, value.fdel)))
        if issubclass(cls, type):
            return self._class(value)
        if is_instance_of(value, "Trainer", "Fabric"):  # It holds the whole data set.
            return value
        if issubclass(cls, nn.Module):
            _refuse_global_generators(getattr(cls.forward, "__code__", None))
        twin = super()._make(value)
        if twin is not value and type(twin) is cls and (own := self._copy(cls)) is not cls:
            object.__setattr__(twin, "__class__", own)
        return twin

    @override
    def _callable(self, value: Any) -> Any:
        if any(value.__self__ is generator for generator in _GLOBAL_GENERATORS):
            raise RuntimeError("it draws from the generator of Python or NumPy")
        return super()._callable(value)

    def _function(self, function: FunctionType) -> Any:
        if (original := torch_internals.uncompiled_function(function)) is not None:
            return self._copy(original)
        code, variables = function.__code__, function.__globals__
        is_own = is_users(variables.get("__name__", ""), code.co_filename)
        if not (is_own or function.__closure__):
            return function
        cells = tuple(CellType() for _ in function.__closure__ or ())
        twin = FunctionType(code, dict(variables) if is_own else variables, None, None, cells)
        self._remember(function, functools.update_wrapper(twin, function))
        twin.__defaults__ = self._copy(function.__defaults__)
        twin.__kwdefaults__ = self._copy(function.__kwdefaults__)
        for own, cell in zip(cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The enclosing function has not assigned it yet.
                own.cell_contents = cell.cell_contents
                own.cell_contents = self._copy(cell.cell_contents)
        if is_own:
            self._copy_variables(twin.__globals__, _names_in(code), set())
        return twin

    def _copy_variables(self, variables: dict[str, Any], names: set[str], seen: set[int]) -> None:
        for name in names & variables.keys():
            value = variables[name]
            if value is random or value is np.random or (value is np and "random" in names):
                raise RuntimeError("it draws from the generator of Python or NumPy")
            if type(value) is not ModuleType:
                variables[name] = self._copy(value)
            elif is_users_module(value.__name__) and id(value) not in seen:
                variables[name] = module = ModuleType(value.__name__)
                vars(module).update(vars(value))
                self._copy_variables(vars(module), names, seen | {id(value)})

    def _class(self, cls: type) -> type:
        """Only a module's. The bases come afterwards, so that no registry hears of a subclass."""
        if not (issubclass(cls, nn.Module) and is_users_module(cls.__module__)):
            return cls
        members = {n: m for n, m in vars(cls).items() if not inspect.isgetsetdescriptor(m)}
        twin = self._remember(cls, type.__new__(type(cls), cls.__name__, (nn.Module,), {}))
        twin.__bases__ = self._copy(cls.__bases__)
        for name, member in members.items():
            is_shared = name.startswith("__") and name != "__call__"  # Such as __init__.
            type.__setattr__(twin, name, member if is_shared else self._copy(member))
        return twin


class _OwnGenerators(torch_internals.DispatchMode):
    """Random operations draw the same numbers each time, and none from torch's own generators."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        names = _arguments_of(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        if "dropout_p" in names:  # Fused attention takes no generator.
            return func(**given | {"dropout_p": 0.0})
        device = given.get("device") or next((t.device for t in tensors_in(args)), "cpu")
        if func is torch.ops.aten.native_dropout.default:
            return self._dropout(given["input"], given["p"] * (given["train"] is not False))
        overloads = map(func.overloadpacket.__getattr__, func.overloadpacket.overloads())
        seeded = next((o for o in overloads if {*_arguments_of(o)} == {*names, "generator"}), None)
        if seeded is None:
            raise RuntimeError(f"{func} can draw only from torch's own generator")
        seeded = func if "generator" in names else seeded
        return seeded(**given | {"generator": given.get("generator") or self._generator(device)})

    def _dropout(self, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
        kept = torch.empty_like(x).bernoulli_(1 - p, generator=self._generator(x.device))
        return x * kept / (1 - p or 1), kept.bool()

    def _generator(self, device: Any) -> torch.Generator:
        if (device := torch.device(device)) not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        return self._generators[device]


def _refuse_global_generators(code: CodeType | None) -> None:
    """A library's code is not copied, but its layer drop often draws from these."""
    if code and "random" in _names_in(code):
        raise RuntimeError("it draws from the generator of Python or NumPy")


def _arguments_of(operator: Any) -> list[str]:
    return [argument.name for argument in torch_internals.operator_arguments(operator)]


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> set[str]:
    """Its globals and attributes, with those of the functions that it defines."""
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if type(c) is CodeType))
