"""``find_learning_rate``, for a LightningModule or a plain one."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError, whole_number
from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot._utils.rank_exchange import is_alone
from lightning_glorot.capture.isolation import check_not_lazy, silence_logs
from lightning_glorot.capture.loss import LossFn
from lightning_glorot.capture.wrappers import unwrap
from lightning_glorot.tuning.batches import check_loader, has_several_loaders
from lightning_glorot.tuning.find import find_for
from lightning_glorot.tuning.learner import PlainLearner
from lightning_glorot.tuning.result import LearningRateSearch
from lightning_glorot.tuning.sandbox import Sandbox
from lightning_glorot.tuning.search import LEAST_BUDGET, default_budget

_MOST_STEPS = 10**8
_ANY_RATE = 1e-3  # The optimizer is made with this, and only the schedule's shape is kept.


def find_learning_rate(
    model: nn.Module,
    data: Any,
    *,
    max_steps: int,
    budget: int | None = None,
    trainer: Any = None,
    optimizer: Callable[[Any, float], Optimizer] | None = None,
    scheduler: Callable[[Optimizer], Any] | None = None,
    loss_fn: LossFn | None = None,
) -> LearningRateSearch:
    """Suggest a learning rate for a run of this length, from a few short trials.

    It works on copies, so the model, the data and the random generators stay as they were.

    Args:
        model: A LightningModule, which brings its optimizer and schedule, or any module.
        data: A loader, a dict or list of loaders, a DataModule, or a list of batches such as
            ``(x [batch, ...], y [batch])``.
        max_steps: The number of updates in the planned run.
        budget: The most updates to spend. By default it is a tenth of the run, from 200 to 2,000.
        trainer: For a LightningModule: its precision, clipping, accumulation and device are used.
        optimizer: For a plain module: a function from parameters and a learning rate to one.
        scheduler: Likewise, from that optimizer to a scheduler that steps after each update.
        loss_fn: Likewise, as for ``probe``.

    Example:
        >>> x = torch.randn(50, 32, 4)
        >>> batches = list(zip(x, x.sum(2, keepdim=True)))
        >>> model, sgd = nn.Linear(4, 1), torch.optim.SGD
        >>> found = find_learning_rate(model, batches, max_steps=500, optimizer=sgd)
        >>> found.low <= found.lr <= found.high < 1, len(found.trials)
        (True, 5)
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected model to be a torch.nn.Module, got {type(model).__name__}.")
    if not is_alone() and dist.get_world_size() > 1:
        raise InputError("Call find_learning_rate in a single process, before you start the ranks.")
    if torch_internals.has_sharded_weights(model):
        raise InputError("The search runs on one device, so it cannot use a sharded model.")
    check_not_lazy(model)
    max_steps = whole_number("max_steps", max_steps, 1, _MOST_STEPS)
    budget = default_budget(max_steps) if budget is None else budget
    budget = whole_number("budget", budget, LEAST_BUDGET)
    model = unwrap(model) if optimizer is None else model  # It may have been compiled.
    is_own = optimizer is None and is_instance_of(model, "LightningModule")
    if is_own and (scheduler or loss_fn):
        raise InputError(
            "Pass optimizer= too, or else the LightningModule brings all three itself."
        )
    if not is_own and (trainer is not None or not callable(optimizer)):
        raise InputError(
            "Pass either a LightningModule, with any trainer=, or optimizer= as a function from "
            "parameters and a learning rate to an optimizer, such as torch.optim.AdamW."
        )
    if not (hasattr(data, "train_dataloader") or (is_own and data is None)):
        check_loader(data)

    def search_in(sandbox: Sandbox) -> LearningRateSearch:
        find = partial(find_for, sandbox=sandbox, max_steps=max_steps, budget=budget)
        given = (model, data, trainer) if is_own else (model, data, optimizer, scheduler, loss_fn)
        with forked_generators(model), sandbox.copy_of(given) as copies:
            if not is_own:
                return find(_plain_learner(*copies))
            from lightning_glorot.callbacks.trainer_learner import find_in_trainer

            return find_in_trainer(find, max_steps, *copies)

    # Compiling for the copies would change what the user's run finds in the compiler's cache.
    has_compiler = "torch._dynamo" in sys.modules
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager") if has_compiler else nullcontext(),
    ):
        try:
            found = search_in(sandbox := Sandbox(share_arrays=True))
        except ValueError as error:
            if "read-only" not in str(error):  # NumPy says so of a write to a shared array.
                raise
            found = search_in(sandbox := Sandbox(share_arrays=False))
    sandbox.free_memory()
    return found


def _plain_learner(
    model: nn.Module, data: Any, make_optimizer: Any, make_scheduler: Any, loss_fn: LossFn | None
) -> PlainLearner:
    silence_logs(model)
    trained = [p for p in model.parameters() if p.requires_grad] or model.parameters()
    try:
        inspect.signature(make_optimizer).bind(trained, _ANY_RATE)
    except TypeError as error:
        raise InputError(
            "optimizer= is called with two positional arguments, the parameters and a learning "
            f"rate, and this one does not take them ({error})."
        ) from error
    if not isinstance(optimizer := make_optimizer(trained, _ANY_RATE), Optimizer):
        raise InputError(f"Expected optimizer= to return one optimizer, got {optimizer!r}.")
    if hasattr(data, "train_dataloader"):
        data.prepare_data()
        data.setup("fit")
        data = data.train_dataloader()
    if has_several_loaders(data):
        from lightning_glorot.callbacks.trainer_learner import CombinedBatches

        data = CombinedBatches(data)
    scheduler = make_scheduler and make_scheduler(optimizer)
    return PlainLearner(model, data, optimizer, scheduler, loss_fn)
