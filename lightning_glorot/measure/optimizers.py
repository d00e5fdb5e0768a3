"""The one view of optimizers. No other code reads ``param_groups``."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Adamax, AdamW, Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError

_DESCRIBED = ("momentum", "betas", "eps", "weight_decay")


@dataclass(frozen=True)
class OptimizerSettings:
    """Each number is the largest of any group.

    Attributes:
        base_learning_rate: The value that a scheduler scales, which is what the user has set.
        decay_per_step: The share of each weight that weight decay is set to remove in one step.
        is_adaptive: Whether an update's size is nearly independent of the gradient's, as in Adam.
        starts_with_large_steps: RMSprop's first steps are ten times its later ones, and
            Adagrad's shrink from the first.
        is_builtin: Whether all are torch's own, which round each update to the weights' dtype.
        lost_epsilon: An ``eps`` that is 0 in the dtype of its parameters.
        narrow_dtype: The 16-bit dtype of most parameters, if they have one.
    """

    count: int
    base_learning_rate: float | None
    weight_decay: float
    decay_per_step: float
    is_adaptive: bool
    starts_with_large_steps: bool
    is_builtin: bool
    maximizes: bool
    lost_epsilon: float | None
    narrow_dtype: str | None


class AdamPreconditioner(NamedTuple):
    """Adam is momentum with a step of its own for each weight (Cohen et al., 2022).

    Attributes:
        scales: The root of each weight's step, in units of the largest learning rate.
        stability_limit: For the Hessian between those scales: 2(1 + β₁)/((1 − β₁)·lr).
    """

    scales: dict[Tensor, Tensor]
    stability_limit: float


class ByHand:
    """Stands in for the optimizer of a loop that changes its weights itself."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.param_groups = [{"params": [p for p in parameters if p.requires_grad]}]


