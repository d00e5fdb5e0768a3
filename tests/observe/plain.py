"""A small task in a plain loop, and what a monitor has recorded of it."""

import json
import signal
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lightning_glorot import report
from tests.helpers import nothing_is_hooked
from tests.viewer.runs import curve, runs_in

ORIGINALS = torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.update


def unwatched(*args, **options):
    """Stands in for ``watch``."""
    return nullcontext(SimpleNamespace(observe=lambda *args: None))


def network(width=32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model):
    x = torch.randn(32, 8)
    return F.cross_entropy(model(x).float(), x[:, :3].argmax(1))


def train(model, optimizer, steps=1):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def bits_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).view(torch.int32).tolist()


def recorded(folder="logs", name="loss"):
    return list(curve(runs_in(report(folder))[-1], name).values())


def summary(folder="logs"):
    return json.loads(Path(folder, "summary.json").read_text())


def warned(monitor):
    return [finding.rule for finding in monitor.findings if finding.severity != "info"]


def nothing_is_attached(*optimizers):
    now = torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.update
    hooks = [o._optimizer_step_pre_hooks or o._optimizer_step_post_hooks for o in optimizers]
    handler = getattr(signal.getsignal(signal.SIGTERM), "__module__", "")
    hooks += [_global_optimizer_pre_hooks, nn.modules.module._global_parameter_registration_hooks]
    return nothing_is_hooked() and now == ORIGINALS and not any(hooks) and "glorot" not in handler
