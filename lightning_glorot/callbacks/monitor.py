"""Passes the hooks of Lightning's Trainer on to a monitor's core."""

import multiprocessing
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.spawn_results import SpawnResults
from lightning_glorot.callbacks.trainer_loop import TrainerLoop
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.monitor import Monitor
from lightning_glorot.monitoring.options import Options
from lightning_glorot.monitoring.results import Results


class MonitorCallback(Callback):
    """The base of the monitors. It suits the Trainers of both of Lightning's packages.

    Args:
        make_monitor: Takes the name, the loop, the options and the results.
    """

    loop_class = TrainerLoop

    def __init__(self, make_monitor: Callable[..., Monitor], options: Options) -> None:
        self._make_monitor, self._options = make_monitor, options
        self._own_results, self._spawn_results = Results(), SpawnResults()
        self._monitor: Any = None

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
        self._monitor = self._make_monitor(type(self).__name__, loop, self._options, self._results)
        self._enter(self._start)

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._enter(_begin_batch, batch, batch_idx)

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._enter(_observe, loss)

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._enter(lambda monitor: monitor.tracker.before_update(optimizer))

    @override
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._enter(lambda monitor: monitor.end_batch(monitor.loop.is_step_complete()))

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """A module that skips the rest of an epoch ends no batch."""
        self._enter(Monitor.end_batch, False)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter(lambda monitor: monitor.loop.update())
        self._end(None)
        is_spawned = multiprocessing.parent_process() is not None and trainer.strategy.launcher
        if trainer.is_global_zero and is_spawned and self._own_results.snapshot:
            self._spawn_results.send(self._own_results)

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # It may have had nothing to train.
            self._end(None)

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

    def _enter(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Call ``action(monitor, *arguments)`` behind the monitor's guard."""
        if self._monitor:
            self._monitor.enter(action, self._monitor, *arguments)

    def _start(self, monitor: Monitor) -> None:
        monitor.start()
        monitor.tracker.is_listening = False
        if monitor.run.batches.is_fixed and not monitor.run.batches.has_loss(monitor.loop):
            rank_zero_info(
                "lightning-glorot: This training_step does more than compute a loss, so "
                "probe_batch is not used. Pass loss_fn=lambda model, batch: ... to use it."
            )

    def _end(self, error: BaseException | None) -> None:
        try:
            if self._monitor:
                self._monitor.end(error)
        finally:
            self._monitor = None


def with_task(task: Callable[..., Any], **arguments: Any) -> Callable[..., Monitor]:
    """What makes a monitor that only measures, by this kind of task."""
    return partial(Monitor, make_task=partial(task, **arguments))


def first_options(*values: Any) -> Options:
    """The five that every monitor takes, in their order."""
    names = "every_n_steps", "layers", "probe_batch", "loss_fn", "strict"
    return Options(**dict(zip(names, values, strict=True)))


def _begin_batch(monitor: Any, batch: Any, batch_idx: int) -> None:
    monitor.loop.update(batch_idx)
    monitor.begin_batch(batch)


def _observe(monitor: Any, loss: Tensor) -> None:
    """Lightning has divided the loss for accumulation, and a GradScaler has scaled it."""
    monitor.observe(loss, None, monitor.loop.loss_divisor, True)
