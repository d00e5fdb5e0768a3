"""The weight matrices and kernels of any model, with their true fans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_glorot.capture.module_kinds import has_weights

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, seen as equal blocks along its first axis that are each a map of their own.

    The blocks are a convolution's groups, a recurrent layer's gates, or attention's Q, K and V.

    Attributes:
        fan_in: How many inputs one output sums, on average.
        fan_out: How many outputs one input reaches, on average.
    """

    module: nn.Module
    parameter: nn.Parameter
    bias: nn.Parameter | None
    fan_in: float
    fan_out: float
    blocks: int = 1

    @property
    def is_transposed(self) -> bool:
        """Whether the inputs lie along the first axis."""
        if isinstance(self.module, CONVOLUTIONS):
            return self.module.transposed
        return self.parameter.ndim == 2 and self.parameter.shape[1] != self.fan_in

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.chunk(self.blocks)


def weights_of(module: nn.Module) -> Iterator[Weight]:
    """The module's own weights, where it is known which axis is the input."""
    own = dict(module.named_parameters(recurse=False))
    for name, parameter in own.items():
        if "weight" in name and parameter.ndim > 1 and (layout := _layout(module, name, parameter)):
            bias = own.get("in_proj_bias" if "proj" in name else name.replace("weight", "bias"))
            yield Weight(module, parameter, bias, *layout)


def output_weight(module: nn.Module) -> nn.Parameter | None:
    """The weight that scales the module's output in proportion. An RNN has none."""
    if isinstance(module, nn.MultiheadAttention):
        module = module.out_proj
    weights = [weight.parameter for weight in weights_of(module)]
    return weights[0] if len(weights) == 1 else None


def is_left_out(module: nn.Module) -> bool:
    """Whether the module has weights that ``weights_of`` cannot vouch for."""
    is_plumbing = isinstance(module, nn.utils.parametrize.ParametrizationList)
    return has_weights(module) and not is_plumbing and not any(weights_of(module))


def _layout(module: nn.Module, name: str, weight: Tensor) -> tuple[float, float, int] | None:
    rows, columns, *kernel = weight.shape
    if name.endswith(("_orig", "_g", "_v")):  # The raw part of a weight or spectral norm.
        return None
    if isinstance(module, CONVOLUTIONS):
        taps = math.prod(kernel)
        fan_in = module.in_channels / module.groups * taps
        fan_out = module.out_channels / module.groups * taps
        # With a stride, each position on the finer grid meets only some of the taps.
        stride = math.prod(map(min, module.stride, kernel))
        if module.transposed:
            return fan_in / stride, fan_out, module.groups
        return fan_in, fan_out / stride, module.groups
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        gates = 1 if "_hr" in name else rows // module.hidden_size
        return columns, rows // gates, gates
    if isinstance(module, nn.MultiheadAttention):
        return columns, module.embed_dim, rows // module.embed_dim
    if isinstance(module, nn.Bilinear):
        return columns * kernel[0], rows * kernel[0], 1
    if isinstance(module, nn.Linear):
        return columns, rows, 1
    outputs = _outputs_of(module) if name == "weight" and not kernel else None
    if not outputs or outputs not in (rows, columns):
        return None
    return (columns, rows, 1) if outputs == rows else (rows, columns, 1)


def _outputs_of(module: nn.Module) -> int | None:
    """For a dense layer of someone's own: the length of its bias, or else what it declares."""
    if isinstance(bias := getattr(module, "bias", None), Tensor) and bias.ndim == 1:
        return len(bias)
    declared = (getattr(module, name, None) for name in ("out_features", "out_channels"))
    return next((size for size in declared if isinstance(size, int)), None)
