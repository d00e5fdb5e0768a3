"""Measurements that are made entirely in a side pass, before the step."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from typing_extensions import override

from lightning_glorot._utils.ranks import fail_together
from lightning_glorot._utils.tensors import is_sharded
from lightning_glorot.measure.jacobians import measure_jacobians
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.sharpness import (
    DEFAULT_TOLERANCE,
    NoSecondDerivative,
    measure_sharpness,
)
from lightning_glorot.measure.side_pass import SidePass
from lightning_glorot.measure.snapshot import Snapshot
from lightning_glorot.monitoring.task import RunContext, Task

_NO_SIDE_PASS = (
    "it needs a side pass, which lazy modules (at first), TorchScript, FSDP1, and manual "
    "optimization without loss_fn rule out"
)


class SideTask(Task):
    """Every rank runs the pass, since the user's loss may hold a collective. Rank 0's counts."""

    subject: ClassVar[str]

    @abstractmethod
    def measure(self, side: SidePass) -> Snapshot: ...

    @override
    def begin(self, batch: Any) -> None:
        self._snapshot = _not_measured(f"{self.subject}: {_NO_SIDE_PASS}")
        with fail_together(self.run.ranks, self.run.loop.step):
            if side := self.run.batches.side_pass(self.run.loop, batch):
                self._snapshot = self.measure(side)

    @override
    def end(self) -> Snapshot:
        return self._snapshot


class JacobianTask(SideTask):
    subject = "Jacobians"

    def __init__(self, run: RunContext, exact_up_to: int) -> None:
        super().__init__(run)
        self._exact_up_to = exact_up_to

    @override
    def measure(self, side: SidePass) -> Snapshot:
        return measure_jacobians(self.run.loop.model, self.run.selection, side, self._exact_up_to)


class SharpnessTask(SideTask):
    subject = "sharpness"

    def __init__(self, run: RunContext, steps: int) -> None:
        super().__init__(run)
        self._steps = steps

    @override
    def measure(self, side: SidePass) -> Snapshot:
        loop = self.run.loop
        if any(map(is_sharded, loop.model.parameters())):
            return _not_measured("the sharpness of a sharded model")
        # The loss may hold a collective, so ranks must not stop after different numbers of steps.
        tolerance = DEFAULT_TOLERANCE if loop.world_size == 1 else 0.0
        top = partial(
            measure_sharpness, loop.model, self.run.selection, side, self._steps, tolerance
        )
        try:
            snapshot = Snapshot(sharpness=top(), stability_limit=loop.optimizers.stability_limit)
        except NoSecondDerivative as error:
            return _not_measured(f"sharpness ({error})")
        if (adam := loop.optimizers.adam) is None:
            return snapshot
        return replace(
            snapshot,
            preconditioned_sharpness=top(adam.scales),
            preconditioned_stability_limit=adam.stability_limit,
        )


def _not_measured(reason: str) -> Snapshot:
    return Snapshot(not_measured=(NotMeasured(reason),))
