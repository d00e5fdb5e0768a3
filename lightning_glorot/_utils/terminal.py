"""Prints during a user's run."""

import sys
from typing import Literal

from tqdm import tqdm


def show(text: str, stream_name: Literal["stdout", "stderr"] = "stdout") -> None:
    """Print above any progress bar."""
    if (stream := getattr(sys, stream_name)) is None:
        return
    with tqdm.external_write_mode(stream):
        if stream not in (sys.__stdout__, sys.__stderr__):
            print(text, file=stream)
            return
        # Text that a closed pipe has refused stays in its buffer, and Python would then end with
        # an error status. So we use a buffer of our own.
        stream.flush()
        file, errors = stream.fileno(), "backslashreplace"
        with open(file, "w", encoding=stream.encoding, errors=errors, closefd=False) as own:
            print(text, file=own)
