"""What the fingerprints add to a run file, and how long it takes to compare two deep runs."""

import json
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from lightning_glorot import compare, watch

_KINDS = ("rows", "fingerprints", "validation")


def train(folder: str, layers: int, steps: int, lr: float = 1e-3) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(16, 16), nn.Tanh())))
    with watch(model, optimizer := torch.optim.SGD(model.parameters(), lr), log_dir=folder):
        for x in torch.randn(steps, 8, 16):
            (model(x) - x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def sizes(folder: str) -> tuple[int, int]:
    """The bytes of a run file without what only a comparison reads, and those of that."""
    (path,) = Path(folder).glob("*.jsonl")
    records = [(json.loads(line), len(line) + 1) for line in path.read_bytes().splitlines()]
    extra = sum(size if r["kind"] in _KINDS else len(r.get("marks", "")) for r, size in records)
    return path.stat().st_size - extra, extra


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for layers, steps in ((12, 10_000), (1000, 20)):
            train(folder := f"{root}/{layers}", layers, steps)
            rest, extra = sizes(folder)
            print(
                f"{layers} layers, {steps} steps: {extra / 1e3:.0f} kB beside {rest / 1e3:.0f} kB"
            )
        train(f"{root}/other", 1000, 20, lr=2e-3)
        for other in ("other", "1000"):
            started = time.perf_counter()
            stage = compare(folder, f"{root}/{other}").stage
            print(f"1,000 layers, stage {stage}: {time.perf_counter() - started:.2f} s")
