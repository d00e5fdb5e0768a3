"""An image's split depends on that image alone, except in the published sets."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_glorot import CIFAR10DataModule, ImageDataModule, MNISTDataModule
from tests.helpers import real_data
from tests.image_files import contents, picture, sizes, write_folder

TRAIN, VALIDATION, TEST = range(3)


def places(source, **options):
    """The split of each image, which is known by its pixels."""
    splits = contents(ImageDataModule(source, **options))
    return {pixels: split for split, rows in enumerate(splits) for _, pixels in rows}


def test_the_shares_are_about_held_out_and_split_seed_alone_changes_them():
    root = write_folder("set", ["cat"], each=1000, size=(2, 2))
    write_folder(root, ["dog"], first=1000, size=(2, 2))
    # Four standard deviations of the binomial counts.
    assert sizes(ImageDataModule(root, held_out=0.2))[1:] == pytest.approx([202, 202], abs=51)
    assert places(root) == places(root, seed=5) != places(root, split_seed=5)


@pytest.mark.parametrize("train", ["set", "set/train"])
def test_no_name_label_or_other_image_moves_an_image(train):
    write_folder(train, each=60)
    if train != "set":
        write_folder("set/test", each=2, first=5000)
    before = places("set")
    write_folder(train, ["ant"], each=30, first=1000)
    for n, path in enumerate(sorted(Path(train, "cat").iterdir())):
        if n % 3 == 0:
            path.rename(Path(train, "dog", f"was a cat {n}.png"))
        elif n % 3 == 1:
            path.unlink()
    after = places("set")
    kept = before.keys() & after.keys()
    assert len(kept) == len(before) - 20 and all(before[x] == after[x] for x in kept)


def test_the_size_colour_and_range_of_the_set_move_no_image():
    def levels(**options):
        splits = contents(ImageDataModule("set", **options))
        return [[pixels[0] for label, pixels in rows if label == 0] for rows in splits]

    write_folder("set", ["b"], colour=False)
    Path("set/a").mkdir()
    for level in range(100, 160):
        Image.new("L", (8, 6), level).save(f"set/a/{level}.png")
        Image.fromarray(np.full((6, 8), level / 255, "f")).save(f"set/b/{level}.tif")
    before = levels()
    assert all(before) and levels(image_size=3) == before
    write_folder("set", ["c"], each=200, size=(5, 5))
    Image.fromarray(np.full((6, 8), 200, "f")).save("set/c/bright.tif")
    assert levels() == before
    darkened = [
        sum(label == 1 and max(pixels) <= 1 for label, pixels in rows)
        for rows in contents(ImageDataModule("set"))
    ]
    assert darkened == list(map(len, before))  # Each TIFF is with its twin in a.


def test_copies_stay_together_in_any_format_or_class():
    root = write_folder("set", each=50)
    for path in list(root.glob("cat/*")):
        shutil.copy(path, root / "cat" / f"copy of {path.name}")
        with Image.open(path) as image:
            image.save(root / "dog" / f"{path.stem}.bmp")
    splits = [{pixels for _, pixels in rows} for rows in contents(ImageDataModule(root))]
    assert sum(map(len, splits)) == 100


@pytest.mark.filterwarnings("ignore:Every image of these classes")
@pytest.mark.parametrize("split_seed", range(3))
def test_a_tiny_folder_works_and_keeps_its_training_images_as_it_grows(split_seed):
    root, trained_on = write_folder("set", each=2), set()
    for n in range(12):
        picture(1000 + n).save(root / "cat" / f"new {n}.png")
        now = places(root, split_seed=split_seed)
        assert set(now.values()) == {TRAIN, VALIDATION, TEST}
        assert all(now[pixels] == TRAIN for pixels in trained_on)
        trained_on = {pixels for pixels, split in now.items() if split == TRAIN}


def test_a_class_that_is_held_out_entirely_gets_a_warning():
    with pytest.warns(UserWarning, match="Every image of these classes is held out"):
        ImageDataModule(write_folder("set", "abc", each=1)).setup()


@pytest.mark.parametrize(
    ("kind", "folder", "checksum"),
    [(MNISTDataModule, "mnist", 3956013835), (CIFAR10DataModule, "cifar10", 2800138888)],
)
def test_the_published_sets_keep_their_validation_images(kind, folder, checksum):
    images, _ = next(iter(kind(real_data(folder), batch_size=10_000).val_dataloader()))
    assert zlib.crc32((images * 255).round().byte().numpy().data) == checksum
