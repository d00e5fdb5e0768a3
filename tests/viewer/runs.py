"""Small real runs for the report, and what a page holds."""

import json
import re
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from lightning_glorot import watch
from lightning_glorot.writers.run_file import decode


def network(depth=3, activation=nn.Tanh, name="act", gain=1.0):
    torch.manual_seed(0)
    parts = OrderedDict()
    for n in range(depth):
        parts[f"linear{n}"], parts[f"{name}{n}"] = nn.Linear(16, 16), activation()
        nn.init.orthogonal_(parts[f"linear{n}"].weight, gain)
    return nn.Sequential(OrderedDict(parts, head=nn.Linear(16, 2)))


def train(folder, model=None, steps=9, lr=0.1, state=None, inputs=lambda step, x: x, **options):
    """Returns the monitor, each step's loss, and the monitor's state before each step."""
    model = network() if model is None else model
    optimizer, losses, states = torch.optim.SGD(model.parameters(), lr), [], []
    with watch(model, optimizer, log_dir=folder, **{"strict": True} | options) as monitor:
        if state:
            monitor.load_state_dict(state)
        for step in range(steps):
            states.append(monitor.state_dict())
            x = torch.randn(32, 16)
            loss = nn.functional.cross_entropy(model(inputs(step, x)), (x[:, 0] > 0).long())
            monitor.observe(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return monitor, losses, states


def runs_in(page):
    data = re.search(r'<script type="application/json" id="data">(.*?)</script>', page.html)[1]
    return json.loads(data)["runs"]


def grid(run, statistic):
    """``[steps, layers]``."""
    return decode(run["values"][statistic], "<f4").reshape(len(run["steps"]), -1)


def curve(run, name):
    steps, values = (run["curves"][name][part] for part in ("steps", "values"))
    return dict(zip(decode(steps, "<f8").tolist(), decode(values, np.float32), strict=True))
