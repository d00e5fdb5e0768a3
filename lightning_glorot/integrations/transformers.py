"""The monitor for the Trainer of Hugging Face transformers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback
from transformers.integrations.integration_utils import default_logdir
from transformers.trainer_utils import has_length
from typing_extensions import Unpack, override

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import absolute_folder
from lightning_glorot._utils.tensors import tensors_in
from lightning_glorot.capture.hooks import Hooks, on_output
from lightning_glorot.measure.record.recorder import BatchPosition
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.interface import MonitorOptions, MonitorResults
from lightning_glorot.monitoring.plain_loop import PlainLoop
from lightning_glorot.monitoring.watch import Watcher

# Not our class's name: the Trainer would then replace the user's callback with a new one.
_STATE_KEY = "lightning_glorot"


class GlorotCallback(TrainerCallback, MonitorResults):
    """Does what ``GlorotMonitor`` does, with the same options, in the transformers Trainer.

    Args:
        log_dir: A folder for TensorBoard's files. By default it is ``glorot``, inside the folder
            of the Trainer's own logs.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=2, n_head=2))
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (16, 8))]
        >>> arguments = TrainingArguments("run", max_steps=2, use_cpu=True, disable_tqdm=True)
        >>> callback = GlorotCallback()
        >>> _ = Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        {'train_runtime': ...}
        >>> len(callback.snapshot.layers), callback.findings
        (6, [])
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        **options: Unpack[MonitorOptions],
    ) -> None:
        self._log_dir = None if log_dir is None else absolute_folder(os.fspath(log_dir))
        self._watcher: Watcher | None = None
        self._monitor = DiagnosingMonitor(**options)
        self._hook: RemovableHandle | None = None
        self._position = BatchPosition()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher:  # The Trainer has no event for a run that ends in an exception.
            self._remove_hook()
            self._watcher.__exit__(RuntimeError)
        stored = state.stateful_callbacks.get(_STATE_KEY)
        self._monitor.forget_run()
        if stored:
            self._monitor.load_state_dict(stored)
        log_dir = self._log_dir or f"{_trainers_log_dir(args)}/glorot"
        loop = PlainLoop(
            kwargs["model"], kwargs["optimizer"], None, log_dir, args.gradient_accumulation_steps
        )
        loop.steps_done, loop.planned_steps = state.global_step, state.max_steps
        loop.shows_every_loss = False
        self._watcher = Watcher(self._monitor, loop, expects_observe=False).__enter__()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A resumed run starts in the middle of its epoch."""
        (epoch, share), loader = divmod(state.epoch or 0, 1), kwargs["train_dataloader"]
        batches_done = round(share * len(loader)) if has_length(loader) else 0
        self._position = BatchPosition(int(epoch), batches_done)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Callbacks do not get the loss, so a hook takes it from the model's output."""
        if self._watcher and self._monitor.run.may_hook_often and not args.torch_compile:
            self._hook = on_output(self._monitor.run.loop.model, self._on_output)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._next_batch()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._remove_hook()
        self._next_batch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher and self._watcher.should_stop:
            control.should_training_stop = True
        if control.should_save or control.should_evaluate:  # An evaluation can lead to a save.
            self._store_history(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._store_history(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.__exit__(None)

    @override
    def _updated_core(self) -> DiagnosingMonitor:
        return self._monitor

    @torch_internals.never_compiled
    def _on_output(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if self._watcher and torch.is_grad_enabled() and not Hooks.in_side_pass():
            loss = next(
                tensors_in(output.get("loss") if isinstance(output, Mapping) else output), None
            )
            is_loss = loss is not None and loss.ndim == 0
            self._watcher.record(loss if is_loss else None, dict(kwargs) or args, self._position)

    def _next_batch(self) -> None:
        self._position = self._position._replace(batch_idx=self._position.batch_idx + 1)

    def _remove_hook(self) -> None:
        hook, self._hook = self._hook, None
        if hook:
            hook.remove()

    def _store_history(self, state: Any) -> None:
        """The Trainer writes its state into each checkpoint, and reads it back to resume."""
        state.stateful_callbacks[_STATE_KEY] = self._monitor.state_dict()


def _trainers_log_dir(args: Any) -> str:
    """transformers 4 has an argument for this, and transformers 5 an environment variable."""
    chosen = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    return chosen or f"{args.output_dir}/{default_logdir()}"
