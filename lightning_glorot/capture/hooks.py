"""The hooks that follow a pass through a model and its tensors.

Module hooks are torch's global ones, so nothing is stored on the model: it can be copied or
pickled in mid-batch. A function mode sees what modules miss, such as ``x.tanh()``.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import SHALLOW_GRAPH, free_without_recursion
from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.tensors import tensors_in

# These are frequent and compute nothing, so no listener hears of them.
_METADATA_CALLS = frozenset(
    [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point]
    + [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_nested")]
)


@dataclass(slots=True)
class Call:
    """A call of a torch function. ``name`` is "relu" for F.relu, torch.relu and x.relu_ alike.

    Attributes:
        arguments: All the tensors in ``args`` and ``kwargs``.
        results: The tensors that it returned, once it has.
    """

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    arguments: Sequence[Tensor] = ()
    results: Sequence[Tensor] = ()


class Listener(Protocol):
    """What ``Hooks`` reports a forward pass to."""

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None: ...
    def leave(self, module: nn.Module, output: Any) -> None: ...
    def before_call(self, call: Call) -> None: ...
    def after_call(self, call: Call, result: Any) -> None: ...
    def on_compiled_call(self) -> None: ...
    def is_opaque(self, module: nn.Module) -> bool: ...
    def alias(self, tensor: Tensor, original: Tensor) -> None: ...
    def note(self, reason: str, module: nn.Module) -> None: ...


class Follower(Protocol):
    """What the global module hooks report to."""

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None: ...
    def leave(self, module: nn.Module, output: Any) -> None: ...


class _ThisThread(threading.local):
    """
    Attributes:
        side_passes: How many side passes and replays are running.
        searches: How many searches for a learning rate are training their copies.
        set_aside: For each compiled call that is running, the followers that wait for its end.
        originals: During a replay, the user's module by the id of its private copy.
    """

    def __init__(self) -> None:
        self.attached: list[Hooks] = []
        self.side_passes = self.searches = 0
        self.set_aside: list[list[Follower]] = []
        self.originals: Mapping[int, nn.Module] = {}


this_thread = _ThisThread()


class Hooks(TorchFunctionMode):
    """Reports to a listener what this thread runs between ``attach`` and ``detach``.

    An exception in the listener never reaches the model. It is kept in ``fault``, and nothing more
    is reported.
    """

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.fault: Exception | None = None
        self._listener: Listener | None = listener
        self._tensor_handles: list[RemovableHandle] = []
        self._thread = threading.get_ident()
        self._inside: tuple[nn.Module, ...] = ()  # The opaque module that is running, if any.
        self._paused = self._sees_functions = False
        self._calls = 0  # After many, the autograd graph may be deep.
        self._deferred: list[Callable[[], bool]] = []

    def attach(self) -> None:
        if this_thread.set_aside and not this_thread.side_passes:
            return  # A compiled function has come this far, and will go on.
        ignore_warning_about_global_hooks()
        this_thread.attached.append(self)
        follow_modules(self)
        self.follow_functions(True)

    def follow_functions(self, is_on: bool) -> None:
        """Each function that is followed costs more than a small operation does."""
        if is_on != self._sees_functions and self in this_thread.attached:
            self._sees_functions = is_on
            (torch_internals.push_mode if is_on else torch_internals.remove_mode)(self)

    def stop_following(self) -> None:
        """Only gradients are reported from now on."""
        torch_internals.remove_mode(self)
        unfollow_modules(self)
        if self in this_thread.attached:
            this_thread.attached.remove(self)

    def detach(self) -> None:
        self.stop_following()
        _remove(self._tensor_handles)
        self._listener, self._deferred = None, []

    @staticmethod
    def first_listening() -> "Hooks | None":
        """The first attached hooks that are following a forward pass right now."""
        listening = (hooks for hooks in this_thread.attached if hooks._listening())
        return next((hooks for hooks in listening if not (hooks._inside or hooks.fault)), None)

    def defer_backward(self, backward: Callable[[], bool]) -> None:
        """Keep a backward pass of ours until a real one has ended. It returns whether it ran."""
        self._deferred.append(backward)

    def run_deferred_backwards(self) -> None:
        self._deferred = [backward for backward in self._deferred if not backward()]

    @staticmethod
    @contextmanager
    def suspended() -> Iterator[None]:
        """Take all hooks away, so that compiled code runs just as it does without us."""
        followers = list(_followers.get(threading.get_ident(), ()))
        for follower in followers:
            unfollow_modules(follower)
        this_thread.set_aside.append(followers)
        try:
            with torch_internals.our_modes_set_aside():
                yield
        finally:
            for follower in this_thread.set_aside.pop():
                follow_modules(follower)

    @staticmethod
    @contextmanager
    def side_pass(originals: Mapping[int, nn.Module] | None = None) -> Iterator[None]:
        """Mark a pass of ours, in which compiled code runs eagerly and needs no replay."""
        earlier, this_thread.originals = this_thread.originals, originals or {}
        this_thread.side_passes += 1
        try:
            yield
        finally:
            this_thread.side_passes -= 1
            this_thread.originals = earlier

    @staticmethod
    def alias(tensor: Tensor, original: Tensor) -> None:
        """Report to all listeners that one tensor stands for another."""
        for hooks in this_thread.attached:
            if listener := hooks._listening():
                hooks._guarded(listener.alias, tensor, original)

    @staticmethod
    def note(reason: str, module: nn.Module) -> None:
        """Report to all listeners what they cannot see."""
        for hooks in this_thread.attached:
            if listener := hooks._listening():
                hooks._guarded(listener.note, reason, module)

    @staticmethod
    @contextmanager
    def paused() -> Iterator[None]:
        """Hide what runs inside from this thread's measurements."""
        running = [hooks for hooks in this_thread.attached if not hooks._paused]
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
            if torch.compiler.is_compiling():  # Compiled autograd traces each hook.
                return
            if gradient is None or self._paused or torch_internals.is_batched(gradient):
                return
            if waiting:
                waiting = False
                self._guarded(lambda: receive(prepare(gradient.detach())))

        if not tensor.requires_grad:
            return
        self._tensor_handles.append(tensor.register_hook(lambda g: deliver(g, lambda same: same)))
        # An in-place change drops a view from the graph, and only its base gets a gradient.
        base = torch_internals.base_of(tensor)
        if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
            restride = _view_of(tensor, base)
            self._tensor_handles.append(base.register_hook(lambda g: deliver(g, restride)))

    def on_accumulated(self, leaf: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Pass on a leaf each time that a backward pass has added to its ``.grad``."""
        handle = leaf.register_post_accumulate_grad_hook(lambda leaf: self._guarded(receive, leaf))
        self._tensor_handles.append(handle)

    def on_node_backward(self, tensor: Tensor, receive: Callable[[Any, Any], None]) -> None:
        """Pass on the gradients that each new node behind a tensor makes, and those that it gets.

        The hooks die with the graph.
        """

        def deliver(made: Any, given: Any) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(receive, made, given)

        waiting, key = [tensor.grad_fn], ("lightning_glorot", id(self))
        while waiting:
            node: Any = waiting.pop()
            if node is None or hasattr(node, "variable") or key in node.metadata:
                continue
            node.metadata[key] = True
            node.register_hook(deliver)
            free_without_recursion(node)
            waiting += [parent for parent, _ in node.next_functions]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_unseen = torch.compiler.is_compiling() or self._inside or func in _METADATA_CALLS
        if is_unseen or not (listener := self._listening()):
            return func(*args, **kwargs)
        call = Call(getattr(func, "__name__", "").strip("_"), func, args, kwargs)
        self._guarded(_report_call, listener, call)
        if func is torch.autograd.grad:  # A gradient penalty, say: not the gradient of the loss.
            with self.paused():
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self._calls += 1
        self._guarded(_report_result, listener, call, result, self._calls > SHALLOW_GRAPH)
        return result

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if self._inside or not (listener := self._listening()):
            return
        self._guarded(listener.enter, module, args)
        if self._guarded(listener.is_opaque, module):
            # torch picks another code path merely because a mode is on the stack.
            self._inside = (module,)
            torch_internals.remove_mode(self)

    def leave(self, module: nn.Module, output: Any) -> None:
        if not (listener := self._listening()):
            return
        if self._inside == (module,):
            self._inside = ()
            if self._sees_functions:
                torch_internals.push_mode(self)
        if not self._inside:
            self._guarded(listener.leave, module, output)

    def _listening(self) -> Listener | None:
        is_hidden = self._paused or threading.get_ident() != self._thread
        return None if is_hidden or torch_internals.is_pass_hidden() else self._listener

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch_internals.hidden_from_modes():
                return None if self.fault else action(*args)
        except Exception as error:
            contain(error)
            self.fault = error
            return None


def _report_call(listener: Listener, call: Call) -> None:
    call.arguments = tensors_in((*call.args, *call.kwargs.values()))
    listener.before_call(call)


def _report_result(listener: Listener, call: Call, result: Any, may_be_deep: bool) -> None:
    call.results = tensors_in(result)
    for tensor in call.results if may_be_deep else ():
        free_without_recursion(tensor.grad_fn)
    listener.after_call(call, result)


_followers: dict[int, tuple[Follower, ...]] = {}  # By thread.
_lock = threading.RLock()


def follow_modules(follower: Follower, *, first: bool = False) -> None:
    """Report each module that this thread calls, outside compiled code."""
    if this_thread.set_aside and not this_thread.side_passes:
        this_thread.set_aside[0].append(follower)
        return
    with _lock:
        if follower not in (others := _followers.get(thread := threading.get_ident(), ())):
            _followers[thread] = (follower, *others) if first else (*others, follower)
        torch_internals.set_global_hooks(_before_module, _after_module, step_aside)


def unfollow_modules(follower: Follower) -> None:
    for waiting in this_thread.set_aside:
        waiting[:] = [other for other in waiting if other is not follower]
    with _lock:
        for thread, followers in list(_followers.items()):
            if followers == (follower,):
                del _followers[thread]
            elif follower in followers:
                _followers[thread] = tuple(other for other in followers if other is not follower)
        if not _followers:
            torch_internals.set_global_hooks(None, None, None)


def _before_module(module: nn.Module, args: Sequence[Any]) -> None:
    """A follower may attach others, which then hear of this call too."""
    if torch.compiler.is_dynamo_compiling():
        return
    told: tuple[Follower, ...] = ()
    while (followers := _followers.get(threading.get_ident(), told)) is not told:
        for follower in followers:
            if follower not in told:
                follower.enter(this_thread.originals.get(id(module), module), args)
        told = followers


def _after_module(module: nn.Module, args: Sequence[Any], output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for follower in _followers.get(threading.get_ident(), ())[::-1]:
            follower.leave(this_thread.originals.get(id(module), module), output)


def step_aside() -> Callable[[], None]:
    """Before compiled code. Returns what ends it. A graph is valid only with the hooks that it saw.

    Ours come and go, so torch would compile it again, perhaps until it reached its limit.
    """
    with ExitStack() as stack:
        if not this_thread.side_passes:
            for hooks in this_thread.attached if not this_thread.set_aside else ():
                if not hooks._inside and (listener := hooks._listening()):
                    hooks._guarded(listener.on_compiled_call)
            stack.enter_context(Hooks.suspended())
        return stack.pop_all().close


def before_any_step(hook: Callable[..., None]) -> RemovableHandle:
    """Hear of each optimizer's step, before that optimizer's own hooks do."""
    return register_optimizer_step_pre_hook(hook)


def on_new_parameter(hook: Callable[..., None]) -> RemovableHandle:
    return nn.modules.module.register_module_parameter_registration_hook(hook)


def own_saved_tensors() -> AbstractContextManager[Any]:
    """Keep a graph of ours out of an enclosing checkpoint, which counts the tensors it saves."""
    return saved_tensors_hooks(Tensor.detach, Tensor.detach)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def _view_of(view: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """How to take the same view of the base's gradient. It holds neither tensor."""
    base_strides = base.stride()
    layout = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def restride(gradient: Tensor) -> Tensor:
        laid_out = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
        return laid_out.as_strided(*layout)

    return restride


def ignore_warning_about_global_hooks() -> None:
    """torch warns that they fire for a compiled wrapper too, which does us no harm."""
    message = r"Using `torch\.compile\(module\)` when there are global hooks"
    # Each change of the filters makes the user's own warnings repeat.
    if not any(getattr(pattern, "pattern", None) == message for _, pattern, *_ in warnings.filters):
        warnings.filterwarnings("ignore", message)


def _detach_all() -> None:
    """A DataLoader's worker that is forked during a measurement would keep the hooks for good."""
    global _lock
    _lock = threading.RLock()  # Another thread may have held it.
    for hooks in list(this_thread.attached):
        hooks.detach()
    _followers.clear()
    torch_internals.set_global_hooks(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_all)
