"""CIFAR-10, split as in the paper."""

from pathlib import Path

from lightning_glorot.datamodules.images import ImageDataModule, default_source


class CIFAR10DataModule(ImageDataModule):
    """Small photos, ``[3, 32, 32]``: 40,000 / 10,000 / 10,000. By Krizhevsky, Nair and Hinton.

    Args:
        source: A Hub id or a local path. By default ``$GLOROT_DATA_DIR/cifar10`` where that
            exists, else ``uoft-cs/cifar10``.

    Example:
        >>> CIFAR10DataModule(pixels="standardized").image_size  # Nothing is read yet.
        (32, 32)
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
            default_source("cifar10", "uoft-cs/cifar10") if source is None else source,
            batch_size,
            seed,
            num_workers,
            split_seed=split_seed,
            pixels=pixels,
            image_size=32,
            channels=3,
            held_out=1 / 5,
        )
