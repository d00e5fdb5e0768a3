"""Undo whole training steps. The old values wait on the host, and take no device memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_glorot.capture.saved_state import SavedState, set_gradient_aside

_LARGEST_OTHER_TENSOR = 2**24  # A larger one that is no weight or buffer is most likely data.


class HostBackup(SavedState):
    """Like ``SavedState``, but the model keeps its real tensors, for an optimizer to update."""

    def __init__(self, root: Any) -> None:
        super().__init__(root, unasked=False)
        self._buffers = set(root.buffers()) if isinstance(root, nn.Module) else set()

    @override
    def _guard(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @override
    def _stand_in(self, tensor: Tensor) -> Tensor:
        is_state = isinstance(tensor, nn.Parameter) or tensor in self._buffers
        if not is_state and (tensor.numel() > _LARGEST_OTHER_TENSOR or tensor.grad_fn):
            return tensor
        set_gradient_aside(tensor, self._undo)
        values = tensor.detach().to("cpu", copy=True)
        self._undo.callback(_restore, tensor, tensor.data, values, tensor.requires_grad)
        return tensor


def _restore(tensor: Tensor, memory: Tensor, values: Tensor, requires_grad: bool) -> None:
    """A Trainer may have given the tensor other memory, on another device or in another dtype."""
    with torch.inference_mode(memory.is_inference()):
        is_dense = memory.layout == torch.strided
        if not (is_dense and 0 in memory.stride()):  # An expanded tensor cannot have been written.
            memory.copy_(values)
        tensor.grad, tensor.data = None, memory
        tensor.requires_grad_(requires_grad)
