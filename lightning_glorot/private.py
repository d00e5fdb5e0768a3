"""Every use of a private torch or Lightning name, so that an upgrade breaks one file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes


def in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpointed block is recomputed."""
    return torch._C._current_graph_task_id() != -1


def in_transform() -> bool:
    """Whether tensors are torch.func's wrappers, which must not outlive the transform."""
    return torch._C._are_functorch_transforms_active()


@contextmanager
def hidden_from_modes() -> Iterator[None]:
    """Hide our arithmetic from modes; selective checkpointing, for one, counts operations."""
    dispatching = torch._C._len_torch_dispatch_stack()
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes() if dispatching else nullcontext(),
    ):
        yield


def remove_mode(mode: TorchFunctionMode) -> None:
    """Take a mode off the stack from wherever it is: callbacks end in the order they began."""
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _push_mode(other)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile has wrapped the model, one of its modules or one of their methods."""
    return any(
        module._compiled_call_impl is not None
        or any(callable(v) and _is_compiled_function(v) for v in vars(module).values())
        for module in model.modules()
    )


def _is_compiled_function(function: Any) -> bool:
    return "_torchdynamo_orig_callable" in getattr(function, "__dict__", ())


def graphs_compiled() -> int:
    """How many graphs torch.compile has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def thin_product(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T``. Where one has few rows, oneDNN is faster than MKL on AMD."""
    if a.is_cpu and a.dtype == torch.float32 and _HAS_ONEDNN and torch.backends.mkldnn.enabled:
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return a @ b.T


_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def attached_trainer(module: Any) -> Trainer | None:
    """``module.trainer`` raises where there is none."""
    return module._trainer


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether the optimizer is handed gradients that are still scaled, as fused ones are."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def logger_step(trainer: Trainer) -> int:
    """The x axis of Lightning's logs. Unlike global_step, two optimizers do not double it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_step(trainer: Any) -> bool:
    """Whether ``log_every_n_steps`` falls on the step that is running."""
    interval = trainer.log_every_n_steps
    return bool(interval) and (logger_step(trainer) + 1) % interval == 0


def batches_consumed(trainer: Trainer) -> int:
    """How many batches have been trained on, prefetched ones aside."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return progress.processed


def file_writer(events: Any) -> Any:
    """What a SummaryWriter writes through; it is opened again after ``close``."""
    return events._get_file_writer()


def discard_further_events(logger: Any) -> None:
    """After a failed write, a TensorBoardLogger would raise at the user's next ``self.log``."""
    logger._experiment = _DummyExperiment()


def as_training_batch(trainer: Trainer, batch: Any) -> Any:
    """Cast a batch, run the user's transfer hooks and move it, as the training loop does."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
