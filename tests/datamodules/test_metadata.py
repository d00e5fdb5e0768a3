"""A metadata.csv as people save it, and labels as people type them."""

from pathlib import Path

import pytest

from lightning_glorot import ImageDataModule
from tests.image_files import contents, picture, write_folder, write_parquet

NAMES = ("elm", "oak, red")


def read(header="file_name,label", row='{file},"{label}"', names=NAMES, **options):
    write_folder("set", ["a", "b"])
    rows = [
        row.format(file=f"{folder}/{n}.png", label=name)
        for folder, name in zip("ab", names, strict=True)
        for n in range(10)
    ]
    Path("set/metadata.csv").write_text("\n".join([header, *rows]))
    data = ImageDataModule("set", **options)
    return data.class_names, contents(data)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file_name;label", "{file};{label}"),
        ("sep=;\nlabel;file_name", "{label};{file}"),
        ('"file_name"\t"label"', "{file}\t{label}"),
        ("file_name | label", "{file} | {label}"),
        ("Trees, by file name,\n,\n\nfile_name,label,,", '{file},"{label}",,\n , ,,'),
        ("My trees, 2024;\nFile Name;LABEL", "{file};{label}"),
        (" FILE_NAME, Species", '{file}, " {label} "'),
        (",file_name,species", '0,{file},"{label}"'),
        ("file_name,label", '{file},"{label}"\nfile_name,label'),
    ],
)
def test_it_gives_what_class_folders_give(header, row):
    assert read(header, row) == (NAMES, contents(ImageDataModule(write_folder("clean", NAMES))))


def test_a_column_is_named_in_any_letter_case():
    assert read("file_name;Species;Site", "{file};{label};x", label_column="species")[0] == NAMES


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("", "{file};{label}", "a header like file_name,label"),
        ("file_name,label", "{file},{label}", "more cells than the header"),
        ("file_name,label", '{file},"{label}', "unclosed quote"),
        ("file_name;label\n;(species)", "{file};{label}", "names no file"),
    ],
)
def test_an_ambiguous_one_is_refused(header, row, message):
    with pytest.raises(ValueError, match=message):
        read(header, row)


@pytest.mark.parametrize(
    "names", [("Oak", "oak"), ("red  oak", "red oak"), ("red oak", "red\xa0oak")]
)
def test_similar_labels_are_refused_in_every_kind_of_source(names):
    write_folder("folders/train", names[:1])
    write_folder("folders/train", ["elm"])
    write_folder("folders/test", names[1:])
    write_parquet("table/train.parquet", [picture(n) for n in range(20)], label=list(names) * 10)
    for load in (
        lambda: read(names=names),
        ImageDataModule("folders").setup,
        ImageDataModule("table").setup,
    ):
        with pytest.raises(ValueError, match="differ only in letter case or spaces: '"):
            load()
    assert set(read(names=names, allow_similar_labels=True)[0]) == set(names)
