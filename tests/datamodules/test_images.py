"""Files as people really have them give the same tensors as clean ones."""

import http.server
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_glorot import CIFAR10DataModule, ImageDataModule, MNISTDataModule
from tests.callbacks.test_monitors import said  # noqa: F401
from tests.helpers import free_port, python, real_data
from tests.image_files import contents, picture, sizes, write_folder, write_parquet


def test_a_folder_of_classes_is_served_whole():
    root = write_folder("set", ["b10"], each=60)
    write_folder(root, ["b9"], each=20, first=500)
    data = ImageDataModule(root)
    splits = contents(data)
    assert (data.class_names, data.input_size, data.num_classes) == (("b9", "b10"), 144, 2)
    assert np.bincount([y for split in splits for y, _ in split]).tolist() == [20, 60]
    assert len({row for split in splits for row in split}) == 80
    assert (0, np.asarray(picture(500)).transpose(2, 0, 1).tobytes()) in sum(splits, [])  # noqa: RUF017


def test_names_and_litter_do_not_matter():
    clean = contents(ImageDataModule(write_folder("clean", ["café au lait", "test", "train"])))
    root = write_folder(
        "my test [set]", [unicodedata.normalize("NFD", "café au lait"), "test", "train"]
    )
    for n, path in enumerate(list(root.rglob("*.png"))):
        inner = path.parent / ("val" if n % 2 and path.parent.name != "train" else "")
        inner.mkdir(exist_ok=True)
        path.rename(inner / f"é test_{99 - n}.{['PNG', 'Png'][n % 2]}")
        for litter in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
            (path.parent / litter).write_bytes(b"litter")
    for folder in (".ipynb_checkpoints", "__MACOSX"):
        write_folder(root, [folder], each=1)
    data = ImageDataModule(root)
    assert contents(data) == clean and data.class_names == ("café au lait", "test", "train")


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), "png", {"exif": exif}


@pytest.mark.parametrize("colour", [True, False])
def test_modes_and_rotation_do_not_matter(colour):
    variants = [
        lambda image: (image.convert("RGB"), "bmp", {}),
        lambda image: (image.convert("RGBA"), "png", {}),
        lambda image: (image.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT), "png", {}),
        lambda image: (image.convert("RGB").convert("CMYK"), "tiff", {}),
        rotated,
    ]
    if not colour:
        variants += [
            lambda image: (Image.fromarray(np.asarray(image).astype(np.uint16) * 257), "png", {}),
            lambda image: (image.convert("LA"), "png", {}),
        ]
    root = write_folder("odd", colour=colour)
    for n, path in enumerate(sorted(root.rglob("*.png"))):
        with Image.open(path) as file:
            image, suffix, options = variants[n % len(variants)](file.copy())
        path.unlink()
        image.save(path.with_suffix(f".{suffix}"), **options)
    assert contents(ImageDataModule(root)) == contents(
        ImageDataModule(write_folder("clean", colour=colour))
    )


def test_grey_and_colour_of_many_sizes_come_to_one_shape():
    root = write_folder("set", ["colour"], size=(30, 20))
    write_folder(root, ["grey"], each=40, size=(9, 50), colour=False)
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(root / "grey" / "clear.png")
    assert ImageDataModule(root).probe_batch()[0].shape[1:] == (3, 50, 9)
    data = ImageDataModule(root, image_size=(4, 5), channels=1)
    assert (1, b"\xff" * 20) in sum(contents(data), [])  # noqa: RUF017


