"""probe() against autograd, on networks that break naive hooks."""

import copy
import gc
import random
import weakref
from collections import Counter
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from lightning_glorot import MLP, probe
from tests import zoo
from tests.helpers import DEVICES, Task, fingerprint, nothing_is_hooked
from tests.zoo import Forward


def std(tensor):
    return pytest.approx(tensor.detach().double().std(correction=0).item(), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "saturated"),
    [
        ("tanh", lambda z: z.abs() > 0.95),
        ("softsign", lambda z: z.abs() > 0.95),
        ("sigmoid", lambda z: (z - 0.5).abs() > 0.475),
        ("relu", None),
        ("gelu", None),
    ],
)
def test_every_field_matches_a_naive_pass_in_float64(device, name, saturated):
    model = MLP(12, 3, [40, 30], activation=name).to(device)
    x, y = 20 * torch.randn(300, 12, device=device), torch.randint(3, (300,), device=device)
    snapshot = probe(model, (x, y))

    twin, z, seen = copy.deepcopy(model).double(), x.double(), []
    for linear, activation in zip(twin.linears, twin.activations, strict=False):
        s = linear(z)
        s.retain_grad()
        z = activation(s)
        seen.append((s, z.detach()))
    F.cross_entropy(twin.linears[-1](z), y).backward()

    assert list(snapshot.layers) == ["activations.0", "activations.1"]
    for layer, (s, z) in zip(snapshot.layers.values(), seen, strict=True):
        assert (layer.kind, layer.activations.num) == (name, z.numel())
        assert layer.activation_mean == pytest.approx(z.mean().item(), abs=1e-5)
        assert (layer.activation_std, layer.backprop_std) == (std(z), std(s.grad))
        assert layer.activation_p98 == pytest.approx(z.abs().quantile(0.98).item(), rel=2e-3)
        share = saturated and pytest.approx(saturated(z).double().mean().item(), abs=2e-4)
        assert layer.saturation == share
    for key, parameter in twin.named_parameters():
        assert snapshot.parameters[key].weight_gradient_std == std(parameter.grad)
        assert snapshot.parameters[key].update_ratio is None


def test_the_margin_is_an_argument():
    x = torch.tensor([[0.0, 0.85, -0.85, 0.99]]).atanh()
    assert probe(nn.Tanh(), x).layers["model"].saturation == 0.25
    assert probe(nn.Tanh(), x, margin=0.1).layers["model"].saturation == 0.75
    assert probe(nn.ReLU6(), x).layers["model"].saturation is None


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(5, 4), (5,)),
        (lambda: nn.Linear(5, 4), (4, 5)),
        (lambda: nn.Linear(5, 4), (4, 4, 5)),
        (lambda: nn.Conv1d(5, 4, 1), (5, 4)),
        (lambda: nn.Conv2d(5, 4, 1), (5, 4, 4)),
    ],
)
@pytest.mark.parametrize(
    "activation", [nn.ReLU, nn.Tanh, lambda: Forward(lambda m, x: x.clamp(min=0))]
)
def test_dead_units_are_units_not_zeros(layer, shape, activation):
    net = nn.Sequential(layer(), activation())
    net[0].bias.data[0] = -100
    assert probe(net, torch.randn(50, *shape)).layers["1"].dead_units == 0.25


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        (lambda: nn.Linear(4, 4), (4,)),
        (lambda: nn.Linear(4, 4), (3, 4)),
        (lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.InstanceNorm1d(4)), (4, 5)),
        (lambda: Forward(lambda m, x: m.a(x)[:, 1::2].mT, a=nn.Linear(4, 4)), (5, 4)),
    ],
)
def test_in_place_relu_on_a_view_gives_the_gradient_before_it(before, shape):
    def as_a_statement(m, x):
        s = m.before(x)
        m.relu(s)
        return s

    before, x = before(), torch.randn(6, *shape)
    net = Forward(as_a_statement, before=before, relu=nn.ReLU(inplace=True))
    layer = probe(net, x, lambda m, x: (m(x) + 1).square().sum()).layers["relu"]
    s = before(x)
    (gradient,) = torch.autograd.grad((s.relu() + 1).square().sum(), s)
    assert (layer.activation_std, layer.backprop_std) == (std(s.relu()), std(gradient))


