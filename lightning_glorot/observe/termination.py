"""Lets monitors end their runs when SIGTERM would kill the process without any clean-up."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from lightning_glorot.observe import attachments

_SECONDS_TO_RETRY = 0.01
_endings: list[Callable[[], None]] = []


def before_termination(end: Callable[[], None]) -> Callable[[], None]:
    """Returns what undoes it. A handler of the user's stays, and then decides how the run ends."""
    _endings.append(end)
    _replace_handler(signal.SIG_DFL, _terminate)

    def remove() -> None:
        if end in _endings:
            _endings.remove(end)
        if not _endings:
            _replace_handler(_terminate, signal.SIG_DFL)

    return remove


def _terminate(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _terminate:
        return  # A later handler has passed the signal on to us, and it may let the run go on.
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != _ENTRY:
        frame = frame.f_back
    if frame:  # A monitor is in the middle of something.
        threading.Timer(_SECONDS_TO_RETRY, os.kill, (os.getpid(), number)).start()
        return
    signal.signal(number, signal.SIG_DFL)
    try:
        for end in list(_endings):
            end()
    finally:
        signal.raise_signal(number)


def _replace_handler(old: object, new: Callable[..., None] | signal.Handlers) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is old:
        signal.signal(signal.SIGTERM, new)


def _forget() -> None:
    _endings.clear()
    _replace_handler(_terminate, signal.SIG_DFL)


_ENTRY = attachments.__file__, "entry"
if hasattr(os, "register_at_fork"):  # A forked worker has no run to end.
    os.register_at_fork(after_in_child=_forget)
