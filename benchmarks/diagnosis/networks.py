"""Small networks of five families, with torch's default weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Make = Callable[[], nn.Module]
CHARACTERS = 128


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, *branch: nn.Module, relu: bool = False) -> None:
        super().__init__()
        self.branch, self.relu = nn.Sequential(*branch), relu

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.branch(x)
        return F.relu(x) if self.relu else x


class Gated(nn.Module):
    """Squeeze and excitation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Conv2d(width, 4, 1), nn.Conv2d(4, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.up(self.down(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def mlp(depth: int, act: Make, *extras: Make, width: int = 96) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in in [784] + [width] * (depth - 1):
        layers += [nn.Linear(fan_in, width), *(extra() for extra in extras), act()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def _stem(channels: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, 16, 4, stride=4, padding=2 if channels == 1 else 0)]


def _conv() -> nn.Module:
    return nn.Conv2d(16, 16, 3, padding=1)


def _head() -> list[nn.Module]:
    return [nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10)]


def cnn(depth: int, act: Make, *extras: Make, channels: int = 1) -> nn.Sequential:
    layers = [*_stem(channels), act()]
    for _ in range(depth - 1):
        layers += [_conv(), *(extra() for extra in extras), act()]
    return nn.Sequential(*layers, *_head())


def resnet(blocks: int, norm: bool, channels: int = 1) -> nn.Sequential:
    def conv() -> list[nn.Module]:
        return [_conv(), nn.BatchNorm2d(16)] if norm else [_conv()]

    body = [Residual(*conv(), nn.ReLU(True), *conv(), relu=True) for _ in range(blocks)]
    return nn.Sequential(*_stem(channels), nn.ReLU(), *body, *_head())


def residual_mlp(blocks: int, norm: bool) -> nn.Sequential:
    def before() -> nn.Module:
        return nn.LayerNorm(64) if norm else nn.Identity()

    body = [
        Residual(before(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(blocks)
    ]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), *body, before(), nn.Linear(64, 10))


class Transformer(nn.Module):
    """torch's encoder, on patches of a digit or, causally, on characters."""

    def __init__(self, blocks: int, pre_norm: bool, text: bool = False, tied: bool = False) -> None:
        super().__init__()
        self.text = text
        self.embed = nn.Embedding(CHARACTERS, 48) if text else nn.Conv2d(1, 48, 7, stride=7)
        self.position = nn.Embedding(16, 48)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(48, 2, 96, 0.0, batch_first=True, norm_first=pre_norm)
            for _ in range(blocks)
        )
        self.norm = nn.LayerNorm(48)
        self.head = nn.Linear(48, CHARACTERS if text else 10)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x) if self.text else self.embed(x).flatten(2).mT
        x = x + self.position(torch.arange(16))
        mask = nn.Transformer.generate_square_subsequent_mask(16) if self.text else None
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        return self.head(x if self.text else x.mean(1))


class Attention(nn.Module):
    """Causal attention, written out."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(48, 144), nn.Linear(48, 48)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / 24**0.5 + nn.Transformer.generate_square_subsequent_mask(16)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def gpt(blocks: int) -> nn.Sequential:
    body = []
    for _ in range(blocks):
        body.append(Residual(nn.LayerNorm(48), Attention()))
        body.append(Residual(nn.LayerNorm(48), nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 48)))
    head = [nn.LayerNorm(48), nn.Linear(48, CHARACTERS)]
    return nn.Sequential(nn.Embedding(CHARACTERS, 48), *body, *head)


class Recurrent(nn.Module):
    """Reads a digit two rows at a time, or characters."""

    def __init__(self, kind: type, layers: int = 1, text: bool = False, **options: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, 56) if text else None
        self.rnn = kind(56, 64, layers, batch_first=True, **options)
        self.head = nn.Linear(64, CHARACTERS if text else 10)

    def forward(self, x: Tensor) -> Tensor:
        if self.embed:
            return self.head(self.rnn(self.embed(x))[0])
        return self.head(self.rnn(x.reshape(-1, 14, 56))[0][:, -1])
