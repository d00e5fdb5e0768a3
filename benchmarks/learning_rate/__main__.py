"""Score three ways to choose a learning rate against a grid of whole runs."""

import argparse
import contextlib
import io
import logging
import math
import multiprocessing
import tempfile
import warnings
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.tuner import Tuner

from benchmarks.learning_rate.grid import Grid
from benchmarks.learning_rate.tasks import HELD_OUT, TASKS, TUNING, Task
from lightning_glorot import find_learning_rate
from lightning_glorot._utils.text import table
from lightning_glorot.tuning.search import rounded

SEEDS = range(5)


def ours(task: Task, steps: int, seed: int) -> float:
    return find_learning_rate(
        task.model(seed),
        task.batches(seed),
        max_steps=steps,
        optimizer=task.optimizer,
        scheduler=task.schedule and partial(task.schedule, steps=steps),
        loss_fn=task.loss_fn,
    ).lr


class _ForTheTuner(LightningModule):
    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task, self.net, self.lr = task, task.model(seed), 1e-3

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.task.loss_fn(self.net, batch)

    def configure_optimizers(self) -> Any:
        return self.task.optimizer([p for p in self.parameters() if p.requires_grad], self.lr)


def lr_find(task: Task, steps: int, seed: int) -> float:
    """With its defaults, and rounded to the grid."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(logger=False, enable_checkpointing=False, default_root_dir=folder)
        found = Tuner(trainer).lr_find(_ForTheTuner(task, seed), task.batches(seed))
    return rounded(found.suggestion() or 1e-3)


METHODS = {"ours": ours, "lr_find": lr_find, "0.001": lambda task, steps, seed: 1e-3}


class Score(NamedTuple):
    rates: list[float]
    regrets: list[float]

    def __str__(self) -> str:
        rates = f"{min(self.rates):g} to {max(self.rates):g}"
        return f"{rates}: {median(self.regrets):.0%}, {max(self.regrets):.0%}"


def examine(name: str, steps: int, methods: list[str]) -> tuple[float, dict[str, Score]]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        rates = {m: [METHODS[m](TASKS[name], steps, seed) for seed in SEEDS] for m in methods}
    grid = Grid(name, steps)
    losses = {method: list(map(grid.loss, found)) for method, found in rates.items()}
    best = grid.best(min(grid.losses, key=grid.losses.__getitem__))
    regrets = {m: [loss / grid.loss(best) - 1 for loss in losses[m]] for m in methods}
    return best, {method: Score(rates[method], regrets[method]) for method in methods}


def summary(method: str, scores: list[Score]) -> str:
    regrets = [regret for score in scores for regret in score.regrets]
    spread = max(max(score.rates) / min(score.rates) for score in scores)
    return (
        f"{method}: median regret {median(regrets):.1%}, worst {max(regrets):.1%}, "
        f"{sum(r > 0.25 for r in regrets)} of {len(regrets)} over 25%, "
        f"{sum(map(math.isinf, regrets))} diverged, widest spread {spread:.3g}-fold"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    names = list(HELD_OUT if args.held_out else TUNING)[::-1]
    with multiprocessing.Pool() as pool:
        found = pool.map(partial(examine, steps=args.steps, methods=args.methods), names, 1)
    rows = [
        [n, f"{best:g}", *map(str, s.values())] for n, (best, s) in zip(names, found, strict=True)
    ]
    print("Each cell has the suggestions over five seeds, and their median and worst regret.")
    print(table(["task", "best", *args.methods], rows))
    for method in args.methods:
        print(summary(method, [scores[method] for _, scores in found]))
