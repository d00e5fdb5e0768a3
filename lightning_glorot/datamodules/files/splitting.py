"""Stratified, seeded splits."""

import numpy as np

from lightning_glorot.datamodules.files.building import Split


def hold_out(split: Split, size: int, seed: int) -> tuple[Split, Split]:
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
    return Split(
        images=split["images"][mask],
        labels=split["labels"][mask],
        checksums=split["checksums"][mask],
    )
