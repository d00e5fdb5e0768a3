"""A plain training loop that a fault can change, and the models that it trains."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from benchmarks.programs import data, parts
from benchmarks.programs.data import PIXELS, Batch
from lightning_glorot import Finding, watch


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Task:
    network: Callable[[], nn.Module]
    examples: Callable[[str], Batch]
    optimizer: Callable[..., Optimizer]
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    batch_size: int = 64
    clip: float | None = None
    schedule: Callable[[Optimizer], Any] | None = None


def forecaster() -> nn.Module:
    return nn.Sequential(parts.Sequences(nn.GRU(1, 24, batch_first=True)), nn.Linear(24, 1))


def language_model() -> nn.Module:
    return parts.LanguageModel(parts.Attention(), parts.Attention())


classifier, regressor = partial(parts.mlp, PIXELS, 128, 64, 10), partial(parts.mlp, 8, 64, 64, 1)
TUNING = {
    "MLP": Task(classifier, data.digits, partial(Adam, lr=2e-3)),
    "CNN": Task(parts.cnn, data.digits, partial(SGD, lr=0.05, momentum=0.9), batch_size=32),
    "regression": Task(regressor, data.table, partial(SGD, lr=0.02, momentum=0.9), F.mse_loss),
    "transformer": Task(language_model, data.text, partial(AdamW, lr=5e-3), batch_size=32, clip=1),
}
HELD_OUT = {
    "GRU": Task(forecaster, data.waves, partial(Adam, lr=1e-2), F.mse_loss, 32),
    "dropout MLP": Task(
        partial(parts.with_dropout, 0.1), data.digits, partial(SGD, lr=0.3), batch_size=24
    ),
    "U-Net": Task(
        parts.UNet, data.masks, partial(RMSprop, lr=2e-3), F.binary_cross_entropy_with_logits, 8
    ),
}


@dataclass
class Run:
    """A fault changes the fields before a step. ``x``, ``y`` and ``loss`` hold for that step."""

    task: Task
    seed: int
    scaler: Any = field(default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False))
    zeroes_gradients: bool = True

    def __post_init__(self) -> None:
        torch.manual_seed(self.seed)
        self.model = self.task.network()
        self.optimizer = self.task.optimizer(self.model.parameters())
        self.first_lr = self.optimizer.param_groups[0]["lr"]
        self.losses: list[float] = []
        self.reports: list[tuple[int, Finding]] = []

    def set_lr(self, factor: float) -> None:
        self.optimizer.param_groups[0]["lr"] = self.first_lr * factor

    def train(
        self, steps: int, change: Callable[["Run", int], Any] | None = None, **options: Any
    ) -> "Run":
        """Without options there is no monitor."""
        task, (inputs, targets) = self.task, self.task.examples("train")
        scheduler = task.schedule and task.schedule(self.optimizer)
        order = torch.Generator().manual_seed(self.seed)
        watching = options and watch(self.model, self.optimizer, scaler=self.scaler, **options)
        with watching or nullcontext() as monitor:
            for step in range(steps):
                rows = torch.randint(len(inputs), (task.batch_size,), generator=order)
                self.x, self.y, self.loss = inputs[rows], targets[rows], task.loss
                if change:
                    change(self, step)
                self._update(monitor)
                if scheduler:
                    scheduler.step()
                if monitor:
                    self.reports += [(step, f) for f in monitor.findings[len(self.reports) :]]
        if monitor:
            self.reports += [(steps, f) for f in monitor.findings[len(self.reports) :]]
        return self

    def _update(self, monitor: Any) -> None:
        loss = self.loss(self.model(self.x), self.y)
        self.losses.append(loss.item())
        if monitor:
            monitor.observe(loss)
        if self.zeroes_gradients:
            self.model.zero_grad()
            self.optimizer.zero_grad()
        if loss.requires_grad:
            self.scaler.scale(loss).backward()
        if self.task.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.task.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
