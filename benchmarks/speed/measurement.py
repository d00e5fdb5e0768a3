"""What one measurement costs."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import profile

from benchmarks.speed.models import Plain, gpt2_small, twelve_blocks
from benchmarks.speed.timing import Fit, alternate, ratio, size_of
from lightning_glorot import MLP, probe, watch
from lightning_glorot.capture.hooks import Hooks


@contextmanager
def training_step(fit: Fit, log_dir: str | None) -> Iterator[Callable[[], None]]:
    """One step of a plain loop, which is measured if there is a folder for the logs."""
    model: Any = fit.model
    optimizer, batches = model.configure_optimizers(), iter(fit.data)
    options = {"log_dir": log_dir, "every_n_steps": 1, "strict": True, "ignore": ["no_progress"]}
    with watch(model, optimizer, **options) if log_dir else nullcontext() as monitor:

        def step() -> None:
            loss = model.training_step(next(batches))
            if monitor:
                monitor.observe(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        yield step


def count_operations(fit: Fit, log_dir: str | None) -> Counter[str]:
    """The operators that the third step calls, views included, but not those that they call."""
    with training_step(fit, log_dir) as step:
        step()
        step()
        with profile() as profiler:
            step()

    def is_inside_another(event: Any) -> bool:
        parent = event.cpu_parent
        return bool(parent) and (parent.name.startswith("aten::") or is_inside_another(parent))

    events = (e for e in profiler.events() if e.name.startswith("aten::"))
    return Counter(event.name for event in events if not is_inside_another(event))


def operations() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        plain, measured = (count_operations(twelve_blocks(), f).total() for f in (None, folder))
    added = measured - plain
    yield f"12 blocks: {added:,} operations, or {added / plain:.1f} steps of {plain:,}"


def _seconds(fit: Callable[[], Fit], steps: int, folder: str) -> np.ndarray:
    """CPU time over all threads ``[2, steps]``, of steps that are plain and that are measured."""
    seconds = np.zeros((2, steps + 1))
    with training_step(fit(), None) as plain, training_step(fit(), folder) as measured:
        for n in range(steps + 1):
            for row, step in enumerate((plain, measured)):
                with nullcontext() if row else Hooks.suspended():  # They wait for the other model.
                    started = time.process_time()
                    step()
                    seconds[row, n] = time.process_time() - started
    return seconds[:, 1:]


def cpu_time() -> Iterator[str]:
    for name, fit, steps in (("12 blocks", twelve_blocks, 40), ("GPT-2 small", gpt2_small, 4)):
        with tempfile.TemporaryDirectory() as folder:
            plain, measured = _seconds(fit, steps, folder)
            size = size_of(folder, "events.*") / (steps + 1) / 1e3
        extra = measured - plain
        yield (
            f"{name}: {np.median(extra) * 1e3:.0f} ms of CPU time, {ratio(extra, plain)} a step; "
            f"{size:.0f} kB of events"
        )


def deep() -> Iterator[str]:
    def fit() -> Fit:
        batch = torch.randn(32, 64), torch.randint(10, (32,))
        return Fit(Plain(MLP(64, 10, [64] * 1000, init="critical"), lr=1e-4), [batch] * 9)

    with tempfile.TemporaryDirectory() as folder:
        plain, measured = _seconds(fit, 5, folder)
    extra = measured - plain
    yield f"1,000 layers: {np.median(extra):.2f} s of CPU time, {ratio(extra, plain)} a step"


class Unrolled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.Linear(16, 8), nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), 8)
        for inputs in x.unbind(1):
            state = self.cell(torch.cat([inputs, state], 1)).tanh()
        return self.head(state)


def unrolled() -> Iterator[str]:
    net = Unrolled()
    inputs = [torch.randn(4, steps, 8) for steps in (400, 4000)]
    short, long = alternate(*(lambda x=x: probe(net, x) for x in inputs), repeats=3)
    yield f"A cell over 4,000 time steps: {np.median(long):.1f} s, {ratio(long, short, 1)} 400"
