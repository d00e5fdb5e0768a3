"""Every use of a private Lightning name, so that an upgrade breaks one file.

Nothing here imports Lightning: the core must work without it.
"""

import copy
import math
import time
from types import ModuleType
from typing import Any

# Each stage of a Trainer runs in this method, in the process that does the work.
STAGE = "_run"
# Lightning and Fabric start their other ranks with the commands that these functions return.
RANK_COMMANDS = "_basic_subprocess_cmd", "_hydra_subprocess_cmd"


def attached_trainer(module: Any) -> Any:
    """The module's Trainer, or ``None``. ``module.trainer`` raises when there is none."""
    return module._trainer


def logger_step(trainer: Any) -> int:
    """The x axis of Lightning's logs. Unlike global_step, two optimizers do not double it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def metrics_route(trainer: Any) -> tuple[Any, str]:
    """The object and its method through which all logged metrics go, with or without a logger."""
    return trainer._logger_connector, "log_metrics"


def logs_this_step(trainer: Any) -> bool:
    """Whether ``log_every_n_steps`` falls on the step that is running."""
    interval = trainer.log_every_n_steps
    return bool(interval) and (logger_step(trainer) + 1) % interval == 0


def is_accumulating(trainer: Any) -> bool:
    """Whether more batches follow before this step's update."""
    return trainer.fit_loop._should_accumulate()


def batches_consumed(trainer: Any) -> int:
    """How many batches have been trained on. Prefetched ones do not count."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed


def steps_until_trainer_acts(trainer: Any) -> float:
    """After how many more steps it logs, validates, or ends the epoch or the run. 0 means now.

    For ``on_train_batch_end``, in a run without gradient accumulation.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress
    batches = progress.current if trainer.check_val_every_n_epoch else progress.total
    periods = [
        (logger_step(trainer) + 1, trainer.log_every_n_steps),
        (batches.ready, trainer.val_check_batch),
    ]
    return min(
        *(-count % period if period else math.inf for count, period in periods),
        trainer.num_training_batches - progress.current.ready,
        trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf,
        0 if trainer.should_stop or progress.is_last_batch else math.inf,
    )


def steps_between_saves(saver: Any) -> int:
    """A ModelCheckpoint's ``every_n_train_steps``, or 0."""
    return saver._every_n_train_steps


def seconds_until_save(saver: Any) -> float | None:
    """Under a ModelCheckpoint's ``train_time_interval``."""
    if saver._train_time_interval is None:
        return None
    return saver._last_time_checked + saver._train_time_interval.total_seconds() - time.monotonic()


def seconds_until_validation(trainer: Any) -> float | None:
    """Under a ``val_check_interval`` that is a time."""
    if trainer._val_check_time_interval is None or not trainer.enable_validation:
        return None
    return trainer._last_val_time + trainer._val_check_time_interval - time.monotonic()


def take_steps(trainer: Any, count: int) -> list[Any]:
    """Up to so many of the next training batches, which the Trainer then counts as its steps."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    batches = [next(fetcher)[0] for _ in range(count) if not fetcher.done]
    loop.batch_progress.increment_by(len(batches), is_last_batch=fetcher.done)
    optimizer = loop.automatic_optimization.optim_progress.optimizer
    optimizer.step.increment_by(len(batches))
    optimizer.zero_grad.increment_by(len(batches))
    loop._batches_that_stepped += len(batches)
    return batches


def as_training_batch(trainer: Any, batch: Any) -> Any:
    """Cast a batch, run the user's transfer hooks and move it, as the training loop does."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def combined_loader(trainer: Any) -> Any:
    """The CombinedLoader from which the training loop reads, also if it has only one loader."""
    return trainer.fit_loop._combined_loader


def without_limits(combined: Any) -> Any:
    """A new CombinedLoader of the same loaders and mode, which reads them to their ends."""
    return type(combined)(combined.iterables, combined._mode)


def step_plateau_schedulers(trainer: Any, interval: str) -> None:
    """Do now what the loop does once all callbacks have seen the step's or the epoch's end."""
    loop = trainer.fit_loop.epoch_loop
    ends_epoch = loop._num_ready_batches_reached() and not trainer.fit_loop.restarting
    if interval == "step" or ends_epoch:
        loop.update_lr_schedulers(interval, update_plateau_schedulers=True)


def finish_saved_epoch(trainer: Any) -> None:
    """Under max_steps, Lightning would run the epoch again at whose end it saved."""
    loop = trainer.fit_loop
    if loop.restarted_on_epoch_end:
        loop.epoch_progress.increment_completed()
        loop._restarting = loop.epoch_loop.restarting = False
        loop.reset_restart_stage()


def end_restart(trainer: Any) -> None:
    """Lightning would skip the plateau schedulers at the end of the epoch in which it resumed."""
    trainer.fit_loop._restarting = False


def logged_hyperparameters(trainer: Any, owner: Any) -> dict[str, Any]:
    """Those of a module or a DataModule that the Trainer gives to its loggers."""
    is_logged = owner is not None and trainer.enable_autolog_hparams and owner._log_hyperparams
    return owner.hparams_initial if is_logged else {}


def csv_logger_copy(logger: Any) -> Any:
    """A CSVLogger for the same file, with a buffer of its own that it never saves unasked."""
    table, twin = copy.copy(logger.experiment), copy.copy(logger)
    table.metrics, table.metrics_keys = [], list(table.metrics_keys)
    twin._experiment, twin._flush_logs_every_n_steps = table, math.inf
    return twin


def fabric_module(wrapper: Any) -> Any:
    """The module inside the wrapper that ``fabric.setup`` returns, or ``None`` for any other."""
    return wrapper._forward_module if type(wrapper).__name__ == "_FabricModule" else None


def scaler_behind(wrapper: Any) -> Any:
    """The GradScaler of an optimizer that Fabric or Accelerate has wrapped, or ``None``."""
    precision = getattr(vars(wrapper).get("_strategy"), "precision", None)
    scaler = vars(wrapper).get("scaler") or getattr(precision, "scaler", None)
    return scaler if hasattr(scaler, "unscale_") else None


def explain_our_models(pytorch_lightning: ModuleType) -> None:
    """That package's Trainer refuses our modules with a TypeError that does not say why.

    It has no hook for this, so we extend the check that it runs just before it raises.
    """
    module = pytorch_lightning.utilities.compile
    check = module._check_mixed_imports

    def check_ours_too(model: object) -> None:
        if any(cls.__module__.startswith("lightning_glorot.") for cls in type(model).__mro__):
            raise TypeError(
                f"{type(model).__name__} is a module of the lightning.pytorch package. Use `from "
                "lightning.pytorch import Trainer` in place of pytorch_lightning's Trainer."
            )
        check(model)

    module._check_mixed_imports = check_ours_too


def is_instance_of(value: object, *class_names: str) -> bool:
    """By name, since lightning.pytorch and pytorch_lightning each have their own classes."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)
