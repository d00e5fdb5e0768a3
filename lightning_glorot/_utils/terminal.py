"""Prints during a user's run."""

import sys

from tqdm import tqdm


def show(text: str) -> None:
    """Print above any progress bar."""
    stream = sys.stdout
    with tqdm.external_write_mode():
        if stream is None or stream is not sys.__stdout__:
            return print(text)
        # Text that a closed pipe has refused stays in its buffer, and Python would then end with
        # an error status. So we use a buffer of our own.
        stream.flush()
        options = {"encoding": stream.encoding, "errors": "backslashreplace"}
        with open(stream.fileno(), "w", closefd=False, **options) as own:  # type: ignore[call-overload]
            return print(text, file=own)
