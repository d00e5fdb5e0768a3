"""Programs with other threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from lightning_glorot import watch
from tests.observe.plain import network, nothing_is_attached, recorded, sgd, train


@contextmanager
def in_background(action):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0005):
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_another_threads_random_numbers_and_results_stay(is_compiled):
    def prefetch():
        drawn.append(
            (np.random.rand(), random.random(), torch.rand((), dtype=torch.float64).item())
        )
        model.made.append(None)

    torch.compiler.reset()
    model, drawn = network().insert(2, nn.Dropout()), []
    model.made = []
    called = torch.compile(model, backend="eager") if is_compiled else model
    train(called, optimizer := sgd(model))  # The compiler itself puts the generators back.
    with in_background(prefetch), watch(called, optimizer, log_dir="logs", strict=True) as monitor:
        train(called, optimizer, 70)
    assert len(model.made) == len(drawn) > 10 and monitor.snapshot.layers["1"].backprop_std
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [len(drawn)] * 3


def test_two_runs_in_two_threads_are_each_measured_in_full():
    def job(depth):
        layers = [m for _ in range(depth) for m in (nn.Linear(64, 64), nn.ReLU())]
        model, seen = nn.Sequential(nn.Linear(8, 64), *layers, nn.Linear(64, 3)), set()
        options = {"every_n_steps": 2, "log_dir": f"logs{depth}", "strict": True}
        with watch(model, optimizer := sgd(model), **options) as monitor:
            for _ in range(40):
                train(model, optimizer)
                seen.add(sum(s.backprop_std is not None for s in monitor.snapshot.layers.values()))
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, (2, 3))) == [{2}, {3}]
    losses = recorded("logs2") + recorded("logs3")
    assert len(losses) == 80 and max(losses) < 1.5 and nothing_is_attached()


class OnTwoGPUs(nn.DataParallel):
    """As there, each part of the batch runs on a thread of its own."""

    def forward(self, x):
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(self.module, x.chunk(2))))


def test_data_parallel_is_named_as_the_obstacle():
    model = OnTwoGPUs(network())
    with watch(model, optimizer := sgd(model), log_dir="logs", strict=True) as monitor:
        train(model, optimizer, 3)
    assert "DataParallel" in " ".join(monitor.snapshot.not_measured) and len(recorded()) == 3
    assert "vanishing_gradients" in monitor.diagnosis.not_checked
