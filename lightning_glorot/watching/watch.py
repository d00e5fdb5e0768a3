"""Monitor any training loop."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError, absolute_folder
from lightning_glorot._utils.folders import folders_in
from lightning_glorot.measure.metrics import is_number
from lightning_glorot.measure.optimizers import OptimizerView, as_list
from lightning_glorot.monitoring.loop import Folder
from lightning_glorot.monitoring.options import MonitorOptions, Options
from lightning_glorot.monitoring.results import HasResults, Results
from lightning_glorot.observe.attachments import patch
from lightning_glorot.watching.discovery import Discovery
from lightning_glorot.watching.models import model_of
from lightning_glorot.watching.run import Run, Settings
from lightning_glorot.watching.trainers import follow_trainers

_open: list["Watcher"] = []


def watch(
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    scaler: Any = None,
    **options: Unpack[MonitorOptions],
) -> "Watcher":
    """Do what ``GlorotMonitor`` does, in any program. It finds what you do not pass.

    It starts at once, and ends at ``close()``, at the end of a ``with`` block, or when Python
    exits. In a process group, call it on every rank. The other options are ``GlorotMonitor``'s.

    Args:
        model: The module that the loop calls, with any wrappers of DDP, ``torch.compile``, Fabric,
            Accelerate or DeepSpeed.
        optimizer: The optimizer, or a list of them.
        log_dir: A folder for the logs. Without it, the monitor only prints.
        scaler: Your ``GradScaler``. You need to pass it only together with an optimizer.

    Example:
        >>> monitor = watch()
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> for x, y in [(torch.randn(64, 8), torch.randint(3, (64,)))] * 5:
        ...     nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> monitor.close()
        >>> monitor.snapshot.step, monitor.diagnosis.healthy, monitor.findings
        (4, True, [])
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise InputError(f"Expected model to be a torch.nn.Module, got {type(model).__name__}.")
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise InputError(f"Expected scaler to be a torch.amp.GradScaler, got {scaler!r}.")
    if optimizer is not None:
        weights = OptimizerView.of(optimizer).parameters
        model = model_of(weights) if model is None else model
    folders = (lambda: None) if log_dir is None else folders_in(absolute_folder(os.fspath(log_dir)))
    settings = Settings(Options(**options), folders, scaler)
    return Watcher(settings, model, [] if optimizer is None else as_list(optimizer))


def watch_program(next_folder: Folder) -> None:
    """The same for ``glorot run``, which leaves the program's output to the program."""
    Watcher(Settings(Options(), next_folder, stream="stderr"), None, [])


@atexit.register
def close_all(error: BaseException | None = None) -> None:
    with ExitStack() as stack:
        for watcher in _open:
            stack.callback(watcher.__exit__, None, error or getattr(sys, "last_value", None))


