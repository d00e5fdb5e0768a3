"""Runs the search for a learning rate inside a Trainer of its own, which is like the user's."""

import logging
import math
import signal
import warnings
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from typing_extensions import override

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.tensors import leaf_copy, map_tensors
from lightning_glorot.callbacks.both_lightnings import Callback
from lightning_glorot.callbacks.initialize import Initialize
from lightning_glorot.capture.isolation import silence_logs
from lightning_glorot.capture.loss import can_repeat_training_step, scalar_loss
from lightning_glorot.capture.private_copy import Muted
from lightning_glorot.tuning.batches import check_loader, has_several_loaders
from lightning_glorot.tuning.learner import Learner
from lightning_glorot.tuning.result import LearningRateSearch
from lightning_glorot.tuning.schedule import Scheduler

Find = Callable[[Learner], LearningRateSearch]
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOGS = (*_PACKAGES, "lightning.fabric", "lightning_fabric")
_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_OFF = (
    *("logger", "enable_autolog_hparams"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary"),
)


class CombinedBatches:
    """The batches of one loader or of several, as a Trainer would combine them."""

    def __init__(self, loaders: Any) -> None:
        is_combined = lightning_internals.is_instance_of(loaders, "CombinedLoader")
        self._combined = loaders if is_combined else CombinedLoader(loaders, "max_size_cycle")
        for loader in self._combined.flattened:
            check_loader(loader)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in lightning_internals.without_limits(self._combined))


class TrainerLearner(Learner):
    """The strategy makes each update, so precision, clipping and the module's hooks are real."""

    def __init__(self, trainer: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise InputError(
                f"Expected the model to have one optimizer, got {len(trainer.optimizers)}."
            )
        self._trainer, self.model = trainer, trainer.lightning_module
        self.optimizer = trainer.optimizers[0]
        self.loader = CombinedBatches(lightning_internals.combined_loader(trainer))
        self.batches_in_a_step = trainer.accumulate_grad_batches
        epoch = min(trainer.num_training_batches / self.batches_in_a_step, trainer.max_steps)
        self.schedulers = [
            Scheduler(c.scheduler, c.frequency * (math.ceil(epoch) if c.interval == "epoch" else 1))
            for c in trainer.lr_scheduler_configs
        ]

    def loss_fn(self, model: Any, batch: Any) -> Tensor | None:
        return self.loss(batch)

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

        @torch.enable_grad()  # Adafactor, for one, calls it under no_grad.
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
        self.outcome: LearningRateSearch | Exception = InputError("The data gave no batch.")

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        # Each trial copies the Trainer, and must not copy the search along with it.
        trainer.callbacks = [other for other in trainer.callbacks if other is not self]
        try:
            silence_logs(pl_module)
            pl_module.on_train_batch_start(batch, batch_idx)  # It may set the weights from data.
            self.outcome = self._find(TrainerLearner(trainer))
        except Exception as error:  # Lightning would take a StopIteration for the epoch's end.
            self.outcome = error
        raise _Finished


def find_in_trainer(
    find: Find, max_steps: int, model: Any, data: Any, given: Any
) -> LearningRateSearch:
    """It changes the model, the data and parts of the given Trainer, so pass it copies."""
    if not can_repeat_training_step(model):
        raise InputError(
            "This training_step steps the optimizers or reads the loader itself. To search for one "
            "of its networks, pass that network with optimizer= and loss_fn=."
        )
    search, is_module = _Search(find), hasattr(data, "train_dataloader")
    initializers = [c for c in getattr(given, "callbacks", ()) if isinstance(c, Initialize)]
    if isinstance(data, list | tuple) and not has_several_loaders(data):
        data = UserList(data)  # Lightning would take each batch of a list for a loader.
    with _quiet(), TemporaryDirectory() as folder, _interruptible():
        trainer = _trainer_like(given, model, max_steps, [*initializers, search])
        trainer.loggers = _muted_loggers(given, folder)
        device = trainer.strategy.root_device  # The model may not be there yet.
        others = [] if device.type == "cpu" else [device]
        with suppress(_Finished), torch.random.fork_rng(others, device_type=device.type):
            trainer.fit(model, **{"datamodule" if is_module else "train_dataloaders": data})
    if isinstance(search.outcome, Exception):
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
        plugins=given.precision_plugin,
        max_epochs=given.max_epochs,
        limit_train_batches=limit * ranks if isinstance(limit, int) else limit,
        accumulate_grad_batches=given.accumulate_grad_batches * ranks,
        gradient_clip_val=given.gradient_clip_val,
        gradient_clip_algorithm=given.gradient_clip_algorithm,
    )


def _muted_loggers(given: Any, folder: str) -> list[Any]:
    """A module may write to its logger, or to that logger's folder."""
    classes = [logger.__class__ for logger in given.loggers] if given else [TensorBoardLogger]
    folders = dict.fromkeys(("log_dir", "save_dir", "root_dir"), folder)
    return [Muted(cls, name="search", version=0, **folders) for cls in classes]


@contextmanager
def _interruptible() -> Iterator[None]:
    """At a Ctrl-C, Lightning ends the process and ignores any further Ctrl-C."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise error.__context__ from None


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