@dataclass
class OptimizerView:
    """One or several optimizers, as the rest of the package sees them."""

    optimizers: Sequence[Optimizer]

    @classmethod
    def of(cls, given: Any) -> "OptimizerView":
        """From a user's optimizer or list of them."""
        found = [_updaters(item) for item in as_list(given)]
        if not (found and all(found)):
            raise InputError(f"Expected an optimizer or a list of them, got {given!r}.")
        return cls.unwrapped(given)

    @classmethod
    def unwrapped(cls, given: Any) -> "OptimizerView":
        """Those that really update, without wrappers such as Accelerate's. There may be none."""
        return cls(list(dict.fromkeys(x for item in as_list(given) for x in _updaters(item))))

    @property
    def outermost(self) -> list[Optimizer]:
        """Those that no other one holds."""
        inner = {x for optimizer in self.optimizers for x in inner_optimizers(optimizer)}
        return [x for x in self.optimizers if x not in inner and hasattr(x, "param_groups")]

    @cached_property
    def is_deepspeed(self) -> bool:
        return any(map(_is_deepspeeds, self.optimizers))

    @property
    def own_loss_scale(self) -> float | None:
        """The factor by which DeepSpeed scales each loss in float16."""
        if not self.is_deepspeed:
            return None
        optimizer: Any = self.optimizers[0]
        scale = float(getattr(optimizer, "loss_scale", 1))
        return scale if scale != 1 or getattr(optimizer, "dynamic_loss_scale", False) else None

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]

    @property
    def learning_rate(self) -> float | None:
        """The largest of any group. Some optimizers have none."""
        return max(
            (lr for g in self.groups if (lr := _number(g.get("lr"))) is not None), default=None
        )

    def learning_rates(self, later: Callable[[Tensor], list[float]]) -> list[list[float]]:
        """Each in a list of its own. ``later`` gets one on a device, which would need a wait."""
        found = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if isinstance(lr := group.get("lr"), Tensor) and not lr.is_cpu:
                    found.append(later(lr.detach().clone()))
                elif isinstance(lr, float | int | Tensor | np.floating):
                    found.append([float(lr)])
        return found

    @property
    def settings(self) -> OptimizerSettings:
        groups = self.groups
        bases = [
            b for g in groups if (b := _number(g.get("max_lr", g.get("initial_lr")))) is not None
        ]
        dtypes = [p.dtype for p in self.parameters if p.requires_grad]
        # Before torch 2.7, only their class tells Adam and Adamax from AdamW.
        decays = [
            _decay_per_step(group, isinstance(o, Adam | Adamax) and not isinstance(o, AdamW))
            for o in self.optimizers
            for group in o.param_groups
        ]
        narrow = [dtype for dtype in dtypes if dtype.itemsize == 2]
        return OptimizerSettings(
            count=len(self.optimizers),
            base_learning_rate=max(bases, default=None),
            weight_decay=max((_number(g.get("weight_decay")) or 0 for g in groups), default=0),
            decay_per_step=max(decays, default=0),
            is_adaptive=any("eps" in group or "betas" in group for group in groups),
            starts_with_large_steps=any("alpha" in g or "lr_decay" in g for g in groups),
            is_builtin=all(type(o).__module__.startswith("torch.optim") for o in self.optimizers),
            maximizes=any(group.get("maximize") for group in groups),
            lost_epsilon=next(filter(None, map(_lost_epsilon, groups)), None),
            narrow_dtype=str(narrow[0]) if 2 * len(narrow) > len(dtypes) else None,
        )

    @property
    def has_momentum_or_weight_decay(self) -> bool:
        return any(group.get("momentum") or group.get("weight_decay") for group in self.groups)

    @property
    def stability_limit(self) -> float | None:
        """The sharpness past which SGD diverges on a quadratic; ``None`` where none is known.

        It is 2(1 + β)/(lr·(1 − dampening)), or with Nesterov 2(1 + β)/(lr·(1 + 2β)), less the
        weight decay.
        """
        if len(self.optimizers) != 1 or not _is_plain_sgd(self.optimizers[0]):
            return None
        limits = set()
        for group in self.groups:
            lr, beta = float(group["lr"]), group["momentum"]
            push = 1 + 2 * beta if group["nesterov"] else 1 - group["dampening"] * bool(beta)
            is_known = lr * push > 0 and not group["maximize"]
            limits.add(2 * (1 + beta) / (lr * push) - group["weight_decay"] if is_known else None)
        return limits.pop() if len(limits) == 1 else None

    @property
    def adam(self) -> AdamPreconditioner | None:
        """``None`` unless this is one Adam or AdamW that has stepped, with one β₁."""
        if [type(optimizer) in (Adam, AdamW) for optimizer in self.optimizers] != [True]:
            return None
        state, lr, scales = self.optimizers[0].state, self.learning_rate, {}
        betas = {float(group["betas"][0]) for group in self.groups}
        if not lr or len(betas) > 1 or any(group["maximize"] for group in self.groups):
            return None
        for group in self.groups:
            first, second = map(float, group["betas"])
            for parameter in (p for p in group["params"] if state.get(p)):
                own = state[parameter]
                squares, steps = own.get("max_exp_avg_sq", own["exp_avg_sq"]), float(own["step"])
                size = (squares.float() / (1 - second**steps)).sqrt() + group["eps"]
                scales[parameter] = (float(group["lr"]) / lr / (1 - first**steps) / size).sqrt()
        limit = 2 * (1 + first) / ((1 - first) * lr)
        return AdamPreconditioner(scales, limit) if scales else None

    @property
    def description(self) -> dict[str, str]:
        """The class and the main settings of each optimizer's first group, as text."""
        found: dict[str, str] = {}
        for index, optimizer in enumerate(self.optimizers):
            prefix, group = (
                f"optimizer {index + 1}" if index else "optimizer",
                optimizer.param_groups[0],
            )
            own = {key: group[key] for key in _DESCRIBED if key in group}
            own["lr"] = group.get("max_lr", group.get("initial_lr", group.get("lr")))
            found |= {prefix: type(optimizer).__name__} | {
                f"{prefix}.{k}": str(v) for k, v in own.items()
            }
        return found

    @property
    def group_settings(self) -> list[dict[str, Any]]:
        """Each group's number of weights and its numerical settings. Text could be a secret."""
        return [
            {"weights": sum(p.numel() for p in group["params"] if not nn.parameter.is_lazy(p))}
            | {key: value for key, value in group.items() if _is_numerical(value)}
            for group in self.groups
        ]

    @property
    def momenta(self) -> list[dict[str, Any]]:
        """For each group, the settings besides the learning rate that a scheduler may change."""
        return [{key: g[key] for key in ("momentum", "betas") if key in g} for g in self.groups]

    def set_rates(self, rates: Sequence[float], momenta: Sequence[dict[str, Any]]) -> None:
        for group, lr, others in zip(self.groups, rates, momenta, strict=True):
            is_tensor = isinstance(group["lr"], Tensor)
            group.update(others, lr=torch.full_like(group["lr"], lr) if is_tensor else lr)

    @contextmanager
    def learning_rates_restored(self) -> Iterator[None]:
        saved = [(group, deepcopy(group["lr"])) for group in self.groups]
        try:
            yield
        finally:
            for group, learning_rate in saved:
                group["lr"] = learning_rate


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [given]


