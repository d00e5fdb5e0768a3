"""Every hook that we attach.

Module hooks are torch's global ones, so nothing is stored on the model: it can be copied or
pickled in mid-batch. A function mode sees what modules miss, such as ``x.tanh()``.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_glorot import private


class Call(NamedTuple):
    """A call of a torch function. ``name`` is "relu" for F.relu, torch.relu and x.relu_ alike."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Listener(Protocol):
    """Hears the forward pass."""

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None: ...
    def leave(self, module: nn.Module, output: Any) -> None: ...
    def before_call(self, call: Call) -> None: ...
    def after_call(self, call: Call, result: Any) -> None: ...
    def is_opaque(self, module: nn.Module) -> bool: ...


class Hooks(TorchFunctionMode):
    """Tells a listener what runs between ``attach`` and ``detach``.

    An exception in the listener never reaches the model. It is kept in ``fault``, and the hooks
    fall silent.
    """

    _attached: ClassVar[list["Hooks"]] = []

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.fault: Exception | None = None
        self._listener: Listener | None = listener
        self._handles: list[RemovableHandle] = []
        self._thread = threading.get_ident()
        self._inside: tuple[nn.Module, ...] = ()  # The opaque module that is running, if any.
        self._paused = False

    def attach(self) -> None:
        _ignore_warning_about_global_hooks()
        self._attached.append(self)
        self._handles += [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave),
        ]
        self.__enter__()

    def detach(self) -> None:
        private.remove_mode(self)
        while self._handles:
            self._handles.pop().remove()
        if self in self._attached:
            self._attached.remove(self)
        self._listener = None

    @classmethod
    @contextmanager
    def paused(cls) -> Iterator[None]:
        """Keep one monitor's own pass out of another's measurement."""
        running = [hooks for hooks in cls._attached if not hooks._paused]
        for hooks in running:
            hooks._paused = True
        try:
            yield
        finally:
            for hooks in running:
                hooks._paused = False

    def on_gradient(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Pass on the first gradient of the tensor as it is now, even if it changes in place."""
        waiting = True

        def deliver(gradient: Tensor | None, prepare: Callable[[Tensor], Tensor]) -> None:
            nonlocal waiting
            if waiting and gradient is not None and not (self._paused or self.fault):
                waiting = False
                self._guarded(lambda: receive(prepare(gradient.detach())))

        if not tensor.requires_grad:
            return
        self._handles.append(tensor.register_hook(lambda g: deliver(g, Tensor.detach)))
        # An in-place change drops a view from the graph, and only its base gets a gradient.
        base = private.base_of(tensor)
        if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
            restride = _view_of(tensor, base)
            self._handles.append(base.register_hook(lambda g: deliver(g, restride)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._inside or not (listener := self._listening()):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:  # A gradient penalty, say: not the gradient of the loss.
            with self.paused():
                return func(*args, **kwargs)
        call = Call(getattr(func, "__name__", "").strip("_"), func, args, kwargs)
        self._guarded(lambda: listener.before_call(call))
        result = func(*args, **kwargs)
        self._guarded(lambda: listener.after_call(call, result))
        return result

    def _enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if torch.compiler.is_compiling() or self._inside or not (listener := self._listening()):
            return
        self._guarded(lambda: listener.enter(module, args))
        if self._guarded(lambda: listener.is_opaque(module)):
            # torch picks another code path merely because a mode is on the stack.
            self._inside = (module,)
            private.remove_mode(self)

    def _leave(self, module: nn.Module, args: Sequence[Any], output: Any) -> None:
        if torch.compiler.is_compiling() or not (listener := self._listening()):
            return
        if self._inside == (module,):
            self._inside = ()
            self.__enter__()
        if not self._inside:
            self._guarded(lambda: listener.leave(module, output))

    def _listening(self) -> Listener | None:
        elsewhere = threading.get_ident() != self._thread
        if self._paused or elsewhere or private.in_backward() or private.in_transform():
            return None
        return self._listener

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            with private.hidden_from_modes():
                return None if self.fault else action()
        except Exception as error:
            self.fault = error
            return None


def _view_of(view: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """How to take the same view of the base's gradient. It holds neither tensor."""
    base_strides = base.stride()
    layout = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def restride(gradient: Tensor) -> Tensor:
        laid_out = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
        return laid_out.as_strided(*layout)

    return restride


def _ignore_warning_about_global_hooks() -> None:
    """torch warns that they fire for a compiled wrapper too, which does us no harm."""
    message = r"Using `torch\.compile\(module\)` when there are global hooks"
    # Each change of the filters makes the user's own warnings repeat.
    if not any(getattr(pattern, "pattern", None) == message for _, pattern, *_ in warnings.filters):
        warnings.filterwarnings("ignore", message)
