"""Instabilities that build slowly in a small transformer, with and without their usual fixes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import AdamW
from torch.optim.lr_scheduler import LinearLR

from benchmarks.midway.runs import TUNING, Run, Task, cross_entropy
from benchmarks.programs import parts

_WINDOW = 100


class NormalizedAttention(parts.Attention):
    """With the line that the finding prints."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:])
        return super().attend(q, k, v)


def _two_blocks(block: type[nn.Module]) -> nn.Module:
    return parts.LanguageModel(block(), block())


def at_high_rate(lr: float, block: type[nn.Module], eps: float = 1e-8) -> Task:
    return replace(
        TUNING["transformer"],
        network=partial(_two_blocks, block),
        optimizer=partial(AdamW, lr=lr, betas=(0.9, 0.95), eps=eps, weight_decay=0),
        schedule=partial(LinearLR, start_factor=1 / 300, total_iters=300),
        clip=None,
    )


def with_z_loss(output: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(output, target) + 1e-4 * output.logsumexp(-1).square().mean()


def step_of_break(losses: list[float]) -> int | None:
    """The first step after which the mean of 100 losses is a tenth above its best."""
    means = [fmean(losses[n : n + _WINDOW]) for n in range(0, len(losses) - _WINDOW + 1, 10)]
    return next((10 * n for n, m in enumerate(means) if m > 1.1 * min(means[: n + 1])), None)


def describe(name: str, task: Task, seed: int) -> str:
    run = Run(task, seed).train(2100, strict=True)
    warned = [f"{f.rule} at {step}" for step, f in run.reports if f.severity != "info"]
    return (
        f"{name}, seed {seed}: the loss breaks at {step_of_break(run.losses)} and ends at "
        f"{fmean(run.losses[-_WINDOW:]):.2f}; warnings: {', '.join(warned) or 'none'}"
    )


def experiments() -> Iterator[tuple[str, Task, int]]:
    for seed in range(3):
        yield "attention logits", at_high_rate(0.1, parts.Attention), seed
        yield "the same with the printed fix", at_high_rate(0.1, NormalizedAttention), seed
    stable = at_high_rate(0.3, NormalizedAttention)
    yield "three times that learning rate", stable, 0
    yield "the same with a z-loss on the output logits", replace(stable, loss=with_z_loss), 0
    yield "the same with an epsilon of 1e-15", at_high_rate(0.3, NormalizedAttention, 1e-15), 0
