"""Write a file completely or not at all, and so that it opens again."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_glorot._utils.errors import InputError, describe


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If that succeeds, the file replaces ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield temporary
        if temporary.is_file():  # A sharded checkpoint is a folder.
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        if temporary.is_file():
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def plain_values(value: Any) -> Any:
    """A copy made of Python's own types, which therefore loads with ``weights_only``."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def strict(value: Any) -> Any:
    """The same for strict JSON, in which a number that is not finite is ``None``."""
    return json.loads(json.dumps(plain_values(value)), parse_constant=lambda name: None)


def load_tensors(path: str | os.PathLike[str], failure: str, *, mmap: bool = False) -> Any:
    """``torch.load`` with ``weights_only``. A damaged file can make that raise nearly anything."""
    try:
        _compare_checksums(path)
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:
        raise InputError(f"{failure} {_cause(Path(path), error)}") from error


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    failure = f"Cannot load the checkpoint {path}."
    if not isinstance(stored := load_tensors(path, failure), dict) or not stored:
        raise InputError(f"{failure} It holds no weights by name.")
    return stored


def _compare_checksums(path: str | os.PathLike[str]) -> None:
    """torch writes them but never reads them. Its old format has none, and 0 stands for none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"{name} does not match its checksum")


def _cause(path: Path, error: Exception) -> str:
    if not path.is_file():
        return "There is no such file."
    if not path.stat().st_size:
        return "The file is empty."
    text = describe(error)
    if refused := re.search(r"Unsupported global: GLOBAL (\S+)", text):
        return f"It holds a {refused[1]}, which cannot be loaded safely."
    return f"It is damaged, or of another kind ({text.split('. ')[0].strip()})."
