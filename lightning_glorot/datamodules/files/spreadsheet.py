"""Find the table in a CSV file as people save it: with any separator, a title or empty rows."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some

_SEPARATORS = ",;\t|"
_FILE_NAME = re.compile(r"file[\s_-]?name$", re.IGNORECASE)
_ROWS_FOR_HEADER = 20


def read_table(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header and the rows below it."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        headers = [
            (cells, position, separator)
            for separator in _SEPARATORS
            for position, cells in enumerate(islice(_rows(lines, separator), _ROWS_FOR_HEADER))
            if path_columns(cells)
        ]
        if not headers:
            raise InputError(
                f"Expected {path} to have a header like file_name,label, "
                f"got: {some(next(_rows(lines, ','), ['nothing']))}."
            )
        header, _, separator = max(headers, key=lambda found: _likeness(*found[:2]))
        rows = list(_rows(lines, separator))
        # Files that were joined repeat the header.
        return header, [cells for cells in rows[rows.index(header) :] if cells != header]
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({error}). Save it as CSV in UTF-8.") from error


def path_columns(header: list[str]) -> list[str]:
    """Those that end in file_name, or else in something like "File Name"."""
    alike = list(filter(_FILE_NAME.search, header))
    return [name for name in alike if name.lower().endswith("file_name")] or alike


def _likeness(cells: list[str], position: int) -> tuple[bool, int, int]:
    """A title may speak of file names too, and a wrong separator leaves cells joined."""
    return any(map(_FILE_NAME.match, cells)), sum(map(bool, cells)), position


def _rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        if any(stripped := [cell.strip() for cell in cells]):
            yield stripped
