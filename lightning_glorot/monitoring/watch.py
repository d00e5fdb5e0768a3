"""Monitor any training loop."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError, absolute_folder
from lightning_glorot.measure.optimizers import OptimizerView, as_list
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.loop import Loop
from lightning_glorot.monitoring.options import MonitorOptions, Options
from lightning_glorot.monitoring.results import HasResults, Results
from lightning_glorot.observe.termination import before_termination


def watch(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    log_dir: str | os.PathLike[str] | None = None,
    scaler: Any = None,
    **options: Unpack[MonitorOptions],
) -> "Watcher":
    """Do what ``GlorotMonitor`` does, in a loop of your own. Use it in a ``with`` statement.

    In a process group, call it on every rank. The other options are those of ``GlorotMonitor``.

    Args:
        model: The module that the loop calls, with any wrappers of DDP, ``torch.compile``, Fabric,
            Accelerate or DeepSpeed.
        optimizer: The optimizer, or a list of them.
        log_dir: A folder for TensorBoard's files. Without it, the monitor only prints.
        scaler: Your ``GradScaler``. Those of Fabric and Accelerate are found without it.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer) as monitor:
        ...     for x, y in [(torch.randn(64, 8), torch.randint(3, (64,)))] * 5:
        ...         nn.functional.cross_entropy(model(x), y).backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> monitor.snapshot.step, monitor.diagnosis.healthy, monitor.findings
        (4, True, [])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected model to be a torch.nn.Module, got {type(model).__name__}.")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise InputError(f"Expected scaler to be a torch.amp.GradScaler, got {scaler!r}.")
    OptimizerView.of(optimizer)
    folder = None if log_dir is None else absolute_folder(os.fspath(log_dir))
    return Watcher([model, *as_list(optimizer)], scaler, folder, Options(**options))


class Watcher(HasResults):
    """What ``watch`` returns. It can be entered again, and its steps then go on."""

    def __init__(self, parts: list[Any], scaler: Any, folder: str | None, options: Options) -> None:
        # The model and the optimizers. Once a run has ended, they are held only weakly.
        self._parts, self._held = list(map(weakref.ref, parts)), parts
        self._scaler, self._folder, self._options = scaler, folder, options
        self._results, self._step, self._should_stop = Results(), 0, False
        self._results.begin_new_run()
        self._monitor: DiagnosingMonitor | None = None

    @property
    def should_stop(self) -> bool:
        """With ``stop_on_error``, whether an error has been found. It is the same on every rank."""
        return self._monitor.loop.should_stop if self._monitor else self._should_stop

    def observe(
        self,
        loss: Tensor,
        batch: Any = None,
        *,
        epoch: int | None = None,
        batch_idx: int | None = None,
    ) -> None:
        """Say which loss the next backward pass is for, before you scale or divide it.

        Without this call, a step's loss is the sum of what it back-propagates.

        Args:
            loss: A scalar.
            batch: The batch of this loss. A ``loss_fn`` needs it.
            epoch, batch_idx: With these, a finding says at which batch the run broke.
        """
        if (monitor := self._monitor) is None:
            raise InputError("Call observe inside `with watch(model, optimizer) as monitor:`.")
        if not isinstance(loss, Tensor):
            raise InputError(f"Expected the loss to be a tensor, got {type(loss).__name__}.")
        monitor.loop.position = (
            -1 if epoch is None else int(epoch),
            -1 if batch_idx is None else int(batch_idx),
        )
        self._observe(loss, batch)

    def state_dict(self) -> dict[str, Any]:
        """The step, the record and what has been reported, as values fit for ``weights_only``."""
        step = self._monitor.loop.step if self._monitor else self._step
        return {**(self._monitor or self._results).state_dict(), "step": step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume a run: the steps go on from there, and no finding is reported again."""
        self._results.load_state_dict({k: v for k, v in state_dict.items() if k != "step"})
        self._step = state_dict.get("step", 0)
        if monitor := self._monitor:
            monitor.loop.step = self._step
            monitor.enter(monitor.restart)
            monitor.enter(monitor.begin_step)

    def __enter__(self) -> "Watcher":
        if self._monitor:
            raise InputError("This watch is already running.")
        model, *optimizers = parts = [reference() for reference in self._parts]
        if any(part is None for part in parts):
            raise InputError("This watch's model or optimizer is gone. Call watch again.")
        torch_internals.never_traced(Watcher.observe)
        loop = Loop(model, optimizers, self._scaler, self._folder)  # type: ignore[arg-type]
        loop.step = self._step
        self._monitor = DiagnosingMonitor("GlorotMonitor", loop, self._options, self._results)
        self._observe = self._monitor.attachments.guarded(self._monitor.observe)
        self._monitor.attachments.callback(
            before_termination(lambda: self.__exit__(None, SystemExit()))
        )
        try:
            self._monitor.enter(self._monitor.start)
            self._monitor.enter(self._monitor.begin_step)
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, *traceback: Any) -> None:
        monitor, self._monitor, self._held = self._monitor, None, []
        if monitor:
            loop = monitor.loop
            try:
                monitor.end(error)
            finally:
                self._step, self._should_stop = loop.step, loop.should_stop
