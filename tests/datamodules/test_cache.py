"""The cache of decoded images."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from PIL import Image

from lightning_glorot import ImageDataModule
from lightning_glorot.datamodules.files import cache, source
from tests.helpers import FIXTURES, free_port, python
from tests.image_files import contents, picture, write_folder, write_parquet


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    monkeypatch.setenv("GLOROT_CACHE_DIR", str(Path("cache").resolve()))
    write_folder("set")


def only_file():
    (path,) = Path("cache").glob("*.pt")
    return path


def test_it_is_reused_and_the_users_files_are_not_touched():
    def listing():
        return {path: path.stat().st_mtime_ns for path in Path("set").rglob("*")}

    before, first = listing(), contents(ImageDataModule("set"))
    written = only_file().stat().st_mtime_ns
    assert contents(ImageDataModule("set", seed=1)) == first
    assert only_file().stat().st_mtime_ns == written and listing() == before


def test_it_follows_content_and_options():
    first, path = contents(ImageDataModule("set")), Path("set/cat/0.png")
    stat = path.stat()
    picture(999).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size and contents(ImageDataModule("set")) != first
    assert only_file() and ImageDataModule("set", channels=1).input_size == 48


def listed_in_csv(spell):
    rows = [f"{spell(path)},{path.parent.name}" for path in Path("set").glob("*/*")]
    Path("index/metadata.csv").write_text("\n".join(["file_name,label", *rows]))


def listed_in_parquet(spell):
    paths = sorted(Path("set").glob("*/*"))
    images = [{"bytes": None, "path": spell(path)} for path in paths]
    write_parquet("index/train.parquet", images, label=[path.parent.name for path in paths])


def in_a_zip(path):
    with zipfile.ZipFile(path.with_suffix(".zip").name + path.parent.name, "w") as archive:
        archive.writestr(zipfile.ZipInfo("image.png"), path.read_bytes())
    return f"zip://image.png::{archive.filename}"


def on_another_file_system(path):
    fsspec.filesystem("memory").pipe(f"/{path}", path.read_bytes())
    return f"memory://{path}"


def listed_in_a_card():
    images = [picture(n) for n in range(20)]
    images[0] = Image.open("set/cat/0.png").copy()
    write_parquet("elsewhere/a.parquet", images, label=[0, 1] * 10)
    write_parquet("index/unlisted.parquet", images[1:], label=[0] * 19)
    card = "---\nconfigs:\n- {config_name: default, data_files: ../elsewhere/a.parquet}\n---"
    Path("index/README.md").write_text(card)


def linked():
    for name in ("cat", "dog"):
        Path("index", name).unlink(missing_ok=True)
        Path("index", name).symlink_to(Path("set", name).resolve())


@pytest.mark.parametrize(
    "make",
    [
        lambda: listed_in_csv(lambda path: f"../{path}"),
        lambda: listed_in_csv(Path.resolve),
        lambda: listed_in_parquet(str),
        lambda: listed_in_parquet(lambda path: path.resolve().as_uri()),
        lambda: listed_in_parquet(in_a_zip),
        lambda: listed_in_parquet(on_another_file_system),
        listed_in_a_card,
        linked,
    ],
)
def test_it_follows_images_outside_the_source(make):
    Path("index").mkdir()
    for seed in (998, 999):
        picture(seed).save("set/cat/0.png")
        make()  # The files in index/ come out the same.
        served = {pixels for rows in contents(ImageDataModule("index")) for _, pixels in rows}
        assert b"".join(band.tobytes() for band in picture(seed).split()) in served


def test_a_set_too_large_to_hash_follows_its_files_too(monkeypatch):
    monkeypatch.setattr(source, "_HASHED_BYTES", 0)
    test_it_follows_images_outside_the_source(lambda: listed_in_csv(Path.resolve))


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b.replace(picture(0).getchannel(0).tobytes(), bytes(48)),
    ],
)
def test_a_damaged_one_is_rebuilt(damage):
    expected, whole = contents(ImageDataModule("set")), only_file().read_bytes()
    assert damage(whole) != whole
    only_file().write_bytes(damage(whole))
    assert contents(ImageDataModule("set")) == expected and cache.read(only_file())


def test_processes_that_start_together_build_it_once():
    code = """
import time
from pathlib import Path
from lightning_glorot.datamodules.files import building, cache, locating
source = locating.open_source(Path("set").resolve(), None, None)
def build():
    print("built")
    time.sleep(3)
    return building.build(source, building.Options(None, None, False))
print(cache.cached("recipe", source, build)["splits"]["train"]["images"].sum().item())
"""
    with ThreadPoolExecutor(3) as pool:
        words = [
            word
            for done in pool.map(lambda _: python("-c", code), range(3))
            for word in done.stdout.split()
        ]
    assert words.count("built") == 1 and len(set(words)) == 2


def test_a_folder_that_cannot_be_written_only_warns():
    Path("cache").write_text("a file in the way")
    with pytest.warns(UserWarning, match="GLOROT_CACHE_DIR"):
        assert ImageDataModule("set").num_classes == 2


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_and_serves_when_the_hub_is_out_of_reach(version):
    shutil.copytree(FIXTURES / f"cache_v{version}", "cache")
    code = "import lightning_glorot as lg; print(lg.ImageDataModule('some/pets').class_names)"
    done = python("-c", code, HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert done.stdout.strip() == "('cat', 'dog')"