class Watcher(HasResults):
    """What ``watch`` returns. It can be entered again after its end, and its steps then go on.

    Its attributes are those of the latest run.
    """

    def __init__(self, settings: Settings, model: nn.Module | None, optimizers: list[Any]) -> None:
        self._settings, self._runs = settings, [Run(settings)]
        self._given = list(map(weakref.ref, [model, *optimizers])) if model is not None else []
        self._held = [model, *optimizers]  # Once a run has ended, they are held only weakly.
        self._discovery: Discovery | None = None
        self._is_entered, self._attached = False, ExitStack()
        torch_internals.never_traced(Watcher.observe)
        torch_internals.never_traced(Watcher.log)
        self._start()

    @property
    def should_stop(self) -> bool:
        """With ``stop_on_error``, whether an error has been found. It is the same on every rank."""
        return self._run.should_stop

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record numbers at the current step, as in ``log({"val_loss": value})``."""
        if not isinstance(metrics, Mapping):
            raise InputError(f"Expected a dict of names and numbers, got {type(metrics).__name__}.")
        if others := [name for name, value in metrics.items() if not is_number(value)]:
            raise InputError(f"Expected {others[0]} to be a single number.")
        self._run.log(metrics)

    def close(self) -> None:
        """Judge the last steps, say the last word, and remove all that is attached."""
        self.__exit__(None, None)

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
        if self not in _open:
            raise InputError("This watch has ended. Call observe before its end.")
        if not isinstance(loss, Tensor):
            raise InputError(f"Expected the loss to be a tensor, got {type(loss).__name__}.")
        if monitor := (run := self._runs[-1] if self._runs[-1].monitor else self._run).monitor:
            monitor.loop.position = (
                -1 if epoch is None else int(epoch),
                -1 if batch_idx is None else int(batch_idx),
            )
            run.observe(loss, batch)

    def state_dict(self) -> dict[str, Any]:
        """The step, the record and what has been reported, as values fit for ``weights_only``."""
        return self._run.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume a run: the steps go on from there, and no finding is reported again."""
        self._run.load_state_dict(state_dict)

    def __enter__(self) -> "Watcher":
        if self._is_entered:
            raise InputError("This watch is already running.")
        if not self._run.has_begun:  # The model may have been moved or wrapped since.
            self._stop(None, is_superseded=True)
        if self not in _open:
            self._start()
        self._is_entered = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, *traceback: Any) -> None:
        self._held = []
        self._stop(error, is_superseded=False)

    @property
    def _run(self) -> Run:
        return next((run for run in reversed(self._runs) if run.has_begun), self._runs[0])

    @property
    def _results(self) -> Results:  # type: ignore[override]
        return self._run.results

    def _start(self) -> None:
        model, *optimizers = parts = [get() for get in self._given] or [None]
        if self._given and any(part is None for part in parts):
            raise InputError("This watch's model or optimizer is gone. Call watch again.")
        for other in [other for other in _open if other._gives_way_to(model)]:
            other._held = [] if other._run.has_begun else other._held
            other._stop(None, is_superseded=True)
        if optimizers:
            self._runs[0].start(model, optimizers, was_given=True)  # type: ignore[arg-type]
        else:
            self._discovery = Discovery(self._settings, self._runs, model)
            self._discovery.start()
            follow_trainers(self._discovery)
        self._thread = threading.get_ident()
        _open.append(self)
        # A process of multiprocessing's may end without running what atexit holds.
        self._attached.callback(patch(BaseProcess, "_bootstrap", (lambda *_: True, close_all)))
        if shell := (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
            shell.events.register("post_run_cell", self._after_cell)
            self._attached.callback(shell.events.unregister, "post_run_cell", self._after_cell)

    def _stop(self, error: BaseException | None, *, is_superseded: bool) -> None:
        if self not in _open:
            return
        _open.remove(self)
        discovery, self._discovery, self._is_entered = self._discovery, None, False
        with self._attached, ExitStack() as stack:
            if discovery:
                discovery.attachments.close()
            for run in reversed(self._runs):
                if run.has_begun or not (discovery or is_superseded):
                    stack.callback(run.end, error)
                else:
                    run.cancel()

    def _gives_way_to(self, model: nn.Module | None) -> bool:
        """A notebook's cell that is run again leaves its earlier watch behind."""
        if self._is_entered or self._thread != threading.get_ident():
            return False
        return not self._given or model is None or self._given[0]() is model or self._run.has_begun

    def _after_cell(self, result: Any) -> None:
        """A notebook never exits, so each cell that has trained gets a last word."""
        if any(run.monitor and run.is_news for run in self._runs):
            self._stop(result and result.error_in_exec, is_superseded=True)
            self._start()

    def _forget_runs(self) -> None:
        """In a forked process they are the parent's."""
        for run in self._runs:
            run.silence()
        self._runs[:] = [Run(self._settings)]
        if self._discovery:
            self._discovery.be_alert()


def _after_fork() -> None:
    for watcher in _open:
        watcher._forget_runs()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
