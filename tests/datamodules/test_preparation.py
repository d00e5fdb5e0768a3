"""A checkpoint gets its data as they were in training, or a refusal that names the difference."""

import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from lightning_glorot import MLP, ImageDataModule, ShapesetDataModule
from tests.helpers import FIXTURES, make_trainer
from tests.image_files import contents, picture, write_folder, write_parquet

CLASSES = ["cat", "dog", "emu"]


class Renamed(ImageDataModule):
    """Lightning files a state under the name of its class."""


def train(data, path="final.ckpt", resume=None, weights_only=False):
    trainer = make_trainer(max_steps=3, limit_val_batches=0)
    trainer.fit(MLP(data.input_size, data.num_classes, [2]), data, ckpt_path=resume)
    trainer.save_checkpoint(path, weights_only=weights_only)
    return data


def loss(data, path="final.ckpt"):
    model = MLP.load_from_checkpoint(path)
    return make_trainer().test(model, data, ckpt_path=path, verbose=False)[0]["test_loss"]


def checksums(data):
    return [[[label, zlib.crc32(pixels)] for label, pixels in rows] for rows in contents(data)]


def add_a_bright_tiff():
    Image.fromarray(np.full((6, 8), 200, "f")).save("set/cat/bright.tif")


def sort_into_splits():
    for path in list(Path("set").glob("*/*")):
        os.renames(path, Path("set", "test" if int(path.stem) < 3 else "train", *path.parts[1:]))


def convert_to_jpeg():
    for path in list(Path("set").rglob("*.png")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".jpg"))
        path.unlink()


@pytest.mark.parametrize("kind", [ImageDataModule, Renamed])
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: Path("set/cat").rename("set/kitten"), {}, "new classes: kitten; missing.*: cat"),
        (lambda: shutil.rmtree("set/cat"), {}, "missing classes: cat"),
        (sort_into_splits, {}, "a test split of their own that holds images which were trained on"),
        (convert_to_jpeg, {}, "only 0% of the training images"),
        (lambda: (sort_into_splits(), convert_to_jpeg()), {}, "only 0% of the training images"),
        (add_a_bright_tiff, {}, "white in 32-bit images .* 255, not 1"),
        (list, {"pixels": "centered"}, "pixels 'centered', not 'unit'"),
        (list, {"image_size": (8, 6)}, r"image_size \(8, 6\), not \(6, 8\)"),
        (list, {"image_size": 12, "channels": 1}, "channels 1, not 3"),
        (list, {"split_seed": 1}, "split_seed 1, not 0"),
        (list, {"held_out": 0.2}, "held_out 0.2, not 0.1"),
    ],
)
def test_a_difference_is_refused_by_name(kind, change, options, message):
    train(ImageDataModule(write_folder("set", CLASSES)), weights_only=True)
    change()
    with pytest.raises(ValueError, match=message):
        loss(kind("set", **options))


def test_some_other_photos_and_a_separate_test_set_are_accepted():
    train(ImageDataModule(write_folder("set/train", each=30).parent))
    for n in range(10):
        Path(f"set/train/cat/{n}.png").unlink()
        picture(5000 + n).save(f"set/train/dog/new {n}.png")
    assert loss(ImageDataModule("set")) > 0
    write_folder("other/train", first=1000)
    for root in ("set", "other"):
        write_folder(f"{root}/test", first=2000)
    other = ImageDataModule("other")
    assert loss(ImageDataModule("set")) == loss(other)
    with pytest.raises(ValueError, match="the validation split may hold converted copies"):
        other.val_dataloader()


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_columns_that_were_chosen_or_passed_over_are_named(kind):
    columns = {"label": ["a", "b"] * 10, "other": ["b", "a"] * 10, "Split": ["train", "test"] * 10}
    if kind == "csv":
        files = [path.relative_to("set") for path in write_folder("set").glob("*/*")]
        pd.DataFrame({"file_name": files, **columns}).to_csv("set/metadata.csv")
    else:
        write_parquet("set/a.parquet", [picture(n) for n in range(20)], **columns)
    with pytest.warns(UserWarning, match="The column 'Split' does not decide the splits"):
        assert loss(train(ImageDataModule("set"))) == loss(
            ImageDataModule("set", label_column="LABEL")
        )
        with pytest.raises(ValueError, match="label_column 'other', not 'label'"):
            loss(ImageDataModule("set", label_column="other"))


def test_resuming_and_shapeset_are_checked_too():
    train(ShapesetDataModule(pixels="centered"))
    with pytest.raises(ValueError, match="pixels 'unit', not 'centered'"):
        train(ShapesetDataModule(), resume="final.ckpt")


def test_a_split_that_the_source_has_lost_is_not_drawn_from_trained_images():
    write_folder("set/train")
    write_folder("set/test", first=1000)
    train(ImageDataModule("set"))
    shutil.rmtree("set/test")
    with pytest.raises(ValueError, match="no test split of their own"):
        loss(ImageDataModule("set"))


@pytest.mark.parametrize("kind", [ImageDataModule, Renamed])
def test_reordered_labels_get_their_stored_numbers(kind):
    images, animals = [picture(n) for n in range(30)], CLASSES * 10
    for folder, names in (("first", CLASSES), ("second", ["dog", "emu", "cat"])):
        write_parquet(f"{folder}/a.parquet", images, y=(names, list(map(names.index, animals))))
    first, second = train(ImageDataModule("first")), kind("second")
    assert second.class_names != first.class_names
    assert loss(second) == loss(first) and contents(second) == contents(first)
    assert pickle.loads(pickle.dumps(second)).class_names == first.class_names


def test_new_training_images_leave_the_stored_statistics_in_use():
    for split, first in (("train", 0), ("val", 1000), ("test", 2000)):
        write_folder(f"set/{split}", first=first)
    expected = loss(train(ImageDataModule("set", pixels="standardized")))
    Image.new("RGB", (8, 6), "white").save("set/train/cat/white.png")
    data = ImageDataModule("set", pixels="standardized", split_seed=5)  # Nothing is held out.
    fresh = data.probe_batch()[0]
    assert loss(data) == expected and not torch.equal(data.probe_batch()[0], fresh)


@pytest.mark.filterwarnings("ignore:Every image of these classes")
def test_a_tiny_folder_never_refills_its_test_split_with_a_trained_image():
    ((label, pixels),) = contents(train(ImageDataModule(write_folder("set", each=3))))[2]
    for n in range(3):
        if np.asarray(picture(100 * label + n)).transpose(2, 0, 1).tobytes() == pixels:
            Path("set", CLASSES[label], f"{n}.png").unlink()
    with pytest.raises(ValueError, match="too few images to fill a test split"):
        loss(ImageDataModule("set"))


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_keeps_the_splits_that_it_was_trained_with(version):
    path = FIXTURES / f"images_v{version}/final.ckpt"
    expected = json.loads(path.with_name("splits.json").read_text())
    root = write_folder("set", each=15)
    assert checksums(ImageDataModule.load_from_checkpoint(path, source=root)) == expected
    train(ImageDataModule(root), resume=path)
    for checkpoint in (path, "final.ckpt"):
        loss(data := ImageDataModule(root), checkpoint)
        assert checksums(data)[1:] == expected[1:]


def test_once_resumed_a_version_1_run_notices_images_that_would_move_its_splits():
    train(ImageDataModule(write_folder("set", each=15)), resume=FIXTURES / "images_v1/final.ckpt")
    picture(999).save("set/cat/new.png")
    with pytest.raises(ValueError, match="other images or labels"):
        loss(ImageDataModule("set"))