def test_a_reused_module_pairs_each_call_with_its_gradient():
    net = Forward(lambda m, x: m.act(0.01 * m.act(m.a(x))), a=nn.Linear(4, 4), act=nn.Tanh())
    first, second = probe(net, torch.randn(50, 4)).layers.values()
    assert first.activation_std > 50 * second.activation_std
    assert first.backprop_std < second.backprop_std / 50


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet", {"1.relu": "relu", "1.relu:2": "relu", "1": "residual"}),
        (
            "functional_and_tied",
            {"relu": "relu", "tanh": "tanh", "sigmoid": "sigmoid", "act": "gelu", "act:2": "gelu"},
        ),
        (
            "transformer",
            {
                "encoder.layers.0.self_attn": "attention",
                "encoder.layers.0:relu": "relu",
                "encoder.layers.0": "residual",
            },
        ),
        ("recurrent", {"lstm": "recurrent", "gru": "recurrent"}),
        ("checkpointed", {"body.1": "tanh", "body.4": "relu"}),
    ],
)
def test_layers_are_found_alone_and_once(name, expected):
    layers = probe(*zoo.ZOO[name]()).layers
    assert [(key, layer.kind) for key, layer in layers.items()][: len(expected)] == [
        *expected.items()
    ]
    assert len(layers) in (len(expected), 2 * len(expected))
    assert all(layer.backprop_std > 0 for layer in layers.values())


# transformers 4 makes the second sum in a module of its own.
_SUMS_IN_A_VIT_BLOCK = 2 if metadata.version("transformers").startswith("4.") else 1


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (zoo.gpt2, ["attention", "activation", "residual"] * 2),
        (
            lambda: zoo.gpt2(attn_implementation="eager"),
            ["attention", "activation", "residual"] * 2,
        ),
        (zoo.vit, ["attention", "gelu", *["residual"] * _SUMS_IN_A_VIT_BLOCK] * 2),
        (zoo.hf_resnet, ["relu"] + ["relu", "relu", "relu", "residual"] * 3),
    ],
)
def test_hugging_face_models(build, kinds):
    snapshot = probe(*build())
    assert [layer.kind for layer in snapshot.layers.values()] == kinds
    assert not snapshot.not_measured
    assert all(layer.saturation is None for layer in snapshot.layers.values())


def test_a_network_with_no_activation_is_not_blank():
    assert list(probe(*zoo.mlp(nn.Identity, depth=2)).layers) == ["0", "2", "4"]

    def loop(m, x):
        for linear in m.linears:
            x = x + linear(x)
        return x

    net = Forward(loop, linears=nn.ModuleList(nn.Linear(4, 4) for _ in range(2)))
    assert list(probe(net, torch.randn(5, 4)).layers) == ["add", "add:2"]


@pytest.mark.parametrize(
    ("function", "is_layer"),
    [
        (lambda m, x: torch.sin(30 * x), True),
        (lambda m, x: x.mul_(1 - x.detach().sigmoid()), True),
        (lambda m, x: F.dropout(x), False),
        (lambda m, x: x / x.square().mean(1, keepdim=True).sqrt(), False),
        (lambda m, x: x.T, False),
        (lambda m, x: None, False),
    ],
)
def test_a_users_module_is_an_activation_if_it_acts_like_one(function, is_layer):
    net = Forward(
        lambda m, x: (s := m.a(x).relu() + 1, m.own(x=s))[0],
        a=nn.Linear(4, 4),
        own=Forward(function),
    )
    assert list(probe(net, torch.randn(4, 4)).layers) == ["relu"] + ["own"] * is_layer


def test_parameters_come_in_the_order_of_use():
    parts = {"last": nn.Linear(8, 3), "attention": nn.MultiheadAttention(8, 2)}
    net = Forward(lambda m, x: m.last(m.attention(query=x, key=x, value=x)[0]), **parts)
    names = [name for name in probe(net, torch.randn(5, 8)).parameters if "weight" in name]
    assert names == ["attention.in_proj_weight", "attention.out_proj.weight", "last.weight"]


def test_checkpointing_changes_no_number():
    def selective(m, x):
        def contexts():
            return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

        return checkpoint(m.body, x, use_reentrant=False, context_fn=contexts)

    body, batch = zoo.mlp()
    plain = probe(Forward(lambda m, x: m.body(x), body=body), batch)
    assert (
        probe(Forward(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=body), batch)
        == plain
    )
    assert probe(Forward(selective, body=body), batch) == plain


def test_a_gradient_penalty_is_not_taken_for_the_gradient():
    def loss(m, x):
        out = m(x.requires_grad_()).sum()
        return 1e-3 * out + 0 * torch.autograd.grad(out, x, create_graph=True)[0].sum()

    net, (x, _) = zoo.mlp()
    expected = probe(net, x, lambda m, x: 1e-3 * m(x).sum()).layers["1"].backprop_std
    assert probe(net, x, loss).layers["1"].backprop_std == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("scripted", "TorchScript"), ("recurrent", "gates"), ("reentrant", "reentrant")],
)
def test_limits_are_reported(name, limit):
    assert limit in str(probe(*zoo.ZOO[name]()))


