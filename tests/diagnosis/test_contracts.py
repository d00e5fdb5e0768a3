"""What every correct run obeys, and findings that must not depend on spelling."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_glorot import watch
from tests.observe.plain import network, sgd, train, warned


@pytest.mark.parametrize("masked_steps", [2, 20])
def test_a_loss_whose_mask_hides_everything(masked_steps):
    with watch(model := network(), optimizer := sgd(model), strict=True) as monitor:
        for step in range(20):
            errors = (model(x := torch.randn(32, 8)) - x[:, :3]).cosh().log()
            (errors * torch.full((32, 1), step >= masked_steps)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert warned(monitor) == ["no_gradient"] * (masked_steps == 20)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_the_arguments_of_a_regression_loss_does_not_matter(order):
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        pair = model(0.2 * torch.randn(64, 4)).flatten(), 10 + 4 * torch.randn(64)
        F.mse_loss(*pair[::order]).backward()
        optimizer.step()
    assert not warned(monitor)


def test_a_usual_decay_is_not_blamed_for_a_huge_learning_rate():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))
    with watch(model, optimizer := torch.optim.AdamW(model.parameters(), 20)) as monitor:
        train(model, optimizer, 40)
    assert warned(monitor) == ["learning_rate"]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muons_decay_is_not_multiplied_by_its_momentum():
    model = nn.Sequential(nn.Linear(8, 64, False), nn.ReLU(), nn.Linear(64, 3, False))
    optimizer = torch.optim.Muon(model.parameters(), 0.001, weight_decay=1.0)
    with watch(model, optimizer, strict=True) as monitor:
        train(model, optimizer)
    assert "weight_decay" not in warned(monitor)
