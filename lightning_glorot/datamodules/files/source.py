"""What a source of labelled images offers."""

import hashlib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_HASHED_BYTES = 2**31
_LITTER = re.compile(r"\.|__MACOSX|@eaDir|(?i:thumbs\.db|desktop\.ini)$")
# With formats that Pillow may lack, so that such a photo is named as unreadable and not lost.
_EXTENSIONS = re.compile(
    "a?png|avif|bmp|dib|gif|heic|heif|j2k|jfif|jp2|jpe|jpe?g|jxl|mpo|p[bgnp]m|pcx|qoi|tga|tiff?|webp"
)
# Pillow has other formats, whose tests also match files that are no images.
_RECOGNIZED_BY_CONTENT = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP")


class Row(NamedTuple):
    """One image, not yet decoded. ``name`` identifies it in messages."""

    name: str
    label: str | None
    data: bytes | Path | None


class Source(ABC):
    """Labelled images in splits, among "train", "validation" and "test".

    Attributes:
        columns: The ``image_column`` and ``label_column`` that it has read, if it is a table.
        header: The names of all its columns.
        skipped: The files that it does not read.
        linked: Files that ``fingerprint`` misses, since only reading the rows has revealed them.
        is_cacheable: False once it has read something whose changes we could not notice.
    """

    columns: Mapping[str, str] = {}
    header: Sequence[str] = ()
    skipped: Sequence[Path] = ()
    linked: Sequence[Path] = ()
    is_cacheable = True

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the content does."""

    @abstractmethod
    def sizes(self) -> dict[str, int | None]:
        """The splits, each with its number of rows if that is known beforehand."""

    @abstractmethod
    def rows(self, split: str) -> Iterator[Row]: ...

    @abstractmethod
    def declared_classes(self) -> Sequence[str]:
        """The classes in label order, if the source lists them."""


def is_image(path: Path) -> bool:
    """By its extension, or else by its first bytes: downloads often lose theirs."""
    if _EXTENSIONS.fullmatch(path.suffix[1:].lower()):
        return True
    try:
        with Image.open(path, formats=_RECOGNIZED_BY_CONTENT):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def likely_labels(columns: Sequence[str]) -> Sequence[str]:
    """The columns that are named like a label, or else all of them."""
    return [c for c in columns if re.search("label|class|cls|categ|target", c.lower())] or columns


def choose_column(
    where: object, option: str, asked: str | None, fitting: Sequence[str], columns: Sequence[str]
) -> str:
    if asked in columns or (asked is None and len(fitting) == 1):
        return asked or fitting[0]
    if asked and len(alike := [name for name in columns if folded(name) == folded(asked)]) == 1:
        return alike[0]
    problem = f"Each of {some(fitting)} could be" if fitting else "No column looks like"
    problem = f"There is no column {asked!r} to be" if asked else problem
    raise InputError(
        f"{problem} the {option.replace('_', ' ')} of {where}. "
        f"Set {option} to one of: {some(columns, most=20)}."
    )


def visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All files below a folder, in one order on any system, less what systems leave behind."""
    inside = above | {folder.resolve()}
    for path in visible_entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in inside:  # A link may point back up.
            yield from visible_files(path, inside)


def visible_entries(folder: Path) -> list[Path]:
    entries = (path for path in folder.iterdir() if not _LITTER.match(path.name))
    return sorted(entries, key=lambda path: (in_natural_order(path.name), path.name))


def in_natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts 10 after 9, and ignores letter case and how accents are stored."""
    parts = re.findall(r"(\D*)(\d*)", normalized(name).casefold())
    return [(text, int(digits or -1)) for text, digits in parts]


def normalized(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """The same for names that differ only in letter case or spaces."""
    return "".join(normalized(name).casefold().split())


def fingerprint_files(files: Iterable[Path]) -> str:
    """Hash paths and content. Past 2 GiB, where that would be slow, links and times stand in."""
    stats = {path: path.stat() for path in files if path.is_file()}
    is_small = sum(stat.st_size for stat in stats.values()) <= _HASHED_BYTES
    digest = hashlib.sha256()
    for path, stat in stats.items():
        stand_in = None if is_small else (path.resolve(), stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(ascii((str(path), stat.st_size, stand_in)).encode())
        if is_small:
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
    return digest.hexdigest()
