"""Draw each weight for the role that it plays, then set its scale on real data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_glorot._utils.tensors import plain_arithmetic
from lightning_glorot.capture.layer_finder import LayerCall
from lightning_glorot.initialization.calibration import WantedSizes, calibrate
from lightning_glorot.initialization.layer_scan import LayerScan
from lightning_glorot.initialization.orthogonal import orthogonal_
from lightning_glorot.initialization.strategies import Sampler, Strategy, VarianceScaling, draw
from lightning_glorot.initialization.target import InitializationTarget
from lightning_glorot.initialization.weights import CONVOLUTIONS, Weight, output_weight

# From this many rectifiers in a row, random weights make all examples look alike.
_DEEP = 12
_LOGITS = 0.5
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)


class Auto(Strategy):
    """docs/initialization.md has the recipe and its reasons."""

    needs_data = True

    def apply(self, target: InitializationTarget) -> None:
        target.watch(scan := LayerScan(target.model))
        plan = _Plan(target, scan)
        draw(target, plan.sampler)
        plan.reset_norms()
        plan.draw_embeddings()
        calibrate(target, plan.outputs(), plan.inputs(), plan.branches())


class _Plan:
    def __init__(self, target: InitializationTarget, scan: LayerScan) -> None:
        self._target, self._scan = target, scan
        self._depth = scan.plain_depth()
        following = scan.following()
        self._curves = {layer: _curve(layer) for layer in following.values()}
        self._following = {module: self._curves[layer] for module, layer in following.items()}
        self._embeddings = [m for m in scan.entered if isinstance(m, nn.Embedding)]
        self._tables = {embedding.weight for embedding in self._embeddings}

    def sampler(self, weight: Weight) -> Sampler:
        module = weight.module
        if weight.parameter in self._tables:  # It is drawn again as an embedding, so spare the QR.
            return VarianceScaling("in")
        if module in self._scan.branch_ends and not weight.parameter.any():
            return _Drawn(gain=0)  # As in LoRA, where the model must start as it was.
        if isinstance(module, _RECURRENT):
            return _recurrent_sampler(
                weight, self._target.names[weight.parameter].rpartition(".")[2]
            )
        layer = self._scan.reads.get(module)
        reads_pairs = layer is not None and self._is_paired(layer.source)
        reads_pairs &= module is not self._scan.head
        is_deep = self._depth >= _DEEP and layer is not None
        return _Drawn(
            paired_outputs=self._is_paired(module),
            paired_inputs=reads_pairs,
            centred=layer in self._curves and self._curves[layer].has_offset and not reads_pairs,
            delta=is_deep and isinstance(module, CONVOLUTIONS) and max(module.stride) == 1,
        )

    def reset_norms(self) -> None:
        for norm, before in self._scan.norms.items():
            own = dict(norm.named_parameters(recurse=False))
            gain = own.get("weight")
            if gain is not None and (gain.any() or before not in self._scan.branch_ends):
                self._target.put(gain, torch.ones(()))
            self._target.put(own.get("bias"), torch.zeros(()))

    def draw_embeddings(self) -> None:
        """All add the same size to the stream: 1, or less if one also makes the logits."""
        factors = {m: self._scan.multipliers.get(m, 1) for m in self._embeddings}
        tied = [m for m in self._embeddings if m.weight in self._target.weights]
        size = min([1, *(_LOGITS * factors[m] / math.sqrt(m.embedding_dim) for m in tied)])
        for embedding, factor in factors.items():
            values = self._target.blank(embedding.weight)
            values.normal_(0, size / factor, generator=self._target.generator)
            if embedding.padding_idx is not None:
                values[embedding.padding_idx] = 0
            self._target.put(embedding.weight, values)

    def outputs(self) -> WantedSizes:
        def size(module: nn.Module) -> float:
            curve = self._following.get(module)
            if curve and curve.reach:  # With q = 1/√L, the gains of all L layers multiply to O(1).
                return curve.reach * self._depth**-0.25
            return _LOGITS if module is self._scan.head else 1.0

        weights = ((module, output_weight(module)) for module in self._scan.entered)
        return {m: ([w], size(m)) for m, w in weights if w is not None and self._is_ours(w)}

    def inputs(self) -> WantedSizes:
        targets: dict[nn.Module, tuple[list[nn.Parameter], float]] = {}
        for module in self._scan.entered:
            if isinstance(module, (nn.MultiheadAttention, *_RECURRENT)):
                own = module.named_parameters(recurse=False)
                first = [p for name, p in own if _reads_input(name) and self._is_ours(p)]
                targets[module] = first, 0.5 if isinstance(module, _RECURRENT) else 1.0
        return targets

    def branches(self) -> WantedSizes:
        """Each of B branches adds 1/B to the stream's variance, so it grows under e-fold."""
        ends = [module for module in self._scan.branch_ends if module is not None]
        last = {module: output_weight(module) for module in ends}
        for norm, before in self._scan.norms.items():
            if before in last:
                last[before] = dict(norm.named_parameters(recurse=False)).get("weight")
        share = max(len(ends), 1) ** -0.5
        return {m: ([w], share) for m, w in last.items() if w is not None and self._is_ours(w)}

    def _is_ours(self, parameter: nn.Parameter) -> bool:
        return parameter in self._target.before and parameter not in self._tables

    def _is_paired(self, module: nn.Module | None) -> bool:
        if module not in self._following or getattr(module, "groups", 1) > 1:
            return False
        is_free = output_weight(module) in self._target.weights
        return self._depth >= _DEEP and self._following[module].rectifies and is_free


