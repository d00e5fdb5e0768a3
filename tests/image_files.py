"""Small image sets on disk."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image


def picture(index, size=(8, 6), colour=True):
    shape = (*size[::-1], 3) if colour else size[::-1]
    return Image.fromarray(np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8))


def write_folder(root, classes=("cat", "dog"), each=10, first=0, **options):
    for c, name in enumerate(classes):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for n in range(each):
            picture(first + 100 * c + n, **options).save(Path(root, name, f"{n}.png"))
    return Path(root)


def write_parquet(path, images, **columns):
    """A column given as a tuple (names, indices) becomes a ClassLabel."""
    import datasets

    listed = {key: value for key, value in columns.items() if isinstance(value, tuple)}
    values = {key: value[1] if key in listed else value for key, value in columns.items()}
    table = datasets.Dataset.from_dict({"img": images, **values})
    features = {key: datasets.ClassLabel(names=names) for key, (names, _) in listed.items()}
    table = table.cast(datasets.Features({**table.features, **features}))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)
    return Path(path).parent


def contents(data):
    """For each split, the sorted (label, pixels) pairs, as its loader serves them."""
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [
        sorted(
            (int(y), (x * 255).round().to(torch.uint8).numpy().tobytes())
            for xs, ys in loader
            for x, y in zip(xs, ys, strict=True)
        )
        for loader in loaders
    ]


def sizes(data):
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [len(loader.dataset) for loader in loaders]
