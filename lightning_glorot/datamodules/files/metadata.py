"""Images that a metadata.csv labels. ``datasets`` would take the label "None" for a missing one."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some
from lightning_glorot.datamodules.files.layout import split_of
from lightning_glorot.datamodules.files.source import (
    Row,
    Source,
    choose_column,
    fingerprint_files,
    is_image,
    likely_labels,
    normalized,
)
from lightning_glorot.datamodules.files.spreadsheet import path_columns, read_table

# R, pandas and spreadsheets write these for a missing value.
_MAY_MEAN_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}


class MetadataSource(Source):
    """Each metadata.csv names images by their path from its own folder, in ``file_name``."""

    def __init__(
        self, root: Path, files: Sequence[Path], image_column: str | None, label_column: str | None
    ) -> None:
        self._root, self._asked = root, (image_column, label_column)
        self._rows: dict[str, list[Row]] = {}
        for table in filter(is_metadata, files):
            for split, row in self._read(table):
                self._rows.setdefault(split, []).append(row)
        if "train" not in self._rows:
            raise InputError(f"The metadata.csv in {root} lists no training image.")
        rows = [row for split in self._rows.values() for row in split]
        listed = {row.data for row in rows}
        self.skipped = [p for p in files if not (p in listed or is_metadata(p))]
        if unlisted := [path.name for path in self.skipped if is_image(path)]:
            message = f"Left out {len(unlisted):,} images that no metadata.csv lists"
            warnings.warn(f"{message}: {some(unlisted)}.", stacklevel=1)
        if doubtful := {r.label for r in rows if r.label and r.label.lower() in _MAY_MEAN_MISSING}:
            message = f"Taking {some(sorted(doubtful))} in metadata.csv for a class"
            warnings.warn(f"{message}. For no label, leave the cell empty.", stacklevel=1)

    @override
    def fingerprint(self) -> str:
        listed = [(s, row.name, row.label) for s, rows in self._rows.items() for row in rows]
        files = (row.data for rows in self._rows.values() for row in rows)
        digest = fingerprint_files(path for path in files if isinstance(path, Path))
        return f"{self.header} {listed} {digest}"

    @override
    def sizes(self) -> dict[str, int | None]:
        return {split: len(rows) for split, rows in self._rows.items()}

    @override
    def rows(self, split: str) -> Iterator[Row]:
        return iter(self._rows[split])

    @override
    def declared_classes(self) -> Sequence[str]:
        return ()

    def _read(self, table: Path) -> Iterator[tuple[str, Row]]:
        columns, lines = read_table(table)
        image, label = self._columns(table, columns)
        if label:
            self.columns = {"image_column": _known_as(image), "label_column": label}
            self.header = columns
        # Splits are named by the folders down to the table, or by those just below it.
        has_splits = any(p.is_dir() and split_of(p.name) == "train" for p in table.parent.iterdir())
        depth = len(table.parent.relative_to(self._root).parts) + has_splits
        for cells in lines:
            if any(cells[len(columns) :]):
                raise InputError(f"In {table}, the row {cells} has more cells than the header.")
            record = dict(zip(columns, cells, strict=False))
            if "\n" in record.get(label, ""):
                raise InputError(
                    f"In {table}, the label of {cells[0]!r} has a line break or an unclosed quote."
                )
            if record.get(label) and not record.get(image):
                raise InputError(f"In {table}, the row {cells} has a label but names no file.")
            path = table.parent / record.get(image, "").replace("\\", "/")
            folders = (
                path.parent.relative_to(self._root).parts if self._root in path.parents else ()
            )
            split = next(filter(None, map(split_of, folders[:depth])), "train")
            yield split, Row(str(path), normalized(record.get(label, "")) or None, path)

    def _columns(self, table: Path, columns: list[str]) -> tuple[str, str]:
        """A table with no other column has no labels, as is usual for a test split."""
        paths = path_columns(columns)
        known_as = {_known_as(name): name for name in paths}
        asked = known_as.get(self._asked[0] or "", self._asked[0])
        image = choose_column(table, "image_column", asked, paths, columns)
        if not (others := [name for name in columns if name not in paths]):
            return image, ""
        others = list(filter(None, others)) or others  # Such as the index that pandas writes.
        return image, choose_column(
            table, "label_column", self._asked[1], likely_labels(others), columns
        )


def _known_as(column: str) -> str:
    """datasets calls the column file_name "image", and the column mask_file_name "mask"."""
    return column[: -len("_file_name")] or "image"


def is_metadata(path: Path) -> bool:
    return path.name.lower() == "metadata.csv"
