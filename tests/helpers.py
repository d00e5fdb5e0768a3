"""Real Trainers, event files and processes, in a line each."""

import hashlib
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from torchmetrics import MeanMetric, Metric

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
_DATA = Path(os.environ["GLOROT_DATA_DIR"]).resolve() if os.environ.get("GLOROT_DATA_DIR") else None

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]


def real_data(name):
    if _DATA is None or not (_DATA / name).exists():
        pytest.skip(f"needs the real data: set GLOROT_DATA_DIR to a folder with {name}")
    return _DATA / name


def make_trainer(*callbacks, **options):
    defaults = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False}
    return Trainer(callbacks=list(callbacks), **{**QUIET, **defaults, "max_steps": 3, **options})


class Task(LightningModule):
    """Trains any network, with the side effects that users' training steps have."""

    def __init__(self, net, optimizer=None):
        super().__init__()
        self.net = net
        self.make_optimizer = optimizer
        self.mean_loss = MeanMetric(nan_strategy="disable")
        self.history = {"draws": []}
        self.steps = 0

    def loss(self, batch):
        if isinstance(batch, tuple | list):
            return F.cross_entropy(self.net(batch[0]).float(), batch[1])
        return self.net(**batch).loss if isinstance(batch, dict) else self.net(batch)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.steps += 1
        self.history["draws"].append((random.random(), np.random.rand()))
        self.mean_loss.update(loss.detach())
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self.parameters())
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Wrapped(torch.Tensor):
    """Keeps its values in an attribute, as quantized and other wrapper subclasses do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "dtype": values.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout)
        wrapper.inner = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if not (isinstance(args[0], cls) and (op.is_view or op._schema.is_mutable)):
            return result
        wrapped = tree_map_only(torch.Tensor, cls, result)
        return return_and_correct_aliasing(op, args, kwargs or {}, wrapped)


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()


def fingerprint(module):
    """Everything that a monitor promises not to change, as values that compare by their bits."""

    def bits(tensor):
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        flat = tensor.detach().to_dense().cpu().contiguous().flatten()
        return digest(flat.view(torch.uint8).tolist())

    metrics = [m for m in module.modules() if isinstance(m, Metric)]
    return {
        "parameters": {name: bits(p) for name, p in module.named_parameters()},
        "gradients": [p.grad is None or bits(p.grad) for p in module.parameters()],
        "buffers": {name: bits(b) for name, b in module.named_buffers()},
        "modes": [m.training for m in module.modules()],
        "metrics": [[m.update_count, *map(bits, m.metric_state.values())] for m in metrics],
        "attributes": repr([getattr(module, name, None) for name in ("history", "steps")]),
        "torch": bits(torch.get_rng_state()),
        "cuda": torch.cuda.is_initialized() and bits(torch.cuda.get_rng_state()),
        "python": digest(random.getstate()),
        "numpy": digest(np.random.get_state()[1:3]),
    }


def nothing_is_hooked():
    hooks = torch.nn.modules.module
    global_hooks = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return not global_hooks and not torch._C._len_torch_function_stack()


def read_events(folder):
    everything = {"histograms": 0, "scalars": 0, "images": 0, "tensors": 0}
    return EventAccumulator(str(folder), size_guidance=everything).Reload()


def all_tags(events):
    return [
        tag
        for kind in ("scalars", "histograms", "images", "tensors")
        for tag in events.Tags()[kind]
    ]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(**extra):
    folders = [str(ROOT), str(ROOT / "tests/startup"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "", **address, **extra}


def python(*args, check=True, timeout=600, **env):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=environment(**env)
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done
