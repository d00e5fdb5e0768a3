"""Anything that ``datasets`` can load, from the Hub or from disk, as a stream."""

import glob
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some
from lightning_glorot.datamodules.files.failures import explained
from lightning_glorot.datamodules.files.source import (
    SPLITS,
    Row,
    Source,
    choose_column,
    fingerprint_files,
    likely_labels,
    normalized,
    visible_files,
)


class TableSource(Source):
    """``location`` is a local path, or as a string the id of a repository on the Hub."""

    def __init__(
        self,
        location: Path | str,
        image_column: str | None,
        label_column: str | None,
        config_name: str | None,
    ) -> None:
        self._location, self._config_name = location, config_name
        self._asked = image_column, label_column
        self._is_online = False
        self.linked: list[Path] = []

    @override
    def fingerprint(self) -> str:
        if isinstance(self._location, Path):
            return fingerprint_files(self._files)
        from huggingface_hub import HfApi

        with explained(self._location):
            commit = str(HfApi().dataset_info(self._location, timeout=20).sha)
        self._is_online = True
        return commit

    @override
    def sizes(self) -> dict[str, int | None]:
        return {split: self._size(split) for split in self._splits}

    @override
    def declared_classes(self) -> Sequence[str]:
        return getattr(self._features("train")[self._columns[1]], "names", ())

    @override
    def rows(self, split: str) -> Iterator[Row]:
        from datasets import Image

        image_column, label_column = self._columns
        self.columns = {"image_column": image_column, "label_column": label_column}
        self.header, features = list(self._features("train")), self._features(split)
        if label_column not in features:
            return
        names = getattr(features[label_column], "names", None)
        with explained(self._location):
            stream = self._splits[split].cast_column(image_column, Image(decode=False))
            for index, row in enumerate(stream):
                image = row[image_column] or {"bytes": None, "path": None}
                known_as = image["path"] or row.get("__key__")
                name = f"row {index} of {split}" + (f" ({known_as})" if known_as else "")
                content = image["bytes"] or self._follow(image["path"])
                yield Row(name, _label(row[label_column], names), content)
        self.linked = list(set(self.linked) - set(self._files))

    def _follow(self, path: str | None) -> bytes | Path | None:
        """The image that a row names instead of holding it."""
        import fsspec

        if not path:
            return None
        # The path may be a chain, such as zip://cat.png::/data/images.zip.
        outermost = path.rpartition("::")[2].removeprefix("file://") if "://" in path else path
        if "://" not in outermost:
            self.linked.append(Path(outermost))
        elif isinstance(self._location, Path) or not outermost.startswith("hf://"):
            self.is_cacheable = False
        if "://" not in path:
            return Path(path)
        with fsspec.open(path) as file:
            return file.read()

    @cached_property
    def _files(self) -> list[Path]:
        if not isinstance(self._location, Path):
            return []
        return list(visible_files(self._location)) if self._location.is_dir() else [self._location]

    @cached_property
    def _has_card(self) -> bool:
        return any(p.name == "README.md" and b"configs:" in p.read_bytes() for p in self._files)

    @cached_property
    def _parquet(self) -> dict[str, list[Path]]:
        """Local parquet files by split, unless a data set card says how to read them."""
        if self._config_name or self._has_card:
            return {}
        splits: dict[str, list[Path]] = {}
        for path in self._files:
            if path.suffix.lower() == ".parquet":
                words = re.findall("[a-z]+", str(path.relative_to(self._location)).lower())
                split = next((SPLITS[word] for word in words if word in SPLITS), "")
                splits.setdefault(split, []).append(path)
        if "" in splits and "train" in splits:
            raise InputError(
                f"Cannot tell which split {some([p.name for p in splits['']])} belongs to. "
                "Put train, validation or test in the name of each parquet file or its folder."
            )
        return {split or "train": paths for split, paths in splits.items()}

    @cached_property
    def _splits(self) -> dict[str, Any]:
        import datasets

        with explained(self._location):
            if self._parquet:  # One by one, since an unlabelled split may lack a column.
                found = {split: _stream_parquet(paths) for split, paths in self._parquet.items()}
            elif any(path.name == "state.json" for path in self._files):
                saved = datasets.load_from_disk(str(self._location))
                found = saved if isinstance(saved, dict) else {"train": saved}
            else:
                # Offline, only what an earlier load_dataset has prepared can be opened.
                streaming = isinstance(self._location, Path) or self._is_online
                found = datasets.load_dataset(
                    str(self._location), self._config_name, streaming=streaming
                )
                self.is_cacheable = not self._card_points_outside()
        splits = {SPLITS[str(k).lower()]: v for k, v in found.items() if str(k).lower() in SPLITS}
        if "train" not in splits:
            raise InputError(f"{self._location} has no train split, only: {some(list(found))}.")
        return splits

    def _card_points_outside(self) -> bool:
        """A data set card may list files anywhere, by patterns that new files would match too."""
        import datasets

        if not self._has_card:
            return False
        config = datasets.load_dataset_builder(str(self._location), self._config_name).config
        listed = {Path(path).resolve() for paths in config.data_files.values() for path in paths}
        return not listed <= {path.resolve() for path in self._files}

    def _size(self, split: str) -> int | None:
        if self._parquet:
            from pyarrow.parquet import read_metadata

            return sum(read_metadata(path).num_rows for path in self._parquet[split])
        listed = (self._splits[split].info.splits or {}).get(split)
        return getattr(listed, "num_examples", None) or None

    def _features(self, split: str) -> Any:
        if self._splits[split].features is None:
            raise InputError(f"{self._location} does not say what its columns hold.")
        return self._splits[split].features

    @cached_property
    def _columns(self) -> tuple[str, str]:
        from datasets import ClassLabel, Image

        features = self._features("train")
        images = [
            name
            for name, kind in features.items()
            if isinstance(kind, Image)
            or (isinstance(kind, dict) and set(kind) == {"bytes", "path"})
        ]
        plain = [
            n for n, k in features.items() if re.search("int|string|bool", getattr(k, "dtype", ""))
        ]
        labels = [name for name, kind in features.items() if isinstance(kind, ClassLabel)]
        where, columns = self._location, list(features)
        return (
            choose_column(where, "image_column", self._asked[0], images, columns),
            choose_column(
                where, "label_column", self._asked[1], labels or likely_labels(plain), columns
            ),
        )


def _stream_parquet(paths: list[Path]) -> Any:
    from datasets import IterableDataset

    return IterableDataset.from_parquet([glob.escape(str(path.absolute())) for path in paths])


def _label(value: Any, names: Sequence[str] | None) -> str | None:
    """The class's name. As on the Hub, -1 stands for no label where the classes are listed."""
    if value is None or value == "" or (names is not None and value < 0):
        return None
    return normalized(str(value)) if names is None else names[value]
