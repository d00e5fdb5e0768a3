"""MNIST, split as in the paper."""

from pathlib import Path

from lightning_glorot.datamodules.images import ImageDataModule, default_source


class MNISTDataModule(ImageDataModule):
    """Handwritten digits, ``[1, 28, 28]``: 50,000 / 10,000 / 10,000. By LeCun, Cortes and Burges.

    Args:
        source: A Hub id or a local path. By default ``$GLOROT_DATA_DIR/mnist`` where that exists,
            else ``ylecun/mnist``.

    Example:
        >>> MNISTDataModule("ylecun/mnist", batch_size=64).image_size  # Nothing is read yet.
        (28, 28)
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
    ) -> None:
        super().__init__(
            default_source("mnist", "ylecun/mnist") if source is None else source,
            batch_size,
            seed,
            num_workers,
            split_seed=split_seed,
            pixels=pixels,
            image_size=28,
            channels=1,
            held_out=1 / 6,
        )
