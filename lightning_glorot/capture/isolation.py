"""Run a model and leave it, and every random generator, exactly as they were."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot.capture.hooks import Hooks
from lightning_glorot.capture.saved_state import SavedState, set_gradient_aside


@contextmanager
def isolated_pass(model: nn.Module) -> Iterator[None]:
    """A side pass: autograd is on, and the hooks of other measurements do not see it."""
    check_not_lazy(model)
    with (
        Hooks.paused(),
        Hooks.side_pass(),
        torch.inference_mode(False),
        torch.enable_grad(),
        forked_generators(model),
        SavedState(model),
        run_eagerly(model),
    ):
        silence_logs(model)
        try:
            yield
        except BaseException:
            torch_internals.reset_fsdp2(model)
            raise


@contextmanager
def run_eagerly(model: nn.Module) -> Iterator[None]:
    """Without torch.compile, and without cuDNN's RNNs, which hide the state of their dropout."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(without_cudnn())  # They also have no backward pass in eval mode.
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    # cudnn.flags would also reset the user's other settings.
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def uncached_casts() -> Iterator[None]:
    """Autocast would go on using its copy of a weight that has since been changed."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def contained_backward(model: nn.Module, loss: Tensor) -> Iterator[None]:
    """Put back the ``.grad`` of leaves outside the model, such as a loss function's own weights."""
    own = {id(parameter) for parameter in model.parameters()}
    with ExitStack() as stack:
        for leaf in graph_leaves([loss]):
            if id(leaf) not in own:
                set_gradient_aside(leaf, stack)
        yield


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def check_not_lazy(model: nn.Module) -> None:
    if is_lazy(model):
        raise InputError("The model has lazy modules without weights. Run one forward pass first.")


def silence_logs(model: nn.Module) -> None:
    """Replace ``self.log``, on a copy or until the model's saved state is restored."""
    for module in model.modules():
        if hasattr(module, "log_dict"):
            vars(module).update(log=_ignore, log_dict=_ignore)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
