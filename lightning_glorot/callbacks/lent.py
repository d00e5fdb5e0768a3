"""The callback that ``watch`` lends to a Trainer. It adds nothing to checkpoints or loggers."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot.callbacks.trainer_hooks import DiagnosingHooks
from lightning_glorot.callbacks.trainer_loop import TrainerLoop
from lightning_glorot.monitoring.loop import Loop
from lightning_glorot.monitoring.monitor import Monitor


class _OwnLogs(TrainerLoop):
    open_writer, note = Loop.open_writer, Loop.note

    @override
    def settings(self) -> dict[str, Any]:
        """A hyperparameter may come from the command line, so none is kept that could be text."""
        return {
            name: value
            for name, value in super().settings().items()
            if isinstance(value, int | float) or not name.startswith(("model.", "data."))
        }


def lent_callback(base: type, make_monitor: Callable[[Loop], Monitor]) -> Any:
    """``base`` is the Callback class of the Trainer's own package."""

    class GlorotWatch(DiagnosingHooks, base):
        def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
            """Only now has the module added its own callbacks."""
            if not any(is_instance_of(other, "GlorotMonitor") for other in trainer.callbacks):
                self._begin(make_monitor(_OwnLogs(trainer, list)))

        def __reduce__(self) -> tuple[Any, ...]:
            return base, ()

    return GlorotWatch()
