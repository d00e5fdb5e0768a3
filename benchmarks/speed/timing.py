"""Taking turns, so that whatever else the machine does hits both sides alike."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger


def alternate(*works: Callable[[], Any], repeats: int = 9) -> np.ndarray:
    """Seconds ``[works, repeats]``, after one round to warm up."""
    seconds = np.zeros((len(works), repeats + 1))
    for repeat in range(repeats + 1):
        for index, work in enumerate(works):
            started = time.perf_counter()
            work()
            seconds[index, repeat] = time.perf_counter() - started
    return seconds[:, 1:]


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

    Returns:
        Seconds ``[fits, turns]``, with set-up in the first turn and the end in the last, and the
        bytes that each has logged.
    """
    batons = [threading.Semaphore(index == 0) for index in range(len(fits))]

    def run(index: int, fit: Fit) -> tuple[list[float], int]:
        clock = _Clock(batons[index], batons[(index + 1) % len(fits)], turn)
        with tempfile.TemporaryDirectory() as folder:
            clock.take()
            try:
                trainer(folder, steps, clock, *fit.callbacks, **options).fit(fit.model, fit.data)
            except BaseException:
                for baton in batons:  # Let the others finish, so that the error is seen.
                    baton.release(steps)
                raise
            clock.hand_on()
            return clock.seconds, size_of(folder)

    with ThreadPoolExecutor(len(fits)) as pool:
        seconds, sizes = zip(*pool.map(run, range(len(fits)), fits), strict=True)
    return np.array(seconds), list(sizes)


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


class _Clock(Callback):
    def __init__(self, own: threading.Semaphore, next: threading.Semaphore, turn: int) -> None:
        self.seconds: list[float] = []
        self._own, self._next, self._turn = own, next, turn

    def take(self) -> None:
        self._own.acquire()
        self._started = time.perf_counter()

    def hand_on(self) -> None:
        self.seconds.append(time.perf_counter() - self._started)
        self._next.release()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step and trainer.global_step % self._turn == 0:
            self.hand_on()
            self.take()
