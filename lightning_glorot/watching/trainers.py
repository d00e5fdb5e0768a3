"""Lends a monitor to each Trainer of Lightning or transformers that has none.

A trainer's own front end knows the planned length and the metrics. None is imported here unless the
program has imported its trainer.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.imports import after_import
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.loop import Loop
from lightning_glorot.watching.discovery import Discovery
from lightning_glorot.watching.run import Run

# It gets the trainer, the stack that ends the loan, and what makes the monitor for a loop.
Lender = Callable[[Any, ExitStack, Callable[[Loop], DiagnosingMonitor]], None]


def follow_trainers(discovery: Discovery) -> None:
    for module, method, lend in (
        ("lightning.pytorch.trainer.trainer", lightning_internals.STAGE, _lend_to_lightning),
        ("pytorch_lightning.trainer.trainer", lightning_internals.STAGE, _lend_to_lightning),
        ("transformers.trainer", "train", _lend_to_transformers),
    ):
        follow = discovery.attachments.guarded(partial(_follow, discovery, method, lend))
        after_import(module, follow)


def _follow(discovery: Discovery, method: str, lend: Lender, module: Any) -> None:
    loan, runs = ExitStack(), list[Run]()

    def make_monitor(loop: Loop) -> DiagnosingMonitor:
        runs.append(run := discovery.next_run())
        return run.lend(loop)

    def begin(args: Any, kwargs: Any) -> bool:
        if discovery.is_left_to_trainer:
            return False
        discovery.leave_to_trainer()
        lend(args[0], loan, make_monitor)
        return True

    def end(error: BaseException | None) -> None:
        loan.__exit__(type(error) if error else None, error, None)
        while runs:
            runs.pop().take_back()
        discovery.resume()

    discovery.attachments.patch(module.Trainer, method, begin, end)


def _lend_to_lightning(trainer: Any, loan: ExitStack, make_monitor: Any) -> None:
    from lightning_glorot.callbacks.lent import lent_callback

    if trainer.state.fn == "fit":
        package = next(c for c in type(trainer).__mro__[::-1] if c.__name__ == "Trainer").__module__
        base = sys.modules[package].Callback
        trainer.callbacks = [*trainer.callbacks, callback := lent_callback(base, make_monitor)]
        loan.callback(lambda: callback in trainer.callbacks and trainer.callbacks.remove(callback))
        loan.push(lambda kind, error, traceback: callback.end(error))


def _lend_to_transformers(trainer: Any, loan: ExitStack, make_monitor: Any) -> None:
    from lightning_glorot.integrations.transformers import LentCallback

    if not any(is_instance_of(x, "GlorotCallback") for x in trainer.callback_handler.callbacks):
        trainer.add_callback(callback := LentCallback(trainer, make_monitor))
        loan.callback(trainer.callback_handler.pop_callback, callback)
        loan.push(lambda kind, error, traceback: callback.end(error))
