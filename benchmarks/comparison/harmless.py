"""One small program, and the changes to it that alter nothing but rounding."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.programs.data import PIXELS, digits
from lightning_glorot import watch


class Plain:
    """Each subclass differs from this one, or from its ``base``, in one harmless way."""

    base: "type[Plain] | None" = None
    batches, threads, steps = 1, 1, 300

    def network(self) -> nn.Module:
        first = nn.Linear(PIXELS, 128), nn.LayerNorm(128), nn.GELU()
        return nn.Sequential(*first, nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3)

    def loss(self, model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    def clear(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()

    def train(self, folder: str, seed: int = 0) -> None:
        torch.set_num_threads(self.threads)
        torch.manual_seed(seed)
        optimizer, (x, y) = self.optimizer(model := self.network()), digits("train")
        with watch(model, optimizer, log_dir=folder, strict=True) as monitor:
            for step, rows in enumerate(torch.randint(len(x), (self.steps, 64))):
                self.clear(optimizer)
                for part in rows.chunk(self.batches):
                    (self.loss(model, x[part], y[part]) / self.batches).backward()
                optimizer.step()
                if step % 100 == 99:
                    with torch.no_grad():
                        monitor.log({"val_loss": self.loss(model.eval(), *digits("test"))})
                    model.train()
        torch.set_num_threads(1)


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _replacing(index: int, make: Callable[[], nn.Module]) -> Callable[[Plain], nn.Module]:
    def network(self: Plain) -> nn.Module:
        model: Any = Plain.network(self)
        model[index] = make()
        return model

    return network


class NormByHand(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(128)), nn.Parameter(torch.zeros(128))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdim=True)
        return (
            centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * self.gain
            + self.shift
        )


class Again(Plain):
    pass


class Renamed(Plain):
    def network(self) -> nn.Module:
        return nn.Sequential(OrderedDict(zip("fedcba", super().network().children(), strict=True)))


class Nested(Plain):
    def network(self) -> nn.Module:
        model: Any = super().network()
        return nn.Sequential(model[:3], model[3:])


class ReluAsFunction(Plain):
    network = _replacing(4, lambda: Function(lambda x: x.clamp_min(0)))


class ReluInPlace(Plain):
    network = _replacing(4, lambda: nn.ReLU(inplace=True))


class GeluWrittenOut(Plain):
    network = _replacing(2, lambda: Function(lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2))


class NormWrittenOut(Plain):
    network = _replacing(1, NormByHand)


class DropoutOfZero(Plain):
    network = _replacing(4, lambda: nn.Sequential(nn.ReLU(), nn.Dropout(0)))


class Compiled(Plain):
    def network(self) -> Any:
        return torch.compile(super().network())


class Fused(Plain):
    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3, fused=True)


class Foreach(Plain):
    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 2e-3, foreach=True)


class GroupForEachTensor(Plain):
    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW([{"params": [p]} for p in model.parameters()], 2e-3)


class LossInTwoCalls(Plain):
    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.nll_loss(model(x).log_softmax(1), y)


class LossWrittenOut(Plain):
    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        z = model(x)
        return (z.logsumexp(1) - (z * F.one_hot(y, 10)).sum(1)).sum() / len(y)


class Checkpointed(Plain):
    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(checkpoint(model, x, use_reentrant=False), y)


class AccuracyToo(Plain):
    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        ((z := model(x)).argmax(1) == y).float().mean().item()
        return F.cross_entropy(z, y)


class BatchReversed(Plain):
    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x.flip(0)), y.flip(0))


class ZerosKept(Plain):
    def clear(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=False)


class TwoThreads(Plain):
    threads = 2


class Accumulated(Plain):
    batches = 4


class Shorter(Plain):
    steps = 150


class Convolutions(Plain):
    """The bias before the batch norm has a gradient that is rounding alone."""

    def network(self) -> nn.Module:
        first = nn.Unflatten(1, (1, 14, 14)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        return nn.Sequential(
            *first, nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 10)
        )


class ChannelsLast(Convolutions):
    base = Convolutions

    def network(self) -> nn.Module:
        return super().network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class ConvolutionsOnTwoThreads(Convolutions):
    base, threads = Convolutions, 2


class Attention(Plain):
    def network(self) -> nn.Module:
        block = nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True)
        return nn.Sequential(
            nn.Unflatten(1, (14, 14)), nn.Linear(14, 32), block, nn.Flatten(), nn.Linear(448, 10)
        )


class AttentionByMathematics(Attention):
    base = Attention

    def loss(self, model: Any, x: Tensor, y: Tensor) -> Tensor:
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return super().loss(model, x, y)


class AttentionAccumulated(Attention):
    base, batches = Attention, 2


CHANGES = {
    name: value
    for name, value in dict(globals()).items()
    if isinstance(value, type)
    and issubclass(value, Plain)
    and value not in (Plain, Convolutions, Attention)
}
