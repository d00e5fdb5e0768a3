"""Where each tensor of a forward pass came from. It needs no autograd, so frozen layers count."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_glorot.capture.hooks import Call
from lightning_glorot.tensors import is_signal, tensors_in


class Origin(NamedTuple):
    """
    Attributes:
        depth: It grows each time that weights act on the tensor, along its longest path.
        source: The last module on that path with a weight matrix or kernel.
        units: The axis, from the end, and the number of the units that were last computed.
    """

    depth: int = 0
    source: nn.Module | None = None
    units: tuple[int, int] | None = None


class Lineage:
    """Follows tensors from call to call, and keeps none of them alive."""

    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Origin:
        return self._origins.get(tensor, Origin())

    def follow_call(self, call: Call, result: Any) -> None:
        outputs = [t for t in tensors_in(result) if not isinstance(t, nn.Parameter)]
        if not outputs:
            return
        inputs = list(tensors_in((call.args, call.kwargs)))
        origin = max((self[t] for t in inputs), key=lambda o: o.depth, default=Origin())
        if any(isinstance(t, nn.Parameter) for t in inputs):
            origin = origin._replace(depth=origin.depth + 1)
        axis = _UNIT_AXES.get(call.name)
        if axis and outputs[0].ndim >= -axis and is_signal(outputs[0]):
            origin = origin._replace(units=(axis, outputs[0].shape[axis]))
        for output in outputs:
            self._origins[output] = origin

    def follow_weights(self, module: nn.Module, output: Tensor) -> None:
        if not isinstance(output, nn.Parameter):
            origin = self[output]
            self._origins[output] = origin._replace(depth=origin.depth + 1, source=module)

    def is_shortcut(self, call: Call) -> bool:
        """Whether this adds a tensor to one that has been through more weights: x + f(x)."""
        if call.name not in ("add", "iadd", "radd") or len(call.args) < 2:
            return False
        a, b = call.args[:2]
        return (
            all(is_signal(t) and not isinstance(t, nn.Parameter) for t in (a, b))
            and a.shape == b.shape
            and a.ndim > 1
            and self[a].depth != self[b].depth
        )

    def unit_axis(self, tensor: Tensor) -> int:
        """Channels after a convolution, else features, wherever a transpose has put them."""
        axis, size = self[tensor].units or (1 if tensor.ndim > 3 else -1, None)
        candidates = [a for a in (axis, *range(1, tensor.ndim)) if a >= -tensor.ndim]
        fitting = [a for a in candidates if size in (None, tensor.shape[a])]
        return (fitting or candidates or [0])[0] % tensor.ndim


_UNIT_AXES = {
    **dict.fromkeys(("linear", "addmm", "matmul", "embedding"), -1),
    **{f"conv{kind}{n}d": -1 - n for kind in ("", "_transpose") for n in (1, 2, 3)},
}
