"""Which of the user's files a run has executed, and whether they have been edited since.

A run notes each file as it executes it. That finds imports inside functions and in a loader's
forked workers too, and an edit in the middle of a run cannot pass for the code that ran.
A note is one line: the SHA-256 of the file, its module's name or "-", and its path.
"""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from lightning_glorot._utils.source import is_users


class CodeJournal:
    """An audit hook that appends a note on each of the user's files that runs, however loaded."""

    def __init__(self, path: Path) -> None:
        self._path, self._working_folder = path.absolute(), Path.cwd()
        self._passed_over = {Path(__file__).parents[1]}  # With all that is below them.
        self._last_read = ""

    def start(self) -> None:
        self._path.touch()
        for name, file in imported().items():
            self._note(name, file)
        sys.addaudithook(self._hear)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[1] == "r" and str(args[0]).endswith(".py"):
            self._last_read = str(args[0])
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):  # Generated, and soon gone.
            self._passed_over.add(Path(os.fsdecode(args[0])))
        elif event == "exec" or (event == "import" and args[1]):  # The latter is an extension.
            path = args[0].co_filename if event == "exec" else args[1]
            # Unlike pathlib, this never raises. exec(file.read()) names no file.
            path = next(filter(os.path.isfile, (path, self._last_read)), None)
            if path and is_users("", path):
                file, newest = Path(path).absolute(), list(sys.modules)[-1]
                self._note(newest if _file_of(newest) == file else "-", file)

    def _note(self, name: str, file: Path) -> None:
        if compiled := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):  # torch.compile sets it.
            self._passed_over.add(Path(compiled))
        if not self._passed_over.isdisjoint([file, *file.parents]):
            return
        self._passed_over.add(file)
        is_inside = file.is_relative_to(self._working_folder)
        shown = file.relative_to(self._working_folder) if is_inside else file  # It may be moved.
        with self._path.open("a", encoding="utf-8") as journal:
            journal.write(f"{_digest(file)} {name} {shown.as_posix()}\n")


def notes_in(journal: Path) -> list[str]:
    return sorted(set(journal.read_text("utf-8").splitlines()))


def imported() -> dict[str, Path]:
    """The user's modules in this process, without the script that only starts it."""
    names = set(sys.modules) - {"__main__", "__mp_main__"}
    return {name: file for name in names if (file := _file_of(name))}


def is_named_in(config: str) -> bool:
    """Whether a string in this JSON is a dotted name in one of the user's imported modules."""
    return any(map(_file_of, re.findall(r'"([\w.]+)\.\w+"', config)))


def is_edited(notes: Iterable[str]) -> bool:
    """Whether a file differs from its note, either at its old path or where it is found now."""
    for note in notes:
        digest, _, rest = note.partition(" ")
        name, _, path = rest.partition(" ")
        files = filter(None, (Path(path), _file_of(name)))
        if {_digest(file) for file in files if file.is_file()} != {digest}:
            return True
    return False


def _file_of(name: str) -> Path | None:
    # Plain attribute access would make a lazy module load.
    spec = inspect.getattr_static(sys.modules.get(name), "__spec__", None)
    if not (spec and spec.has_location and spec.origin and is_users(spec.name, spec.origin)):
        return None
    return file if (file := Path(spec.origin).absolute()).is_file() else None


def _digest(file: Path) -> str:
    status = file.stat()
    return _digest_at(file.absolute(), status.st_mtime_ns, status.st_ctime_ns)


@cache
def _digest_at(file: Path, *times: int) -> str:
    """Thousands of runs share their files, so each is read once for each time it has changed."""
    return hashlib.sha256(file.read_bytes()).hexdigest()
