"""A folder of class folders, with or without split folders above them."""

import mimetypes
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some
from lightning_glorot.datamodules.files.layout import split_folders
from lightning_glorot.datamodules.files.source import (
    Row,
    Source,
    fingerprint_files,
    in_natural_order,
    is_image,
    normalized,
    visible_entries,
    visible_files,
)


class FolderSource(Source):
    """``root/<class>/…`` or ``root/<split>/<class>/…``. File names never matter."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._images = {split: _classes(folder) for split, folder in split_folders(root).items()}
        if not any(self._images.get("train", {}).values()):
            raise InputError(
                f"Found no training images in class folders in {root}. Expected "
                "<class>/<image> or train/<class>/<image> there, or parquet files."
            )
        read = {row.data for split in self._images for row in self.rows(split)}
        self.skipped = [path for path in visible_files(root) if path not in read]
        below = (path for path in self.skipped if path.parent != root)
        if pictures := [path.name for path in below if _may_be_a_picture(path)]:
            message = (
                f"Left out {len(pictures):,} files whose extension is of no known image format"
            )
            warnings.warn(f"{message}: {some(pictures)}.", stacklevel=1)

    @override
    def fingerprint(self) -> str:
        files = (row.data for split in self._images for row in self.rows(split))
        digest = fingerprint_files(path for path in files if isinstance(path, Path))
        return digest + ascii(self.declared_classes())

    @override
    def sizes(self) -> dict[str, int | None]:
        sizes = {split: sum(map(len, classes.values())) for split, classes in self._images.items()}
        return {split: size for split, size in sizes.items() if size}

    @override
    def rows(self, split: str) -> Iterator[Row]:
        for label, paths in self._images[split].items():
            yield from (Row(str(path), label, path) for path in paths)

    @override
    def declared_classes(self) -> Sequence[str]:
        names = {name for classes in self._images.values() for name in classes}
        return sorted(sorted(names), key=in_natural_order)


def _may_be_a_picture(path: Path) -> bool:
    """Unlike the text and XML files that often lie beside images."""
    kind = mimetypes.guess_type(path.name)[0] or "image"
    return ("image" in kind or "dicom" in kind) and not is_image(path)


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for subfolder in _subfolders(folder):
        images = filter(is_image, visible_files(subfolder))
        classes.setdefault(normalized(subfolder.name), []).extend(images)
    loose = [path.name for path in visible_entries(folder) if path.is_file() and is_image(path)]
    if classes and loose:
        warnings.warn(
            f"Left out images in no class folder of {folder}: {some(loose)}.", stacklevel=1
        )
    return classes


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]