@pytest.mark.parametrize("name", ["val", "Valid", "validation"])
def test_split_folders_with_an_unlabelled_test_split(name):
    write_folder("set/Train", each=20)
    write_folder(f"set/{name}", ["dog"], each=3, first=1000)
    write_folder("set", ["test"], each=5)
    data = ImageDataModule("set")
    assert sizes(data) == [37, 3, 3] and data.probe_batch()[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({"label": (["cat", "dog"], [0] * 10 + [1] * 10), "name": ["x"] * 20}, ("cat", "dog")),
        ({"animal": ["cat"] * 10 + ["dog"] * 10}, ("cat", "dog")),
        ({"id": list(range(20)), "label": [7] * 10 + [40] * 10}, ("7", "40")),
    ],
)
def test_parquet_gives_what_a_folder_gives(labels, names):
    images = [picture(100 * c + n) for c in range(2) for n in range(10)]
    root = write_parquet("my [set]/Train-0.PARQUET", images, **labels)
    write_parquet(root / "test.parquet", images[:3])
    data = ImageDataModule(root)
    assert data.class_names == names
    assert contents(data) == contents(ImageDataModule(write_folder("folder")))
    assert contents(ImageDataModule(root / "Train-0.PARQUET")) == contents(data)


def test_a_placeholder_label_marks_a_test_split_as_unlabelled():
    write_folder("folders/train")
    write_folder("folders/test", ["unknown"], each=5)
    images = [picture(n) for n in range(20)]
    write_parquet("tables/train.parquet", images, label=[0, 1] * 10)
    write_parquet("tables/test.parquet", images[:5], label=[-1] * 5)
    for source, expected in (("folders", [15, 2, 3]), ("tables", [16, 2, 2])):
        data = ImageDataModule(source)
        assert (sizes(data), data.num_classes) == (expected, 2)


def test_a_test_split_of_minus_ones_is_unlabelled():
    images = [picture(n) for n in range(20)]
    write_parquet("set/train.parquet", images, label=(["a", "b"], [0, 1] * 10))
    write_parquet("set/test.parquet", images[:5], label=(["a", "b"], [-1] * 5))
    assert sizes(ImageDataModule("set")) == [16, 2, 2]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "testset"),
        ("archive/photos/train2017", "archive/photos/test2017"),
    ],
)
def test_split_folders_under_other_names_or_further_down(train, test):
    for root, folders in (("clean", ("train", "test")), ("odd", (train, test))):
        write_folder(f"{root}/{folders[0]}")
        write_folder(f"{root}/{folders[1]}", each=3, first=1000)
    assert contents(ImageDataModule("odd")) == contents(ImageDataModule("clean"))


def test_a_source_one_level_too_high_and_classes_that_sound_like_splits():
    names = ("bus", "freight_train", "test_tube")
    assert ImageDataModule(write_folder("set/photos", names).parent).class_names == names


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["a/cat", "a/dog", "b/cat", "b/dog"], "Taking a, b for classes"),
        (["cat"], "only one class"),
    ],
)
def test_a_doubtful_layout_gets_a_warning(folders, message):
    with pytest.warns(UserWarning, match=message):
        ImageDataModule(write_folder("set", folders)).setup()


def test_images_are_known_by_their_content_and_what_was_found_is_reported(said):  # noqa: F811
    expected = contents(ImageDataModule(root := write_folder("set")))
    for n, path in enumerate(list(root.rglob("*.png"))):
        path.rename(path.with_name(f"download ({n}){['', '.jpg_large', '.php'][n % 3]}"))
    (root / "cat" / "boxes.xml").write_text("<boxes/>")
    said.clear()
    assert contents(ImageDataModule(root)) == expected
    assert set(said.messages) == {
        "lightning-glorot: In set, found 2 classes: cat (7), dog (8). Images: 15 train, "
        "2 validation (held out from train), 3 test (held out from train). "
        "Skipped 1 other files: boxes.xml."
    }
    (root / "cat" / "scan.dcm").write_bytes(bytes(200))
    with pytest.warns(UserWarning, match="Left out 1 files.*scan.dcm"):
        ImageDataModule(root).setup()


