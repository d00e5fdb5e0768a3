"""What ``watch`` adds to the steps of small plain loops."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from lightning_glorot import watch

_STEPS = 400


def _unwatched(*args: Any, **options: Any) -> Any:
    return nullcontext()


def _network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


def _quiet_steps(watching: Any, start: Callable[[], Any], stop: Callable[[], Any]) -> Any:
    """Steps that are not measured, with their reads of the record. Returns what ``stop`` does."""
    model = _network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with (
        tempfile.TemporaryDirectory() as folder,
        watching(model, optimizer, every_n_steps=10**9, log_dir=folder) as monitor,
    ):
        for step in range(100 + _STEPS):
            if step == 100:
                start()
            x = torch.randn(64, 8)
            loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
            if monitor:
                monitor.observe(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return stop()


def count_python_calls() -> float:
    """How many ``watch`` adds to each such step."""

    def count(watching: Any) -> int:
        events: list[str] = []
        _quiet_steps(
            watching,
            lambda: sys.setprofile(lambda frame, event, _: events.append(event)),
            lambda: sys.setprofile(None),
        )
        return events.count("call")

    return (count(watch) - count(_unwatched)) / _STEPS


def policy_gradient(watching: Any, updates: int = 200, calls: int = 200) -> None:
    model = _network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with watching(model, optimizer):
        for _ in range(updates):
            policies = [model(torch.randn(8)).log_softmax(0) for _ in range(calls)]
            scores = torch.stack([p[p.exp().multinomial(1)] for p in policies])
            (scores[:, 0] * torch.randn(calls)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def plain_steps() -> Iterator[str]:
    def quiet(watching: Any) -> float:
        started: list[float] = []
        stopped = _quiet_steps(
            watching, lambda: started.append(time.perf_counter()), time.perf_counter
        )
        return (stopped - started[0]) / _STEPS

    def episodes(watching: Any) -> float:
        started = time.perf_counter()
        policy_gradient(watching)
        return time.perf_counter() - started

    yield f"A step that is not measured: {count_python_calls():.0f} more Python calls"
    for name, seconds_of, rounds in (("Such a step", quiet, 15), ("Policy gradient", episodes, 3)):
        seconds = np.array([[seconds_of(w) for w in (watch, _unwatched)] for _ in range(rounds)])
        ratio = np.median(seconds[:, 0] / seconds[:, 1])
        yield f"{name}, {np.median(seconds[:, 1]) * 1e3:,.2f} ms: {ratio:.2f}× as long"
