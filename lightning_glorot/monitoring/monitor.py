"""The core of every monitor: it decides when to measure, and never lets a failure harm the run."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_glorot._utils.errors import describe, release_frames, whole_number
from lightning_glorot._utils.ranks import combine
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.selection import Layers, Selection
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.batch_source import BatchSource
from lightning_glorot.monitoring.loop import TrainingLoop
from lightning_glorot.monitoring.task import RunContext, Task
from lightning_glorot.writers.writer import Writer

# The default schedule: each power of two up to this step, and then a fixed interval.
_LAST_EARLY_STEP, _LATER_INTERVAL = 512, 1000


class _Failure(str):
    """What a rank sends in place of its share, when its measurement has failed."""


class Monitor:
    """An adapter calls these events, on all ranks, in this order:

    ``start``; then for each batch ``on_batch_start``, ``on_loss``, ``after_backward``,
    ``detach_hooks``, ``on_update``, ``before_update`` and ``on_batch_end``; ``after_update`` once
    the step is complete; ``finish`` if the run ends as it should; and ``close``.

    Args:
        name: It appears in tags and warnings.
        make_task: Makes the measurement for one step.
    """

    _RESULTS: tuple[str, ...] = ("snapshot",)
    _OF_ONE_RUN: tuple[str, ...] = ("run",)  # These would keep the model alive.

    def __init__(
        self,
        name: str,
        make_task: Callable[[RunContext], Task],
        every_n_steps: int | None,
        layers: Layers | None,
        probe_batch: Any,
        loss_fn: LossFn | None,
        strict: bool,
    ) -> None:
        if every_n_steps is not None:
            whole_number("every_n_steps", every_n_steps)
        self.name, self.batches = name, BatchSource(probe_batch, loss_fn)
        self.snapshot: Snapshot | None = None
        self.writer: Writer | None = None
        self._make_task, self._every_n_steps, self._strict = make_task, every_n_steps, strict
        self._selection = None if layers is None else Selection(layers)
        self._task: Task | None = None
        self._error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Copying or saving a model during a run can reach us through its trainer.
        kept = {name: value for name, value in vars(self).items() if name not in self._OF_ONE_RUN}
        return {**kept, "_task": None, "writer": None, "_error": None}

    @property
    def is_running(self) -> bool:
        return "run" in vars(self)

    @property
    def run_id(self) -> str | None:
        """What a resumed run has in common with its earlier part, if the monitor keeps a state."""
        return None

    @property
    def is_measuring(self) -> bool:
        """Whether a measurement has begun and not yet ended."""
        return self._task is not None

    def start(self, loop: TrainingLoop) -> None:
        self.run = RunContext(loop, self.batches, self._selection)
        self.measured_step = -1
        # Set at the first batch, since a loop may learn its step only after it has started us.
        self.first_step: int | None = None
        self._is_enabled, self._failed_outputs = True, set[str]()
        self._task = self._error = self.writer = None
        self.batches.reset()
        if self._selection:
            self._selection.check(loop.model)

    def is_due(self) -> bool:
        """Whether the loop's current step is to be measured, and has not been yet."""
        step = self.run.loop.step
        if self.first_step is None:
            self.first_step = step
        return self._is_enabled and step != self.measured_step and self._is_scheduled(step)

    def on_batch_start(self, batch: Any) -> None:
        if not self.is_due():
            return
        self.after_update()
        if self._is_enabled:
            self.measured_step, self._task = self.run.loop.step, self._make_task(self.run)
            self._attempt(self._task.begin, batch)

    def on_loss(self, loss: Tensor) -> None:
        if self._task:
            self._attempt(self._task.on_loss, loss)

    def after_backward(self) -> None:
        if self._task:
            self._attempt(self._task.after_backward)

    def detach_hooks(self) -> None:
        """Later forward passes of this step, as under gradient accumulation, are not measured."""
        if self._task:
            self._task.detach_hooks()

    def on_update(self, optimizer: Optimizer) -> None:
        """This optimizer is about to step, at a measured step or any other."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete and not yet clipped. Only measured steps need this event."""
        if self._task:
            self._attempt(self._task.before_update, optimizer)

    def on_batch_end(self) -> None:
        self.detach_hooks()

    def after_update(self, *, is_late: bool = False) -> None:
        """Finish the measurement, if any. ``is_late`` says that the next step has already begun."""
        task, self._task = self._task, None
        if task:
            if is_late:
                self._attempt(task.forget_layers_since_update)
            self._conclude(task, self.measured_step)

    def finish(self) -> None:
        self.after_update()

    def abandon(self) -> None:
        """Drop the measurement in progress, without talking to the other ranks."""
        self.detach_hooks()
        self._task, self.measured_step = None, -1

    def close(self) -> None:
        self.abandon()
        for name in self._OF_ONE_RUN:
            vars(self).pop(name, None)
        self.restart_logs()

    def restart_logs(self) -> None:
        """Close the files. Any next ones replace what these hold from their first step on."""
        writer, self.writer, self.first_step = self.writer, None, None
        if writer:
            writer.close()
            writer.report_failures(strict=self._strict)

    def results(self) -> dict[str, Any]:
        """What a spawned process sends back to its parent."""
        return {name: getattr(self, name) for name in self._RESULTS}

    def load_results(self, results: dict[str, Any]) -> None:
        vars(self).update(results)

    def guard_output(self, output: str, action: Callable[[], None]) -> None:
        """Run something that prints or writes. Its failure ends neither the run nor the others."""
        try:
            action()
        except Exception as error:
            if self._strict:
                raise
            if output not in self._failed_outputs:
                self._failed_outputs.add(output)
                self._warn(f"could not write to {output}", describe(error))

    def _is_scheduled(self, step: int) -> bool:
        if self._every_n_steps:
            return step % self._every_n_steps == 0
        return step % _LATER_INTERVAL == 0 or (step <= _LAST_EARLY_STEP and step.bit_count() == 1)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Keep an exception until the ranks next meet, so that all of them stop together."""
        if self._error is None:
            try:
                return action(*arguments)
            except Exception as error:
                release_frames(error)
                self._error = error
                self.detach_hooks()
        return _Failure(describe(self._error))

    def _combine(self, share: Any, function: Callable[[list[Any]], Any]) -> Any:
        """``combine``, which gives a ``_Failure`` to all ranks if any of them has had one."""

        def assemble(shares: Sequence[Any]) -> Any:
            failures = [share for share in shares if isinstance(share, _Failure)]
            return failures[0] if failures else self._attempt(function, list(shares))

        return combine(share, assemble)

    def _end(self, task: Task) -> Any:
        task.detach_hooks()
        return self._attempt(task.end)

    def _conclude(self, task: Task, step: int) -> None:
        self._assemble(task, self._end(task), step)

    def _assemble(self, task: Task, share: Any, step: int) -> None:
        if (result := self._agreed(self._combine(share, task.assemble), step)) is not None:
            self._receive(result, step)

    def _agreed(self, result: Any, step: int) -> Any:
        """The result of ``_combine``. After a failure it is ``None``, and the monitor stops."""
        error, self._error = self._error, None
        if not isinstance(result, _Failure):
            return result
        self._is_enabled = False
        if self._strict:
            raise error or RuntimeError(f"On another rank: {result}")
        if self.run.loop.rank == 0:
            self._warn(f"stopped measuring at step {step}", result)
        return None

    def _receive(self, result: Any, step: int) -> None:
        """Every rank gets what a task has assembled."""
        self.snapshot = snapshot = replace(result, step=step)
        everything = self._selection is not None
        self._write(lambda writer: writer.write(self.name, snapshot, step, everything=everything))

    def _write(self, write: Callable[[Writer], None]) -> None:
        def action() -> None:
            self.writer = self.writer or self.run.loop.open_writer(
                self.first_step or 0, self.run_id, show
            )
            write(self.writer)
            self.writer.report_failures(strict=self._strict)

        def show(note: str) -> None:
            self.guard_output("the terminal", lambda: self.run.loop.note(note))

        if self.run.loop.rank == 0:
            self.guard_output("its logs", action)

    def _warn(self, what: str, cause: str) -> None:
        warnings.warn(
            f"{self.name} {what}, and training goes on. The cause: {cause} "
            "(strict=True raises it instead).",
            RuntimeWarning,
            stacklevel=2,
        )
