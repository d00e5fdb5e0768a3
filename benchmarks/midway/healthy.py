"""Long healthy runs that are hard on a detector: noisy losses, restarts and small batches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.optim import lr_scheduler as schedules

from benchmarks.midway.runs import HELD_OUT, TUNING, Run, Task
from benchmarks.programs import parts

STEPS = 10_000
Change = Callable[[Run, int], None] | None
MLP, CNN, REGRESSION, TRANSFORMER = TUNING.values()
GRU, DROPOUT, UNET = HELD_OUT.values()


def noisy_labels(run: Run, step: int) -> None:
    run.y = run.y.where(torch.rand(run.y.shape) > 0.3, torch.randint(10, run.y.shape))


def heavy_tails(run: Run, step: int) -> None:
    run.y = run.y + 0.3 * torch.distributions.StudentT(2.5).sample(run.y.shape)


def mixup_at_random(run: Run, step: int) -> None:
    if torch.rand(()) < 0.5:
        share, other = torch.rand(()), run.y.roll(1, 0)
        run.x = share * run.x + (1 - share) * run.x.roll(1, 0)
        run.loss = lambda z, y: (
            share * F.cross_entropy(z, y) + (1 - share) * F.cross_entropy(z, other)
        )


def uneven_lengths(run: Run, step: int) -> None:
    length = int(torch.randint(2, 17, ()))
    run.x, run.y = run.x[:, :length], run.y[:, :length]


def unfreezing(run: Run, step: int) -> None:
    for depth, parameter in enumerate(reversed(list(run.model.parameters()))):
        parameter.requires_grad_(step >= 1000 * (depth // 2))


def freezing(run: Run, step: int) -> None:
    run.model[0].requires_grad_(step < STEPS // 2)


def brightness(run: Run, step: int) -> None:
    run.x = run.x * torch.randn(()).mul(0.4).exp()


def policy_gradient(output: Tensor, target: Tensor) -> Tensor:
    """Guessing the digit is a bandit with a reward of 1."""
    policy = torch.distributions.Categorical(logits=output)
    rewards = ((action := policy.sample()) == target).float()
    return (
        -(policy.log_prob(action) * (rewards - rewards.mean())).mean()
        - policy.entropy().mean() / 50
    )


def restarts(period: int, growth: int = 1) -> Callable[..., object]:
    return partial(schedules.CosineAnnealingWarmRestarts, T_0=period, T_mult=growth)


def to_zero(optimizer: torch.optim.Optimizer) -> object:
    return schedules.LambdaLR(optimizer, lambda step: min(step / 500, (STEPS - step) / STEPS))


_cyclic = partial(schedules.CyclicLR, base_lr=1e-3, max_lr=0.05, step_size_up=200)
_one_cycle = partial(schedules.OneCycleLR, max_lr=1e-2, total_steps=STEPS + 1)
_stairs = partial(schedules.MultiStepLR, milestones=[3000, 6000, 9000])
_slow_sgd = partial(SGD, lr=0.005, momentum=0.9)

HEALTHY_TUNING: dict[str, tuple[Task, Change]] = {
    "MLP to a loss of 0": (MLP, None),
    "MLP, batches of 1": (replace(MLP, batch_size=1, optimizer=partial(Adam, lr=5e-4)), None),
    "MLP, batches of 4": (replace(MLP, batch_size=4), None),
    "MLP, restarts": (replace(MLP, schedule=restarts(500)), None),
    "MLP, noisy labels": (replace(MLP, batch_size=16), noisy_labels),
    "MLP, mixup in half of the steps": (MLP, mixup_at_random),
    "MLP, unfrozen layer by layer": (replace(MLP, network=parts.pretrained), unfreezing),
    "MLP, policy gradient": (replace(MLP, loss=policy_gradient, batch_size=32), None),
    "CNN, restarts": (replace(CNN, schedule=restarts(100, 2)), None),
    "CNN, batches of 8, cyclic": (replace(CNN, batch_size=8, schedule=_cyclic), None),
    "regression, heavy tails": (
        replace(REGRESSION, batch_size=16, optimizer=_slow_sgd),
        heavy_tails,
    ),
    "regression, batches of 2": (replace(REGRESSION, batch_size=2, optimizer=Adam), None),
    "transformer, uneven lengths": (replace(TRANSFORMER, batch_size=4), uneven_lengths),
    "transformer, down to 0": (replace(TRANSFORMER, batch_size=8, schedule=to_zero), None),
}
HEALTHY_HELD_OUT: dict[str, tuple[Task, Change]] = {
    "GRU, batches of 2, restarts": (replace(GRU, batch_size=2, schedule=restarts(300)), None),
    "GRU, heavy tails": (replace(GRU, batch_size=8, clip=1), heavy_tails),
    "dropout, restarts": (replace(DROPOUT, schedule=restarts(1000)), None),
    "dropout, stairs, noisy labels": (replace(DROPOUT, schedule=_stairs), noisy_labels),
    "dropout, one cycle": (replace(DROPOUT, optimizer=AdamW, schedule=_one_cycle), None),
    "dropout, frozen halfway": (replace(DROPOUT, optimizer=Adam, batch_size=6), freezing),
    "dropout, uneven brightness": (replace(DROPOUT, optimizer=Adam), brightness),
    "U-Net, batches of 1": (replace(UNET, batch_size=1), None),
}
# Programs in Lightning whose loss need not fall.
GAMES = ("Gan", "QLearning", "Vae", "AdversarialHead")
