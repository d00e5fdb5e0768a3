"""What a measurement costs at the least: following the pass, and reading its tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed.models import Plain, paper_network, twelve_blocks
from benchmarks.speed.timing import alternate, ratio
from lightning_glorot.capture.layer_finder import LayerCall, LayerFinder
from lightning_glorot.statistics.reduce import SummaryBatch


class _Outputs(LayerFinder):
    """It keeps each layer's output, and measures nothing."""

    def __init__(self, model: Plain) -> None:
        super().__init__(model, None, live=False)
        self.outputs: list[Tensor] = []

    def on_output(self, layer: LayerCall, z: Tensor) -> None:
        self.outputs.append(z)


def _limits(model: Plain, batch: Any) -> str:
    optimizer, losses = model.configure_optimizers(), []

    def forward(*_: Any) -> None:
        losses.append(model.training_step(batch))

    def follow() -> list[Tensor]:
        (finder := _Outputs(model)).run(forward, batch)
        return finder.outputs

    def step(run_forward: Callable[[], Any]) -> None:
        run_forward()
        losses.pop().backward()
        optimizer.step()
        optimizer.zero_grad()

    values = [*follow(), *model.parameters()]
    tensors = [x.detach() for x in (*values, *torch.autograd.grad(losses.pop(), values))]

    def summarize() -> None:
        with (summaries := SummaryBatch()).borrowing():
            for index, tensor in enumerate(tensors):
                summaries.summarize(index, tensor)
        summaries.fetch()

    plain, followed, *others = alternate(
        lambda: step(forward),
        lambda: step(follow),
        lambda: [tensor.sum() for tensor in tensors],
        summarize,
        lambda: [(x.histc(128), x.mean(), x.std()) for x in tensors],
        repeats=25,
    )
    names = "finding the layers", "reading once", "our summaries", "torch's histc, mean and std"
    parts = (
        f"{n} {ratio(s, plain)}" for n, s in zip(names, (followed - plain, *others), strict=True)
    )
    return (
        f"{len(tensors)} tensors, in steps of {np.median(plain) * 1e3:.0f} ms: {'; '.join(parts)}"
    )


def limits() -> Iterator[str]:
    blocks: Any = twelve_blocks()
    yield f"12 blocks, {_limits(blocks.model, blocks.data.dataset[0])}"
    yield f"MLP, {_limits(Plain(paper_network()), (torch.rand(10, 1024), torch.arange(10) % 9))}"
