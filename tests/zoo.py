"""Networks that break naive hooks, each with a batch."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint


class Forward(nn.Module):
    """A module from a function ``forward(self, x)`` and named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.conv2(self.relu(self.norm(self.conv1(x))))
        out += x
        return self.relu(out)


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def labelled(*shape):
    return torch.randn(6, *shape), torch.randint(3, (6,))


def mlp(activation=nn.Tanh, depth=3, width=8):
    hidden = [m for _ in range(depth) for m in (nn.Linear(width, width), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, 3)), labelled(width)


def resnet():
    head = [nn.Dropout(0.2), nn.Flatten(), nn.Linear(100, 3)]
    return nn.Sequential(nn.Conv2d(2, 4, 1), Block(4), Block(4), *head), labelled(2, 5, 5)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


def transformer():
    parts = {"encoder": encoder(), "head": nn.Linear(8, 3)}
    return Forward(lambda m, x: m.head(m.encoder(x).mean(1)), **parts), labelled(5, 8)


def frozen_teacher():
    def forward(m, x):
        padding = torch.arange(5, device=x.device).expand(len(x), 5) >= 4
        with torch.no_grad():
            x = m.teacher(x, src_key_padding_mask=padding)
        return m.head(m.student(x).tanh().sum(1))

    teacher = encoder().eval().requires_grad_(False)
    return Forward(
        forward, teacher=teacher, student=nn.Linear(8, 8), head=nn.Linear(8, 3)
    ), labelled(5, 8)


def recurrent():
    def forward(m, x):
        packed = pack_padded_sequence(x, [5] * len(x), batch_first=True)
        return m.head(m.gru(m.lstm(packed)[0])[1][0])

    parts = {"lstm": nn.LSTM(4, 8, 2), "gru": nn.GRU(8, 8), "head": nn.Linear(8, 3)}
    return Forward(forward, **parts), labelled(5, 4)


def functional_and_tied():
    def forward(m, x):
        x = torch.tanh(m.b(F.relu(m.a(x), inplace=True)))
        return m.head(m.act(m.frozen(m.act(input=m.normed(x).sigmoid()))))

    a, b, normed, frozen = (nn.Linear(8, 8) for _ in range(4))
    b.weight = a.weight
    parts = {"normed": spectral_norm(normed), "frozen": frozen.requires_grad_(False)}
    return Forward(forward, a=a, b=b, **parts, act=nn.GELU(), head=nn.Linear(8, 3)), labelled(8)


def checkpointed(reentrant=False):
    def forward(m, x):
        return m.head(checkpoint(m.body, m.stem(x), use_reentrant=reentrant))

    body = nn.Sequential(
        nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 8), nn.ReLU(True)
    )
    return Forward(forward, stem=nn.Linear(8, 8), body=body, head=nn.Linear(8, 3)), labelled(8)


def lazy():
    return nn.Sequential(
        nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3)
    ), labelled(8)


def scripted():
    fresh = type("Fresh", (nn.Sequential,), {})  # Instances of one class share their profile.
    inner = torch.jit.script(fresh(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()))
    return nn.Sequential(inner, nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)), labelled(8)


def dataclass_batch():
    body, batch = mlp()
    return Forward(lambda m, pair: F.cross_entropy(m.body(pair.x), pair.y), body=body), MutablePair(
        *batch
    )


@dataclass
class MutablePair:
    x: torch.Tensor
    y: torch.Tensor


def sparse_embedding():
    net = nn.Sequential(
        nn.Embedding(9, 4, max_norm=1.0, sparse=True), nn.Flatten(), nn.Tanh(), nn.Linear(8, 3)
    )
    return net, (torch.randint(9, (6, 2)), torch.randint(3, (6,)))


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    ids = torch.randint(20, (6, 7))
    net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))
    return net, {"input_ids": ids, "labels": ids}


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=8,
        patch_size=4,
        num_labels=3,
    )
    x, y = labelled(3, 8, 8)
    return ViTForImageClassification(config), {"pixel_values": x, "labels": y}


def hf_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], num_labels=3)
    x, y = labelled(3, 16, 16)
    return ResNetForImageClassification(config), {"pixel_values": x, "labels": y}


ZOO = {
    build.__name__: build
    for build in (
        mlp,
        resnet,
        transformer,
        frozen_teacher,
        recurrent,
        functional_and_tied,
        checkpointed,
        lazy,
        scripted,
        dataclass_batch,
        sparse_embedding,
        gpt2,
        vit,
        hf_resnet,
    )
} | {"reentrant": lambda: checkpointed(reentrant=True)}
