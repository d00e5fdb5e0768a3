"""The one owner of what a monitor attaches, and the one guard around every entry into our code."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar, TypeVar, cast

import torch

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import contain
from lightning_glorot.capture.hooks import step_aside

Action = TypeVar("Action", bound=Callable[..., Any])
# The first gets a call's arguments and keywords. If it returns true, the second follows the call,
# and gets what that has raised, or ``None``.
Around = tuple[Callable[[Any, Any], Any], Callable[[BaseException | None], Any]]


class Attachments(ExitStack):
    """``close`` removes everything. After a failure or ``close``, no entry does anything.

    Args:
        on_failure: Gets the first exception of our own code.

    Attributes:
        saw_capture: Whether an entry was skipped because a CUDA graph was being captured.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        super().__init__()
        self.is_live, self.saw_capture = True, False
        self._on_failure, self._may_capture = on_failure, torch.cuda.is_available()

    def guarded(self, action: Action) -> Action:
        """The action as the user's program may call it: never compiled, captured or raising."""

        def entry(*args: Any) -> Any:
            if not self.is_live:
                return None
            compiler = torch_internals.set_compiler(None)
            try:
                if self._may_capture and torch.cuda.is_current_stream_capturing():
                    self.saw_capture = True
                    return None
                return action(*args)
            except Exception as error:
                contain(error)
                self.is_live = False
                self._on_failure(error)
                return None
            finally:
                torch_internals.set_compiler(compiler)

        @self.callback
        def forget() -> None:
            """Whoever keeps its own entry forms a cycle, which would keep the user's model."""
            nonlocal action
            del action

        return cast(Action, torch_internals.never_traced(entry))

    def patch(self, owner: Any, name: str, before: Any, after: Any = None, **kind: bool) -> None:
        """Surround a function of a module or a class, where torch offers no hook."""
        around = self.guarded(before), after and self.guarded(after)
        self.callback(patch(owner, name, around, **kind))

    def stay_out_of_export(self) -> None:
        endings = threading.local()

        def begin(args: Any, kwargs: Any) -> bool:
            endings.end = step_aside()
            return True

        for owner, name in torch_internals.graph_captures():
            self.callback(patch(owner, name, (begin, lambda error: endings.end())))

    def close(self) -> None:
        self.is_live = False
        self._on_failure = lambda error: None  # An import hook may keep us, but not our owner.
        torch_internals.remove_mode()
        super().close()


def patch(
    owner: Any, name: str, around: Around, *, is_traceable: bool = False
) -> Callable[[], None]:
    """Returns what undoes it. All who patch a function share a wrapper, and leave in any order.

    A compiled graph goes on through one that ``is_traceable``, and nobody hears of that call.
    """
    with _Patch.lock:
        shared = _Patch.installed.get((owner, name)) or _Patch(owner, name, is_traceable)
        shared.listeners += (around,)
    return functools.partial(shared.remove, around)


class _Patch:
    """Only a thread's outermost call of a function with this name is reported."""

    installed: ClassVar[dict[tuple[Any, str], "_Patch"]] = {}
    lock = threading.RLock()
    _running: ClassVar[set[tuple[int, str]]] = set()

    def __init__(self, owner: Any, name: str, is_traceable: bool) -> None:
        self.listeners: tuple[Around, ...] = ()
        self._owner, self._name, self._own = owner, name, vars(owner).get(name)
        original, running = getattr(owner, name), self._running

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_traceable and torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            if (call := (threading.get_ident(), name)) in running:
                return original(*args, **kwargs)
            waiting, error, told = [], None, tuple[Around, ...]()
            try:
                running.add(call)
                while (listeners := self.listeners) is not told:  # One may add another.
                    for listener in listeners:
                        if listener not in told and listener[0](args, kwargs):
                            waiting.append(listener[1])
                    told = listeners
                return original(*args, **kwargs)
            except BaseException as raised:
                error = raised
                raise
            finally:
                running.discard(call)
                for after in waiting:
                    after(error)
                del error  # Its traceback holds this frame.

        torch_internals.never_compile_alone(wrapper.__code__)
        self._wrapper = functools.wraps(original)(wrapper)
        if not is_traceable:
            torch_internals.never_traced(wrapper)
        setattr(owner, name, self._wrapper)
        self.installed[owner, name] = self

    def remove(self, around: Around) -> None:
        """If someone else has wrapped our wrapper since, it stays, and only passes calls on."""
        with self.lock:
            self.listeners = tuple(other for other in self.listeners if other is not around)
            if self.listeners or self.installed.get((self._owner, self._name)) is not self:
                return
            del self.installed[self._owner, self._name]
            if vars(self._owner).get(self._name) is not self._wrapper:
                return
            if self._own is None:  # It was inherited.
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._own)
