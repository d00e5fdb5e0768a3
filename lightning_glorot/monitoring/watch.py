"""Monitor any training loop."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack, override

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.ranks import RollCall
from lightning_glorot.capture.hooks import after_backward_of
from lightning_glorot.capture.loop_hooks import NextInputs
from lightning_glorot.capture.optimizer_hooks import around_optimizer_step, before_scaler_update
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.record.recorder import BatchPosition
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.interface import MonitorOptions, MonitorResults
from lightning_glorot.monitoring.plain_loop import PlainLoop
from lightning_glorot.monitoring.step_follower import StepFollower


def watch(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    log_dir: str | os.PathLike[str] | None = None,
    scaler: Any = None,
    **options: Unpack[MonitorOptions],
) -> "Watcher":
    """Do what ``GlorotMonitor`` does, in a loop of your own. Use it in a ``with`` statement.

    In a process group, every rank must call it. The other options are those of ``GlorotMonitor``.

    Args:
        model: The module that the loop calls, with any wrappers of DDP, ``torch.compile``, Fabric
            or Accelerate.
        optimizer: The optimizer, or a list of them.
        log_dir: A folder for TensorBoard's files. Without it, the monitor only prints.
        scaler: Your ``GradScaler``. Those of Fabric and Accelerate are found without it.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer) as monitor:
        ...     for x, y in [(torch.randn(64, 8), torch.randint(3, (64,)))] * 5:
        ...         loss = nn.functional.cross_entropy(model(x), y)
        ...         monitor.observe(loss)
        ...         loss.backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> monitor.snapshot.step, monitor.diagnosis.healthy, monitor.findings
        (4, True, [])
    """
    monitor = DiagnosingMonitor(**options)
    loop = PlainLoop(model, optimizer, scaler, None if log_dir is None else os.fspath(log_dir))
    return Watcher(monitor, loop)


class Watcher(MonitorResults):
    """What ``watch`` returns. It counts the optimizers' steps, and reports them to the core.

    A step ends when every optimizer has stepped, or when one is about to step for a second time.
    """

    def __init__(
        self, monitor: DiagnosingMonitor, loop: PlainLoop, *, expects_observe: bool = True
    ) -> None:
        self._monitor, self._loop = monitor, loop
        self._expects_observe = self._expects_batch = expects_observe
        self._open: ExitStack | None = None
        self._follower: StepFollower | None = None
        self._next_inputs = NextInputs(loop.model, monitor.record_inputs)
        self._updated: list[Optimizer] = []
        self._is_in_step = self._has_observed = self._has_updated = False
        self._has_stepped_since_scaler_update = False

    @property
    def should_stop(self) -> bool:
        """With ``stop_on_error``, whether an error has been found. It is the same on every rank."""
        return self._loop.should_stop

    @torch_internals.never_compiled
    def observe(
        self,
        loss: Tensor,
        batch: Any = None,
        *,
        epoch: int | None = None,
        batch_idx: int | None = None,
    ) -> None:
        """Call this once before each backward pass, and before you scale or divide the loss.

        Args:
            loss: A scalar.
            batch: The batch of this loss. A ``loss_fn`` needs it.
            epoch, batch_idx: With these, a finding says at which batch the run broke.
        """
        if self._open is None:
            raise InputError("Call observe inside `with watch(model, optimizer) as monitor:`.")
        if not isinstance(loss, Tensor):
            raise InputError(f"Expected the loss to be a tensor, got {type(loss).__name__}.")
        loop = self._loop
        loop.loss_is_observed = self._has_observed = True
        loop.position = BatchPosition(*(-1 if n is None else int(n) for n in (epoch, batch_idx)))
        self._expects_batch = batch is not None
        if self._follower:
            self._follower.before_observed_loss(batch)
        self._monitor.set_batch(batch)
        self._monitor.on_loss(loss)
        self._expect_backward(loss)
        if not self._monitor.record.expects_update:
            self._look_for_inputs()

    def record(self, loss: Tensor | None, batch: Any, position: BatchPosition) -> None:
        """For a trainer that cannot call ``observe``: this loss only goes into the record."""
        self._loop.position = position
        self._monitor.set_batch(batch)
        if loss is not None:
            self._monitor.record_loss(loss)
            self._expect_backward(loss)

    def state_dict(self) -> dict[str, Any]:
        """The step, the record and what has been reported, as values fit for ``weights_only``."""
        return {**self._monitor.state_dict(), "step": self._loop.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume a run: the steps go on from there, and no finding is reported again."""
        self._monitor.load_state_dict({k: v for k, v in state_dict.items() if k != "step"})
        self._loop.steps_done = state_dict.get("step", 0)
        self._monitor.restart_logs()
        self._restart_step()

    def _restart_step(self) -> None:
        """Look again at whether the current step is to be measured."""
        if self._open is not None:
            self._stop_following()
            self._monitor.abandon()
            self._follow_if_due()

    def __enter__(self) -> "Watcher":
        if self._open is not None:
            raise InputError("This watch is already running.")
        self._monitor.start(self._loop)
        self._roll_call: RollCall | None = RollCall("watch")
        with ExitStack() as stack:
            for optimizer in self._loop.optimizers.optimizers:
                stack.enter_context(
                    around_optimizer_step(optimizer, self._before_step, self._after_step)
                )
            if self._loop.scaler:
                stack.enter_context(
                    before_scaler_update(self._loop.scaler, self._before_scaler_update)
                )
            stack.callback(self._monitor.close)
            stack.callback(self._stop_following)
            stack.callback(self._next_inputs.detach)
            self._follow_if_due()
            self._open = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: Any) -> None:
        stack, self._open = self._open or ExitStack(), None
        with stack:
            if kind is None:
                self._stop_following()
                if self._updated:  # The loop ended before its other optimizers stepped.
                    self._monitor.after_update()
                self._monitor.abandon()  # The step that was to be measured never came.
                self._monitor.finish()
                if not self._has_updated:
                    self._warn_of_no_update()

    @override
    def _updated_core(self) -> DiagnosingMonitor:
        return self._monitor

    @torch_internals.never_compiled
    def _before_step(self, optimizer: Optimizer, closure: Any) -> Any:
        """Returns the closure to use. With one, the gradients exist only after its first call."""
        if self._is_in_step or torch_internals.in_backward():
            return closure  # A subclass calls its base's step, or a hook steps during backward.
        self._is_in_step = True
        if optimizer in self._updated:
            self._end_step(is_late=True)
        if closure is None:
            self._before_update(optimizer)
            return closure

        def evaluate() -> Any:
            loss = closure()
            self._before_update(optimizer)
            return loss

        return evaluate

    def _before_update(self, optimizer: Optimizer) -> None:
        self._monitor.on_update(optimizer)
        if self._follower:
            is_last = len(self._updated) + 1 == len(self._loop.optimizers.optimizers)
            self._follower.before_update(optimizer, is_last=is_last)

    @torch_internals.never_compiled
    def _after_step(self, optimizer: Optimizer) -> None:
        if not self._is_in_step:
            return
        self._is_in_step = False
        self._has_updated = self._has_stepped_since_scaler_update = True
        self._updated.append(optimizer)
        if len(self._updated) == len(self._loop.optimizers.optimizers):
            self._end_step()

    def _before_scaler_update(self) -> None:
        """A step that the scaler skips calls no optimizer. Only the scaler's update shows it."""
        if not (self._has_stepped_since_scaler_update or self._updated):
            for optimizer in self._loop.optimizers.optimizers:
                self._before_step(optimizer, None)
                self._after_step(optimizer)
        self._has_stepped_since_scaler_update = False

    def _end_step(self, *, is_late: bool = False) -> None:
        roll_call, self._roll_call = self._roll_call, None
        if roll_call:
            roll_call.check()
        if self._follower and self._expects_observe and not self._has_observed:
            self._note_missing_observe(is_first=roll_call is not None)
        self._stop_following()
        self._monitor.on_batch_end()
        self._monitor.after_update(is_late=is_late)
        self._loop.steps_done += 1
        self._loop.loss_is_observed, self._updated = False, []
        # If the next step has already begun, its forward pass is gone, so measure the one after.
        if is_late and self._monitor.is_due():
            self._monitor.postpone()
        self._follow_if_due()
        self._monitor.validation.look_out()
        self._look_for_inputs()

    def _look_for_inputs(self) -> None:
        if self._has_observed and not self._expects_batch and self._monitor.run.may_hook_often:
            self._next_inputs.attach()

    def _expect_backward(self, loss: Tensor) -> None:
        """The record is to hold the gradients from before any clipping."""
        may_clip = self._loop.clips_gradients or self._follower  # Only a follower finds that out.
        if may_clip and self._monitor.record.expects_update:
            after_backward_of(loss, self._monitor.record_gradients)

    def _follow_if_due(self) -> None:
        if self._monitor.is_due():
            self._follower = StepFollower(
                self._monitor, self._loop, self._expects_batch, on_stall=self._give_up_on_step
            )

    def _stop_following(self) -> None:
        follower, self._follower = self._follower, None
        if follower:
            follower.close()

    def _give_up_on_step(self) -> None:
        self._stop_following()
        self._monitor.abandon()
        self._monitor.postpone()
        self._warn_of_no_update()

    def _note_missing_observe(self, *, is_first: bool) -> None:
        self._expects_batch = False
        reason = "the loss between measurements, since monitor.observe(loss) is never called"
        self._loop.notes.append(NotMeasured(reason))
        if is_first:
            self._warn(
                "The loop does not call monitor.observe(loss) before loss.backward(). Without it, "
                "the monitor does not know the loss between measurements."
            )

    def _warn_of_no_update(self) -> None:
        self._warn(
            "watch saw no update. Put the training loop inside the `with` block, and pass the "
            "optimizer whose step() it calls. A step made during the backward pass is not seen."
        )

    def _warn(self, message: str) -> None:
        if self._loop.rank == 0:
            warnings.warn(f"lightning-glorot: {message}", RuntimeWarning, stacklevel=2)
