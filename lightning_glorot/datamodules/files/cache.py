"""Decoded images on disk: one file for each source, content and set of options."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import FileLock

from lightning_glorot._utils.files import atomic_path, load_tensors
from lightning_glorot.datamodules.files.building import Decoded
from lightning_glorot.datamodules.files.failures import HubUnreachable
from lightning_glorot.datamodules.files.source import Source, fingerprint_files

VERSION = 2


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning-glorot")
    return Path(os.environ.get("GLOROT_CACHE_DIR") or default).expanduser()


def cached(
    recipe: str, source: Source, build: Callable[[], Decoded], oldest: int = VERSION
) -> Decoded:
    """What ``build`` gives. Of processes that start together, one builds and the others wait.

    A file of a version before ``oldest`` serves only while the Hub is out of reach.
    """
    folder, stem = cache_dir(), _digest(recipe)
    try:
        content = _digest(source.fingerprint())
        usable = [folder / f"v{v}-{stem}-{content}.pt" for v in range(oldest, VERSION + 1)]
    except HubUnreachable:
        content = "offline"  # The cache of ``datasets`` may still have it.
        usable = sorted(folder.glob(f"v*-{stem}-*.pt"))
    if decoded := next(filter(None, map(read, reversed(usable))), None):
        return decoded
    path = folder / f"v{VERSION}-{stem}-{content}.pt"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f"{stem}.lock"))
        except OSError as error:
            _warn(folder, error)
            return build()
        if not (decoded := read(path)):
            decoded = build()
            if source.is_cacheable:
                _write(decoded, source.linked, path, stem)
        return decoded


def read(path: Path) -> Decoded | None:
    """The cache, or ``None`` if it is missing, cut short, damaged, too new or out of date."""
    try:
        stored = load_tensors(path, "Cannot read the cache.", mmap=True)
        paths, fingerprint = stored.pop("linked", ([], fingerprint_files([])))
        is_current = fingerprint_files(map(Path, paths)) == fingerprint
        return stored if stored.pop("version") <= VERSION and is_current else None
    except Exception:  # Damage can surface as any error.
        return None


def _write(decoded: Decoded, linked: Sequence[Path], path: Path, stem: str) -> None:
    try:
        links = list(map(str, linked)), fingerprint_files(linked)
        with atomic_path(path) as temporary:
            torch.save({"version": VERSION, "linked": links, **decoded}, temporary)
        for outdated in set(path.parent.glob(f"v*-{stem}-*.pt")) - {path}:
            outdated.unlink()
    except (OSError, RuntimeError) as error:
        _warn(path.parent, error)


def _warn(folder: Path, error: Exception) -> None:
    warnings.warn(
        f"Cannot keep a cache in {folder} ({error}), so the images will be decoded on every run. "
        "Set GLOROT_CACHE_DIR to a folder with room.",
        stacklevel=1,
    )


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:20]
