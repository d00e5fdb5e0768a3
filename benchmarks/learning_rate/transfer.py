"""Carry the best learning rate of a small network to a large one, by each of several rules."""

import contextlib
import io
import multiprocessing

import torch

from benchmarks.learning_rate.__main__ import ours
from benchmarks.learning_rate.grid import Grid
from benchmarks.learning_rate.tasks import GROWTH, TASKS
from lightning_glorot import sharpness
from lightning_glorot._utils.text import table
from lightning_glorot.tuning.search import rounded

STEPS = 1000
RULES = ["unchanged", "1 / size", "1 / √size", "sharpness ratio", "find_learning_rate"]


def sharpness_of(name: str) -> float:
    task = TASKS[name]
    return sharpness(task.model(0), tuple(part[:256] for part in task.examples()), task.loss_fn)


def examine(family: str) -> list[str]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    (small, large), sizes = (f"{family} {size}" for size in GROWTH[family]), GROWTH[family]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        searched = [ours(TASKS[name], STEPS, 0) for name in (small, large)]
    tuned, grid, factor = (
        Grid(small, STEPS).best(searched[0]),
        Grid(large, STEPS),
        sizes[1] / sizes[0],
    )
    by_sharpness = tuned * sharpness_of(small) / sharpness_of(large)
    rates = [tuned, *map(rounded, (tuned / factor, tuned / factor**0.5, by_sharpness)), searched[1]]
    losses, best = list(map(grid.loss, rates)), grid.best(searched[1])
    cells = [
        f"{lr:g}: {loss / grid.loss(best) - 1:.0%}" for lr, loss in zip(rates, losses, strict=True)
    ]
    return [f"{family} {sizes[0]} to {sizes[1]}", f"{best:g}", *cells]


if __name__ == "__main__":
    with multiprocessing.Pool() as pool:
        print(table(["network", "best", *RULES], pool.map(examine, GROWTH, 1)))
