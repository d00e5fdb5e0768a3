"""Which of the user's modules a run has imported, and whether they have been edited since.

A run notes each module as it imports it. That finds imports inside functions and in a loader's
forked workers too, and an edit in the middle of a run cannot pass for the code that ran.
A note is one line: the SHA-256 of the module's file, its name and its path.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from typing_extensions import override

from lightning_glorot._utils.source import is_users


class ImportJournal(MetaPathFinder):
    """It finds modules through the other finders, and appends a note on the user's to a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._working_folder = path.absolute(), Path.cwd()

    def start(self) -> None:
        self._path.touch()
        for name, file in imported().items():
            self._note(name, file)
        sys.meta_path.insert(0, self)

    @override
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in others)), None)
        if file := _users_file(spec):
            self._note(fullname, file)
        return spec

    def _note(self, name: str, file: Path) -> None:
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


def is_edited(notes: Iterable[str]) -> bool:
    """Whether a module differs from its note, either at its old path or where it is found now."""
    for note in notes:
        digest, _, rest = note.partition(" ")
        name, _, path = rest.partition(" ")
        files = filter(None, (Path(path), _file_of(name)))
        if {_digest(file) for file in files if file.is_file()} != {digest}:
            return True
    return False


def _file_of(name: str) -> Path | None:
    # Plain attribute access would make a lazy module load.
    return _users_file(inspect.getattr_static(sys.modules.get(name), "__spec__", None))


def _users_file(spec: ModuleSpec | None) -> Path | None:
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
