"""Scale each layer as the batch reaches it, so that one forward pass settles all of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_glorot._utils.tensors import first_signal, in_full_precision
from lightning_glorot.capture.layer_finder import LayerFinder
from lightning_glorot.initialization.target import InitializationTarget

# For a module: the parameters to scale, and the size that they should bring about.
WantedSizes = Mapping[nn.Module, tuple[Sequence[nn.Parameter], float]]


def rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def calibrate(
    target: InitializationTarget,
    outputs: WantedSizes,
    inputs: WantedSizes | None = None,
    branches: WantedSizes | None = None,
    size: Callable[[Tensor], Tensor] = rms,
) -> None:
    """Scale weights that the target has drawn.

    Args:
        outputs: Modules whose output is linear in the parameters.
        inputs: Modules whose insides are hidden, so that the size of their input must do.
        branches: The ends of residual branches, each with a size relative to its shortcut.
    """
    target.watch(_Calibrator(target, dict(outputs), dict(inputs or {}), dict(branches or {}), size))


class _Calibrator(LayerFinder):
    def __init__(
        self, target: InitializationTarget, outputs: Any, inputs: Any, branches: Any, size: Any
    ) -> None:
        super().__init__(target.model, None, live=False)
        self._target, self._size = target, size
        self._outputs, self._inputs, self._branches = outputs, inputs, branches

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        super().enter(module, args)
        if module in self._inputs and (x := first_signal(args)) is not None:
            self._scale(self._inputs, module, self._measure(x))

    def leave(self, module: nn.Module, output: Any) -> None:
        if module in self._outputs and (z := first_signal(output)) is not None:
            z.data.mul_(self._scale(self._outputs, module, self._measure(z)))
        super().leave(module, output)

    def on_shortcut(self, stream: Tensor, branch: Tensor) -> None:
        end, reference = self.dataflow[branch].source, self._measure(stream)
        if end in self._branches and reference > 0 and 0 not in branch.stride():
            # Never up: a branch that a small factor of its own keeps quiet is meant to be.
            branch.data.mul_(self._scale(self._branches, end, self._measure(branch) / reference, 1))

    def _measure(self, values: Tensor) -> float:
        return self._size(in_full_precision(values.detach())).item()

    def _scale(self, waiting: Any, module: Any, found: float, most: float = math.inf) -> float:
        """A module that is called again keeps the factor from its first call with a signal."""
        if not 0 < found < math.inf:
            return 1.0
        parameters, wanted = waiting.pop(module)
        factor = min(wanted / found, most)
        for parameter in parameters:  # Its stand-in in this pass shares its memory.
            self._target.put(parameter, parameter.detach() * factor)
        return factor