@pytest.mark.parametrize(
    ("dtype", "white"), [("int32", 255), ("int32", 65535), ("float32", 1), ("float32", 255)]
)
def test_32_bit_tiffs_share_one_range_so_a_dark_one_stays_dark(dtype, white):
    root = write_folder("clean", colour=False)
    Image.new("L", (8, 6), 0).save(root / "cat" / "0.png")
    Image.new("L", (8, 6), 1).save(root / "cat" / "1.png")
    for path in root.rglob("*.png"):
        (copy := Path("deep", *path.parts[1:]).with_suffix(".tif")).parent.mkdir(
            parents=True, exist_ok=True
        )
        with Image.open(path) as image:
            Image.fromarray((np.asarray(image) * (white / 255)).astype(dtype)).save(copy)
    assert contents(ImageDataModule("deep")) == contents(ImageDataModule("clean"))
    Image.fromarray(np.full((6, 8), -5, dtype)).save(copy)
    with pytest.raises(ValueError, match=r"32-bit image .* from -5"):
        ImageDataModule("deep").setup()


def test_labels_in_metadata_csv_stay_text():
    names = ["007", "None", "NA", ""]
    for split, each in (("train", 40), ("test", 4)):
        rows = [f"{n}.png, {names[n % 4]}" for n in range(each)]
        write_folder("set", [split], each)
        Path(f"set/{split}/metadata.csv").write_text("\n".join(["file_name,label", "", *rows]))
    data = ImageDataModule("set")
    with pytest.warns(UserWarning, match="Taking NA in metadata.csv|11 images with no label"):
        assert data.class_names == ("007", "NA", "None") and sizes(data) == [29, 1, 3]


def test_a_data_set_with_several_configs_needs_a_name():
    for name in ("small", "large"):
        write_parquet(
            f"set/{name}/a.parquet", [picture(n) for n in range(20)], label=[name, "b"] * 10
        )
    configs = [f"- {{config_name: {n}, data_files: {n}/a.parquet}}" for n in ("small", "large")]
    Path("set/README.md").write_text("\n".join(["---", "configs:", *configs, "---"]))
    with pytest.raises(ValueError, match=r"Set config_name to one of: .*small"):
        ImageDataModule("set").setup()
    assert ImageDataModule("set", config_name="large").class_names == ("b", "large")


def test_offline_a_set_in_the_cache_of_datasets_opens_and_another_is_explained(tmp_path):
    write_parquet("digits/train.parquet", [picture(n) for n in range(20)], label=[0, 1] * 10)
    code = f"""
import os, datasets, lightning_glorot as lg
datasets.load_dataset("digits")
os.rename("{tmp_path}/digits", "{tmp_path}/someone___digits")  # As if it came from the Hub.
print(lg.ImageDataModule("someone/digits").num_classes)
lg.ImageDataModule("someone/else").setup()
"""
    done = python("-c", code, check=False, HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path))
    assert done.stdout == "2\n" and "Offline mode is on" in done.stderr.splitlines()[-1]


def test_other_forms_that_datasets_loads():
    import datasets

    expected = contents(ImageDataModule(root := write_folder("set")))
    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in sorted(root.rglob("*.png"))]
    (root / "metadata.csv").write_text(
        "\r\n".join(["file_name,label", *rows]), encoding="utf-8-sig"
    )
    assert contents(ImageDataModule(root)) == expected
    images = [picture(100 * c + n) for c in range(2) for n in range(10)]
    datasets.Dataset.from_dict({"image": images, "label": [0] * 10 + [1] * 10}).save_to_disk(
        "saved"
    )
    assert contents(ImageDataModule("saved")) == expected


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b"not an image", lambda b: b[:100]])
def test_an_unreadable_image_is_named_or_skipped_and_counted(damage):
    path = write_folder("set") / "dog" / "3.png"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"dog.3\.png.*skip_unreadable"):
        ImageDataModule("set").setup()
    for _ in ("built", "cached"):
        data = ImageDataModule("set", skip_unreadable=True)
        with pytest.warns(UserWarning, match="Skipped 1 unreadable"):
            assert data.unreadable == (str(path.resolve()),) and sum(sizes(data)) == 19


def two_labels():
    labels = (["a", "b"], [0, 1] * 10)
    return write_parquet(
        "set/train.parquet", [picture(n) for n in range(20)], fine=labels, coarse=labels
    )


def empty_class():
    (write_folder("set") / "emu").mkdir()
    return "set"


