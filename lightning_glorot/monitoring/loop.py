"""What the core needs to know about a training loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import lightning_internals, torch_internals
from lightning_glorot._utils.rank_exchange import is_alone
from lightning_glorot._utils.terminal import show
from lightning_glorot.capture.wrappers import unwrap
from lightning_glorot.measure.optimizers import OptimizerView, as_list, wrappers_of
from lightning_glorot.measure.side_pass import copy_for
from lightning_glorot.writers.writer import Writer

# Gives the folder for the logs. It is asked only once there is something to write.
Folder = Callable[[], str | None]


class Loop:
    """A plain loop: a model and its optimizers. A trainer's front end adds what only it knows.

    Attributes:
        wrapper: The model as it was given, with any wrappers such as DDP. ``model`` has none.
        step: The number of the step that is running, which is the x axis of the logs.
        position: The epoch and the index of the current batch. What is not known is -1.
        has_events: Whether the front end reports each batch, loss and update itself.
        ends_steps: Whether it reports the end of each step.
        has_one_update: Whether each step is one loss and one optimizer, unlike a GAN's.
        can_repeat_step: Whether the model has a ``training_step`` that only computes a loss.
        flattens_parameters: Whether FSDP1 or DeepSpeed keeps the weights in flat buffers.
        loss_divisor: What the loop divides each loss by, for accumulation, before we see it.
        was_given: Whether the user has named the optimizer, and so may have named a wrong one.
        stream: Where the findings are printed.
        optimizer_source: Where the user's code makes the optimizers, if the loop knows that.
        planned_steps: The length of the run, likewise.
    """

    step, position, loss_divisor = 0, (-1, -1), 1
    has_events = ends_steps = can_repeat_step = should_stop = was_given = False
    stream: Literal["stdout", "stderr"] = "stdout"
    optimizer_source: str | None = None
    planned_steps: int | None = None
    default_probe_batch: Callable[[], Any] | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: Any = None, folder: Folder = lambda: None
    ) -> None:
        self.wrapper, self.model, self.folder = model, unwrap(model), folder
        self.optimizers = OptimizerView.unwrapped(optimizer)
        layers = [layer for item in as_list(optimizer) for layer in wrappers_of(item)]
        scalers = [scaler, *map(lightning_internals.scaler_behind, layers)]
        self.scaler = next((s for s in scalers if s is not None and s.is_enabled()), None)
        self.has_one_update = len(self.optimizers.optimizers) == 1
        self.flattens_parameters = self.optimizers.is_deepspeed or any(
            map(torch_internals.is_flattened, self.model.parameters())
        )
        self.rank, self.world_size = (
            (0, 1) if is_alone() else (dist.get_rank(), dist.get_world_size())
        )

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.model.parameters()), torch.device("cpu"))

    @property
    def are_ranks_coupled(self) -> bool:
        """Whether they are known to train one model, and so to wait for one another anyway."""
        is_wrapped = self.wrapper is not self.model or self.ends_steps
        return is_wrapped or torch_internals.has_sharded_weights(self.model)

    @property
    def may_skip_steps(self) -> bool:
        """Whether a loss scaler skips the updates that are not finite."""
        return self.scaler is not None or self.optimizers.own_loss_scale is not None

    def loss_scale(self) -> Tensor | None:
        """The GradScaler's factor, on the device: ``get_scale`` would wait for it."""
        return self.scaler and self.scaler.scale(torch.ones((), device=self.device))

    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        """The loss scale that is still in the gradients, just before this optimizer's step."""
        return getattr(optimizer, "grad_scale", None)  # A GradScaler sets this on a fused one.

    def remember_autocast(self) -> None:
        """Note the autocast setting of the forward pass that is starting, for side passes."""
        device = self.device.type
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_on else None
        self.autocast = partial(torch.autocast, device, dtype) if is_on else nullcontext

    def prepare_probe_batch(self, batch: Any) -> Any:
        """Move and cast a probe batch, as the loop does a training batch."""
        return copy_for(self.model, batch)

    def logs_this_step(self) -> bool:
        """Whether the user has asked for logs at this step, and so expects the ranks to meet."""
        return False

    def settings(self) -> dict[str, Any]:
        """What a report compares between runs."""
        count = sum(p.numel() for p in self.model.parameters() if not nn.parameter.is_lazy(p))
        found = {"model": type(self.model).__name__, "parameters": f"{count:,}"}
        return found | {"ranks": str(self.world_size)} | self.optimizers.description

    def open_writer(self, start: int, run_id: str | None, show: Callable[[str], None]) -> Writer:
        """The arguments are those of ``Writer``."""
        folders = [folder] if (folder := self.folder()) else []
        return Writer(folders, [], show, start, run_id, self.settings())

    def print(self, text: str) -> None:
        """Show a finding to the user."""
        show(text, self.stream)

    def note(self, text: str) -> None:
        """Likewise, for what matters less."""
        show(text, self.stream)

    def stop(self) -> None:
        """Ask the loop to end after this step. All ranks are asked together."""
        self.should_stop = True
