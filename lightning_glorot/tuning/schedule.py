"""The shape of a user's schedule, which a short trial runs through in fewer steps."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_glorot._utils.errors import InputError
from lightning_glorot.measure.optimizers import OptimizerView

_POINTS = 2000
_LAST_SHARE, _LONGEST_WARM_UP = 0.1, 0.25


class Scheduler(NamedTuple):
    scheduler: Any
    every_n_steps: int = 1


@dataclass(frozen=True)
class Schedule:
    """
    Attributes:
        factors: ``[points, groups]``: the learning rates over the run, where the largest is 1.
        momenta: What the schedule sets besides, such as OneCycleLR's momentum, at the same points.
        steps: Over how many steps the points are spread.
        starts_with_large_steps: Whether the optimizer's own first steps are its largest by far.
        ignores_plateaus: Whether a scheduler that reacts to a metric was left out.
    """

    factors: np.ndarray
    momenta: list[list[dict[str, Any]]]
    steps: int
    starts_with_large_steps: bool
    ignores_plateaus: bool

    @classmethod
    def of(cls, optimizer: Optimizer, schedulers: Sequence[Scheduler], steps: int) -> "Schedule":
        """Step the schedulers through the whole run. That uses them up."""
        view, rates, momenta = OptimizerView([optimizer]), [], []
        fixed = [s for s in schedulers if not isinstance(s.scheduler, ReduceLROnPlateau)]
        if any(group.get("lr") is None for group in view.groups):
            raise InputError(f"This {type(optimizer).__name__} has no learning rate to find.")
        steps = steps if fixed else 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for step in range(steps):
                for scheduler, interval in fixed:
                    if step and step % interval == 0:
                        scheduler.step()
                if step * _POINTS // steps > (step - 1) * _POINTS // steps:
                    rates.append([float(group["lr"]) for group in view.groups])
                    momenta.append(view.momenta)
        if not np.max(rates) > 0:
            raise InputError(
                "The learning rate is 0 throughout the run, so it has no shape to keep."
            )
        return cls(
            np.array(rates) / np.max(rates),
            momenta,
            steps,
            view.settings.starts_with_large_steps,
            len(fixed) < len(schedulers),
        )

    @property
    def final_share(self) -> float:
        """The mean learning rate of the last tenth of the run, over the peak."""
        return float(self.factors.max(1)[int((1 - _LAST_SHARE) * len(self.factors)) :].mean())

    @property
    def warm_up_share(self) -> float:
        """The share of the run before the learning rate first comes near its peak."""
        return float((self.factors.max(1) > 1 - _LAST_SHARE).argmax() / len(self.factors))

    def apply(self, optimizer: Optimizer, peak: float, step: int, steps: int) -> None:
        """Set the groups for one of a trial's steps, to their mean over that part of the run.

        A warm-up works by its number of steps, so it gets a larger share of a short trial.
        """
        share = self.warm_up_share
        stretched = max(share, min(share * self.steps / steps, _LONGEST_WARM_UP))
        ends = np.interp([step / steps, (step + 1) / steps], [0, stretched, 1], [0, share, 1])
        first, end = (ends * len(self.factors)).astype(int)
        self._set(optimizer, peak, first, max(end, first + 1))

    def apply_peak(self, optimizer: Optimizer, peak: float) -> None:
        point = int(self.factors.max(1).argmax())
        self._set(optimizer, peak, point, point + 1)

    def _set(self, optimizer: Optimizer, peak: float, first: int, end: int) -> None:
        rates = peak * self.factors[first:end].mean(0)
        OptimizerView([optimizer]).set_rates(rates.tolist(), self.momenta[first])
