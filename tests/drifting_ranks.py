"""Run under torchrun: faults that only several ranks can have. Each rank saves its findings."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import lightning_glorot as lg


def findings(fault):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    model, optimizer = (
        nn.parallel.DistributedDataParallel(net),
        torch.optim.SGD(net.parameters(), 0.1),
    )
    torch.manual_seed(0 if fault == "same data" else dist.get_rank())
    options = {"trace_non_finite": fault == "traced nan", "strict": True}
    with lg.watch(model, optimizer, **options) as monitor:
        for step in range(14):
            x, y = torch.randn(16, 8), torch.randint(3, (16,))
            if "nan" in fault and step == 11 and dist.get_rank() == 1:
                x[3, 5] = torch.nan
            monitor.observe(
                loss := F.cross_entropy((net if fault == "bypass" else model)(x), y), (x, y)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return [[f.rule, f.step, f.values.get("column")] for f in monitor.findings]


def break_on_one_rank(wrap):
    """From step 60 on, rank 1 gets inputs of another size."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    optimizer, rank = torch.optim.Adam(model.parameters(), 0.03), dist.get_rank()
    torch.manual_seed(rank)
    with lg.watch(model, optimizer, incident_dir=wrap.__name__, strict=True) as monitor:
        for step in range(90):
            x = torch.randn(64, 8)
            y, x = x[:, :3].argmax(1), x + 99 * (rank == 1 and step >= 60)
            monitor.observe(loss := F.cross_entropy(model(x), y), (x, y))
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    error = monitor._results.timeline.rows["gradient_norm"][-1] / norm.item() - 1
    return [[f.rule, f.step, f.values.get("rank")] for f in monitor.findings], bool(
        abs(error) < 1e-4
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {
        fault: findings(fault) for fault in ("none", "bypass", "same data", "nan", "traced nan")
    }
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        found[wrap.__name__] = break_on_one_rank(wrap)
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
