"""Runs the product on the simulated device, and prints what test_devices.py checks."""

import json
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

import lightning_glorot as lg
from tests import designs, zoo
from tests.observe.plain import recorded
from tests.simulated_device import (
    DEVICE,
    FLOAT64_USES,
    HOST_WAITS,
    OPERATIONS,
    move_module,
    to_device,
)


def network(on_device):
    torch.manual_seed(0)
    net = designs.stack(8, nn.Sigmoid, width=32).insert(0, nn.BatchNorm1d(32))
    batch = designs.labelled(32, size=600)
    return (move_module(net), tuple(map(to_device, batch))) if on_device else (net, batch)


def live(net, batch, steps=20):
    """One measured step, and then others. Returns the waits, and the operations of each step."""
    optimizer, counts = torch.optim.SGD(net.parameters(), lr=0.1), []
    with lg.watch(net, optimizer, every_n_steps=1000, strict=True) as monitor:
        for _ in range(steps):
            before = OPERATIONS.total()
            monitor.observe(loss := F.cross_entropy(net(batch[0]), batch[1]))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(OPERATIONS.total() - before)
        return dict(HOST_WAITS), counts


def cost_of_the_record():
    """Over 200 steps that are not measured: the waits, and the most operations added to one."""
    net, (_, batch) = move_module(designs.stack(8, nn.Tanh, width=32)), network(on_device=True)
    HOST_WAITS.clear()
    waits, counts = live(net, batch, 201)
    before = OPERATIONS.total()
    F.cross_entropy(net(batch[0]), batch[1]).backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    alone = OPERATIONS.total() - before
    return {"waits": sum(waits.values()) - 1, "operations": max(counts[2:]) - alone}


def next_token(net, batch):
    """Here the diagnosis makes its extra backward pass."""
    layers = nn.Embedding(20, 12), nn.Conv1d(12, 12, 1), nn.Tanh(), nn.Linear(12, 20)
    model, ids = move_module(nn.Sequential(*layers)), to_device(torch.randint(20, (6, 13)))
    HOST_WAITS.clear()
    assert lg.diagnose(model, (ids[:, :-1], ids[:, 1:])).findings[0].rule == "target_leak"


def late_nan():
    """The NaN comes at step 23, and the record is next read at step 40."""
    net, (x, y) = network(on_device=True)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with lg.watch(net, optimizer, every_n_steps=100, strict=True) as monitor:
        for step in range(42):
            loss = F.cross_entropy(net(x), y) / float(step != 23)
            monitor.observe(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return monitor.findings[-1].to_dict()


class ToDevice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: to_device(values))
    backward = staticmethod(lambda ctx, gradient: gradient.on_cpu.clone())


def awkward_placements():
    """A model on two devices, a learning rate on the device, and a default device."""
    first, last = nn.Linear(8, 32).requires_grad_(False), move_module(nn.Linear(32, 3))
    net = nn.Sequential(first, nn.ReLU(), zoo.Forward(lambda m, x: ToDevice.apply(x)), last)
    x, y = torch.randn(32, 8, requires_grad=True), to_device(torch.arange(32) % 3)
    optimizer = torch.optim.SGD(last.parameters(), 0.1, foreach=False)
    optimizer.param_groups[0]["lr"] = to_device(torch.tensor(0.25))
    logs = tempfile.TemporaryDirectory()
    with lg.watch(net, optimizer, log_dir=logs.name, strict=True) as monitor, torch.device(DEVICE):
        for _ in range(3):
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return [
        monitor.snapshot.layers["1"].backprop_std > 0,
        *map(float, recorded(logs.name, "learning_rate")),
    ]


def results(on_device):
    net, batch = network(on_device)
    found = [
        lg.diagnose(net, batch).findings[0].values["factor"],
        lg.sharpness(net, batch),
        lg.probe_jacobians(net, batch).jacobian.largest,
        lg.probe_propagation(net, batch).layers["2"].q,
    ]
    for strategy in ("auto", "he", "orthogonal", "lsuv"):
        assert lg.initialize(net, strategy, batch).changed
        found += [layer.activation_std for layer in lg.probe(net, batch).layers.values()]
    return found


def waits(work):
    net, batch = network(on_device=True)
    HOST_WAITS.clear()
    result = work(net, batch)
    return result[0] if work is live else dict(HOST_WAITS)


if __name__ == "__main__":
    report = {"on_cpu": results(False), "on_device": results(True)}
    report["waits"] = {
        work.__name__: waits(work) for work in (lg.diagnose, lg.probe, live, next_token)
    }
    report["late_nan"], report["record"] = late_nan(), cost_of_the_record()
    report["placements"] = awkward_placements()
    report["float64"] = sorted(FLOAT64_USES)
    report["qr"] = [str(operation) for operation in OPERATIONS if "_qr" in str(operation)]
    print(json.dumps(report))
