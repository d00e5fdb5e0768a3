"""How fast the paper's experiments run, and how fast the package loads."""

import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.speed.models import Plain, mlp, paper_network
from benchmarks.speed.timing import Fit, alternate, fit_in_turns, ratio
from lightning_glorot import CIFAR10DataModule, GlorotMonitor, MNISTDataModule, ShapesetDataModule
from lightning_glorot.experiments import DirectUpdates
from lightning_glorot.models.thin_linear import thin_linear


class _Logging(Plain):
    """It logs what ``MLP`` does."""

    def training_step(self, batch: Any) -> Tensor:
        logits = self.net(batch[0])
        self.log("train_loss", loss := F.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log("train_error", (logits.argmax(1) != batch[1]).float().mean())
        return loss


def updates() -> Iterator[str]:
    """All read Shapeset. The fast path also has the default monitor, as in the study."""

    for width, steps in ((1000, 1000), (250, 2500)):
        fused: dict[str, Any] = {"hidden_sizes": [width] * 5, "fused_sgd": True}
        fits = {
            "plain Lightning": Fit(Plain(paper_network(width)), ShapesetDataModule()),
            "plain with two logs": Fit(_Logging(paper_network(width)), ShapesetDataModule()),
            "MLP": mlp(hidden_sizes=[width] * 5),
            "MLP with fused_sgd": mlp(**fused),
            "DirectUpdates": mlp(DirectUpdates(), **fused),
            "DirectUpdates and a monitor": mlp(DirectUpdates(), GlorotMonitor(), **fused),
        }
        seconds = fit_in_turns([*fits.values()], 4 * steps, steps // 5, log_every_n_steps=500)[0]
        seconds = seconds[:, 5:]  # The monitor measures more often in the first 1,000 steps.
        for name, own in zip(fits, seconds, strict=True):
            yield (
                f"Width {width}, {name}: {own.mean() * 5e3 / steps:.2f} ms an update, "
                f"{seconds[0].sum() / own.sum():.2f}× as fast; by turn {ratio(seconds[0], own)}"
            )


def products() -> Iterator[str]:
    """Where an update's time goes: the three thin products of five 1000×1000 layers."""
    weights, x = [torch.randn(1000, 1000) for _ in range(5)], torch.randn(10, 1000)
    columns = x.T.contiguous()
    compiled = torch.compile(F.linear, dynamic=False)

    def ways(turn: Any) -> dict[str, Any]:
        return {
            "in rows": lambda w: x @ turn(w).T,
            "in columns": lambda w: turn(w) @ columns,
            "compiled": lambda w: compiled(x, turn(w)),
            "packed anew": lambda w: F.linear(x.to_mkldnn(), turn(w).to_mkldnn()),
            "by oneDNN": lambda w: thin_linear(x, turn(w)),
        }

    for name, works in {
        "forward": ways(lambda w: w),
        "backward": ways(Tensor.t),
        "update": {
            "in rows": lambda w: w.addmm_(x.T, x, alpha=1e-6),
            "in columns": lambda w: w.addmm_(columns, columns.T, alpha=1e-6),
        },
    }.items():
        repeated = (lambda f=f: deque(map(f, weights * 10), 0) for f in works.values())
        times = np.median(alternate(*repeated), 1) * 100
        yield f"{name}: " + ", ".join(f"{t:.1f} ms {w}" for w, t in zip(works, times, strict=True))
    (large,) = alternate(lambda: weights[0] @ weights[1])
    yield f"The same arithmetic at the speed of a large product: {np.median(large) * 50:.1f} ms"


def shapeset() -> Iterator[str]:
    batches = iter(ShapesetDataModule().train_dataloader())
    (seconds,) = alternate(lambda: deque(islice(batches, 2000), 0))
    yield f"Shapeset: {20_000 / np.median(seconds):,.0f} images a second"


def epochs() -> Iterator[str]:
    """``datasets`` is timed on a tenth of the rows, since it decodes each image every time."""
    for data in (MNISTDataModule(), CIFAR10DataModule()):
        ours = data.train_dataloader()
        rows = datasets.load_dataset(str(data.source), split="train").select(range(len(ours)))
        theirs = DataLoader(rows.with_format("torch"), batch_size=10, shuffle=True)
        slow, fast = alternate(*(lambda b=b: deque(b, 0) for b in (theirs, ours)), repeats=5)
        yield f"An epoch of {type(data).__name__}: {ratio(10 * slow, fast, 0)} as fast as datasets"


_IMPORTS = """
from time import perf_counter as now
start = now()
import lightning
middle = now()
import lightning_glorot
print(middle - start, now() - start)
"""


def imports() -> Iterator[str]:
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORTS]).split() for _ in range(6)]
    theirs, ours = np.array(runs[1:], float).T
    yield f"The import: {ratio(ours, theirs, 3)} lightning's {np.median(theirs):.1f} s"
