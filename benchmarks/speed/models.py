"""The three models, as their users would write them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.diagnosis import networks
from benchmarks.speed.timing import Fit
from lightning_glorot import MLP, ShapesetDataModule


class Plain(LightningModule):
    def __init__(self, net: nn.Module, optimizer: Any = torch.optim.SGD, lr: float = 0.01) -> None:
        super().__init__()
        self.net, self.optimizer, self.lr = net, optimizer, lr

    def training_step(self, batch: Any) -> Tensor:
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer(self.parameters(), lr=self.lr)


def ready_made(make: Callable[[], Any]) -> DataLoader:
    return DataLoader([make() for _ in range(100)] * 100, batch_size=None)


def mlp(*callbacks: Callback, **options: Any) -> Fit:
    return Fit(MLP(1024, 9, **options), ShapesetDataModule(), callbacks)


def paper_network(width: int = 1000) -> nn.Module:
    hidden = [m for fan_in in (1024, *[width] * 4) for m in (nn.Linear(fan_in, width), nn.Tanh())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 9))


def resnet(*callbacks: Callback, size: int = 64) -> Fit:
    """Six blocks of 16 channels, on batches of 64 colour images."""
    data = ready_made(lambda: (torch.randn(size, 3, 32, 32), torch.randint(10, (size,))))
    return Fit(Plain(networks.resnet(6, True, 3)), data, callbacks)


def transformer(*callbacks: Callback) -> Fit:
    """Four blocks of width 48, on batches of 32 sequences of 16 tokens."""
    data = ready_made(lambda: tuple(torch.randint(networks.CHARACTERS, (2, 32, 16))))
    net = networks.Transformer(4, pre_norm=True, text=True)
    return Fit(Plain(net, torch.optim.AdamW, 1e-3), data, callbacks)


class Decoder(nn.Module):
    """A causal transformer. The default sizes are those of GPT-2 small, with 124M parameters."""

    def __init__(self, width: int = 768, tokens: int = 50257, length: int = 1024) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(tokens, width), nn.Embedding(length, width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, max(width // 64, 4), 4 * width, 0.0, **options)
            for _ in range(12)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, tokens, bias=False)
        self.head.weight = self.embed.weight
        for table in (self.embed, self.position):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position.weight[: ids.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def _next_token(net: Decoder, size: int, length: int, callbacks: Any) -> Fit:
    def batch() -> tuple[Tensor, Tensor]:
        ids = torch.randint(net.embed.num_embeddings, (size, length + 1))
        return ids[:, :-1], ids[:, 1:]

    adamw = partial(torch.optim.AdamW, foreach=True)  # As on a GPU, where that is the default.
    return Fit(Plain(net, adamw, 1e-4), ready_made(batch), callbacks)


def twelve_blocks(*callbacks: Callback) -> Fit:
    """Of width 64, on batches of 8 sequences of 32 tokens."""
    return _next_token(Decoder(64, 256, 32), 8, 32, callbacks)


def gpt2_small(*callbacks: Callback) -> Fit:
    """On batches of 2 sequences of 128 tokens."""
    return _next_token(Decoder(), 2, 128, callbacks)


MODELS = {"MLP": mlp, "ResNet": resnet, "transformer": transformer}
