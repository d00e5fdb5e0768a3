"""Taking turns, so that whatever else the machine does hits both sides alike."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger


def alternate(*works: Callable[[], Any], repeats: int = 9) -> np.ndarray:
    """Seconds ``[works, repeats]``, after one round to warm up."""
    return np.array([list(map(_seconds_of, works)) for _ in range(repeats + 1)])[1:].T


def _seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratio(above: np.ndarray, below: np.ndarray, digits: int = 2) -> str:
    """The median of the pairs' ratios, and their quartiles."""
    low, middle, high = np.percentile(above / below, [25, 50, 75])
    return f"{middle:.{digits}f}× ({low:.{digits}f} to {high:.{digits}f})"


class Fit(NamedTuple):
    model: LightningModule
    data: Any
    callbacks: Sequence[Callback] = ()


def fit_in_turns(
    fits: Sequence[Fit], steps: int, turn: int, **options: Any
) -> tuple[np.ndarray, list[int]]:
    """Run whole fits, of which only one works at a time.

    They share a thread. With one each, torch would keep a pool of workers for each, and an
    operation would take up to twice as long.

    Returns:
        Seconds ``[fits, turns]``, with set-up in the first turn and the end in the last, and the
        bytes that each has logged.
    """
    from greenlet import getcurrent, greenlet  # Tests use this file without that package.

    def run(fit: Fit, folder: Path) -> None:
        turns = _Turns(turn, getcurrent().parent.switch)
        trainer(str(folder), steps, turns, *fit.callbacks, **options).fit(fit.model, fit.data)

    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(index)) for index in range(len(fits))]
        runs = [greenlet(partial(run, *pair)) for pair in zip(fits, folders, strict=True)]
        rounds = []
        while not all(fit.dead for fit in runs):
            rounds.append([_seconds_of(fit.switch) for fit in runs])
        return np.array(rounds).T, list(map(size_of, folders))


def trainer(folder: str, steps: int, *callbacks: Callback, **options: Any) -> Trainer:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    return Trainer(
        max_steps=steps,
        callbacks=list(callbacks),
        logger=TensorBoardLogger(folder),
        accelerator="cpu",
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def size_of(folder: str | Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.is_file())


class _Turns(Callback):
    def __init__(self, steps: int, pause: Callable[[], Any]) -> None:
        self._steps, self._pause = steps, pause

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step and trainer.global_step % self._steps == 0:
            self._pause()