def test_frozen_layers_have_no_gradient_rather_than_zero():
    net, batch = zoo.mlp()
    net[0].requires_grad_(False)
    snapshot = probe(net, batch)
    assert snapshot.layers["1"].backprop_std is None and snapshot.layers["1"].activation_std > 0
    assert snapshot.parameters["0.weight"].weight_gradients is None


@pytest.mark.parametrize("name", sorted(set(zoo.ZOO) - {"lazy"}))
def test_it_changes_nothing(name):
    net, batch = zoo.ZOO[name]()
    task = Task(net)
    task.loss(batch).backward()
    pending = task.loss(batch)
    before = fingerprint(task)
    assert probe(task, batch).layers
    assert fingerprint(task) == before and nothing_is_hooked()
    pending.backward()


def test_it_changes_no_helpers_generators_or_outside_weights():
    class Meter:
        count = 0

    def loss(m, x):
        m.meter.count += 1
        m.state.seen.append(m.numpy.random() + m.python.random())
        m.eval()
        return outside(m(x.add_(torch.rand(1, generator=m.torch)))).sum()

    net, (x, _) = zoo.mlp()
    net = Forward(lambda m, x: m.body(x), body=net, meter=Meter(), state=SimpleNamespace(seen=[]))
    net.numpy, net.python, net.torch = np.random.default_rng(0), random.Random(0), torch.Generator()
    outside, original, state = nn.Linear(3, 1), x.clone(), net.torch.get_state()
    probe(net, x, loss)
    assert (net.meter.count, net.state.seen, net.training, outside.weight.grad) == (
        0,
        [],
        True,
        None,
    )
    assert (net.numpy.random(), net.python.random()) == (
        np.random.default_rng(0).random(),
        random.Random(0).random(),
    )
    assert torch.equal(x, original) and torch.equal(net.torch.get_state(), state)


def test_frozen_dicts_and_data_sets_on_the_model_are_left_alone():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("frozen")

    class Rows(torch.utils.data.TensorDataset):
        pass

    def forward(m, x):
        assert m.rows.tensors[0] is everything and m.config["a"] == m.counts["a"] == 1
        m.counts["a"] += 1
        return x.tanh()

    everything = torch.ones(5)
    net = Forward(forward, config=Frozen(a=1), rows=Rows(everything), counts=Counter("a"))
    assert probe(net, torch.ones(2, 2)).layers and net.counts["a"] == 1


def test_inside_inference_mode():
    net, (x, y) = zoo.mlp()
    expected = probe(net, (x, y))
    with torch.inference_mode():
        assert probe(net, (x.clone(), y.clone())) == expected


def test_no_activation_outlives_its_use():
    def forward(m, x):
        z = m.a(x).relu()
        references.append(weakref.ref(z))
        return z

    references = []
    gc.disable()
    try:
        probe(Forward(forward, a=nn.Linear(4, 4)), torch.randn(3, 4))
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make_batch", "loss"),
    [
        (lambda x, y: (x, y), lambda out, y: F.cross_entropy(out, y)),
        (lambda x, y: {"input": x, "label": y}, lambda out, y: F.cross_entropy(out, y)),
        (
            lambda x, y: [x, F.one_hot(y, 3).float()],
            lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float()),
        ),
    ],
)
def test_default_losses(make_batch, loss):
    net, (x, y) = zoo.mlp()
    assert probe(net, make_batch(x, y)) == probe(net, x, lambda m, x: loss(m(x), y))


def test_a_frozen_dataclass_is_spread_over_forward():
    body, (x, y) = zoo.mlp()
    net = Forward(lambda m, x: m.body(x), body=body)
    assert probe(net, zoo.Pair(x, y)) == probe(net, (x, y))


def test_selecting_layers():
    net, batch = zoo.resnet()
    assert list(probe(net, batch, layers=nn.BatchNorm2d).layers) == ["1.norm", "2.norm"]
    chosen = probe(net, batch, layers=["2.conv*", "1.relu"])
    assert list(chosen.layers) == ["1.relu", "1.relu:2", "2.conv1", "2.conv2"]
    assert {name[:6] for name in chosen.parameters} == {"2.conv"}
    assert list(probe(*zoo.transformer(), layers="*.1:relu").layers) == ["encoder.layers.1:relu"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: probe(*zoo.lazy()), "one forward pass first"),
        (lambda: probe(*zoo.mlp(), layers="encodr.*"), "'encodr.\\*' matches nothing"),
        (lambda: probe(*zoo.mlp(), layers=[3]), "globs or module types"),
        (lambda: probe(*zoo.mlp(), lambda m, b: m(b[0])), "scalar"),
        (lambda: probe(zoo.mlp()[0], (torch.randn(6, 8), torch.randn(6, 2))), "do not fit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert nothing_is_hooked()
