"""Run a model and leave it, and every random generator, exactly as they were."""

import argparse
import copy
import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.errors import InputError
from lightning_glorot.generators import forked_generators
from lightning_glorot.tensors import is_record, is_sharded

_LIBRARIES = {"torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_glorot"}
# A dict that sets its items in another way may well be frozen.
_PLAIN_SETTERS = (dict.__setitem__, OrderedDict.__setitem__, Counter.__setitem__)


@contextmanager
def no_trace(model: nn.Module) -> Iterator[None]:
    """Inside, the model works on stand-ins for its state, with autograd on and compilation off.

    Each module's ``__dict__`` is swapped for a copy. That covers parameters, buffers, gradients,
    training flags, metric states and plain attributes alike, and it never writes to a tensor that
    a pending backward pass may need.
    """
    if is_lazy(model):
        raise InputError("The model has lazy modules without weights. Run one forward pass first.")
    with ExitStack() as stack:
        stack.enter_context(Hooks.paused())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(forked_generators(model))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _StandIns(model, stack).of(model)
        for module in model.modules():
            if hasattr(module, "log_dict"):
                vars(module).update(log=_ignore, log_dict=_ignore)
        yield


@contextmanager
def uncached_casts() -> Iterator[None]:
    """Autocast would go on using its copy of a weight that has since been changed."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def contained_backward(model: nn.Module, loss: Tensor) -> Iterator[None]:
    """Put back the ``.grad`` of leaves outside the model, such as a loss function's own weights."""
    own = {id(parameter) for parameter in model.parameters()}
    with ExitStack() as stack:
        for leaf in _leaves(loss):
            if id(leaf) not in own:
                _set_gradient_aside(leaf, stack)
        yield


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


class _StandIns:
    """Copies state once each, so that what was tied stays tied."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self._undo = undo
        self._made: dict[int, Any] = {}
        self._users_packages = {_package(type(module)) for module in model.modules()} - _LIBRARIES

    def of(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value  # What a cycle finds.
            self._made[id(value)] = self._copy(value)
        return self._made[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, torch.Generator):
            self._undo.callback(value.set_state, value.get_state())
        elif isinstance(value, torch.jit.ScriptModule):
            self._swap_scripted_state(value)
        elif isinstance(value, dict) and type(value).__setitem__ in _PLAIN_SETTERS:
            mapping = copy.copy(value)
            for key, item in value.items():
                mapping[key] = self.of(item)
            return mapping
        elif type(value) in (list, tuple):
            return type(value)(map(self.of, value))
        elif isinstance(value, SimpleNamespace):
            return SimpleNamespace(**self.of(vars(value)))
        elif type(value) in (set, deque, np.ndarray):
            return copy.copy(value)
        elif type(value) in (random.Random, np.random.Generator, np.random.RandomState):
            return copy.deepcopy(value)
        elif self._holds_state(value):
            state = vars(value)
            self._undo.callback(object.__setattr__, value, "__dict__", state)
            object.__setattr__(value, "__dict__", self.of(state))
        return value

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        if is_sharded(tensor):  # FSDP2 keeps its own references, so these cannot be swapped.
            _set_gradient_aside(tensor, self._undo)
            return tensor
        stand_in = copy.deepcopy(tensor)
        vars(stand_in).update(vars(tensor))
        return stand_in

    def _swap_scripted_state(self, module: nn.Module) -> None:
        """TorchScript keeps its state in C++, behind ``setattr``."""
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in (*own, ("training", module.training)):
            self._undo.callback(setattr, module, name, value)
            setattr(module, name, self.of(value))
        for child in module.children():
            self.of(child)

    def _holds_state(self, value: Any) -> bool:
        """Modules and the user's own helpers do. A Trainer, a logger or a client is left alone."""
        if isinstance(value, type | Enum) or not hasattr(value, "__dict__"):
            return False
        if isinstance(value, nn.Module | argparse.Namespace):
            return True
        is_the_users = is_record(value) or _package(type(value)) in self._users_packages
        return is_the_users and _LIBRARIES.isdisjoint(map(_package, type(value).__mro__))


def _set_gradient_aside(tensor: Tensor, undo: ExitStack) -> None:
    undo.callback(setattr, tensor, "grad", tensor.grad)
    tensor.grad = None


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
