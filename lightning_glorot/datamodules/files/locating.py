"""Which kind of source the user's ``source=`` is."""

import re
from pathlib import Path

from lightning_glorot.datamodules.files.folders import FolderSource, is_image
from lightning_glorot.datamodules.files.source import Source, visible_files
from lightning_glorot.datamodules.files.tables import TableSource
from lightning_glorot.errors import InputError

_LABEL_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def locate(source: str | Path) -> Path | str:
    """An absolute path that exists, or else an id on the Hub."""
    path = Path(source).expanduser()
    if str(source).strip() and path.exists():
        return path.resolve()
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if not is_id or path.suffix.lower() == ".parquet":
        raise InputError(
            f"The source {str(source)!r} does not exist. Give a folder, a parquet file, or the id "
            "of a data set on the Hugging Face Hub."
        )
    return str(source)


def open_source(location: Path | str, image_column: str | None, label_column: str | None) -> Source:
    if isinstance(location, Path) and location.is_dir():
        files = list(visible_files(location))
        has_tables = any(p.suffix.lower() in (".parquet", ".arrow", ".tar", ".zip") for p in files)
        has_classes = any(is_image(path) and path.parent != location for path in files)
        if (has_classes or not has_tables) and not any(p.name in _LABEL_FILES for p in files):
            return FolderSource(location)
    return TableSource(location, image_column, label_column)
