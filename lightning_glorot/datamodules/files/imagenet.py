"""The paper's ten classes, drawn from any release of ImageNet."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm.auto import tqdm
from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot.datamodules.files.cache import cache_dir
from lightning_glorot.datamodules.files.source import Row, Source

_WORDNET_ID = re.compile(r"(?<![a-z\d])n\d{8}(?!\d)")


class SmallImageNetSource(Source):
    """A uniform sample of at most ``per_class`` training images under each WordNet root."""

    def __init__(self, imagenet: Source, per_class: int) -> None:
        self._imagenet, self._per_class, self.skipped = imagenet, per_class, imagenet.skipped
        table = json.loads(files(__package__).joinpath("imagenet_ids.json").read_text())
        self._groups = list(table["groups"])
        self._group_of = {i: name for name, ids in table["groups"].items() for i in ids.split()}
        self._ids_in_1k = table["imagenet_1k"].split()

    @override
    def fingerprint(self) -> str:
        return f"{self._imagenet.fingerprint()} {self._group_of}"

    @override
    def sizes(self) -> dict[str, int | None]:
        return {"train": None}

    @override
    def declared_classes(self) -> Sequence[str]:
        return self._groups

    @override
    def rows(self, split: str) -> Iterator[Row]:
        """Reservoir sampling, since a source may be sorted. Candidates wait on disk, undecoded."""
        choice, seen = random.Random(0), Counter[str]()
        kept: dict[tuple[str, int], Row] = {}
        parent = cache_dir() if cache_dir().is_dir() else None
        with TemporaryDirectory(dir=parent) as spool:
            for group, row in self._grouped():
                slot = seen[group]
                slot = slot if slot < self._per_class else choice.randrange(slot + 1)
                seen[group] += 1
                if slot < self._per_class:
                    if isinstance(row.data, bytes):
                        path = Path(spool, f"{group}-{slot}")
                        path.write_bytes(row.data)
                        row = row._replace(data=path)
                    kept[group, slot] = row._replace(label=group)
            for row in kept.values():
                spooled = isinstance(row.data, Path) and row.data.parent == Path(spool)
                yield row._replace(data=row.data.read_bytes()) if spooled else row  # type: ignore[union-attr]

    def _grouped(self) -> Iterator[tuple[str, Row]]:
        classes = self._imagenet.declared_classes()
        # The Hub's ImageNet-1k names its classes in words, in the order of their ids.
        in_order = dict(zip(classes, self._ids_in_1k, strict=True)) if len(classes) == 1000 else {}
        total = self._imagenet.sizes()["train"]
        for row in tqdm(self._imagenet.rows("train"), "Reading ImageNet", total, unit="image"):
            written = _WORDNET_ID.findall(f"{row.name} {row.label}")
            wordnet_id = written[-1] if written else in_order.get(row.label or "")
            if wordnet_id is None:
                raise InputError(
                    f"Found no WordNet id, such as n01440764, for {row.name} of the class "
                    f"{row.label!r}. Expected it in the class or file name, or the 1k's labels."
                )
            if group := self._group_of.get(wordnet_id):
                yield group, row
        self.linked, self.is_cacheable = self._imagenet.linked, self._imagenet.is_cacheable
