"""The modes and the dtype in which the training pass runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_glorot._utils.source import user_line
from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.batch_norm import Statistics, distance, is_comparable
from lightning_glorot.measure.collectors.collector import Collector, Kept

_MOST_BATCH_NORMS = 3


@dataclass(frozen=True)
class Modes:
    """
    Attributes:
        is_training: Whether any part of the model is in training mode.
        switched_off: The dropouts and batch norms that ran as they do in eval mode.
        stuck_statistics: The batch norms that train with a momentum of 0 on statistics that have
            never been updated.
        statistics: Of the first few batch norms that are in training mode, during a run.
        has_float16: Whether any result that needs a gradient is in float16.
    """

    is_training: bool
    switched_off: list[str]
    stuck_statistics: list[str]
    statistics: list[Statistics]
    has_float16: bool


class ModeCollector(Collector[Modes]):
    subject = "mode"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._switched_off: dict[str, None] = {}
        self._statistics: dict[str, Statistics] = {}
        self._is_training = self._has_float16 = False

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        if not result.requires_grad:
            return
        module = self.finder.running_module
        self._has_float16 |= result.dtype == torch.float16
        self._is_training |= module.training
        if call.name != "batch_norm" and not ("dropout" in call.name and call.kwargs.get("p")):
            return
        if (name := self.finder.known_name(module)) is None:
            return
        if call.kwargs.get("training") is False:
            self._switched_off[name] = None
        elif call.name == "batch_norm" and is_comparable(call):
            momentum, stored = call.kwargs["momentum"], call.args[1:3]
            if momentum == 0:
                self.keep(("is_stuck", name), lambda mean: ~mean.any(), stored[0])
            elif self.training.state and len(self._statistics) < _MOST_BATCH_NORMS:
                self._statistics[name] = Statistics(name, user_line(), momentum, 0)
                self.keep(name, partial(distance, call.kwargs["eps"]), arguments[0], *stored)

    def result(self, kept: Kept) -> Modes:
        stuck = [key[1] for key, (value,) in kept.items() if isinstance(key, tuple) and value]
        statistics = [
            s._replace(distance=kept[n][0]) for n, s in self._statistics.items() if n in kept
        ]
        return Modes(
            self._is_training, list(self._switched_off), stuck, statistics, self._has_float16
        )
