"""Anyone's own labelled images."""

import os
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_glorot._utils.errors import InputError, number_between, whole_number
from lightning_glorot._utils.text import printable, some
from lightning_glorot.datamodules.base import BaseDataModule, Splits
from lightning_glorot.datamodules.examples import LabelledImages
from lightning_glorot.datamodules.preparation import Preparation, mismatch

if TYPE_CHECKING:
    from lightning_glorot.datamodules.files.building import Decoded, Split
    from lightning_glorot.datamodules.files.source import Source

_NAMES_A_SPLIT = re.compile(r"split|subset|partition|usage|^(set|fold)$|is.?(val|test|train)", re.I)


class ImageDataModule(BaseDataModule):
    """Any labelled image set, decoded once and cached, then served as slices of one tensor.

    Args:
        source: A folder of class folders, with or without split folders above them; parquet files;
            or anything else that ``datasets`` loads, such as an id on the Hugging Face Hub.
        image_size: A side, or (height, width). Images are scaled to cover it and cropped at the
            centre. By default the commonest size of the first 256, at most 224 long.
        channels: 1 or 3. By default 1 if every image is grey.
        image_column: Needed only where several columns hold images.
        label_column: Needed only where several could be the label.
        config_name: Needed only for a data set with several configs.
        held_out: The share of the training images that goes to each split that is missing. Each
            image is placed by its own content, so the share is not exact.
        skip_unreadable: Leave out files that cannot be decoded, and list them in ``unreadable``.
        allow_similar_labels: Take labels such as "a" and "A" for different classes. By default,
            labels that differ only in letter case or spaces are refused as a likely mistake.

    Example:
        >>> from PIL import Image
        >>> root = getfixture("tmp_path")
        >>> for name in ("navy", "olive"):
        ...     (root / name).mkdir()
        ...     for n in range(10):
        ...         Image.new("RGB", (40, 30 + n), name).save(root / name / f"{n}.png")
        >>> data = ImageDataModule(root, image_size=16)
        >>> data.class_names, next(iter(data.train_dataloader()))[0].shape
        (('navy', 'olive'), torch.Size([10, 3, 16, 16]))
    """

    _is_published = False  # Such a set never changes, so its splits can be stratified.

    def __init__(
        self,
        source: str | Path,
        batch_size: int = 10,
        seed: int = 0,
        num_workers: int = 0,
        *,
        split_seed: int = 0,
        pixels: str = "unit",
        image_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        config_name: str | None = None,
        held_out: float = 0.1,
        skip_unreadable: bool = False,
        allow_similar_labels: bool = False,
    ) -> None:
        super().__init__(batch_size, seed, num_workers, split_seed=split_seed, pixels=pixels)
        if not isinstance(source, str | Path):
            raise InputError(f"Expected source to be a path or an id on the Hub, got {source!r}.")
        if channels not in (None, 1, 3):
            raise InputError(f"Expected channels to be 1 or 3, got {channels!r}.")
        self.source = source
        self.image_size = None if image_size is None else _height_and_width(image_size)
        self.channels = channels
        self.image_column, self.label_column = image_column, label_column
        self.config_name = config_name
        self.held_out = number_between("held_out", held_out, 0, 0.5)
        self.skip_unreadable, self.allow_similar_labels = skip_unreadable, allow_similar_labels
        self._unreadable: tuple[str, ...] = ()

    @property
    def unreadable(self) -> tuple[str, ...]:
        """The images that ``skip_unreadable`` left out."""
        _ = self._splits
        return self._unreadable

    def __getstate__(self) -> dict[str, Any]:
        # A spawned rank maps the cache itself, instead of getting a copy through shared memory.
        return {name: value for name, value in vars(self).items() if name != "_splits"}

    def _narrowed(self, source: "Source") -> tuple["Source", str]:
        """A preset's chance to keep only some rows, and a name for that choice."""
        return source, "all"

    @override
    def _load(self, stored: Preparation) -> Splits:
        decoded, skipped = self._decode()
        self._check(decoded)
        names = stored.get("class_names", decoded["class_names"])
        splits, preparation = self._complete(self._renumbered(decoded, names), stored)
        faults = self._compare_images(splits, decoded, stored, preparation)
        if faults.get("test"):
            raise mismatch(str(faults["test"]))
        preparation["settings"] |= {**decoded.get("columns", {}), "config_name": self.config_name}
        for mode, white in decoded.get("whites", {}).items():
            preparation["settings"][f"white in 32-bit images of mode {mode} at"] = white
        scale = self._scale(splits["train"]["images"], stored)
        train, validation, test = (
            LabelledImages(splits[name]["images"], splits[name]["labels"], scale)
            for name in ("train", "validation", "test")
        )
        counts = _counts(splits["train"], names)
        if untrained := [name for name, count in counts.items() if not count]:
            message = f"Every image of these classes is held out from training: {some(untrained)}"
            warnings.warn(f"{message}. Add more, or change split_seed.", stacklevel=1)
        rank_zero_info(f"lightning-glorot: {self._summary(decoded, splits, counts, skipped)}")
        return Splits(train, validation, test, tuple(names), preparation, faults.get("validation"))

    def _decode(self) -> tuple["Decoded", Sequence[Path]]:
        """The source's own splits, and the files that it does not read."""
        # Imported late, with Pillow and datasets behind them, to keep our own import quick.
        from lightning_glorot.datamodules.files import building, cache, locating

        location = locating.locate(self.source)
        columns = self.image_column, self.label_column
        source, choice = self._narrowed(locating.open_source(location, *columns, self.config_name))
        options = building.Options(self.image_size, self.channels, self.skip_unreadable)
        recipe = f"{location} {columns} {choice} {options}{self.config_name or ''}"
        # Version 1 has no keys and no linked files. A published set on the Hub needs neither.
        oldest = 1 if self._is_published and isinstance(location, str) else cache.VERSION
        decoded = cache.cached(recipe, source, lambda: building.build(source, options), oldest)
        return decoded, source.skipped

    def _renumbered(self, decoded: "Decoded", names: list[str]) -> dict[str, "Split"]:
        """The splits, with labels in the order of ``names``."""
        if set(names) != set(decoded["class_names"]):
            raise mismatch(f"the classes {some(decoded['class_names'])}, not {some(names)}")
        index = {name: label for label, name in enumerate(names)}
        labels = torch.tensor([index[name] for name in decoded["class_names"]])
        return {
            name: {**split, "labels": labels[split["labels"]]}
            for name, split in decoded["splits"].items()
        }

    def _complete(
        self, splits: dict[str, "Split"], stored: Preparation
    ) -> tuple[dict[str, "Split"], Preparation]:
        """Hold the missing splits out of train, and say how."""
        from lightning_glorot.datamodules.files import splitting

        pool, missing = splits["train"], [s for s in ("test", "validation") if s not in splits]
        if not missing:
            return splits, Preparation(settings={}, cuts={})
        how = Preparation(settings={"split_seed": self.split_seed, "held_out": self.held_out})
        cuts = stored.get("cuts", None if self._is_published or "keys" not in pool else {})
        if cuts is None:
            how["pool"] = splitting.checksum(pool, missing)
            if stored.get("pool", how["pool"]) != how["pool"]:
                raise mismatch("other images or labels to draw the splits from")
            drawn = splitting.stratified(pool, missing, self.held_out, self.split_seed)
        elif stored and (trained_on := [name for name in missing if name not in cuts]):
            raise mismatch(f"no {trained_on[0]} split of their own any more")
        elif "keys" not in pool:
            raise InputError(
                f"The cache of {self.source} is too old for this checkpoint. Go online."
            )
        else:
            drawn, how["cuts"] = splitting.by_image(
                pool, missing, self.held_out, self.split_seed, cuts
            )
        if empty := [name for name, split in drawn.items() if not len(split["labels"])]:
            raise InputError(
                f"{self.source} has too few images to fill a {empty[0]} split. Copies of an image "
                "count once. Add images, or give the source train, val and test folders."
            )
        return splits | drawn, how

    def _compare_images(
        self, splits: dict[str, "Split"], decoded: "Decoded", stored: Preparation, now: Preparation
    ) -> dict[str, str | None]:
        """Add the training images to ``now``, and say which splits may hold the stored ones."""
        from lightning_glorot.datamodules.files import locating, splitting

        if "keys" not in splits["train"]:
            return {}
        now["trained"] = splitting.trained_keys(splits)
        now["source"] = zlib.crc32(os.fsencode(locating.locate(self.source)))
        # A source that has gained a split has probably made it of its old images.
        drawn = {*(stored.get("cuts") or ())} if stored.get("source") == now["source"] else set()
        drawn |= splits.keys() - decoded["splits"].keys()
        names = ("test", "validation") if stored.get("trained") else ()
        return {n: splitting.fault(splits, n, stored["trained"], n in drawn) for n in names}

    def _summary(
        self,
        decoded: "Decoded",
        splits: dict[str, "Split"],
        counts: dict[str, int],
        skipped: Sequence[Path],
    ) -> str:
        sizes = []
        for name in ("train", "validation", "test"):
            origin = "" if name in decoded["splits"] else " (held out from train)"
            sizes.append(f"{len(splits[name]['labels']):,} {name}{origin}")
        classes = some([f"{name} ({count:,})" for name, count in counts.items()], 10)
        text = (
            f"In {printable(str(self.source))}, found {len(counts):,} classes: {classes}. "
            f"Images: {', '.join(sizes)}."
        )
        if skipped:
            text += f" Skipped {len(skipped):,} other files: {some([p.name for p in skipped], 3)}."
        return text

    def _check(self, decoded: "Decoded") -> None:
        self._unreadable = tuple(decoded["unreadable"])
        if self._unreadable:
            count, which = len(self._unreadable), some(self._unreadable)
            warnings.warn(f"Skipped {count:,} unreadable images: {which}.", stacklevel=1)
        if decoded["unlabelled"]:
            warnings.warn(f"Skipped {decoded['unlabelled']:,} images with no label.", stacklevel=1)
        column = next(filter(_NAMES_A_SPLIT.search, decoded.get("header", ())), None)
        if column and len(decoded["splits"]) == 1:
            message = f"The column {column!r} does not decide the splits, which are drawn at random"
            warnings.warn(f"{message}. To set them, use train, val and test folders.", stacklevel=1)
        if not self.allow_similar_labels:
            self._check_spelling(decoded["class_names"])
        self._check_classes(_counts(decoded["splits"]["train"], decoded["class_names"]))

    def _check_spelling(self, names: Sequence[str]) -> None:
        from lightning_glorot.datamodules.files.source import folded

        spellings = defaultdict(list)
        for name in names:
            spellings[folded(name)].append(repr(name))
        if similar := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
            raise InputError(
                f"In {self.source}, these labels differ only in letter case or spaces: "
                f"{some(similar)}. Spell each class one way, or set allow_similar_labels=True if "
                "they are different classes."
            )

    def _check_classes(self, counts: dict[str, int]) -> None:
        if empty := [name for name, count in counts.items() if not count]:
            raise InputError(
                f"In {self.source}, these classes have no training image: {some(empty)}. Add some, "
                "or remove the class; check that every split spells it the same way."
            )


def default_source(folder: str, hub_id: str) -> str | Path:
    """``$GLOROT_DATA_DIR/<folder>`` where that exists, else the Hub."""
    root = os.environ.get("GLOROT_DATA_DIR")
    local = Path(root, folder).expanduser() if root else None
    return local if local and local.exists() else hub_id


def _counts(split: "Split", names: Sequence[str]) -> dict[str, int]:
    return dict(zip(names, split["labels"].bincount(minlength=len(names)).tolist(), strict=True))


def _height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(sides) != 2:
        raise InputError(f"Expected image_size to be a side or (height, width), got {size!r}.")
    height, width = (whole_number("image_size", side, 1, 8192) for side in sides)
    return height, width
