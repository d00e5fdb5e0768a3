"""Prints during a user's run."""

import sys
from typing import Any

from tqdm import tqdm


def show(text: str) -> None:
    """Print above any progress bar."""
    stream: Any = sys.stdout
    with tqdm.external_write_mode():
        if stream is not sys.__stdout__ or stream is None:
            print(text)
            return
        # Text that a closed pipe has refused stays in its buffer, and Python would then end with
        # an error status. So we use a buffer of our own.
        stream.flush()
        file, errors = stream.fileno(), "backslashreplace"
        with open(file, "w", encoding=stream.encoding, errors=errors, closefd=False) as own:
            print(text, file=own)
