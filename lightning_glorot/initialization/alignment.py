"""Evidence of training that needs neither targets nor a known loss.

Training gives similar weights to inputs that vary together. An initializer cannot know which do.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_glorot._utils.tensors import first_signal, plain_arithmetic
from lightning_glorot.capture.layer_finder import LayerFinder
from lightning_glorot.initialization.weights import CONVOLUTIONS

_MOST = 1024  # Of examples, and of units.


class Alignment(NamedTuple):
    """
    Attributes:
        p_value: How often independent weights suit the module's input this well.
        misscaling: By what factor weights of this size enlarge or shrink an input.
        source: The module whose output stood for the input, since activations blur the evidence.
    """

    p_value: float
    misscaling: float
    source: str | None


class AlignmentScan(LayerFinder):
    """
    Attributes:
        found: For each dense or convolutional module, by name and in the order of the pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, None, live=False)
        self.found: dict[str | None, Alignment] = {}
        # A weight that is tied, or used again, has helped to make its own input.
        owners = Counter(p for m in model.modules() for p in m.parameters(recurse=False))
        self._unused = {
            module: name or "model"
            for name, module in model.named_modules()
            if isinstance(module, (nn.Linear, *CONVOLUTIONS))
            and all(owners[p] == 1 and p.is_floating_point() for p in module.parameters())
        }
        self._outputs: dict[nn.Module | None, tuple[str, Tensor]] = {}
        self._inputs: dict[nn.Module, tuple[str, Tensor, nn.Module | None]] = {}

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if module in self._unused and (x := first_signal(args)) is not None:
            self._inputs[module] = (
                self._unused.pop(module),
                _rows(x, module),
                self.dataflow[x].source,
            )
        super().enter(module, args)

    def leave(self, module: nn.Module, output: Any) -> None:
        super().leave(module, output)
        if module in self._inputs and (z := first_signal(output)) is not None:
            name, x, before = self._inputs.pop(module)
            source, made = self._outputs.pop(before, (None, x))
            source, x = (source, made) if made.shape[1] == x.shape[1] else (None, x)
            self._outputs[module] = name, _rows(z, module)
            weight: Any = module.weight
            if (w := _rows(weight, module)).shape[1] == x.shape[1]:
                gain = (w.square().mean() * weight[0].numel()).sqrt()
                self.found[name] = Alignment(_p_value(w, x), float(gain.log().abs().exp()), source)


def _rows(values: Tensor, module: nn.Module) -> Tensor:
    """A sample on the host, with a column for each feature or channel."""
    values = values.detach().movedim(-1 if isinstance(module, nn.Linear) else 1, -1)
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: len(rows) // _MOST + 1, :_MOST].to("cpu", torch.float32, copy=True)


def _p_value(weight: Tensor, x: Tensor) -> float:
    """For independent weights, tr(W C Wᵀ) is nearly a χ² variable with the same three moments."""
    with plain_arithmetic(x.device):
        weight = weight - weight[0, 0]  # Otherwise rounding would give a constant some variance.
        x, weight = (x - x.mean(0)) / x.abs().max(), (weight - weight.mean()) / weight.std()
        covariance = (x.T @ x).fill_diagonal_(0)
        covariance /= covariance.norm()
        freedom = (len(weight) / (covariance @ covariance * covariance).sum() ** 2).clamp(max=1e5)
        excess = (weight @ covariance * weight).sum() * (freedom / len(weight)).sqrt()
        return float(torch.special.gammaincc(freedom / 2, (freedom + excess) / 2).nan_to_num(1))
