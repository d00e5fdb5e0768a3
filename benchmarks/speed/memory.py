"""The most bytes in tensors at once, the model's included. It is the same in every run."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.profiler import profile

from benchmarks.speed.models import MODELS, Decoder, gpt2_small, resnet
from benchmarks.speed.timing import trainer
from lightning_glorot import MLP, GlorotMonitor
from lightning_glorot.initialization.auto import Auto
from lightning_glorot.initialization.initialize import apply_strategy
from lightning_glorot.initialization.target import InitializationTarget


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def peak(model: nn.Module, work: Callable[[], Any]) -> int:
    gc.collect()  # Or earlier work would be freed on this one's account.
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))
    return max(accumulate(changes)) + weight_bytes(model)


def memory() -> Iterator[str]:
    def of_fit(build: Any, *callbacks: Callback) -> int:
        fit = build(*callbacks)
        with tempfile.TemporaryDirectory() as folder:
            return peak(fit.model, lambda: trainer(folder, 3, *callbacks).fit(fit.model, fit.data))

    larger = {"ResNet, batches of 256": partial(resnet, size=256), "GPT-2 small": gpt2_small}
    for name, build in (MODELS | larger).items():
        alone = of_fit(build)
        watched = of_fit(build, GlorotMonitor(1, probe_batch="live", strict=True))
        yield f"{name}, peak memory: {watched / alone:.3f}× of {alone / 2**20:.0f} MiB"


class _WithUncountedHost(InitializationTarget):
    """NumPy holds the old weights, so that the profiler counts what a GPU would hold."""

    def put(self, parameter: Any, values: Tensor) -> None:
        if self.may_set(parameter) and parameter not in self.before:
            self.before[parameter] = torch.from_numpy(parameter.detach().numpy().copy())
        super().put(parameter, values)


def initialization_peak(model: nn.Module, batch: Any) -> float:
    """Of ``initialize(model, "auto", batch)``, in units of the weights."""
    target = _WithUncountedHost(model, batch)
    work = partial(apply_strategy, Auto(), target, together=True, overwrite=True)
    return peak(model, work) / weight_bytes(model)


def initialization() -> Iterator[str]:
    ids = torch.randint(50257, (2, 17))
    for name, model, batch in (
        (
            "MLP of 20×1000",
            MLP(1000, 9, [1000] * 20),
            (torch.randn(64, 1000), torch.arange(64) % 9),
        ),
        ("The paper's MLP", MLP(1024, 9), (torch.randn(64, 1024), torch.arange(64) % 9)),
        ("GPT-2 small", Decoder(), (ids[:, :-1], ids[:, 1:])),
    ):
        yield f"{name}, initialize: {initialization_peak(model, batch):.2f}× the weights"
