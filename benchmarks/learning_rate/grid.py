"""The ground truth: whole runs at the learning rates 1, 2 and 5 times a power of ten."""

import json
import math
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.learning_rate.tasks import HELD_OUT_EXAMPLES, TASKS

SAVED = Path(__file__).parents[2] / "results" / "learning_rate"
RATES = [float(f"{digit}e{power}") for power in range(-8, 3) for digit in (1, 2, 5)]
_POINTS_PAST_THE_BEST = 2


def whole_run(name: str, lr: float, steps: int, seed: int) -> float:
    """The held-out loss at the end, or infinity."""
    task = TASKS[name]
    model = task.model(seed)
    optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad], lr)
    scheduler = task.schedule and task.schedule(optimizer, steps)
    for _, batch in zip(range(steps), task.batches(seed), strict=False):
        optimizer.zero_grad()
        if not (loss := task.loss_fn(model, batch)).isfinite():
            return math.inf
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    with torch.no_grad():
        held_out = tuple(part[:HELD_OUT_EXAMPLES] for part in task.examples())
        return task.loss_fn(model.eval(), held_out).nan_to_num(math.inf, math.inf).item()


class Grid:
    """It saves each loss, so that a second run of the benchmark repeats only the searches."""

    def __init__(self, name: str, steps: int) -> None:
        self._name, self._steps, self._seeds = name, steps, range(2 if steps <= 1000 else 1)
        self._path = SAVED / f"{'-'.join(name.replace(',', '').lower().split())}-{steps}.json"
        saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        self.losses = {float(lr): float(loss) for lr, loss in saved.items()}

    def loss(self, lr: float) -> float:
        if lr not in self.losses:
            runs = (whole_run(self._name, lr, self._steps, seed) for seed in self._seeds)
            self.losses[lr] = fmean(runs)
            SAVED.mkdir(parents=True, exist_ok=True)
            text = {f"{k:g}": f"{v:.5g}" for k, v in sorted(self.losses.items())}
            self._path.write_text(json.dumps(text) + "\n")
        return self.losses[lr]

    def best(self, start: float) -> float:
        """The grid grows until it has two worse points on each side of its best."""
        best, tried = start, None
        while best != tried:
            tried, index = best, RATES.index(best)
            for lr in RATES[index - _POINTS_PAST_THE_BEST : index + _POINTS_PAST_THE_BEST + 1]:
                self.loss(lr)
            best = min(self.losses, key=lambda lr: (self.losses[lr], lr))
        return best
