"""Score ``compare`` on broken programs and their twins, on other seeds, and on harmless changes."""

import argparse
import contextlib
import io
import linecache
import logging
import multiprocessing
import re
import tempfile
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.comparison.harmless import CHANGES, Plain
from benchmarks.comparison.truth import Truth, first_difference, first_new_lines
from benchmarks.programs.catalog import PROGRAMS
from lightning_glorot import compare, watch
from lightning_glorot._utils.text import table


class Score(NamedTuple):
    """Each judgement is ``None`` where it does not apply."""

    name: str
    truth: str
    found: str
    has_stage: bool | None = None
    has_step: bool | None = None
    has_line: bool | None = None
    blames_only_the_seed: bool | None = None
    is_same: bool | None = None


@contextlib.contextmanager
def _quiet_folder() -> Iterator[str]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.redirect_stderr(text),
    ):
        yield folder


def broken_pair(name: str) -> Score:
    kind, truths = PROGRAMS[name], [Truth(), Truth()]
    with _quiet_folder() as folder:
        for broken, truth in enumerate(truths):
            kind(bool(broken)).fit(truth)
        for label, broken, seed in (("twin", False, 0), ("broken", True, 0), ("seed", False, 1)):
            with watch(log_dir=f"{folder}/{label}", strict=True):
                kind(broken, seed).fit()
        result, seeded = (
            compare(f"{folder}/twin", f"{folder}/{other}") for other in ("broken", "seed")
        )
    step, stage = first_difference(*truths) or (None, None)
    path, _, number = (result.source or ":0").rpartition(":")
    is_faulty = re.search(r"self\.(either|broken)", linecache.getline(path, int(number)))
    has_line = bool(is_faulty) or result.source in first_new_lines(*truths)
    return Score(
        *(name, f"{stage} at {step}", f"{result.stage} at {result.step}"),
        *(result.stage == stage, result.step == step),
        has_line if stage in ("forward", "loss") else None,
        not (seeded.details or seeded.settings.keys() - {"seed"}) and "seeds" in seeded.headline,
    )


def harmless_pair(name: str) -> Score:
    with _quiet_folder() as folder:
        (CHANGES[name].base or Plain)().train(f"{folder}/before")
        CHANGES[name]().train(f"{folder}/after")
        result = compare(f"{folder}/before", f"{folder}/after")
    return Score(name, "none", f"{result.stage} at {result.step}", is_same=result.same)


def _score(name: str) -> Score:
    return (harmless_pair if name in CHANGES else broken_pair)(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only these programs and changes.")
    names = parser.parse_args().names or [*CHANGES, *(n for n, p in PROGRAMS.items() if p.causes)]
    with multiprocessing.Pool() as pool:
        scores = pool.map(_score, names, chunksize=1)
    judgements = Score._fields[3:]
    misses = [[*s[:3], " ".join(j for j in judgements if getattr(s, j) is False)] for s in scores]
    print(table(["program", "truth", "found", "misses"], misses))
    for judgement in judgements:
        known = [value for score in scores if (value := getattr(score, judgement)) is not None]
        print(f"{judgement.replace('_', ' ')}: {sum(known)} of {len(known)}")
