"""Everything that users call, on each workload, in units of its own training step."""

import contextlib
import copy
import ctypes
import gc
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.speed.timing import alternate, ratio, trainer
from benchmarks.speed.workloads import WORKLOADS, Batch, Workload
from lightning_glorot import (
    GlorotMonitor,
    compare,
    diagnose,
    find_learning_rate,
    initialize,
    report,
    watch,
)
from lightning_glorot.cli.main import COMMANDS

STEPS, MEASUREMENTS = 20, 6  # The default schedule measures steps 0, 1, 2, 4, 8 and 16.


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)["loss"]


def adam(parameters: Any, lr: float = 1e-4) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], lr)


def plain_loop(work: Workload, folder: str, is_watched: bool) -> None:
    optimizer = adam(work.model.parameters())
    with watch(log_dir=folder, strict=True) if is_watched else contextlib.nullcontext():
        for batch in work.batches[:STEPS]:
            loss_of(work.model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()


class _Module(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: Batch) -> Tensor:
        return loss_of(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adam(self.parameters())


def in_lightning(work: Workload, folder: str, is_watched: bool) -> None:
    callbacks = [GlorotMonitor(strict=True)] * is_watched
    data = DataLoader(work.batches, batch_size=None)  # type: ignore[arg-type]
    trainer(folder, STEPS, *callbacks).fit(_Module(work.model), data)


def in_transformers(work: Workload, folder: str, is_watched: bool) -> None:
    from transformers import Trainer, TrainingArguments

    from lightning_glorot.integrations.transformers import GlorotCallback

    options = {"save_strategy": "no", "remove_unused_columns": False, "disable_tqdm": True}
    Trainer(
        work.model,
        TrainingArguments(folder, 1, max_steps=STEPS, use_cpu=True, report_to=[], **options),
        lambda batches: batches[0],
        work.batches,
        callbacks=[GlorotCallback(folder, strict=True)] * is_watched,
    ).train()


LOOPS = {"watch": plain_loop, "GlorotMonitor": in_lightning, "GlorotCallback": in_transformers}


def calls_on(work: Workload, folder: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each is to run before the next is made. Each loop runs alone, and then watched."""
    for name, loop in LOOPS.items():
        for label, is_watched in ((f"without {name}", False), (name, True)):
            fresh = work._replace(model=copy.deepcopy(work.model))
            yield label, partial(loop, fresh, str(folder / label), is_watched)
    model, batch = work.model, work.batches[0]
    search = {"max_steps": 1000, "budget": 40, "optimizer": adam, "loss_fn": loss_of}
    yield "diagnose", partial(diagnose, model, batch, loss_of)
    yield "find_learning_rate", partial(find_learning_rate, model, work.batches, **search)
    yield "initialize", partial(initialize, model, "auto", batch, loss_of, overwrite=True)
    yield "compare", partial(compare, folder / "watch", folder / "GlorotMonitor")
    yield "report", lambda: report(folder / "watch").html


def _resident(field: str) -> float:
    """In MiB, as Linux counts it. That includes what the heap loses to fragmentation."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _cost(call: Callable[[], Any]) -> np.ndarray:
    """Seconds, which for a search are those of one update, and the peak of the added memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    torch.manual_seed(0)
    before, started, result = _resident("VmRSS"), time.perf_counter(), call()
    seconds = (time.perf_counter() - started) / (getattr(result, "updates", 0) or 1)
    return np.array([seconds, _resident("VmHWM") - before])


def costs_of(name: str, size: int) -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        return {label: _cost(call) for label, call in calls_on(WORKLOADS[name](size), Path(folder))}


def interfaces() -> Iterator[str]:
    """A monitor's cost is what it adds to a run, and its time is that for one measurement."""
    costs_of("agent", 1)  # It imports all that is needed.
    for name, size in product(WORKLOADS, (1, 10)):
        costs = costs_of(name, size)
        step, training = costs["without watch"] / (STEPS, 1)
        for loop in LOOPS:
            costs[loop] = (costs[loop] - costs.pop(f"without {loop}")) / (MEASUREMENTS, 1)
        times = ", ".join(f"{call} {seconds / step:.1f}" for call, (seconds, _) in costs.items())
        peaks = ", ".join(f"{call} {peak:.0f}" for call, (_, peak) in costs.items())
        yield f"{name}, size {size}, in steps of {step * 1e3:.0f} ms: {times}"
        yield f"{name}, size {size}, in MiB, where training takes {training:.0f}: {peaks}"


_SCRIPT = """
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 1)).parameters())
model(torch.randn(8, 4)).square().mean().backward()
optimizer.step()
"""


def commands() -> Iterator[str]:
    """Each command's help, and a script of one step under ``glorot run``."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_SCRIPT)
        starts = {name: f"-m lightning_glorot {name} --help" for name in COMMANDS}
        starts["run train.py"] = "-m lightning_glorot run train.py"
        options = {"cwd": folder, "capture_output": True, "check": True}
        script, *seconds = alternate(
            *(
                partial(subprocess.run, [sys.executable, *arguments.split()], **options)
                for arguments in ("train.py", *starts.values())
            ),
            repeats=3,
        )
    for name, own in zip(starts, seconds, strict=True):
        yield f"glorot {name}: {np.median(own):.1f} s, {ratio(own, script)} python train.py"
