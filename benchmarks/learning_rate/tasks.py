"""The tasks. Each has more data than a run of 10,000 updates can learn by heart."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, NAdam, Optimizer, RMSprop
from torch.optim import lr_scheduler as schedules

from benchmarks.midway.runs import cross_entropy, forecaster
from benchmarks.programs import parts
from benchmarks.programs.data import ALPHABET, LENGTH, LETTERS, PIXELS, Batch
from lightning_glorot import MLP, MNISTDataModule

HELD_OUT_EXAMPLES = 4096
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


@cache
def digits() -> Batch:
    x, y = next(iter(MNISTDataModule(batch_size=50_000).train_dataloader()))
    return F.avg_pool2d(x, 2).flatten(1), y


@cache
def letters() -> Batch:
    text = re.sub("[^a-z]+", " ", " ".join(topics[key] for key in sorted(topics)).lower())
    windows = torch.tensor(list(map(ALPHABET.index, text))).unfold(0, LENGTH + 1, LENGTH + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[:, :-1], windows[:, 1:]


@cache
def table() -> Batch:
    x = torch.randn(200_000, 9, generator=torch.Generator().manual_seed(0))
    y = x[:, 0].sin() + x[:, 1] * x[:, 2] / 2 + x[:, 3].abs() - x[:, 4] / 2 + x[:, 8] / 5 - 0.8
    return x[:, :8], y[:, None]


@cache
def waves() -> Batch:
    generator = torch.Generator().manual_seed(0)
    phase, speed = torch.rand(2, 200_000, 1, generator=generator)
    clean = torch.sin(6.3 * phase + (0.4 + speed) * torch.arange(9))
    values = (clean + 0.1 * torch.randn(clean.shape, generator=generator))[..., None]
    return values[:, :-1], values[:, 1:]


@cache
def glosses() -> Batch:
    """The first tokens of WordNet's definitions of nouns, and each noun's category."""
    from transformers import AutoTokenizer

    lines = [x for x in Path("/usr/share/wordnet/data.noun").read_text().splitlines() if "|" in x]
    options = {"max_length": 12, "padding": "max_length", "truncation": True}
    texts = [line.partition("| ")[2] for line in lines]
    ids = torch.tensor(AutoTokenizer.from_pretrained(TINY_BERT)(texts, **options)["input_ids"])
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))
    return ids[order], torch.tensor([int(line.split()[1]) - 3 for line in lines])[order]


@cache
def _bert() -> nn.Module:
    from transformers import AutoModel

    with torch.random.fork_rng():
        return AutoModel.from_pretrained(TINY_BERT, add_pooling_layer=False)


class FineTuned(nn.Module):
    """A pre-trained BERT of two layers, with its embeddings frozen and a new head."""

    def __init__(self) -> None:
        super().__init__()
        self.bert, self.head = copy.deepcopy(_bert()).train(), nn.Linear(128, 26)
        self.bert.embeddings.requires_grad_(False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.bert(ids, ids > 0).last_hidden_state[:, 0])


def warm_then(decay: Callable[[float], float], warm_share: float) -> Callable[..., Any]:
    def make(optimizer: Optimizer, steps: int) -> Any:
        def factor(step: int) -> float:
            return min((step + 1) / max(warm_share * steps, 1), decay(step / steps))

        return schedules.LambdaLR(optimizer, factor)

    return make


def one_cycle(optimizer: Optimizer, steps: int) -> Any:
    return schedules.OneCycleLR(optimizer, optimizer.defaults["lr"], steps + 1)


def stairs(optimizer: Optimizer, steps: int) -> Any:
    return schedules.MultiStepLR(optimizer, [steps // 2, 3 * steps // 4])


def cosine(done: float) -> float:
    return (1 + torch.tensor(torch.pi * done).cos().item()) / 2


def linear(done: float) -> float:
    return 1 - done


@dataclass(frozen=True)
class Batches:
    """An endless stream of training batches, which is the same each time that it is read."""

    examples: Batch
    size: int
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        generator, (x, y) = torch.Generator().manual_seed(self.seed), self.examples
        while True:
            rows = torch.randint(HELD_OUT_EXAMPLES, len(x), (self.size,), generator=generator)
            yield x[rows], y[rows]


@dataclass(frozen=True)
class Task:
    network: Callable[[], nn.Module]
    examples: Callable[[], Batch]
    optimizer: Callable[..., Optimizer]
    schedule: Callable[[Optimizer, int], Any] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    batch_size: int = 32

    def model(self, seed: int) -> nn.Module:
        self.examples()
        torch.manual_seed(seed)
        return self.network()

    def batches(self, seed: int) -> Batches:
        return Batches(self.examples(), self.batch_size, seed)

    def loss_fn(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.loss(model(batch[0]), batch[1])


def lstm(width: int = 48) -> nn.Module:
    rnn = parts.Sequences(nn.LSTM(16, width, batch_first=True))
    return nn.Sequential(nn.Embedding(LETTERS, 16), rnn, nn.Linear(width, LETTERS))


def plain_cnn() -> nn.Module:
    first = nn.Unflatten(1, (1, 14, 14)), nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2)
    return nn.Sequential(*first, nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))


def transformer(depth: int = 1) -> nn.Module:
    return parts.LanguageModel(*(parts.Attention() for _ in range(depth)))


mlp, regressor = partial(parts.mlp, PIXELS, 64, 64, 10), partial(parts.mlp, 8, 64, 64, 1)
tanh = partial(parts.mlp, PIXELS, 48, 48, 48, 10, activation=nn.Tanh)
momentum, adam, adamw = (
    partial(SGD, momentum=0.9),
    partial(Adam, fused=True),
    partial(AdamW, fused=True),
)
TUNING = {
    "MLP, Adam": Task(mlp, digits, adam),
    "MLP, momentum, cosine": Task(mlp, digits, momentum, warm_then(cosine, 0)),
    "tanh MLP, SGD": Task(tanh, digits, SGD),
    "CNN, momentum, one cycle": Task(parts.cnn, digits, momentum, one_cycle, batch_size=16),
    "GRU, Adam": Task(forecaster, waves, adam, loss=F.mse_loss),
    "transformer, AdamW, warm-up and cosine": Task(
        transformer, letters, adamw, warm_then(cosine, 0.05), batch_size=8
    ),
    "regression, momentum": Task(regressor, table, momentum, loss=F.mse_loss),
    "regression, RMSprop, linear": Task(
        regressor, table, RMSprop, warm_then(linear, 0), F.mse_loss
    ),
}
HELD_OUT = {
    "LSTM, Adam, stairs": Task(lstm, letters, adam, stairs, batch_size=8),
    "CNN, NAdam": Task(plain_cnn, digits, NAdam),
    "MLP, Adagrad": Task(mlp, digits, Adagrad, batch_size=64),
    "fine-tuned BERT, AdamW, warm-up and linear": Task(
        FineTuned, glosses, adamw, warm_then(linear, 0.1), batch_size=8
    ),
}


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_mlp(depth: int) -> nn.Module:
    blocks = (Residual(nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 48)) for _ in range(depth))
    return nn.Sequential(nn.Linear(PIXELS, 48), *blocks, nn.Linear(48, 10))


def critical_mlp(depth: int) -> nn.Module:
    return MLP(PIXELS, 10, [48] * depth, init="critical")


def wide_mlp(width: int) -> nn.Module:
    return parts.mlp(PIXELS, width, width, 10)


_decay = warm_then(cosine, 0.05)
_FAMILIES = {
    "transformer with Adam at depth": (
        Task(transformer, letters, adam, _decay, batch_size=8),
        (1, 4),
    ),
    "tanh MLP with SGD at depth": (Task(critical_mlp, digits, SGD, _decay), (4, 32)),
    "residual MLP with momentum at depth": (Task(residual_mlp, digits, momentum, _decay), (2, 16)),
    "LSTM with Adam at width": (Task(lstm, letters, adam, _decay, batch_size=8), (16, 128)),
    "MLP with Adam at width": (Task(wide_mlp, digits, adam, _decay), (32, 256)),
    "MLP with momentum at width": (Task(wide_mlp, digits, momentum, _decay), (32, 256)),
}
GROWTH = {family: sizes for family, (_, sizes) in _FAMILIES.items()}
TASKS = (
    TUNING
    | HELD_OUT
    | {
        f"{family} {size}": replace(task, network=partial(task.network, size))
        for family, (task, sizes) in _FAMILIES.items()
        for size in sizes
    }
)
