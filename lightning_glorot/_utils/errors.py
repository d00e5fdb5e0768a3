"""The error for a user's mistake, and the checks that raise it."""

import gc
import math
import signal
import traceback
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from types import FrameType
from typing import Any


class InputError(ValueError):
    """Something that the user can put right. The command line prints it without a traceback."""


def one_of(what: str, name: object, choices: Collection[str]) -> str:
    """Return the choice that ``name`` spells, in any letter case."""
    if isinstance(name, str) and name.strip().lower() in choices:
        return name.strip().lower()
    raise InputError(f"Unknown {what} {name!r}. Choose from: {', '.join(choices)}.")


def whole_number(what: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Return ``value`` if it is an integer within the limits."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    raise InputError(f"Expected {what} to be a whole number {limits}, got {value!r}.")


def number_between(what: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """Return ``value`` if it lies strictly between the limits."""
    if isinstance(value, Real) and low < float(value) < high:
        return float(value)
    limits = f"above {low:g}" if high == math.inf else f"strictly between {low:g} and {high:g}"
    raise InputError(f"Expected {what} to be a finite number {limits}, got {value!r}.")


def local_folder(what: str, path: str) -> Path:
    """The absolute path. pathlib would turn s3://bucket into a local folder called "s3:"."""
    if "://" in path:
        raise InputError(f"Expected {what} to be a local folder, got the remote {path!r}.")
    return Path(path).expanduser().absolute()


def absolute_folder(path: str, start: Path = Path()) -> str:
    """A local or remote folder, under a name that survives a change of the working directory."""
    return path if "://" in path else str(start.absolute() / Path(path).expanduser())


def check_version(what: str, found: object, supported: int) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int) or found > supported:
        raise InputError(
            f"The {what} has format version {found!r}, and this release reads up to {supported}. "
            "Upgrade lightning-glorot."
        )


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def contain(error: BaseException) -> None:
    """Call this first, wherever an exception is caught during a user's run.

    What a signal handler has raised is the user's, and is raised again. Of any other exception, it
    frees the local variables, and with them the tensors, that the traceback keeps alive.
    """
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handlers or _was_given_its_caller(frame):
            raise error
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__cause__ or cause.__context__


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a handler is, also one that has removed itself. ``f_locals`` would outlive clearing."""
    values = gc.get_referents(frame)
    values += [item for value in values if type(value) is tuple for item in value]
    # One reference to the caller is the frame's own.
    return frame.f_back is not None and sum(value is frame.f_back for value in values) > 1


def _code_of(handler: Any) -> Any:
    return getattr(getattr(handler, "func", handler), "__code__", None)
