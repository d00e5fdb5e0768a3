"""A reconstruction of the paper's Small-ImageNet, whose own images were never released."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from lightning_glorot._utils.errors import whole_number
from lightning_glorot.datamodules.images import ImageDataModule, default_source

if TYPE_CHECKING:
    from lightning_glorot.datamodules.files.source import Source


class SmallImageNetDataModule(ImageDataModule):
    """Ten balanced classes, grey, ``[1, 37, 37]``: 90,000 / 10,000 / 10,000.

    They are drawn, once, from the training images of an ImageNet (Deng et al.) that you have. A
    class with too few images gives what it has, with a warning.

    Args:
        source: A Hub id, parquet files, or folders named by WordNet id. By default
            ``$GLOROT_DATA_DIR/imagenet`` where that exists, else the gated ``ILSVRC/imagenet-1k``.
        per_class: Images a class, over all three splits.
        skip_unreadable: Leave out files that cannot be decoded.

    Example:
        >>> SmallImageNetDataModule("/data/imagenet").per_class  # Nothing is read yet.
        11000
    """

    _is_published = True

    def __init__(
        self,
        source: str | Path | None = None,
        batch_size: int = 10,
        seed: int = 0,
        num_workers: int = 0,
        *,
        split_seed: int = 0,
        pixels: str = "unit",
        per_class: int = 11_000,
        skip_unreadable: bool = False,
    ) -> None:
        super().__init__(
            default_source("imagenet", "ILSVRC/imagenet-1k") if source is None else source,
            batch_size,
            seed,
            num_workers,
            split_seed=split_seed,
            pixels=pixels,
            image_size=37,
            channels=1,
            held_out=1 / 11,
            skip_unreadable=skip_unreadable,
        )
        self.per_class = whole_number("per_class", per_class, 3)

    @override
    def _narrowed(self, source: "Source") -> tuple["Source", str]:
        from lightning_glorot.datamodules.files.imagenet import SmallImageNetSource

        return SmallImageNetSource(source, self.per_class), f"Small-ImageNet {self.per_class}"

    @override
    def _check_classes(self, counts: dict[str, int]) -> None:
        super()._check_classes(counts)
        if short := [f"{name} {n:,}" for name, n in counts.items() if n < self.per_class]:
            warnings.warn(
                f"Small-ImageNet wants {self.per_class:,} images a class, and the source has only: "
                f"{', '.join(short)}. The classes are not balanced; a larger release fills them.",
                stacklevel=1,
            )
