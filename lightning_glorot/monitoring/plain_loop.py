"""A training loop that is only a model and its optimizers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_glorot._utils import lightning_internals, torch_internals
from lightning_glorot._utils.errors import InputError, absolute_folder
from lightning_glorot.capture.wrappers import unwrap
from lightning_glorot.measure.not_measured import NotMeasured
from lightning_glorot.measure.optimizers import OptimizerView, as_list, layers_of
from lightning_glorot.monitoring.loop import TrainingLoop
from lightning_glorot.writers.writer import Writer


class PlainLoop(TrainingLoop):
    """It looks through the wrappers of DDP, torch.compile, Fabric and Accelerate.

    Args:
        loss_divisor: What a loss has been divided by, if we first see it in its backward call.

    Attributes:
        wrappers: The outermost modules through which the loop has been seen to call the model.
        loss_is_observed: Whether the user passed us the current loss, before any scaling.
        clips_gradients: Whether the loop has been seen to clip them before an update.
        notes: What could not be seen at this step.
    """

    def __init__(
        self, model: Any, optimizer: Any, scaler: Any, log_dir: str | None, loss_divisor: int = 1
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"Expected model to be a torch.nn.Module, got {type(model).__name__}.")
        self._optimizers = OptimizerView.of(optimizer)
        if scaler is not None and not hasattr(scaler, "unscale_"):
            raise InputError(f"Expected scaler to be a torch.amp.GradScaler, got {scaler!r}.")

        self.model, self.wrappers = unwrap(model), [model]
        scalers = [scaler, *(_scaler_of(w) for item in as_list(optimizer) for w in layers_of(item))]
        self._scaler = next((s for s in scalers if s is not None and s.is_enabled()), None)
        self.has_one_backward = len(self._optimizers.optimizers) == 1
        self.flattens_parameters = any(map(torch_internals.is_flattened, self.model.parameters()))
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        )
        self._folders = [] if log_dir is None else [absolute_folder(log_dir)]
        self._loss_divisor = loss_divisor
        self.steps_done, self.should_stop, self.loss_is_observed = 0, False, False
        self.clips_gradients = False
        self.notes: list[NotMeasured] = []
        self.remember_autocast()

    @property
    @override
    def step(self) -> int:
        return self.steps_done

    @property
    @override
    def optimizers(self) -> OptimizerView:
        return self._optimizers

    @property
    @override
    def scaler(self) -> Any:
        return self._scaler

    @property
    @override
    def loss_divisor(self) -> int:
        return 1 if self.loss_is_observed else self._loss_divisor

    @property
    @override
    def is_loss_scaled(self) -> bool:
        return self._scaler is not None and not self.loss_is_observed

    @override
    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        # A GradScaler sets this on a fused optimizer, which then unscales the gradients itself.
        return getattr(optimizer, "grad_scale", None)

    @override
    def open_writer(self, start: int, run_id: str | None, show: Callable[[str], None]) -> Writer:
        return Writer(self._folders, [], show, start, run_id, self.settings())

    @override
    def stop(self) -> None:
        self.should_stop = True

    def remember_autocast(self) -> None:
        """Note the autocast setting of the forward pass that is starting, for side passes."""
        device = self.device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_on else None
        self._autocast = partial(torch.autocast, device, dtype) if is_on else super().autocast

    @override
    def autocast(self) -> AbstractContextManager[Any]:
        return self._autocast()

    @override
    def not_measured(self) -> list[NotMeasured]:
        return self.notes


def _scaler_of(wrapper: Any) -> Any:
    """Accelerate and Fabric keep their GradScaler where their optimizer wrappers can reach it."""
    scaler = vars(wrapper).get("scaler") or lightning_internals.fabric_scaler(wrapper)
    return scaler if hasattr(scaler, "unscale_") else None
