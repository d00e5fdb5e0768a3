"""Finds the runs of a program from what it does.

A run starts at the first pass through trainable weights that belong to no other. Until its first
step it is only a guess, which a better one replaces without a word.
"""

import gc
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.errors import describe
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot._utils.tensors import tensors_in
from lightning_glorot.capture.hooks import (
    before_any_step,
    follow_modules,
    ignore_warning_about_global_hooks,
    on_new_parameter,
    this_thread,
    unfollow_modules,
)
from lightning_glorot.measure.optimizers import OptimizerView, weights_of, wrappers_of
from lightning_glorot.observe.attachments import Attachments, patch
from lightning_glorot.watching.models import Models, ids_of, instances_of, model_of
from lightning_glorot.watching.run import Run, Settings

# A program that trains a copy for each task or client would spend its time on our first steps.
_RUNS_AT_WILL, _SECONDS_BETWEEN_MORE_RUNS = 32, 60
_WRITES_TO_INITIALIZE = 4
_TOO_MANY = (
    f"lightning-glorot has watched {_RUNS_AT_WILL} runs of this program, and from now on starts at "
    "most one a minute."
)


class Discovery:
    """
    Args:
        model: The only model to watch, if the user has named one.

    Attributes:
        runs: The last one may not have begun.
        is_left_to_trainer: Whether a trainer is running, whose own front end watches it.
    """

    def __init__(self, settings: Settings, runs: list[Run], model: nn.Module | None) -> None:
        self._settings, self.runs, self._model = settings, runs, model
        self.attachments, self.is_left_to_trainer = Attachments(self._give_up), False
        self._lock, self._last_start = threading.RLock(), -math.inf
        self._unused: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()  # In order.
        self._has_looked_for_optimizers = self._has_said_too_many = False
        self._settled = set[int]()  # The ids of the optimizers whose steps tell us nothing new.
        self._replaced: WeakSet[Optimizer] = WeakSet()
        self._called, self._claimed = set[int](), set[int]()  # The ids of modules.
        self._steps_at_alert: int | None = None
        self._at_backward = self.attachments.enter_context(ExitStack())
        self._at_scale = self.attachments.enter_context(ExitStack())
        self.enter: Callable[..., None] = self._entry(self._on_module)

    def start(self) -> None:
        attachments, on_step = self.attachments, self._entry(self._on_step)

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if id(optimizer) not in self._settled:
                on_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))

        attachments.callback(unfollow_modules, self)
        attachments.stay_out_of_export()
        attachments.enter_context(before_any_step(torch_internals.never_traced(before_step)))
        attachments.enter_context(on_new_parameter(self._entry(self._on_parameter)))
        attachments.patch(Optimizer, "__init__", self._entry(self._on_new_optimizer))
        ignore_warning_about_global_hooks()
        self.be_alert()

    def be_alert(self) -> None:
        """Something has changed, so look again at each module and optimizer."""
        self._claimed.clear()
        self._settled.clear()
        self._follow_passes()

    def _follow_passes(self) -> None:
        """Until it is clear what the program trains."""
        if self._steps_at_alert is None:
            self._at_backward.close()
            around = self._entry(self._on_backward), lambda error: None
            for owner in (Tensor, torch.autograd):
                self._at_backward.callback(patch(owner, "backward", around))
        self._steps_at_alert = sum(run.steps_taken for run in self.runs)
        follow_modules(self, first=True)

    def next_run(self) -> Run:
        """One that has not begun and has no monitor."""
        for run in self._own_runs():
            if not run.has_stepped:
                run.cancel()
        if self.runs[-1].has_stepped or self.runs[-1].monitor:
            self.runs.append(Run(self._settings))
        return self.runs[-1]

    def leave_to_trainer(self) -> None:
        self.next_run()
        self._end_runs(is_quiet=False)
        self.is_left_to_trainer = True
        unfollow_modules(self)

    def resume(self) -> None:
        """The trainer has returned, and its optimizers are no part of a later run."""
        self.is_left_to_trainer = False
        self._unused.clear()
        self.be_alert()

    def leave(self, module: nn.Module, output: Any) -> None:
        pass

    def _entry(self, action: Callable[..., Any]) -> Callable[..., None]:
        def unless_hidden(*args: Any) -> None:
            is_ours = this_thread.side_passes or this_thread.searches or self.is_left_to_trainer
            if not (is_ours or torch_internals.is_pass_hidden() or get_worker_info()):
                with self._lock:
                    action(*args)

        return self.attachments.guarded(unless_hidden)

    def _on_parameter(self, *args: Any) -> None:
        """A new model may need the memory of an old one, which a monitor would keep alive."""
        self._end_runs(is_quiet=True)
        self.be_alert()

    def _on_new_optimizer(self, args: Any, kwargs: Any) -> None:
        self._unused[args[0]] = None
        self.be_alert()

    def _on_module(self, module: nn.Module, args: Sequence[Any]) -> None:
        self._settle()
        self._called.add(id(module))
        if (
            self._steps_at_alert is None
            or id(module) in self._claimed
            or not torch.is_grad_enabled()
        ):
            return
        self._claimed |= ids_of(module.modules())
        if weights := [weight for weight in module.parameters() if weight.requires_grad]:
            self._claim(weights, module, is_late=False)

    def _on_backward(self, args: Any, kwargs: Any) -> None:
        self._settle()
        losses = tensors_in(args[:1] or kwargs.get("tensors"))
        first = next((x for x in graph_leaves(losses) if isinstance(x, nn.Parameter)), None)
        live = (run.monitor.loop for run in self.runs if run.monitor and run.has_stepped)
        if not any(id(first) in ids_of(loop.optimizers.parameters) for loop in live):
            self._claim(list(graph_leaves(losses)), None, is_late=True)

    def _on_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:  # Its passes are still to come, and may show that a guess was wrong.
            for guess in self._own_runs():
                if not (guess.has_stepped or guess.is_likely):
                    guess.cancel()
        live = [run.monitor for run in self.runs if run.monitor and run.monitor.attachments.is_live]
        known = [
            part
            for monitor in live
            for x in monitor.loop.optimizers.optimizers
            for part in wrappers_of(x)
        ]
        if optimizer not in known and not any(monitor.tracker.is_stepping for monitor in live):
            weights = weights_of(optimizer)
            run = None
            if not self._run_of(ids_of(weights)):  # It may have been made for the wrong model.
                self._unused[optimizer] = None
                guesses = (r for r in self._own_runs() if r.has_begun and not r.has_stepped)
                run = next((guess for guess in guesses if not guess.optimizers), None)
            run = run or self._claim(weights, None, is_late=not has_closure)
            if run and optimizer not in run.optimizers:
                self._adopt(run, optimizer)
        elif optimizer in self._unused and (run := self._run_of(ids_of(weights_of(optimizer)))):
            self._drop_earlier_holders(run, optimizer)
        self._unused.pop(optimizer, None)
        self._settled.add(id(optimizer))

    def _on_scale(self, run: Run, args: Any, kwargs: Any) -> None:
        if run.monitor and run.thread == threading.get_ident() and args[0].is_enabled():
            run.scaler = args[0]
            run.monitor.enter(run.monitor.use_scaler, args[0])
            self._at_scale.close()

    def _claim(
        self, weights: Sequence[Tensor], called: nn.Module | None, *, is_late: bool
    ) -> Run | None:
        """The run that trains these weights. It is started, or started again, if need be.

        ``is_late`` says that the step's forward pass is gone.
        """
        ids = ids_of(weights)
        if not ids or (
            self._model is not None and ids.isdisjoint(ids_of(self._model.parameters()))
        ):
            return None
        self._look_for_optimizers(ids)
        unused, run = self._unused_optimizers(), self._run_of(ids)
        holders = [x for x in unused if not ids.isdisjoint(ids_of(weights_of(x)))]
        if run and (model := run.model) is not None:
            if not run.is_superseded_by(weights, holders):
                if not run.monitor:
                    self.next_run()
                    self._start(run, model, run.optimizers or holders, is_late)
                return run
            if run.has_stepped:
                run.end()
        elif not holders and any(
            r.monitor and (called is not None or r.is_likely) for r in self._own_runs()
        ):
            return None  # A teacher, say. If it is trained, a later backward pass will show that.
        if not self._may_start():
            return None
        if len(unused) > 1:  # Some may be garbage that waits for a collection.
            holders[:], unused[:] = holders[:1], []
            gc.collect()
            unused = self._unused_optimizers()
        if is_instance_of(called, "DeepSpeedEngine"):  # Its optimizer holds flat copies.
            model, unused = called, [called.optimizer]  # type: ignore[union-attr,list-item]
        elif self._model is not None:
            model, own = self._model, ids_of(self._model.parameters())
            unused = [x for x in unused if not own.isdisjoint(ids_of(weights_of(x)))] or unused
        else:
            model = model_of(
                [w for x in unused for w in weights_of(x)] if holders else weights, called
            )
        unused = unused if holders or is_instance_of(called, "DeepSpeedEngine") else []
        self._start(run := self.next_run(), model, unused, is_late)  # type: ignore[arg-type]
        return run

    def _start(self, run: Run, model: nn.Module, optimizers: list[Any], is_late: bool) -> None:
        has_missed_layers = is_late and type(model) is not nn.Module
        run.start(model, optimizers, is_late=has_missed_layers and not run.steps_taken)
        self._follow_passes()
        self._at_scale.close()
        if not run.scaler:
            around = self._entry(lambda *call: self._on_scale(run, *call)), lambda error: None
            self._at_scale.callback(patch(torch.amp.GradScaler, "scale", around, is_traceable=True))

    def _adopt(self, run: Run, optimizer: Optimizer) -> None:
        """It replaces those whose weights it has, unless it has itself been replaced before."""
        own = set() if optimizer in self._replaced else ids_of(weights_of(optimizer))
        old = [x for x in run.optimizers if ids_of(weights_of(x)) <= own or x in self._unused]
        self._replace(run, old, [optimizer])

    def _drop_earlier_holders(self, run: Run, optimizer: Optimizer) -> None:
        """An optimizer of an earlier cell or fit may still be alive, and hold the same weights."""
        own, others = ids_of(weights_of(optimizer)), set(run.optimizers) - {optimizer}
        old = [x for x in others if x in self._unused and ids_of(weights_of(x)) == own]
        if old and run.monitor and optimizer in run.optimizers:
            self._replace(run, old, [])

    def _replace(self, run: Run, old: list[Optimizer], new: list[Optimizer]) -> None:
        self._replaced.update(old)
        if monitor := run.monitor:
            kept = [x for x in run.optimizers if x not in old]
            monitor.enter(monitor.use_optimizers, kept + new)

    def _settle(self) -> None:
        """Once a step has been taken since the last alert, it is known what is being trained."""
        if (
            self._steps_at_alert is None
            or sum(r.steps_taken for r in self.runs) <= self._steps_at_alert
        ):
            return
        self._steps_at_alert = None
        unfollow_modules(self)
        if newest := next((run for run in reversed(self._own_runs()) if run.steps_taken), None):
            self._drop_bystanders(newest)
            self._end_runs(is_quiet=False, but=newest)
        self._called.clear()
        if not any(r.scaler for r in self.runs if r.monitor):
            self._at_scale.close()
        waiting = (run for run in self.runs if not (run.monitor and run.optimizers))
        if not self._unused_optimizers() and all(run.model is None for run in waiting):
            self._at_backward.close()

    def _drop_bystanders(self, run: Run) -> None:
        """A model that took no part in the first step may be trained later, in a run of its own."""
        if not (isinstance(model := run.model, Models) and run.monitor) or run.has_returned:
            return
        used = ids_of(w for x in run.optimizers if x not in self._unused for w in weights_of(x))
        for name, member in list(model.named_children()):
            if self._called.isdisjoint(ids_of(member.modules())) and used.isdisjoint(
                ids_of(member.parameters())
            ):
                delattr(model, name)
        own = ids_of(model.parameters())
        kept = [x for x in run.optimizers if not own.isdisjoint(ids_of(weights_of(x)))]
        if kept and kept != run.optimizers:
            run.monitor.enter(run.monitor.use_optimizers, kept)

    def _end_runs(self, *, is_quiet: bool, but: Run | None = None) -> None:
        """One that has come back before, or is in the middle of a step, is still in use."""
        for run in self._own_runs():
            tracker = getattr(run.monitor, "tracker", None)
            if tracker:
                run.monitor.enter(tracker.look_for_hand_update)  # type: ignore[union-attr]
            is_busy = tracker and (
                run.has_returned or tracker.backward_passes or tracker.is_stepping
            )
            if run is not but and run.steps_taken and not is_busy:
                run.end(is_quiet=is_quiet)
                self._settled.clear()

    def _own_runs(self) -> list[Run]:
        return [run for run in self.runs if run.thread == threading.get_ident()]

    def _run_of(self, ids: set[int]) -> Run | None:
        for run in reversed(self.runs):
            model = run.model if run.monitor or run.has_stepped else None
            if model is not None and not ids.isdisjoint(ids_of(model.parameters())):
                return run
        return None

    def _look_for_optimizers(self, ids: set[int]) -> None:
        """Once, for those that were made before the watch. ``ids`` are of the weights in use."""
        if not self._has_looked_for_optimizers:
            self._has_looked_for_optimizers = True
            earlier = OptimizerView.unwrapped(instances_of(Optimizer)).outermost
            wanted = (x for x in earlier if ids & ids_of(weights_of(x)) or not _has_trained(x))
            self._unused.update(dict.fromkeys(wanted))

    def _unused_optimizers(self) -> list[Optimizer]:
        """Those that have not been seen to step, and are no part of a run that has."""
        taken = [
            part
            for run in self.runs
            if run.has_stepped
            for x in run.optimizers
            for part in wrappers_of(x)
        ]
        return OptimizerView.unwrapped([x for x in self._unused if x not in taken]).outermost

    def _may_start(self) -> bool:
        if len(self.runs) >= _RUNS_AT_WILL and self.runs[-1].has_stepped:
            if not self._has_said_too_many:
                self._has_said_too_many = True
                warnings.warn(_TOO_MANY, RuntimeWarning, stacklevel=2)
            if time.monotonic() < self._last_start + _SECONDS_BETWEEN_MORE_RUNS:
                return False
        self._last_start = time.monotonic()
        return True

    def _give_up(self, error: Exception) -> None:
        unfollow_modules(self)
        if self._settings.options.strict:
            raise error
        warnings.warn(
            f"lightning-glorot stopped looking for new runs, and training goes on. The cause: "
            f"{describe(error)} (strict=True raises it instead).",
            RuntimeWarning,
            stacklevel=2,
        )


def _has_trained(optimizer: Optimizer) -> bool:
    """If it goes on training, its next step will show that."""
    return (
        max(map(torch_internals.version_of, weights_of(optimizer)), default=0)
        > _WRITES_TO_INITIALIZE
    )
