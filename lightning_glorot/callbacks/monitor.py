"""Passes the hooks of Lightning's Trainer on to a monitor's core."""

import multiprocessing
import warnings
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.ranks import combine
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.spawn_results import SpawnResults
from lightning_glorot.callbacks.trainer_loop import TrainerLoop
from lightning_glorot.measure.record.recorder import BatchPosition
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.monitor import Monitor

# Under manual optimization, how many batches a measurement waits for an optimizer to step.
_PATIENCE = 64


class MonitorCallback(Callback):
    """The base of the monitors. It suits the Trainers of both of Lightning's packages."""

    loop_class = TrainerLoop

    def __init__(self, core: Monitor) -> None:
        self._core, self._spawn_results = core, SpawnResults()

    @property
    def snapshot(self) -> Snapshot | None:
        """The latest measurement, the same on every rank; ``None`` before the first."""
        return self._updated_core().snapshot

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        def monitors() -> list[Monitor]:
            return [c._core for c in trainer.callbacks if isinstance(c, MonitorCallback)]

        self._core.start(loop := self.loop_class(trainer, monitors))
        if self._core.batches.is_fixed and not self._core.batches.has_loss(loop):
            rank_zero_info(
                "lightning-glorot: This training_step does more than compute a loss, so "
                "probe_batch is not used. Pass loss_fn=lambda model, batch: ... to use it."
            )

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._core.run.loop.position = BatchPosition(trainer.current_epoch, batch_idx)
        if self._core.is_due():
            self._updates_before = trainer.global_step
        self._core.on_batch_start(batch)

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._core.on_loss(loss)

    @override
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._core.after_backward()
        if pl_module.automatic_optimization:
            self._core.detach_hooks()

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._core.on_update(optimizer)
        self._core.before_update(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        core = self._core
        if core.is_measuring:
            core.detach_hooks()
            has_stepped = trainer.global_step > self._updates_before
            if not pl_module.automatic_optimization:  # Ranks may step at different times.
                has_waited = core.run.loop.step >= core.measured_step + _PATIENCE
                has_stepped = combine(has_stepped, any) or has_waited
            if has_stepped:
                core.after_update()
        core.on_batch_end()

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._core.detach_hooks()  # A module that skips the rest of an epoch ends no batch.

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        core = self._core
        core.finish()
        is_spawned = multiprocessing.parent_process() is not None and trainer.strategy.launcher
        if trainer.is_global_zero and is_spawned and core.snapshot:
            core.guard_output("its parent", lambda: self._spawn_results.send(core.results()))
        core.close()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._core.close()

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

    def _updated_core(self) -> Any:
        """After ``ddp_spawn``, the results are in the file that rank 0 has left."""
        if results := self._spawn_results.receive():
            self._core.load_results(results)
        return self._core
