"""What being watched costs."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from benchmarks.speed.models import MODELS, mlp, paper_network
from benchmarks.speed.timing import alternate, fit_in_turns, ratio
from lightning_glorot import MLP, GlorotMonitor, diagnose, probe
from lightning_glorot.statistics.reduce import SummaryBatch
from lightning_glorot.writers.events import EventFile


def default_monitor() -> Iterator[str]:
    for name, build in MODELS.items():
        seconds, _ = fit_in_turns([build(GlorotMonitor(strict=True)), build()], 10_000, 50)
        watched, alone = seconds
        quiet = [turn for turn in range(11, 200) if turn % 20]
        extra = watched - alone  # Its spread over the quiet turns is the noise of the whole.
        error = extra[quiet].std() * len(extra) ** 0.5 / alone.sum()
        yield (
            f"{name}, {alone.sum() / 10:.1f} ms a step: {watched.sum() / alone.sum():.3f}× "
            f"± {error:.3f} as long; between measurements {ratio(watched[quiet], alone[quiet], 3)}"
        )


def first_steps() -> Iterator[str]:
    """Whole fits of 100 steps, with their set-up. The first round imports what is needed."""
    for name, build in MODELS.items():
        fits = ([build(GlorotMonitor(strict=True)), build()] for _ in range(4))
        watched, alone = np.array([fit_in_turns(pair, 100, 10)[0].sum(1) for pair in fits])[1:].T
        yield f"{name}, the first 100 steps: {ratio(watched, alone)} as long"


class GradientNorm(Callback):
    """One column of the record, logged the obvious way."""

    def on_before_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
        model.log("gradient_norm", nn.utils.get_total_norm([p.grad for p in model.parameters()]))


def record() -> Iterator[str]:
    """The steps between measurements, with every read of the record."""
    for name, build in MODELS.items():
        fits = [build(GlorotMonitor(10**9)), build(GradientNorm()), build()]
        watched, by_hand, alone = fit_in_turns(fits, 1500, 20)[0][:, 1:-1]
        extra, step = np.median(watched - alone) / 20, np.median(alone) / 20
        yield (
            f"{name}, {step * 1e3:.1f} ms a step: {extra * 1e6:.0f} µs more, "
            f"{ratio(watched, alone, 3)}; the gradient norm by hand {ratio(by_hand, alone, 3)}"
        )


class ByHand(Callback):
    """The same tensors, logged the obvious way."""

    def on_train_start(self, trainer: Any, model: Any) -> None:
        def watch(name: str, s: Tensor, z: Tensor) -> None:
            self._log(trainer, f"activations/{name}", z.detach())
            s.register_hook(lambda gradient: self._log(trainer, f"gradients/{name}", gradient))

        for name, module in model.activations.named_children():
            module.register_forward_hook(lambda _, s, z, name=name: watch(name, s[0], z))

    def on_before_optimizer_step(self, trainer: Any, model: Any, optimizer: Any) -> None:
        for name, parameter in model.named_parameters():
            self._log(trainer, f"weights/{name}", parameter.detach())
            self._log(trainer, f"weight_gradients/{name}", parameter.grad)

    def _log(self, trainer: Any, tag: str, values: Tensor) -> None:
        events, step = trainer.logger.experiment, trainer.global_step
        events.add_histogram(tag, values, step)
        events.add_scalar(f"mean/{tag}", values.mean(), step)
        events.add_scalar(f"std/{tag}", values.std(), step)
        if tag.startswith("activations"):
            events.add_scalar(f"p98/{tag}", values.abs().quantile(0.98), step)


def every_step() -> Iterator[str]:
    monitor = GlorotMonitor(1, probe_batch="live", strict=True)
    (by_hand, ours), _ = fit_in_turns([mlp(ByHand()), mlp(monitor)], 200, 10)
    yield (
        f"Every step, {ours.sum() * 5:.0f} ms: {by_hand.sum() / ours.sum():.2f}× as fast as by "
        f"hand over the whole fit; by turn {ratio(by_hand, ours)}"
    )


def one_tensor() -> Iterator[str]:
    values = torch.randn(8_000_000)

    def ours(exact: bool) -> None:
        summaries = SummaryBatch(exact)
        summaries.summarize("key", values, unsaturated=(-2, 2), percentiles=True)
        summary = summaries.fetch()[0]["key"]
        own.add_values(0, {"p98": summary.percentile(0.98)}, {"h": summary.histogram()}, {})

    with (
        tempfile.TemporaryDirectory() as folder,
        SummaryWriter(folder) as events,
        closing(EventFile(folder, 0)) as own,
    ):
        theirs, read, sampled, exact = alternate(
            lambda: events.add_histogram("theirs", values),
            values.sum,
            lambda: ours(False),
            lambda: ours(True),
        )
    for name, seconds in (("default", sampled), ("exact", exact)):
        yield (
            f"8M values, {name}, {np.median(seconds) * 1e3:.0f} ms: {ratio(theirs, seconds)} "
            f"as fast as add_histogram, {ratio(seconds, read, 1)} a plain read"
        )


def scaling() -> Iterator[str]:
    def measurement(depth: int, width: int) -> tuple[Any, int]:
        model = MLP(width, 10, [width] * depth)
        batch = torch.randn(64, width), torch.randint(10, (64,))
        values = 2 * (sum(map(Tensor.numel, model.parameters())) + 64 * depth * width)
        return lambda: probe(model, batch), values

    works, values = zip(
        measurement(10, 200), measurement(100, 200), measurement(10, 2000), strict=True
    )
    seconds = alternate(*works, repeats=5)
    for index, name in ((1, "depth"), (2, "width")):
        yield (
            f"10× the {name}: {ratio(seconds[index], seconds[0], 1)} the time for "
            f"{values[index] / values[0]:.1f}× the values"
        )


def diagnosis() -> Iterator[str]:
    for name, build in MODELS.items():
        fit = build()
        batch = fit.data.probe_batch() if name == "MLP" else fit.data.dataset[0]
        net: nn.Module = fit.model.net if name != "MLP" else paper_network()
        optimizer = torch.optim.SGD(net.parameters(), 1e-4)

        def step(net: nn.Module = net, batch: Any = batch, optimizer: Any = optimizer) -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(batch[0]).flatten(0, -2), batch[1].flatten()).backward()
            optimizer.step()

        ours, plain = alternate(lambda net=net, batch=batch: diagnose(net, batch), step)
        yield f"{name}, diagnose: {ratio(ours, plain, 1)} a training step on the same batch"
