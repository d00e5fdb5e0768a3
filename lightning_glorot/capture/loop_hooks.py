"""Notices the events of a training loop that has no callbacks of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import tensors_in
from lightning_glorot.capture.hooks import Hooks

_BACKWARDS = (Tensor.backward, torch.autograd.backward)
# The in-place calls with which clip_grad_norm_ and clip_grad_value_ change a gradient.
_CLIPPING = {"mul_", "_foreach_mul_", "clamp_", "clamp_min_", "_foreach_clamp_min_"}


class LoopListener(Protocol):
    def on_other_module(self, module: nn.Module) -> None:
        """A module that is no part of the model is about to run. It may be a wrapper of it."""

    def on_forward(self) -> None:
        """The model, or a part of it, is about to run with autograd on."""

    def on_backward(self, loss: Tensor) -> None:
        """A backward pass is about to run. This is called from inside a torch function mode."""

    def on_clipping(self, tensors: list[Tensor]) -> None:
        """These are about to be scaled or clamped in place. Also called from inside a mode."""


class LoopHooks(Hooks):
    """The function mode is on only between a forward pass and the next, so it changes no kernel."""

    _sees_functions = False

    def __init__(self, model: nn.Module, listener: LoopListener) -> None:
        super().__init__(None)
        self._modules, self._loop = set(model.modules()), listener
        self._outermost: nn.Module | None = None
        self._expects_backward = False

    def expect_backward(self) -> None:
        """Look out for the backward pass, and for clipping after it."""
        torch_internals.remove_mode(self)
        if self in self._attached:  # A closure can run again after the measured evaluation.
            torch_internals.push_mode(self)

    def runs(self, module: nn.Module) -> bool:
        """Whether this is the outermost module of the model that is running."""
        return self._outermost is module

    @contextmanager
    def around_compiled(self, module: nn.Module) -> Iterator[None]:
        """Module hooks do not run for every kind of compiled call."""
        if self._outermost is None and self._is_active():
            self._begin_forward(module)
            try:
                yield
            finally:
                self._leave(module, (), None)
        else:
            yield

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and args and self._is_active():
            if func in _BACKWARDS:
                self._loop.on_backward(next(tensors_in(args[0])))
            elif getattr(func, "__name__", "") in _CLIPPING:
                self._loop.on_clipping(list(tensors_in(args[0])))
        return func(*args, **(kwargs or {}))

    @override
    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if self._outermost is not None or not self._is_active():
            return
        if module not in self._modules:
            torch_internals.remove_mode(self)
            self._loop.on_other_module(module)
            return
        with _entering_new_hooks(module, args):
            self._begin_forward(module)

    @override
    def _leave(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        if not self._is_active():
            return
        if module is self._outermost:
            self._outermost = None
        if self._outermost is None and self._expects_backward:
            self.expect_backward()

    def _begin_forward(self, module: nn.Module) -> None:
        torch_internals.remove_mode(self)
        self._outermost = module
        if torch.is_grad_enabled():
            self._expects_backward = True
            self._loop.on_forward()

    @override
    def _is_active(self) -> bool:
        return super()._is_active() and not self.in_side_pass()


class OutermostCalls(Hooks):
    """Reports each call of a model, or of a part, from outside it. It has no function mode."""

    _sees_functions = False

    def __init__(
        self,
        model: nn.Module,
        before: Callable[[nn.Module, Sequence[Any]], None],
        after: Callable[[], None],
    ) -> None:
        super().__init__(None)
        self._modules, self._before, self._after = set(model.modules()), before, after
        self._outermost: nn.Module | None = None

    @override
    def attach(self) -> None:
        self._outermost = None
        super().attach()

    @override
    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if self._outermost is None and module in self._modules and self._is_active():
            self._outermost = module
            with _entering_new_hooks(module, args):
                self._before(module, args)

    @override
    def _leave(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        if module is self._outermost and self._is_active():
            self._outermost = None
            self._after()


class NextInputs(Hooks):
    """Passes on the first tensors that the model, or a part, is given in its next training pass."""

    _sees_functions = False

    def __init__(self, model: nn.Module, receive: Callable[[Sequence[Any]], None]) -> None:
        super().__init__(None)
        self._modules, self._receive = set(model.modules()), receive

    @override
    def attach(self) -> None:
        if self not in self._attached:
            super().attach()

    @override
    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if module in self._modules and self._is_active() and not self.in_side_pass():
            if not torch.is_grad_enabled():  # It would slow every call of a validation.
                self.detach()
            elif any(True for _ in tensors_in(args)):
                self.detach()
                self._receive(args)


@contextmanager
def _entering_new_hooks(module: nn.Module, args: Sequence[Any]) -> Iterator[None]:
    """torch lists a call's hooks beforehand, so those that are attached inside would miss it."""
    earlier = list(Hooks._attached)
    yield
    for hooks in [hooks for hooks in Hooks._attached if hooks not in earlier]:
        hooks._enter(module, args)
