"""Two seeded ways to hold splits out of the training images, and a check that they stay apart."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from lightning_glorot.datamodules.files.building import Split

_MOST_KEYS = 4096
_MOST_SHARED = 0.001  # Two of many images can have one key by chance.


def by_image(
    pool: Split, names: Sequence[str], share: float, seed: int, cuts: Mapping[str, float]
) -> tuple[dict[str, Split], dict[str, float]]:
    """The training split and those in ``names``, and the cut at which each of those ends.

    An image's own key gives it a place from 0 to 1. Test takes the images within its cut of 0, and
    validation those within its cut of 1. Unless ``cuts`` has it, a cut is ``share``, or just enough
    to reach one image. New images can only lower it, so none pushes another out of training.
    """
    places = np.array([_place(key, seed) for key in pool["keys"].tolist()])
    splits, used, is_left = {}, {}, np.ones(len(places), bool)
    for name in names:
        distances = places if name == "test" else 1 - places
        used[name] = cuts.get(name, max(share, float(distances[is_left].min(initial=1))))
        is_held = is_left & (distances <= used[name])
        splits[name], is_left = _rows(pool, is_held), is_left & ~is_held
    return {**splits, "train": _rows(pool, is_left)}, used


def stratified(pool: Split, names: Sequence[str], share: float, seed: int) -> dict[str, Split]:
    """Splits of an exact size, which suit only a set that never changes."""
    splits, size = {"train": pool}, max(1, round(share * len(pool["labels"])))
    for name in names:
        splits["train"], splits[name] = _hold_out(splits["train"], size, seed)
    return splits


def checksum(pool: Split, names: Sequence[str]) -> int:
    """Of all in the source that decides the stratified splits."""
    rows = np.sort((pool["labels"] << 32 | pool["checksums"]).numpy())
    return zlib.crc32(" ".join(names).encode() + rows.tobytes())


def trained_keys(splits: Mapping[str, Split]) -> list[int]:
    """A sample of the images that only training has. Keys are random, so the lowest will do."""
    held = np.concatenate([splits[name]["keys"] for name in ("validation", "test")])
    return np.setdiff1d(splits["train"]["keys"], held)[:_MOST_KEYS].tolist()


def fault(splits: Mapping[str, Split], name: str, trained: list[int], is_drawn: bool) -> str | None:
    """Why this split may hold images of ``trained``. An image that was saved anew has a new key."""
    keys = splits[name]["keys"].numpy()
    if np.isin(keys, trained).sum() > _MOST_SHARED * (keys <= trained[-1]).sum():
        return f"a {name} split of their own that holds images which were trained on"
    if is_drawn and (left := np.isin(trained, splits["train"]["keys"]).mean()) < 0.5:
        return (
            f"only {left:.0%} of the training images as they were, so the {name} split may hold "
            f"converted copies of them. A separate {name} set needs a {name} folder beside train"
        )
    return None


def _place(key: int, seed: int) -> float:
    digest = hashlib.blake2s(b"%d %d" % (seed, key), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


def _hold_out(split: Split, size: int, seed: int) -> tuple[Split, Split]:
    """The rest, and ``size`` rows with the classes in proportion. Each class keeps a row.

    Rows are chosen by their pixels, so the order of the source does not matter.
    """
    labels = split["labels"].numpy()
    canonical = np.lexsort((split["checksums"].numpy(), labels))
    order = canonical[np.random.default_rng(seed).permutation(len(labels))]
    order = order[np.argsort(labels[order], kind="stable")]

    counts = np.bincount(labels)
    in_class = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    class_size = np.repeat(counts, counts)
    # Taking rows by how far into their class they lie keeps the proportions at every size.
    progress = np.where(in_class < class_size - 1, (in_class + 0.5) / class_size, np.inf)
    taken = np.argsort(progress, kind="stable")[: min(size, np.isfinite(progress).sum())]
    held = np.zeros(len(labels), bool)
    held[order[taken]] = True
    return _rows(split, ~held), _rows(split, held)


def _rows(split: Split, mask: np.ndarray) -> Split:
    return cast(Split, {name: cast(Tensor, column)[mask] for name, column in split.items()})