def huge_image():
    Image.new("1", (14_000, 14_000)).save(write_folder("set") / "dog" / "huge.png")
    return "set"


def not_parquet():
    Path("train.parquet").write_text("text")
    return "train.parquet"


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (two_labels, {}, "Each of fine, coarse could be the label column"),
        (two_labels, {"label_column": "y"}, "no column 'y'"),
        (empty_class, {}, "no training image: emu"),
        (huge_image, {"skip_unreadable": True}, "huge.png has more than 170,000,000 pixels"),
        (lambda: write_folder("set", each=300), {"image_size": 8000}, "600 images.*32 GiB"),
        (lambda: write_folder("set", each=1), {}, "too few images"),
        (lambda: write_folder("set") / "cat", {}, "no training images in class folders"),
        (lambda: write_folder("set", ["train/cat", "extra"]), {}, "beside other folders"),
        (lambda: write_folder("set", ["train/a", "val/a", "valid/a"]), {}, "the same split"),
        (lambda: write_folder("set", ["train", "test"]), {}, "no class folders in them"),
        (lambda: "./no/such/folder", {}, "does not exist"),
        (not_parquet, {}, "Could not read"),
    ],
)
def test_bad_sources_get_a_message_with_the_cause(make, options, message):
    with pytest.raises(ValueError, match=message):
        ImageDataModule(make(), **options).setup()


def test_naming_the_label_column_settles_it():
    assert ImageDataModule(two_labels(), label_column="coarse").class_names == ("a", "b")


def test_the_hubs_refusals_are_explained():
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            gated = "gated" in self.path
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
            self.end_headers()

    code = """
import sys, lightning_glorot as lg
for source in sys.argv[1:]:
    try: lg.MNISTDataModule(source).setup()
    except ValueError as error: print(error)
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = python(
            "-c", code, "a/gated", "a/typo", HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}"
        )
        server.shutdown()
    gated, missing = done.stdout.splitlines()
    assert "Accept its terms" in gated and "neither a local path nor" in missing


def test_no_network_is_one_message_on_the_command_line():
    arguments = ["-m", "lightning_glorot", "fit", "--data", "MNISTDataModule"]
    done = python(
        *arguments, check=False, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}", GLOROT_DATA_DIR=""
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Could not fetch ylecun/mnist" in done.stderr and "source=" in done.stderr


def test_mnist_is_found_in_the_data_folder(monkeypatch):
    for split, size in (("train", 60), ("test", 7)):
        images = [picture(size + n, (28, 28), colour=False) for n in range(size)]
        write_parquet(f"data/mnist/{split}.parquet", images, label=[n % 10 for n in range(size)])
    monkeypatch.setenv("GLOROT_DATA_DIR", "data")
    data = MNISTDataModule()
    images, labels = next(iter(data.test_dataloader()))
    assert sizes(data) == [50, 10, 7] and labels.tolist() == list(range(7))
    assert torch.equal(
        images[0, 0], torch.tensor(np.asarray(picture(7, (28, 28), colour=False))) / 255
    )


@pytest.mark.parametrize(
    ("kind", "folder", "train", "means"),
    [
        (MNISTDataModule, "mnist", 50_000, [0.13066]),
        (CIFAR10DataModule, "cifar10", 40_000, [0.49140, 0.48216, 0.44653]),
    ],
)
def test_the_real_files(kind, folder, train, means):
    data = kind(real_data(folder), batch_size=1000)
    assert sizes(data) == [train, 10_000, 10_000] and data.num_classes == 10
    loaders = data.train_dataloader(), data.val_dataloader()
    total = sum(x.double().mean((2, 3)).sum(0) for loader in loaders for x, _ in loader)
    assert (total / (train + 10_000)).tolist() == pytest.approx(means, abs=1e-5)


def test_a_probe_batch_of_large_images_holds_a_million_values():
    data = ImageDataModule(write_folder("set", each=50), image_size=224)
    assert data.probe_batch()[0].shape == (6, 3, 224, 224)
