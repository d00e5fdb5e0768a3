"""Activation and gradient statistics of one training step."""

from contextlib import nullcontext
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot import private
from lightning_glorot.callbacks.batch_source import (
    NO_SIDE_PASS,
    BatchSource,
    flattens_parameters,
    loss_scale,
)
from lightning_glorot.callbacks.task import Task
from lightning_glorot.fused_sgd import FusedSGD
from lightning_glorot.measuring.measurement import Measurement, Needs
from lightning_glorot.measuring.readings import Readings, assemble
from lightning_glorot.selection import Selection

_GRADIENTS = ("backprop_gradients", "weight_gradients")


class StatisticsTask(Task):
    """Watches the real pass where it can, and runs one of its own where it must."""

    def __init__(
        self, trainer: Trainer, batches: BatchSource, selection: Selection | None, needs: Needs
    ) -> None:
        self._trainer, self._batches = trainer, batches
        self._selection, self._needs = selection, needs
        self._watching = self._on_fixed_batch = False
        self._not_measured: list[str] = []

    @override
    def begin(self, batch: Any) -> None:
        trainer, batches = self._trainer, self._batches
        module = trainer.lightning_module
        compiled = batches.compiled or private.is_compiled(module)
        side = batches.side_pass(trainer, batch)
        if not (batches.is_fixed or batches.loss_fn or compiled):
            side = None
        self._measurement = Measurement(
            module, self._selection, self._needs, live=not side, rank=trainer.global_rank
        )
        if side:
            self._on_fixed_batch = batches.is_fixed
            self._measurement.run(side, weight_gradients=batches.is_fixed)
        elif compiled:
            self._not_measured.append(f"the layers of a compiled model: {NO_SIDE_PASS}")
        else:
            self._watching, self._graphs = True, private.graphs_compiled()
            self._measurement.recorder.feed(batch)
            self._measurement.recorder.hooks.attach()

    @override
    def before_backward(self, loss: Tensor) -> None:
        if self._watching:
            self._measurement.recorder.on_loss(loss)
            scale, batches = loss_scale(self._trainer), self._trainer.accumulate_grad_batches
            factor = batches if scale is None else batches / scale
            self._measurement.recorder.gradient_factor = factor

    @override
    def before_step(self, optimizer: Optimizer) -> None:
        if flattens_parameters(self._trainer):
            return
        scale = loss_scale(self._trainer) if private.unscales_by_itself(optimizer) else None
        with optimizer.gradients_shown() if isinstance(optimizer, FusedSGD) else nullcontext():
            self._measurement.before_step(
                (parameter for group in optimizer.param_groups for parameter in group["params"]),
                gradients=not self._on_fixed_batch,
                factor=None if scale is None else 1 / scale,
            )

    @override
    def let_go(self) -> None:
        if not self._watching:
            return
        self._watching = False
        self._measurement.recorder.hooks.detach()
        if private.graphs_compiled() > self._graphs:  # A function, which no module gave away.
            self._batches.compiled = True
            self._not_measured.append("layers inside compiled functions, at this step only")

    @override
    def end(self) -> Readings:
        flattened = flattens_parameters(self._trainer)
        readings = self._measurement.readings(parameters=not flattened)
        if flattened and self._needs.gradients:
            self._not_measured.append("parameters, which FSDP1 and DeepSpeed flatten")
        readings.not_measured.update({reason: [] for reason in self._not_measured})
        if self._on_fixed_batch and not self._trainer.is_global_zero:
            readings.layers = {}  # Rank 0 has counted the same examples.
        return readings

    @override
    def assemble(self, shares: list[Readings]) -> Any:
        snapshot = assemble(shares)
        overflowed = any(any(snapshot.non_finite(family).values()) for family in _GRADIENTS)
        forward_is_finite = not any(snapshot.non_finite("activations").values())
        if overflowed and forward_is_finite and loss_scale(self._trainer) is not None:
            for readings in shares:
                readings.discard(_GRADIENTS, "gradients at steps where the loss scale overflowed")
            return assemble(shares)
        return snapshot
