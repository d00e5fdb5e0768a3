"""A file that only grows, and loses nothing while the disk is full for a while."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

_MOST_BYTES_WAITING = 2**26


class LogFile:
    """It is created at the first write.

    Args:
        open_remote: Opens a path such as ``s3://bucket/file`` for writing.
    """

    def __init__(self, path: str, open_remote: Callable[[str], Any]) -> None:
        self._path, self._open_remote = path, open_remote
        self._file: Any = None
        self._waiting = bytearray()
        self._has_given_up = False

    def append(self, data: bytes) -> None:
        """If this raises, the next call writes the rest first, so no record is ever torn."""
        self._has_given_up |= len(self._waiting) > _MOST_BYTES_WAITING
        if self._has_given_up:
            return
        self._waiting += data
        if "://" in self._path:
            self._write_remote()
        else:
            self._write_local()

    def close(self) -> None:
        try:
            if self._waiting:
                self.append(b"")
        finally:
            if self._file is not None:
                self._file.close()

    def _write_local(self) -> None:
        if self._file is None:
            Path(self._path).parent.mkdir(parents=True, exist_ok=True)
            self._file = Path(self._path).open("xb", buffering=0)  # noqa: SIM115
        while self._waiting:
            del self._waiting[: self._file.write(self._waiting)]

    def _write_remote(self) -> None:
        self._has_given_up = True  # A remote store does not say how much of a failed write it kept.
        if self._file is None:
            self._file = self._open_remote(self._path)
        self._file.write(bytes(self._waiting))
        self._file.flush()
        self._waiting, self._has_given_up = bytearray(), False
