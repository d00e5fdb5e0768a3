"""A folder of class folders, with or without split folders above them."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from typing_extensions import override

from lightning_glorot.datamodules.files.source import (
    SPLITS,
    Row,
    Source,
    fingerprint_files,
    in_natural_order,
    normalized,
    visible_entries,
    visible_files,
)
from lightning_glorot.errors import InputError
from lightning_glorot.text import some

# With formats that Pillow may lack, so that such a photo is named as unreadable and not lost.
_EXTENSIONS = re.compile(
    "a?png|avif|bmp|dib|gif|heic|heif|j2k|jfif|jp2|jpe|jpe?g|jxl|mpo|p[bgnp]m|pcx|qoi|tga|tiff?|webp"
)


def is_image(path: Path) -> bool:
    return _EXTENSIONS.fullmatch(path.suffix[1:].lower()) is not None


class FolderSource(Source):
    """``root/<class>/…`` or ``root/<split>/<class>/…``. File names never matter."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._images = {split: _classes(folder) for split, folder in _split_folders(root).items()}
        if not any(self._images.get("train", {}).values()):
            raise InputError(
                f"Found no training images in class folders in {root}. Expected "
                "<class>/<image> or train/<class>/<image> there, or parquet files."
            )

    @override
    def fingerprint(self) -> str:
        files = (row.data for split in self._images for row in self.rows(split))
        paths = [path for path in files if isinstance(path, Path)]
        return fingerprint_files(self._root, paths) + ascii(self.declared_classes())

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


def _split_folders(root: Path) -> dict[str, Path]:
    """A class may be called "test" or "train" too: a split folder is one that holds classes."""
    folders = [f for f in _subfolders(root) if any(map(is_image, visible_files(f)))]
    named = [folder for folder in folders if folder.name.lower() in SPLITS]
    nested = {SPLITS[folder.name.lower()] for folder in named if _subfolders(folder)}
    others = [folder.name for folder in folders if folder not in named]
    if not nested or (others and "train" not in nested):
        return {"train": root}
    if others:
        raise InputError(
            f"{root} has split folders ({some([f.name for f in named])}) beside other folders of "
            f"images ({some(others)}). Move those into a split, or out of the way."
        )
    splits: dict[str, Path] = {}
    for folder in named:
        first = splits.setdefault(SPLITS[folder.name.lower()], folder)
        if first != folder:
            raise InputError(f"{first} and {folder} name the same split. Merge them.")
    return splits


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for subfolder in _subfolders(folder):
        images = filter(is_image, visible_files(subfolder))
        classes.setdefault(normalized(subfolder.name), []).extend(images)
    loose = [path.name for path in visible_entries(folder) if is_image(path) and path.is_file()]
    if classes and loose:
        warnings.warn(
            f"Left out images in no class folder of {folder}: {some(loose)}.", stacklevel=1
        )
    return classes


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_entries(folder) if path.is_dir()]
