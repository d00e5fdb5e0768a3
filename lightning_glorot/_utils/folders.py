"""A folder for each run of a program."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def folders_in(folder: str) -> Callable[[], str]:
    """The folder itself for the first run, and then ``run_2`` and so on inside it."""
    numbers = itertools.count(1)
    return lambda: folder if (number := next(numbers)) == 1 else f"{folder}/run_{number}"


def numbered_folders(root: str) -> Callable[[], str]:
    """Each call makes the next ``version_N``, which no other process can get too."""

    def make() -> str:
        Path(root).mkdir(parents=True, exist_ok=True)
        suffixes = (path.name.removeprefix("version_") for path in Path(root).glob("version_*"))
        number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)
        while True:
            with suppress(FileExistsError):
                (folder := Path(root, f"version_{(number := number + 1)}")).mkdir()
                return str(folder)

    return make