def wrappers_of(optimizer: Any) -> list[Any]:
    """It and all that it wraps."""
    return [optimizer, *inner_optimizers(optimizer)] if hasattr(optimizer, "__dict__") else []


def inner_optimizers(wrapper: Any) -> list[Optimizer]:
    """Those that it holds, at any depth. DeepSpeed's are its own business."""
    held = [] if _is_deepspeeds(wrapper) else _held_by(wrapper)
    return [x for inner in held for x in (inner, *inner_optimizers(inner))]


def _held_by(wrapper: Any) -> list[Any]:
    values = vars(wrapper).values() if hasattr(wrapper, "__dict__") else ()
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else [v]))
    found = (
        x for x in items if (isinstance(x, Optimizer) or _is_deepspeeds(x)) and x is not wrapper
    )
    return list(dict.fromkeys(found))


def _updaters(given: Any) -> list[Any]:
    """A wrapper counts only if it is an optimizer in its own right, or holds none."""
    is_optimizer = isinstance(given, Optimizer)
    if _is_deepspeeds(given) or (is_optimizer and torch_internals.has_step_hooks(given)):
        return [given]
    held = [] if isinstance(given, nn.Module) else _held_by(given)
    return [x for inner in held for x in _updaters(inner)] or [given] * is_optimizer


def _is_deepspeeds(value: Any) -> bool:
    """Its wrappers keep the weights in flat buffers, and step an optimizer for each group."""
    is_wrapper = type(value).__module__.startswith("deepspeed.runtime") and hasattr(
        value, "optimizer"
    )
    return is_wrapper and hasattr(value, "zero_grad") and not isinstance(value, nn.Module)


def _number(value: Any) -> float | None:
    """A setting may also be missing, or a function of the step."""
    return float(value) if isinstance(value, Real | Tensor) else None


def _is_numerical(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return bool(items) and all(isinstance(item, int | float) for item in items)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return OptimizerView([optimizer]).parameters


def visible_gradients(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """Our fused SGD never builds the weights' gradients, so it fills in ``.grad`` on request."""
    return getattr(optimizer, "gradients_shown", nullcontext)()


def _decay_per_step(group: dict[str, Any], is_adam: bool) -> float:
    """Momentum multiplies it, except in Muon. Adam's own is in the gradient, and not known."""
    if "betas" in group and not group.get("decoupled_weight_decay", not is_adam):
        return 0
    decay = (_number(group.get("lr")) or 0) * (_number(group.get("weight_decay")) or 0)
    momentum = 0 if "ns_steps" in group else _number(group.get("momentum")) or 0
    return decay / (1 - momentum) if momentum < 1 else decay


def _lost_epsilon(group: dict[str, Any]) -> float | None:
    eps = group.get("eps")
    is_half = any(p.dtype == torch.float16 and p.requires_grad for p in group["params"])
    return eps if is_half and isinstance(eps, float) and not torch.tensor(eps).half() else None


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    """A subclass may update in any way, so only ours counts."""
    return type(optimizer) is SGD or hasattr(optimizer, "gradients_shown")
