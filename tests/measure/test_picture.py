from dataclasses import replace

import torch
from torch import nn

from lightning_glorot import probe
from lightning_glorot.measure.picture import by_depth


def below_the_legend(picture):
    return picture.crop((0, 44, *picture.size)).tobytes()


def test_a_line_without_points_is_left_out():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    now, then = probe(model, torch.randn(8, 4)), probe(model, 0.1 * torch.randn(8, 4))
    empty = replace(then, layers={}, parameters={})
    assert below_the_legend(by_depth(now, empty)) == below_the_legend(by_depth(now))
    assert below_the_legend(by_depth(now, then)) != below_the_legend(by_depth(now))
