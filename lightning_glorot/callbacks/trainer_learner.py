"""Runs the search for a learning rate inside a Trainer of its own, which is like the user's."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.tensors import leaf_copy, map_tensors
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.initialize import Initialize
from lightning_glorot.capture.isolation import silence_logs
from lightning_glorot.capture.loss import can_repeat_training_step, scalar_loss
from lightning_glorot.tuning.batches import position_kept
from lightning_glorot.tuning.learner import Learner
from lightning_glorot.tuning.result import LearningRateSearch
from lightning_glorot.tuning.schedule import Scheduler

Find = Callable[[Learner], LearningRateSearch]
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOGS = (*_PACKAGES, "lightning.fabric", "lightning_fabric")
_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_OFF = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class TrainerLearner(Learner):
    """The strategy makes each update, so precision, clipping and the module's hooks are real."""

    def __init__(self, trainer: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise InputError(
                f"Expected the model to have one optimizer, got {len(trainer.optimizers)}."
            )
        self._trainer, self.model = trainer, trainer.lightning_module
        self.optimizer, self.loader = trainer.optimizers[0], trainer.train_dataloader
        self.batches_in_a_step = trainer.accumulate_grad_batches
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        epoch = min(trainer.num_training_batches / self.batches_in_a_step, trainer.max_steps)
        self.schedulers = [
            Scheduler(c.scheduler, c.frequency * (math.ceil(epoch) if c.interval == "epoch" else 1))
            for c in trainer.lr_scheduler_configs
        ]
        self.loss_fn = lambda _, batch: self.loss(batch)

    @override
    def prepare(self, batch: Any) -> Any:
        return lightning_internals.as_training_batch(self._trainer, map_tensors(leaf_copy, batch))

    @override
    def loss(self, batch: Any) -> Tensor | None:
        with self._trainer.precision_plugin.train_step_context():
            return scalar_loss(self.model, batch, None)

    @override
    def update(self, batches: Sequence[Any]) -> Tensor | None:
        module: Any = self.model
        strategy, losses = self._trainer.strategy, list[Any]()

        def closure() -> Any:
            self.optimizer.zero_grad()
            own = []
            for index, batch in enumerate(map(self.prepare, batches)):
                module.on_train_batch_start(batch, index)
                if (loss := self.loss(batch)) is not None:
                    strategy.backward(loss / len(batches), self.optimizer)
                    own.append(loss.detach())
            losses.append(sum(own) / len(own) if own else None)
            return losses[-1]

        strategy.optimizer_step(self.optimizer, closure, module)
        return losses[0]


class _Finished(Exception):
    """Leaves the fit before its first step."""


class _Search(Callback):
    def __init__(self, find: Find) -> None:
        self._find = find
        self.outcome: LearningRateSearch | BaseException = InputError("The data gave no batch.")

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        try:
            silence_logs(pl_module)
            pl_module.on_train_batch_start(batch, batch_idx)  # It may set the weights from data.
            self.outcome = self._find(TrainerLearner(trainer))
        except BaseException as error:  # Lightning would end the process at a Ctrl-C.
            self.outcome = error
        raise _Finished


def find_in_trainer(
    model: Any, data: Any, given: Any, max_steps: int, find: Find
) -> LearningRateSearch:
    """The caller restores the model."""
    if not can_repeat_training_step(model):
        raise InputError(
            "This training_step steps the optimizers or reads the loader itself. To search for one "
            "of its networks, pass that network with optimizer= and loss_fn=."
        )
    search, is_module = _Search(find), hasattr(data, "train_dataloader")
    initializers = [
        copy.copy(c) for c in getattr(given, "callbacks", ()) if isinstance(c, Initialize)
    ]
    with _quiet(), _detached(data), position_kept(None if is_module else data) as loader:
        trainer = _trainer_like(given, model, max_steps, [*initializers, search])
        with suppress(_Finished):
            trainer.fit(model, loader, datamodule=data if is_module else None)
    if isinstance(search.outcome, BaseException):
        raise search.outcome
    return search.outcome


def _trainer_like(given: Any, model: Any, max_steps: int, callbacks: list[Any]) -> Any:
    """One device stands in for several ranks, by accumulating their batches."""
    packages = (import_module(name) for name in _PACKAGES)
    cls = next(p.Trainer for p in packages if isinstance(model, p.LightningModule))
    device = given.strategy.root_device if given else next(model.parameters()).device
    options = dict.fromkeys(_OFF, False) | {
        "accelerator": device.type,
        "devices": [device.index or 0] if device.type == "cuda" else 1,
        "callbacks": callbacks,
        "max_steps": max_steps,
        "limit_val_batches": 0,
    }
    if given is None:
        return cls(**options)
    if lightning_internals.is_instance_of(given.strategy, *_SHARDING):
        raise InputError("The search runs on one device, so it cannot use a strategy that shards.")
    limit, ranks = given.limit_train_batches, given.world_size
    return cls(
        **options,
        plugins=copy.deepcopy(given.precision_plugin),
        max_epochs=given.max_epochs,
        limit_train_batches=limit * ranks if isinstance(limit, int) else limit,
        accumulate_grad_batches=given.accumulate_grad_batches * ranks,
        gradient_clip_val=given.gradient_clip_val,
        gradient_clip_algorithm=given.gradient_clip_algorithm,
    )


@contextmanager
def _detached(data: Any) -> Iterator[None]:
    """A DataModule keeps what its ``setup`` has loaded, and not our Trainer."""
    trainer = getattr(data, "trainer", None)
    try:
        yield
    finally:
        if hasattr(data, "trainer"):
            data.trainer = trainer


@contextmanager
def _quiet() -> Iterator[None]:
    """What Lightning says about our Trainer would only confuse."""
    levels = {log: log.level for log in map(logging.getLogger, _LOGS)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning|pytorch_lightning")
            for log in levels:
                log.setLevel(logging.ERROR)
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
