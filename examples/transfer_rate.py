"""Carry a learning rate from one depth to another: by measured sharpness, and by the 1/L rule.

python examples/transfer_rate.py

The laws are exact for scalar chains only, so this tries both on a real network, beside a search.
"""

import argparse
import math

import torch
from torch.nn import functional as F

from lightning_glorot import MLP, ShapesetDataModule, sharpness

Batch = tuple[torch.Tensor, torch.Tensor]
RATES = [2 ** (k / 2) for k in range(-16, 1)]


def network(depth: int) -> MLP:
    torch.manual_seed(0)
    return MLP(1024, 9, [32] * depth, init="critical")


def train(depth: int, lr: float, batch: Batch, steps: int) -> tuple[float, MLP]:
    """Full-batch descent. The loss is the mean of the last ten, so that oscillation counts."""
    model, losses = network(depth), []
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    mean = sum(losses[-10:]) / len(losses[-10:])
    return mean if math.isfinite(mean) else math.inf, model


def search(depth: int, batch: Batch, steps: int) -> float:
    return min(RATES, key=lambda lr: train(depth, lr, batch, steps)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--shallow", type=int, default=4)
    parser.add_argument("--deep", type=int, default=32)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    batch = ShapesetDataModule(pixels="standardized").probe_batch()
    tuned = search(args.shallow, batch, args.steps)
    shallow, deep = (sharpness(network(depth), batch) for depth in (args.shallow, args.deep))
    print(f"Depth {args.shallow}: learning rate {tuned:.3g}, sharpness {shallow:.3g}")
    print(f"Depth {args.deep}: sharpness {deep:.3g}")
    rules = {
        "unchanged": tuned,
        "1/L rule": tuned * args.shallow / args.deep,
        "sharpness ratio": tuned * shallow / deep,
        "full search": search(args.deep, batch, args.steps),
    }
    for name, lr in rules.items():
        loss, model = train(args.deep, lr, batch, args.steps)
        print(
            f"  {name:<16} learning rate {lr:<8.3g} loss {loss:.3f}  "
            f"final sharpness {sharpness(model, batch):<5.3g} 2/lr {2 / lr:.3g}"
        )
