"""The base of the monitors that a user gives to Lightning's Trainer."""

import multiprocessing
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.spawn_results import SpawnResults
from lightning_glorot.callbacks.trainer_hooks import TrainerHooks
from lightning_glorot.callbacks.trainer_loop import TrainerLoop
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.monitor import Monitor
from lightning_glorot.monitoring.options import Options
from lightning_glorot.monitoring.results import Results


class MonitorCallback(TrainerHooks, Callback):
    """It suits the Trainers of both of Lightning's packages.

    Args:
        make_monitor: Takes the name, the loop, the options and the results.
    """

    loop_class = TrainerLoop

    def __init__(self, make_monitor: Callable[..., Monitor], options: Options) -> None:
        self._make_monitor, self._options = make_monitor, options
        self._own_results, self._spawn_results = Results(), SpawnResults()

    @property
    def snapshot(self) -> Snapshot | None:
        """The latest measurement, the same on every rank; ``None`` before the first."""
        return self._results.snapshot

    @property
    def _results(self) -> Results:
        """After ``ddp_spawn``, they are in the file that rank 0 has left."""
        vars(self._own_results).update(self._spawn_results.receive())
        return self._own_results

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        def monitors() -> list[Monitor]:
            callbacks = (c for c in trainer.callbacks if isinstance(c, MonitorCallback))
            return [callback._monitor for callback in callbacks if callback._monitor]

        loop = self.loop_class(trainer, monitors)
        self._begin(self._make_monitor(type(self).__name__, loop, self._options, self._results))

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        is_spawned = multiprocessing.parent_process() is not None and trainer.strategy.launcher
        if trainer.is_global_zero and is_spawned and self._own_results.snapshot:
            self._spawn_results.send(self._own_results)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric calls this, and none of the hooks above."""
        warnings.warn(
            f"{type(self).__name__} measures nothing under Fabric, which has no training loop. Put "
            "your loop inside `with lightning_glorot.watch(model, optimizer) as monitor:` instead.",
            RuntimeWarning,
            stacklevel=2,
        )

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer of transformers calls this first."""
        raise InputError(
            f"{type(self).__name__} is for Lightning's Trainer. For the Trainer of transformers, "
            "use GlorotCallback from lightning_glorot.integrations.transformers."
        )


def with_task(task: Callable[..., Any], **arguments: Any) -> Callable[..., Monitor]:
    """What makes a monitor that only measures, by this kind of task."""
    return partial(Monitor, make_task=partial(task, **arguments))


def first_options(*values: Any) -> Options:
    """The five that every monitor takes, in their order."""
    names = "every_n_steps", "layers", "probe_batch", "loss_fn", "strict"
    return Options(**dict(zip(names, values, strict=True)))
