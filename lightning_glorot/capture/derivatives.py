"""Readying a model, inside ``no_trace``, for derivatives that training never needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_glorot.tensors import map_tensors


@contextmanager
def differentiable_kernels() -> Iterator[None]:
    """Fused attention and cuDNN's RNNs have no second derivative, nor the latter any in eval."""
    # cudnn.flags would also reset the user's other settings.
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def widen(model: nn.Module, batch: Any) -> Any:
    """Give the stand-ins dense gradients and at least float32. Returns the batch to match."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    if not any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()):
        return batch
    model.float()
    return map_tensors(
        lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, batch
    )
