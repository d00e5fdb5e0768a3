"""A compiled model has its layers measured, while the user's step runs once for each batch."""

import itertools
from random import uniform

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lightning_glorot as lg
from lightning_glorot.measure.collectors.dependence import NOT_PROBED
from tests import designs, zoo
from tests.helpers import Task, fingerprint, make_trainer, nothing_is_hooked

# test_promise.py shows with inductor that the bits stay. Here it would only cost time.
BACKEND = {"backend": "aot_eager"}
CALLS = []
# The compiler hides this warning of its own, unless warnings are errors.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    CALLS.clear()


class Counted(Task):
    def training_step(self, batch, batch_idx):
        CALLS.append(batch_idx)
        return self.loss(batch)


def fit(task, batch, *callbacks, **options):
    trainer = make_trainer(*callbacks, **{"max_steps": 1, **options})
    trainer.fit(task, DataLoader([batch] * 4, batch_size=None))
    assert nothing_is_hooked()
    return fingerprint(task)


def in_place(net):
    net.compile(**BACKEND)
    return net


def its_forward(net):
    net.forward = torch.compile(net.forward, **BACKEND)
    return net


def its_class(net):
    class Decorated(nn.Sequential):
        @torch.compile(**BACKEND)
        def forward(self, x):
            for module in self:
                x = module(x)
            return x

    return Decorated(*net)


def each_block(net):
    return nn.Sequential(*(torch.compile(net[n : n + 4], **BACKEND) for n in range(0, 17, 4)))


def checkpointed_blocks(net):
    def forward(m, x):
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    return zoo.Forward(forward, blocks=each_block(net))


FORMS = [
    lambda net: torch.compile(net, **BACKEND),
    *(in_place, its_forward, its_class, each_block, checkpointed_blocks),
]


@pytest.mark.parametrize("compile_", FORMS)
def test_the_numbers_and_findings_are_those_of_the_eager_model(compile_):
    def measured(form, *monitors):
        torch.manual_seed(0)
        net, batch = designs.dense(8, nn.Sigmoid)
        return fit(Counted(form(net)), batch, *monitors)

    eager, first, second = (lg.GlorotMonitor(n, strict=True) for n in (1, 2, 3))
    measured(lambda net: net, eager)
    assert measured(compile_, first, second) == measured(compile_) and CALLS == [0, 0, 0]
    for monitor in (first, second):
        assert not monitor.snapshot.not_measured
        assert list(monitor.snapshot.layers.values()) == list(eager.snapshot.layers.values())
        (found,), (expected,) = monitor.diagnosis.findings, eager.diagnosis.findings
        assert found.message == expected.message


def test_a_replay_changes_no_hooks_statistics_or_generators():
    class Penalized(Counted):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) + sum(feature.abs().mean() for feature in features)
            features.clear()
            return loss

    def trained(*monitors):
        torch.manual_seed(0)
        net, batch = zoo.resnet()
        net[1].register_forward_hook(lambda module, inputs, output: features.append(output))
        return fit(Penalized(torch.compile(net, **BACKEND)), batch, *monitors, max_steps=3)

    features, monitor = [], lg.GlorotMonitor(strict=True)
    assert trained(monitor) == trained()
    assert [layer.backprop_std > 0 for layer in monitor.snapshot.layers.values()] == [True] * 6


def test_blocks_that_share_an_attention_cache():
    def trained(*monitors):
        torch.manual_seed(0)
        net, batch = zoo.gpt2()
        for block in net.transformer.h:
            block.compile(backend="eager")
        return fit(Counted(net), batch, *monitors)

    monitor = lg.GlorotMonitor(strict=True)
    assert trained(monitor) == trained() and len(monitor.snapshot.layers) == 6
    assert monitor.snapshot.not_measured == (NOT_PROBED,)


class Stateful(nn.Module):
    """Each call changes its attribute, its class, a global and an iterator, and draws numbers."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.linear, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.points, self.numbers = torch.quasirandom.SobolEngine(8, seed=0), itertools.count()

    def forward(self, x):
        type(self).calls += 1
        CALLS.append(next(self.numbers))
        x = x + self.points.draw(len(x)) + torch.randn_like(x) + torch.randint(2, x.shape)
        return self.head(F.dropout(self.linear(x).tanh()))


class Derived(Stateful):
    def forward(self, x):
        return super().forward(x)


def test_a_replay_changes_nothing_that_the_users_code_can_reach():
    def trained(*monitors):
        seed_everything(0, verbose=False)
        CALLS.clear()
        Derived.calls, batch = 0, zoo.mlp()[1]
        result = fit(Task(torch.compile(Derived(), backend="eager")), batch, *monitors, max_steps=3)
        return result, list(CALLS), Derived.calls

    alone, monitor = trained(), lg.GlorotMonitor(strict=True)
    assert trained(monitor) == alone and alone[1:] == ([0, 1, 2], 3)
    assert [layer.backprop_std > 0 for layer in monitor.snapshot.layers.values()] == [True]


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (lambda m: np.random.rand(), "generator of Python or NumPy"),
        (lambda m: uniform(1, 2), "generator of Python or NumPy"),
        (lambda m: next(m.stream), "neither copied nor rewound"),
    ],
)
def test_a_module_that_cannot_be_replayed_harmlessly_is_not(scale, cause):
    def trained(*monitors):
        seed_everything(0, verbose=False)
        body, batch = zoo.mlp()
        net = zoo.Forward(lambda m, x: m.body(x) * scale(m), body=body)
        net.stream = (1 + n / 10 for n in range(9))
        return fit(Task(torch.compile(net, backend="eager")), batch, *monitors, max_steps=2)

    assert trained(monitor := lg.GlorotMonitor(strict=True)) == trained()
    assert cause in monitor.snapshot.not_measured[0]


def test_a_replay_that_fails_costs_only_its_own_layers():
    def forward(m, x):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("Eager kernels need more memory.")
        return m.linear(x).relu()

    net, batch = zoo.mlp()
    net.insert(2, in_place(zoo.Forward(forward, linear=nn.Linear(8, 8))))
    fit(Counted(net), batch, monitor := lg.GlorotMonitor(strict=True))
    assert len(monitor.snapshot.layers) == 3 and monitor.diagnosis.healthy
    assert "need more memory. (net.2)" in monitor.snapshot.not_measured[0]


def test_a_compiled_training_step_is_not_replayed_unless_there_is_a_loss_fn():
    class Plain(Counted):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

    net, batch = zoo.mlp()
    default, asked = lg.GlorotMonitor(strict=True), lg.GlorotMonitor(2, loss_fn=Plain.loss)
    trainer = make_trainer(default, asked, max_steps=1)
    trainer.fit(torch.compile(Plain(net), **BACKEND), DataLoader([batch], batch_size=None))
    assert CALLS == [0] and "pass loss_fn" in default.snapshot.not_measured[0]
    assert default.snapshot.parameters and len(asked.snapshot.layers) == 3