class _Curve(NamedTuple):
    """
    Attributes:
        reach: For a bounded activation, the input at which its tangent at 0 meets the asymptote.
        rectifies: Whether φ(x) − φ(−x) is nearly a line, while φ is not.
        has_offset: Whether φ(0) is far from 0, as for the sigmoid.
    """

    reach: float | None = None
    rectifies: bool = False
    has_offset: bool = False


def _curve(layer: LayerCall) -> _Curve:
    x = torch.linspace(-2, 2, 401, dtype=torch.float32, device="cpu")  # Whatever the defaults are.
    try:
        with plain_arithmetic(x.device):
            y = (layer.function or nn.Identity())(x[:, None].clone()).flatten()
    except Exception:  # It has parameters for each unit, or wants another shape.
        return _Curve(rectifies=layer.kind == "prelu")
    odd, slope = (y - y.flip(0)) / 2, float(y[201] - y[199]) / 0.02
    has_offset = abs(float(y[200])) > 0.25 * float(y.max() - y.min())
    if layer.asymptotes:
        low, high = layer.asymptotes
        return _Curve((high - low) / 2 / slope if slope > 0 else None, False, has_offset)
    is_linear = float(torch.cosine_similarity(odd, x, 0)) > 0.98
    is_even_too = float((y - y[200] - odd).norm()) > 0.1 * float(odd.norm())
    return _Curve(None, is_linear and is_even_too, has_offset)


@dataclass(frozen=True)
class _Drawn(Sampler):
    """Orthogonal weights of variance gain²/fan-in.

    Attributes:
        paired_outputs: The second half of the units are the negatives of the first.
        paired_inputs: It reads φ(s) − φ(−s) from such units, which for a rectifier is s.
        centred: Its rows sum to 0, which takes out an offset that all inputs share.
        delta: Only the centre of the kernel is set.
        opens_memory: An LSTM's forget gate starts with a bias of 1.
    """

    gain: float = 1.0
    paired_outputs: bool = False
    paired_inputs: bool = False
    centred: bool = False
    delta: bool = False
    opens_memory: bool = False

    def fill(self, block: Tensor, weight: Weight, generator: torch.Generator | None) -> None:
        part = block.zero_().transpose(0, 1) if weight.is_transposed else block.zero_()
        while self.delta and part.ndim > 2:
            part = part[..., part.shape[-1] // 2]
        pairs = self.paired_outputs, self.paired_inputs
        halves = [math.ceil(n / (1 + paired)) for n, paired in zip(part.shape, pairs, strict=False)]
        orthogonal_(part[: halves[0], : halves[1]], generator)
        for axis, half in enumerate(halves):  # Each second half is the first, negated.
            rest = part.shape[axis] - half
            part.narrow(axis, half, rest).copy_(part.narrow(axis, 0, rest)).neg_()
        if self.centred and halves[1] > 1:
            part -= part.mean(1, keepdim=True)
        block *= self.gain / (weight.fan_in * block.square().mean()).sqrt()

    def fill_bias(self, bias: Tensor, generator: torch.Generator | None) -> None:
        bias.zero_()
        if self.opens_memory:
            bias.chunk(4)[1].fill_(1)


def _reads_input(name: str) -> bool:
    return name.endswith("proj_weight") or name.removesuffix("_reverse") in (
        "weight_ih",
        "weight_ih_l0",
    )


def _recurrent_sampler(weight: Weight, name: str) -> Sampler:
    """Half-open gates shrink the signal in each layer of a stack, and the next makes up for it."""
    is_stacked = name.startswith("weight_ih") and not _reads_input(name)
    gain = {4: 4.0, 3: 2.0}.get(weight.blocks, 1.0) if is_stacked else 1.0
    # In a deep stack, long memories in a row would blur the latest input away.
    remembers = weight.blocks == 4 and getattr(weight.module, "num_layers", 1) <= 2
    return _Drawn(gain, opens_memory=remembers and name.startswith("weight_ih"))
