"""Passes the hooks of Lightning's Trainer on to a monitor's core. It imports no Lightning."""

from collections.abc import Callable
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from lightning_glorot._utils import lightning_internals
from lightning_glorot.monitoring.monitor import Monitor


class TrainerHooks:
    """A subclass is also a Callback, and calls ``_begin`` when a fit starts."""

    _monitor: Any = None

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._enter(_begin_batch, batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._enter(_observe, loss)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._enter(lambda monitor: monitor.tracker.before_update(optimizer))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._enter(lambda monitor: monitor.end_batch(monitor.loop.is_step_complete()))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """A module that skips the rest of an epoch ends no batch."""
        self._enter(Monitor.end_batch, False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter(lambda monitor: monitor.loop.update())
        self.end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # It may have had nothing to train.
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        try:
            if self._monitor:
                self._monitor.end(error)
        finally:
            self._monitor = None

    def _begin(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._enter(_start)

    def _enter(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Call ``action(monitor, *arguments)`` behind the monitor's guard."""
        if self._monitor:
            self._monitor.enter(action, self._monitor, *arguments)


class DiagnosingHooks(TrainerHooks):
    """The further hooks of a monitor that diagnoses."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter(lambda monitor: monitor.loop.read_plan())
        self._enter(_follow_metrics, trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0:
            self._enter(lambda monitor: monitor.loop.update())
            self._enter(lambda monitor: monitor.validation.begin(not trainer.sanity_checking))

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._enter(lambda monitor: monitor.validation.end())


def _start(monitor: Monitor) -> None:
    monitor.start()
    monitor.tracker.is_listening = False
    if monitor.run.batches.is_fixed and not monitor.run.batches.has_loss(monitor.loop):
        rank_zero_info(
            "lightning-glorot: This training_step does more than compute a loss, so "
            "probe_batch is not used. Pass loss_fn=lambda model, batch: ... to use it."
        )


def _begin_batch(monitor: Any, batch: Any, batch_idx: int) -> None:
    monitor.loop.update(batch_idx)
    monitor.begin_batch(batch)


def _observe(monitor: Any, loss: Tensor) -> None:
    """Lightning has divided the loss for accumulation, and a GradScaler has scaled it."""
    monitor.observe(loss, None, monitor.loop.loss_divisor, True)


def _follow_metrics(monitor: Monitor, trainer: Any) -> None:
    connector, method = lightning_internals.metrics_route(trainer)

    def note(args: Any, kwargs: Any) -> None:
        if args[0] is connector:
            monitor.results.metrics.add(lightning_internals.logger_step(trainer), args[1])

    monitor.attachments.patch(type(connector), method, note)
