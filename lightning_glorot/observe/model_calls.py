"""Notices what a loop without events does between its backward passes and updates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_glorot._utils import torch_internals
from lightning_glorot.capture.hooks import (
    follow_modules,
    ignore_warning_about_global_hooks,
    this_thread,
    unfollow_modules,
)
from lightning_glorot.capture.module_kinds import shapes_of_weights
from lightning_glorot.capture.wrappers import unwrap
from lightning_glorot.observe.attachments import Attachments

# The in-place calls with which clip_grad_norm_ and clip_grad_value_ change a gradient.
_CLIPPING = {"mul_", "_foreach_mul_", "clamp_", "clamp_min_", "_foreach_clamp_min_"}


class ModelCalls:
    """Reports the calls of a model's modules, from ``attach`` to ``detach``.

    Args:
        on_module: Gets the module, its arguments, and whether it begins a pass of the model.
            It also gets a copy of the whole model that runs without autograd.
        on_clipping: Gets a tensor, or a list, that is about to be scaled or clamped in place.

    Attributes:
        wrappers: The outermost modules through which the loop has been seen to call the model.
        without_gradients: By its id, the shapes of the weights of each module that has run only
            without autograd since the last ``anew``, be it the model's or not.
    """

    def __init__(
        self,
        wrapper: nn.Module,
        attachments: Attachments,
        on_module: Callable[[nn.Module, Sequence[Any], bool], None],
        on_clipping: Callable[[Any], None],
    ) -> None:
        self._model, self.wrappers = unwrap(wrapper), [wrapper]
        self._on_module = on_module
        self.without_gradients: dict[int, tuple[torch.Size, ...]] = {}
        self.enter, self.leave = map(attachments.guarded, (self._enter, self._leave))
        self._modules, self._clipping = (
            set[nn.Module](),
            _Clipping(attachments.guarded(on_clipping)),
        )
        self._outermost: nn.Module | None = None
        self._copies: dict[int, bool] = {}
        self._sees_clipping = self._outermost_has_autograd = False

    def attach(self, *, anew: bool = False) -> None:
        """``anew`` looks again at which modules the model has."""
        if anew or not self._modules:
            self._modules, self.without_gradients, self._copies = set(self._model.modules()), {}, {}
            ignore_warning_about_global_hooks()
        self._outermost = None
        follow_modules(self)

    def detach(self) -> None:
        unfollow_modules(self)
        if self._sees_clipping:
            self.ignore_clipping()

    def expect_clipping(self) -> None:
        """Until the next call of any module, whose kernels a function mode could change."""
        self._sees_clipping, self._outermost = True, None
        if not this_thread.set_aside:
            torch_internals.push_mode(self._clipping)

    def ignore_clipping(self) -> None:
        self._sees_clipping = False
        torch_internals.remove_mode(self._clipping)

    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if this_thread.side_passes or torch_internals.is_pass_hidden():
            return
        if self._sees_clipping:
            self.ignore_clipping()
        if has_autograd := torch.is_grad_enabled():
            self.without_gradients[id(module)] = ()
        elif id(module) not in self.without_gradients:
            self.without_gradients[id(module)] = shapes_of_weights(module)
        if module in self._modules:
            # Test-time adaptation is called without autograd, and turns it on to train a part.
            begins_training = has_autograd and module.training and not self._outermost_has_autograd
            if is_outermost := self._outermost is None or begins_training:
                self._outermost, self._outermost_has_autograd = module, has_autograd
            self._on_module(module, args, is_outermost)
        elif (inner := unwrap(module)) in self._modules:
            if inner is self._model and not any(module in w.modules() for w in self.wrappers):
                self.wrappers.append(module)
            self._on_module(inner, args, False)  # The hooks may not run inside this wrapper.
        elif self._outermost is None and not has_autograd and self._is_copy(module):
            self._on_module(module, args, True)  # An average of the weights may be validated.

    def _is_copy(self, module: nn.Module) -> bool:
        if type(module) is type(self._model) and id(module) not in self._copies:
            own, other = (list(map(shapes_of_weights, x.modules())) for x in (self._model, module))
            self._copies[id(module)] = own == other
        return type(module) is type(self._model) and self._copies[id(module)]

    def _leave(self, module: nn.Module, output: Any) -> None:
        if module is self._outermost and not this_thread.side_passes:
            self._outermost = None

    @contextmanager
    def around_compiled(self, module: nn.Module) -> Iterator[None]:
        """Module hooks do not run for every kind of compiled call."""
        was_running, module = self._outermost is not None, unwrap(module)
        self.enter(module, ())
        try:
            yield
        finally:
            if not was_running:
                self.leave(module, None)


class _Clipping(TorchFunctionMode):
    def __init__(self, on_clipping: Callable[[Any], None]) -> None:
        super().__init__()
        self._on_clipping = on_clipping

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            not torch.compiler.is_compiling()
            and args
            and getattr(func, "__name__", "") in _CLIPPING
        ):
            self._on_clipping(args[0])
        return func(*args, **(kwargs or {}))
