"""Strategies against their formulas, and fans against what the layers really do."""

import math

import pytest
import torch
from torch import nn

from lightning_glorot import Orthogonal, VarianceScaling, initialize
from tests import zoo


@pytest.mark.parametrize(
    ("strategy", "variance", "bound"),
    [
        ("standard", 1 / (3 * 300), 1 / math.sqrt(300)),
        ("normalized", 2 / 800, math.sqrt(6 / 800)),
        ("Glorot", 2 / 800, math.sqrt(6 / 800)),
        ("xavier", 2 / 800, math.sqrt(6 / 800)),
        ("lecun", 1 / 300, None),
        ("he", 2 / 300, None),
        (VarianceScaling("out", 3.0, "normal"), 9 / 500, None),
        (VarianceScaling("in", 1.0, "truncated_normal"), 1 / 300, 2 / 0.879626 / math.sqrt(300)),
    ],
)
def test_variances_and_bounds(strategy, variance, bound):
    layer = nn.Linear(300, 500)
    initialize(layer, strategy)
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.01)
    largest = layer.weight.abs().max().item()
    assert largest == pytest.approx(bound, rel=1e-3) if bound else largest > 3.5 * variance**0.5
    assert not layer.bias.any()


def hugging_face_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(192, 64), (500, 64)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (nn.Conv1d(32, 96, 5), (4, 32, 400)),
        lambda: (nn.Conv2d(32, 96, 3, groups=4), (2, 32, 100, 100)),
        lambda: (nn.Conv2d(32, 64, 4, stride=2), (2, 32, 100, 100)),
        lambda: (nn.ConvTranspose2d(32, 96, 3, groups=2), (2, 32, 100, 100)),
        lambda: (nn.ConvTranspose1d(96, 32, 4, stride=2), (4, 96, 400)),
        lambda: (nn.Conv3d(32, 64, 1), (2, 32, 6, 6, 6)),
        hugging_face_conv1d,
    ],
)
def test_fan_in_keeps_the_forward_variance_and_fan_out_the_backward(build):
    layer, shape = build()
    x = torch.randn(shape, requires_grad=True)
    initialize(layer, VarianceScaling("in"))
    assert layer(x).var().item() == pytest.approx(1, abs=0.07)
    initialize(layer, VarianceScaling("out"))
    y = layer(x)
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].var().item() == pytest.approx(
        1, abs=0.07
    )


@pytest.mark.parametrize(
    ("module", "name", "blocks"),
    [
        (nn.Linear(6, 9).bfloat16(), "weight", 1),
        (nn.Conv2d(6, 12, 2, groups=3), "weight", 3),
        (nn.LSTM(5, 6), "weight_hh_l0", 4),
        (nn.GRUCell(5, 6), "weight_ih", 3),
        (nn.MultiheadAttention(6, 2), "in_proj_weight", 3),
    ],
)
def test_each_group_gate_and_projection_is_orthogonal(module, name, blocks):
    initialize(module, Orthogonal(gain=2))
    for block in getattr(module, name).chunk(blocks):
        values = torch.linalg.svdvals(block.flatten(1).double())
        assert values.tolist() == pytest.approx([2] * len(values), abs=0.02)
    assert not any(p.any() for key, p in module.named_parameters() if "bias" in key)


def test_frozen_excluded_and_unknown_weights_stay_and_are_reported():
    net, _ = zoo.functional_and_tied()
    before = {name: p.clone() for name, p in net.named_parameters()}
    report = initialize(net, "he", exclude="head")
    changed = {name for name, p in net.named_parameters() if not torch.equal(p, before[name])}
    assert changed == set(report.changed) == {"a.weight", "a.bias", "b.bias"}
    assert set(report.skipped) == {"frozen.weight", "frozen.bias", "normed"}
    assert net.a.weight is net.b.weight


def test_a_generator_makes_it_repeatable_and_spares_the_global_one():
    first, second, state = nn.Linear(4, 4), nn.Linear(4, 4), torch.get_rng_state()
    for layer in (first, second):
        initialize(layer, "he", generator=torch.Generator().manual_seed(3))
    assert torch.equal(first.weight, second.weight) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: initialize(nn.Linear(2, 2), "kaiming"), "Choose from: standard, normalized"),
        (lambda: initialize(nn.LazyLinear(2), "he"), "forward pass"),
        (lambda: initialize(nn.Linear(2, 2), "he", exclude="backbone"), "matches nothing"),
        (lambda: VarianceScaling(fan="avg"), "in, out, mean"),
        (lambda: Orthogonal(gain=-1), "gain"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Dense(nn.Module):
    """It has no bias, as in PyTorch Geometric."""

    def __init__(self, inputs, outputs, size=None, is_transposed=False):
        super().__init__()
        self.is_transposed, shape = is_transposed, (inputs, outputs)
        self.weight = nn.Parameter(torch.randn(shape if is_transposed else shape[::-1]))
        if size:
            setattr(self, size, outputs)

    def forward(self, x):
        return x @ (self.weight if self.is_transposed else self.weight.T)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("size", ["out_features", "out_channels"])
def test_a_dense_layer_without_a_bias_is_known_by_its_declared_size(size, is_transposed):
    initialize(layer := Dense(400, 100, size, is_transposed), "lecun")
    assert layer(torch.randn(500, 400)).var().item() == pytest.approx(1, rel=0.05)


def test_the_result_does_not_advise_the_call_that_has_just_left_the_weights():
    model = nn.Sequential(*(part for _ in range(6) for part in (Dense(32, 32), nn.ReLU())))
    printed = str(initialize(model, "auto", (torch.randn(64, 32), torch.arange(64) % 32)))
    assert "torch.nn.init" in printed and "initialize(" not in printed
