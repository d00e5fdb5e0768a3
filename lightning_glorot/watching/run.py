"""One run of a plain loop. It can be ended, and then go on from where it was."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot.measure.optimizers import ByHand, OptimizerView
from lightning_glorot.monitoring.diagnosing_monitor import DiagnosingMonitor
from lightning_glorot.monitoring.last_word import LastWord
from lightning_glorot.monitoring.loop import Folder, Loop
from lightning_glorot.monitoring.options import Options
from lightning_glorot.monitoring.results import Results
from lightning_glorot.observe.termination import before_termination
from lightning_glorot.watching.models import Models, ids_of


@dataclass(frozen=True)
class Settings:
    """What all runs of one ``watch`` share. ``next_folder`` gives each run its own."""

    options: Options
    next_folder: Folder
    scaler: Any = None
    stream: Literal["stdout", "stderr"] = "stdout"


class Run:
    """Between ``end`` and the next ``start``, it holds the user's objects only weakly.

    Attributes:
        has_returned: Whether it has been started again, after steps and an end.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.folder = settings, cache(settings.next_folder)
        self.results, self.last_word = Results(), LastWord()
        self.results.begin_new_run()
        self.monitor: DiagnosingMonitor | None = None
        self.scaler, self.thread = settings.scaler, threading.get_ident()
        self.has_returned = self._should_stop = False
        self._step = self._first_step = 0
        self._members: dict[str | None, Callable[[], Any]] = {}
        self._optimizers: list[Callable[[], Any]] = []
        self._lent: Loop | None = None
        self._last_update: tuple[int, int] | None = None

    @property
    def step(self) -> int:
        loop = self.monitor.loop if self.monitor else self._lent
        return loop.step if loop else self._step

    @property
    def steps_taken(self) -> int:
        return self.step - self._first_step

    @property
    def has_stepped(self) -> bool:
        tracker = getattr(self.monitor, "tracker", None)
        return bool(self.steps_taken or self._lent or (tracker and tracker.is_mid_step))

    @property
    def has_begun(self) -> bool:
        """Whether it has seen more than forward passes."""
        tracker = getattr(self.monitor, "tracker", None)
        return self.has_stepped or bool(tracker and tracker.backward_passes)

    @property
    def is_likely(self) -> bool:
        """Whether it has not stepped yet, and an optimizer holds weights of its model."""
        model, held = self.model, ids_of(OptimizerView(self.optimizers).parameters)
        return (
            not self.has_stepped and model is not None and bool(held & ids_of(model.parameters()))
        )

    @property
    def is_news(self) -> bool:
        """Whether it has taken steps since its last word."""
        return self.step > max(self._first_step, self.last_word.summary.get("steps", 0))

    @property
    def should_stop(self) -> bool:
        return self.monitor.loop.should_stop if self.monitor else self._should_stop

    @property
    def model(self) -> nn.Module | None:
        """``None`` if it is gone, or if there has been none yet."""
        if self.monitor:
            return self.monitor.loop.wrapper
        found: Any = {name: x for name, get in self._members.items() if (x := get()) is not None}
        return found[None] if None in found else Models(found) if found else None

    @property
    def optimizers(self) -> list[Any]:
        """Those that are left."""
        if self.monitor:
            return [x for x in self.monitor.loop.optimizers.optimizers if not isinstance(x, ByHand)]
        return [x for get in self._optimizers if (x := get()) is not None]

    def is_superseded_by(self, weights: Sequence[Tensor], holders: list[Any]) -> bool:
        """Whether a pass through these weights, some of them its own, belongs to another run.

        Args:
            holders: The optimizers that hold some of them, and have not stepped yet.
        """
        own = ids_of(model.parameters() if (model := self.model) is not None else ())
        new = ids_of(OptimizerView([x for x in holders if x not in self.optimizers]).parameters)
        if not self.has_stepped and self.has_begun and new and new <= own:
            return False  # It makes its optimizers only after the first backward pass.
        if not self.has_stepped:  # Without an optimizer, only the graph shows all of the model.
            is_larger = ids_of(w for w in weights if isinstance(w, nn.Parameter)) - own
            return bool(new or (is_larger and not self.is_likely))
        return bool(new) and (self._has_new_weights() or bool(not self.monitor and new - own))

    def _has_new_weights(self) -> bool:
        """Whether they have been initialized or loaded since the last update."""
        model, last = (
            self.model,
            self.monitor.tracker.last_update if self.monitor else self._last_update,
        )
        weights = model.parameters() if model is not None else ()
        return last is not None and last not in (
            (id(w), torch_internals.version_of(w)) for w in weights
        )

    def start(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        *,
        was_given: bool = False,
        is_late: bool = False,
    ) -> None:
        """Without optimizers, the loop is taken to update the weights by hand."""
        loop = Loop(model, optimizers, self.scaler, self.folder)
        loop.step, loop.stream, loop.was_given = self._step, self.settings.stream, was_given
        self.has_returned, self.thread = bool(self.steps_taken), threading.get_ident()
        monitor = DiagnosingMonitor("GlorotMonitor", loop, self.settings.options, self.results)
        self.monitor, self.observe = monitor, monitor.attachments.guarded(monitor.observe)
        monitor.attachments.callback(before_termination(lambda: self.end(SystemExit())))
        try:
            monitor.enter(monitor.start)
            if not optimizers:
                monitor.enter(monitor.use_optimizers, [ByHand(model.parameters())])
            monitor.enter(monitor.begin_step, is_late)
        except BaseException:
            self.cancel()
            raise

    def lend(self, loop: Loop) -> DiagnosingMonitor:
        """A monitor that a trainer's front end starts and ends."""
        loop.folder, loop.stream = self.folder, self.settings.stream
        monitor = DiagnosingMonitor("GlorotMonitor", loop, self.settings.options, self.results)
        self._lent, self.last_word = loop, monitor.last_word
        return monitor

    def take_back(self) -> None:
        self._step, self._lent, self._members = self.step, None, {}

    def end(self, error: BaseException | None = None, *, is_quiet: bool = False) -> None:
        """Show the last word now, unless ``is_quiet`` leaves that to a later call."""
        if monitor := self.monitor:
            loop, monitor.is_quiet, self.last_word = monitor.loop, is_quiet, monitor.last_word
            self._let_go(monitor)
            try:
                monitor.end(error)
            finally:
                self._step, self._should_stop = loop.step, loop.should_stop
        elif not is_quiet:
            self.last_word.show()

    def cancel(self) -> None:
        if monitor := self.monitor:
            self._step = monitor.loop.step
            self._let_go(monitor)
            monitor.cancel()

    def silence(self) -> None:
        """Only stop listening. In a forked process, the files and the ranks are the parent's."""
        if self.monitor:
            self.monitor.attachments.is_live = False

    def log(self, metrics: Any) -> None:
        self.results.metrics.add(self.step, metrics)
        if not self.monitor and self.last_word.summary:
            self.last_word.add_metrics(self.results.metrics.take())

    def state_dict(self) -> dict[str, Any]:
        return {**(self.monitor or self.results).state_dict(), "step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.results.load_state_dict({k: v for k, v in state_dict.items() if k != "step"})
        self._step = self._first_step = state_dict.get("step", 0)
        if monitor := self.monitor:
            monitor.loop.step = self._step
            monitor.enter(monitor.restart)
            monitor.enter(monitor.begin_step)

    def _let_go(self, monitor: DiagnosingMonitor) -> None:
        model, self._optimizers = monitor.loop.wrapper, list(map(weakref.ref, self.optimizers))
        members = model.named_children() if isinstance(model, Models) else [(None, model)]
        self._members = {name: _reference_to(member) for name, member in members}
        self._last_update = getattr(getattr(monitor, "tracker", None), "last_update", None)
        self.monitor = None
        vars(self).pop("observe", None)


def _reference_to(module: nn.Module) -> Callable[[], Any]:
    """Only we hold the module that stands for loose tensors."""
    return (lambda: module) if type(module) is nn.Module else weakref.ref(module)
