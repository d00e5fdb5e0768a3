"""The base of the listeners that follow torch functions, and need no layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot.capture.hooks import Call, Hooks
from lightning_glorot.capture.module_kinds import may_take_fast_path


class CallListener:
    """It keeps track of which of the model's modules is running."""

    def __init__(self, model: nn.Module) -> None:
        self.hooks = Hooks(self)
        self.names = {module: name or "model" for name, module in model.named_modules()}
        self.running: list[nn.Module] = []

    @property
    def running_name(self) -> str | None:
        """The innermost running module that is a part of the model."""
        return next((self.names[m] for m in reversed(self.running) if m in self.names), None)

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        self.running.append(module)

    def leave(self, module: nn.Module, output: Any) -> None:
        while module in self.running and self.running.pop() is not module:
            pass  # These modules raised an exception, which the model caught.

    def is_opaque(self, module: nn.Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule) or may_take_fast_path(module)

    def before_call(self, call: Call) -> None:
        pass

    def after_call(self, call: Call, result: Any) -> None:
        pass

    def on_compiled_call(self) -> None:
        pass

    def alias(self, tensor: Tensor, original: Tensor) -> None:
        pass

    def note(self, reason: str, module: nn.Module) -> None:
        pass
