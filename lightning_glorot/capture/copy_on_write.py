"""Undo in-place changes to tensors, and copy only the values that are actually overwritten."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.tensors import tensors_in


class CopyOnWrite(torch_internals.DispatchMode):
    """Saves the part of a protected tensor that an operation is about to overwrite."""

    def __init__(self) -> None:
        super().__init__()
        self._protected: dict[int, Tensor] = {}  # Holding the tensor keeps its key unique.
        self._saved: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def protect(self, tensor: Tensor) -> None:
        """Watch this tensor, and all that share its memory."""
        self._protected.setdefault(torch_internals.memory_id(tensor), tensor)

    def restore(self) -> None:
        """Write the old values back, the latest first, since the saved parts may overlap."""
        while self._saved:
            _, (target, values) = self._saved.popitem()
            target.copy_(values)
        self._protected.clear()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in torch_internals.written_tensors(func, args, kwargs):
            self._save(tensor)
        result = func(*args, **kwargs)
        # A subclass that wraps other tensors need not share its storage with its own views.
        if types and getattr(func, "is_view", False) and self._is_protected(args[0]):
            for view in tensors_in(result):
                self.protect(view)
        return result

    def _is_protected(self, tensor: Tensor) -> bool:
        return torch_internals.memory_id(tensor) in self._protected

    def _save(self, tensor: Tensor) -> None:
        if not self._is_protected(tensor):
            return
        key: Hashable = torch_internals.memory_id(tensor)
        if tensor.layout == torch.strided:
            key = key, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if key not in self._saved:
            # Through .data, the write that restores is not counted against a pending backward pass.
            self._saved[key] = tensor.data, tensor.detach().clone()
