"""Runs a script or a module in this process, as ``python`` would."""

import builtins
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# python -m calls this very function. The public ones undo sys.argv and __main__ before atexit runs.
_run_as_main = vars(runpy)["_run_module_as_main"]


class ProgramError(Exception):
    """There is no such program. The program's own errors are never of this class."""


@dataclass(frozen=True)
class Program:
    name: str
    is_module: bool
    arguments: list[str]

    def check(self) -> None:
        """Refuse a script that is missing or is not Python. A syntax error is Python's to show."""
        path = Path(self.name)
        if self.is_module or self._is_archive():
            return
        try:
            source = path.read_bytes()
        except OSError as error:
            raise ProgramError(f"Cannot open {self.name}: {error.strerror}.") from None
        first_line = source.partition(b"\n")[0]
        if first_line.startswith(b"#!"):
            is_python = b"python" in first_line or path.suffix == ".py"
        else:
            is_python = path.suffix.lower() in (".py", ".pyw") or (
                not path.suffix and _compiles(source)
            )
        if not is_python or b"\0" in source:
            raise ProgramError(
                f"{self.name} is not a Python script. Put `glorot run` in place of `python`."
            )

    def run(self) -> None:
        """What the program raises is raised again, and Python then shows it without our frames."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        try:
            self._run_in(vars(main))
        except SystemExit as error:
            if type(error.__context__).__module__ == runpy.__name__:  # It has found no such module.
                raise ProgramError(f"{error.__context__}.") from None
            raise
        except BaseException:
            _hide_our_frames()
            raise

    def _run_in(self, variables: dict[str, Any]) -> None:
        sys.argv[:] = ["-m" if self.is_module else self.name, *self.arguments]
        path, is_archive = Path(self.name).absolute(), not self.is_module and self._is_archive()
        first = Path.cwd() if self.is_module else path if is_archive else path.resolve().parent
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = str(first)
        if self.is_module or is_archive:
            _run_as_main(self.name if self.is_module else "__main__", self.is_module)
            return
        file = os.path.join(Path.cwd(), self.name)  # noqa: PTH118 (pathlib would drop a "./")
        variables.update(
            __file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file)
        )
        exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), variables)

    def _is_archive(self) -> bool:
        """A folder or a zip file, with a ``__main__.py``."""
        return pkgutil.get_importer(self.name) is not None


def _compiles(source: bytes) -> bool:
    try:
        return bool(compile(source, "", "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return False


def _hide_our_frames() -> None:
    show = sys.excepthook

    def show_without_ours(kind: Any, error: Any, traceback: TracebackType | None) -> None:
        while traceback and traceback.tb_frame.f_code is not Program._run_in.__code__:
            traceback = traceback.tb_next
        error.__traceback__, seen, cause = traceback, set(), error
        while cause is not None and id(cause) not in seen:
            seen.add(id(cause))
            cause.__traceback__ = _without_our_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        show(kind, error, error.__traceback__)

    sys.excepthook = show_without_ours


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(traceback)
        elif kept and kept[-1].tb_frame.f_code.co_name == "handle_torch_function":
            del kept[-2:]  # A function mode has made torch enter this function twice.
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
