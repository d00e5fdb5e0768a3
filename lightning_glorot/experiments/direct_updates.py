"""The fast path of the paper's experiments."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import SGD
from typing_extensions import override

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import InputError, whole_number
from lightning_glorot._utils.text import some
from lightning_glorot.experiments.bound_update import ACTIVATIONS, BoundUpdate
from lightning_glorot.experiments.due_steps import free_steps, wants_every_step
from lightning_glorot.experiments.pretraining import PretrainedMLP
from lightning_glorot.experiments.rates import ScaledRatesMLP
from lightning_glorot.measure.optimizers import OptimizerView
from lightning_glorot.models.fused_sgd import FusedSGD, beyond_plain_sgd
from lightning_glorot.models.mlp import MLP

_TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


class DirectUpdates(Callback):
    """Makes most of an ``MLP``'s updates itself, without autograd or Lightning's hooks.

    The run has the same batches, and the same weights up to rounding. ``max_steps``, the logs and
    the checkpoints count every update. Lightning still runs each step whose number is a power of
    two or a multiple of ``interval``, and each at which it logs, validates, saves, measures or ends
    an epoch. Callbacks see those steps alone. If one has an ``on_train_batch_end`` of its own, as
    weight averaging does, Lightning runs every step. On a GPU, an update replays a CUDA graph.

    It needs tanh, sigmoid or softsign, one device, and plain SGD at a constant learning rate. It
    refuses a subclass of your own, whose hooks it would skip.

    Args:
        interval: Lightning runs at least one step in so many.

    Example:
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        >>> trainer = Trainer(callbacks=[DirectUpdates()], max_steps=200, **quiet)
        >>> trainer.fit(MLP(1024, 9, [32, 32]), ShapesetDataModule())
        >>> trainer.global_step
        200
    """

    def __init__(self, interval: int = 50) -> None:
        self.interval = whole_number("interval", interval, 1, 10_000)
        self._bound: dict[tuple[Any, ...], BoundUpdate] = {}
        self._seconds_per_update = 1.0  # A cautious guess, until some have been timed.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bound": {}}

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if what := _beyond_reach(trainer, pl_module):
            raise InputError(f"DirectUpdates cannot honour {what}. Leave out one or the other.")
        # Monitors must see a step end before the updates that follow it, and checkpoints after.
        savers = trainer.checkpoint_callbacks
        others = [c for c in trainer.callbacks if c is not self and c not in savers]
        trainer.callbacks = [*others, self, *savers]
        names = [type(c).__name__ for c in (*others, *savers) if wants_every_step(c)]
        self._stands_back = bool(names)
        if names:
            rank_zero_info(f"DirectUpdates leaves every step to Lightning, for {some(names)}.")

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        first, started = trainer.global_step, time.perf_counter()
        batches = lightning_internals.take_steps(trainer, self._free_steps(trainer, pl_module))
        if not batches:
            return
        like, sizes = pl_module.linears[0].weight, [len(batch[1]) for batch in batches]
        inputs, labels = (
            torch.cat([batch[i] for batch in batches]).to(like.device) for i in (0, 1)
        )
        inputs, targets = inputs.flatten(1).to(like), F.one_hot(labels, pl_module.num_classes)
        is_scaled = isinstance(pl_module, ScaledRatesMLP)
        with torch.no_grad():
            updates = {size: self._update(trainer, pl_module, size) for size in set(sizes)}
            parts = (tensor.split(sizes) for tensor in (inputs, labels, targets.to(like)))
            for step, (x, y, one_hot) in enumerate(zip(*parts, strict=True), first):
                if is_scaled:
                    pl_module.adapt_rates(step, x, y)
                updates[len(x)](x, one_hot)
        torch.autograd.graph.increment_version([*pl_module.linears.parameters()])
        self._seconds_per_update = (time.perf_counter() - started) / len(batches)

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._bound = {}

    def _free_steps(self, trainer: Any, model: MLP) -> int:
        """How many steps come before the next that Lightning must run."""
        done = trainer.global_step
        power_of_two = 1 << (done - 1).bit_length()
        quiet_steps = free_steps(trainer, self._seconds_per_update)
        count = int(min(-done % self.interval, power_of_two - done, quiet_steps))
        # A callback may freeze layers, or add a scheduler or accumulation, in a later epoch.
        return 0 if count <= 0 or self._stands_back or _beyond_reach(trainer, model) else count

    def _update(self, trainer: Any, model: MLP, batch_size: int) -> BoundUpdate:
        lr = OptimizerView(trainer.optimizers).learning_rate or 0.0
        factors = model.rate_factors() if isinstance(model, ScaledRatesMLP) else None
        addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        key = batch_size, lr, *addresses
        if key not in self._bound:
            self._bound = {key: BoundUpdate(model, batch_size, lr, factors)}
        return self._bound[key]


def _beyond_reach(trainer: Any, model: Any) -> str | None:
    if type(model) not in (MLP, PretrainedMLP, ScaledRatesMLP):
        return "a model of another class than MLP, PretrainedMLP or ScaledRatesMLP"
    changes_batches = any(is_overridden(hook, trainer.datamodule) for hook in _TRANSFER_HOOKS)
    changes_layers = not model.allows_side_pass or any(map(is_parametrized, model.linears))
    asked = {
        "this activation": any(type(module) not in ACTIVATIONS for module in model.activations),
        "hooks on the batch or the layers": changes_batches or changes_layers,
        "frozen parameters": not all(p.requires_grad for p in model.parameters()),
        "a scheduler": trainer.lr_scheduler_configs,
    }
    return next(filter(asked.get, asked), None) or beyond_plain_sgd(trainer, SGD, FusedSGD)
