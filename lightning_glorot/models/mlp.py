"""The network of Glorot and Bengio (2010)."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, is_dataclass
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric
from typing_extensions import override

from lightning_glorot._utils import lightning_internals, torch_internals
from lightning_glorot._utils.activations import make_activation
from lightning_glorot._utils.errors import (
    InputError,
    check_version,
    number_between,
    one_of,
    whole_number,
)
from lightning_glorot.callbacks.initialize import move_to_front
from lightning_glorot.initialization.initialize import STRATEGIES, initialize, resolve
from lightning_glorot.initialization.strategies import Strategy
from lightning_glorot.initialization.target import InitializationTarget
from lightning_glorot.models.fused_sgd import FusedLinear, FusedSGD, check_trainer

CHECKPOINT_VERSION = 1
_MOST_WEIGHTS = 4_000_000_000
_AN_OBJECT = "an object of class "


class MLP(LightningModule):
    """A plain deep network, trained by SGD.

    It maps ``[batch, ...]``, flattened to ``[batch, input_size]``, to logits
    ``[batch, num_classes]``. It logs ``train_``, ``val_`` and ``test_`` ``loss`` and ``error``.

    Args:
        input_size: How many values one example has.
        num_classes: How many classes there are.
        hidden_sizes: The width of each hidden layer.
        activation: "sigmoid", "tanh", "softsign", "relu", "leaky_relu", "elu", "selu", "gelu",
            "silu", "softplus", "identity", or a module, of which each layer gets a copy.
        init: A strategy of ``initialize``, by name or as an object. "auto" and "lsuv" run on the
            first training batch, and never on loaded weights.
        loss: "cross_entropy", or "quadratic": ½‖softmax − one-hot‖².
        lr: The learning rate.
        fused_sgd: The same updates, faster on small batches. The weights then have no ``.grad``,
            and the training metrics are computed only at the steps that are logged. It needs one
            device and plain SGD, with no clipping, accumulation or mixed precision.

    Example:
        >>> model = MLP(28 * 28, 10, hidden_sizes=[64, 32], activation="softsign")
        >>> model(torch.rand(5, 1, 28, 28)).shape
        torch.Size([5, 10])
    """

    def __init__(
        self,
        input_size: int,
        num_classes: int,
        hidden_sizes: Sequence[int] = (1000,) * 5,
        activation: str | nn.Module = "tanh",
        init: str | Strategy = "normalized",
        loss: str = "cross_entropy",
        lr: float = 0.01,
        *,
        fused_sgd: bool = False,
    ) -> None:
        super().__init__()
        widths = _widths(input_size, hidden_sizes, num_classes)
        input_size, *hidden_sizes, num_classes = widths
        self.input_size, self.num_classes = input_size, num_classes
        self.loss = loss = one_of("loss", loss, ("cross_entropy", "quadratic"))
        self.lr = lr = number_between("lr", lr)
        template, strategy = (
            make_activation(_restored("activation", activation)),
            _restored("init", init),
        )
        self.fused_sgd, linear = fused_sgd, FusedLinear if fused_sgd else nn.Linear
        self.linears = nn.ModuleList(linear(*fans) for fans in pairwise(widths))
        self.activations = nn.ModuleList(make_activation(template) for _ in hidden_sizes)
        self._strategy = resolve(strategy)
        if self._strategy.needs_data:
            self.register_buffer("initialized", torch.tensor(False))
            # Noise stands in for the data, so that the model is of use before any fit.
            noise = torch.randn(100, input_size)
            self._strategy.apply(
                InitializationTarget(self, noise, lambda model, x: model(x).sum(), "linears")
            )
        else:
            initialize(self, strategy, layers="linears")
        self._has_its_weights = not self._strategy.needs_data
        # Lightning saves the arguments as they are now: plain, so that they load with weights_only.
        activation, init = _stored(activation), _stored(strategy)
        self.save_hyperparameters()
        # NaN is what a diverged run should show, and the default would leave it out.
        self.means = nn.ModuleDict(
            {
                f"{stage}_{name}": MeanMetric(nan_strategy="disable")
                for stage in ("val", "test")
                for name in ("loss", "error")
            }
        )

    @property
    def allows_side_pass(self) -> bool:
        """Whether monitors may run ``training_step`` again: yes, unless it runs code of yours."""
        cls = type(self)
        is_ours = cls.training_step is MLP.training_step and cls.forward is MLP.forward
        has_hooks = any(map(torch_internals.has_forward_hooks, self.modules()))
        is_torch = all(type(m).__module__.startswith("torch.") for m in self.activations.modules())
        return is_ours and is_torch and not has_hooks

    @override
    def forward(self, x: Tensor) -> Tensor:
        self._check_size(math.prod(x.shape[1:]))
        x = x.flatten(1)
        for linear, activation in zip(self.linears, self.activations, strict=False):
            x = activation(linear(x))
        return self.linears[-1](x)

    @override
    def setup(self, stage: str) -> None:
        self._has_its_weights = not self._strategy.needs_data
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if not (self._has_its_weights or any(isinstance(c, _InitializeFirst) for c in callbacks)):
            move_to_front(_InitializeFirst(), self.trainer)
        data = getattr(self.trainer, "datamodule", None)
        self._check_size(getattr(data, "input_size", self.input_size))
        if getattr(data, "num_classes", 0) > self.num_classes:
            raise InputError(
                f"The data has {data.num_classes} classes and the model {self.num_classes}. "  # type: ignore[union-attr]
                "Build the model with num_classes=data.num_classes."
            )

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Run a strategy that needs data, unless the state dict says that it has run."""
        if self._has_its_weights:
            return
        self._has_its_weights, initialized = True, self.get_buffer("initialized")
        if not initialized:
            # The weights are placeholders that were drawn on noise, so any new ones are better.
            initialize(self, self._strategy, batch, layers="linears", overwrite=True)
            initialized.fill_(True)

    @override
    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        trainer = lightning_internals.attached_trainer(self) if self.fused_sgd else None
        fused: Any = trainer.optimizers[0] if trainer and trainer.training else None
        with fused.deferring(self.linears) if fused else nullcontext():
            logits = self(batch[0])
        loss = self._losses(logits, batch[1]).mean()
        if not (trainer and fused) or _is_logged(trainer):
            self.log("train_loss", loss, prog_bar=True)
            self.log("train_error", _errors(logits, batch[1]).mean())
        return loss

    @override
    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate("val", batch)

    @override
    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate("test", batch)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (FusedSGD if self.fused_sgd else torch.optim.SGD)(self.parameters(), lr=self.lr)

    @override
    def on_train_start(self) -> None:
        if self.fused_sgd:
            check_trainer(self.trainer)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lightning_glorot_version"] = CHECKPOINT_VERSION

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        found = checkpoint.get("lightning_glorot_version", CHECKPOINT_VERSION)
        check_version("checkpoint", found, CHECKPOINT_VERSION)

    @override
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Weights load whatever strategy either model has, and are then left alone."""
        ran = state.pop(f"{prefix}initialized", torch.tensor(True))
        if self._strategy.needs_data:
            state[f"{prefix}initialized"] = ran
        super()._load_from_state_dict(state, prefix, *args)

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.loss == "quadratic":
            residuals = logits.softmax(1) - F.one_hot(labels, self.num_classes)
            return residuals.square().sum(1) / 2
        return F.cross_entropy(logits, labels, reduction="none")

    def _evaluate(self, stage: str, batch: Sequence[Tensor]) -> None:
        logits, labels = self(batch[0]), batch[1]
        results = {"loss": self._losses(logits, labels), "error": _errors(logits, labels)}
        for name, values in results.items():
            mean: Any = self.means[f"{stage}_{name}"]
            mean.update(values)
            self.log(f"{stage}_{name}", mean, prog_bar=name == "error")

    def _check_size(self, size: int) -> None:
        if size != self.input_size:
            raise InputError(
                f"The data has {size} values an example and the model takes {self.input_size}. "
                f"Use the data that it was made for, or build it with input_size={size}."
            )


class _InitializeFirst(Callback):
    """The module's own hook would run too late: the monitors would see the placeholder weights."""

    @override
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(pl_module, MLP):
            MLP.on_train_batch_start(pl_module, batch, batch_idx)


def _errors(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) != labels).float()


def _is_logged(trainer: Any) -> bool:
    """Whether this is the first step, the last, or one that the logger takes."""
    done = lightning_internals.logger_step(trainer) + 1
    is_last = done == trainer.max_steps or trainer.is_last_batch
    return done == 1 or is_last or lightning_internals.logs_this_step(trainer)


def _widths(input_size: int, hidden_sizes: Sequence[int], num_classes: int) -> list[int]:
    if isinstance(hidden_sizes, int | str):
        raise InputError(f"Expected hidden_sizes to be a list like [64, 64], got {hidden_sizes!r}.")
    widths = [
        whole_number("input_size", input_size),
        *(whole_number("each of hidden_sizes", width) for width in hidden_sizes),
        whole_number("num_classes", num_classes, 2),
    ]
    whole_number("the number of weights", sum(map(math.prod, pairwise(widths))), 1, _MOST_WEIGHTS)
    return widths


_OUR_STRATEGIES = {
    f"lightning_glorot.{type(strategy).__name__}": type(strategy)
    for strategy in STRATEGIES.values()
    if is_dataclass(strategy)
}


def _stored(value: Any) -> Any:
    """A name, one of our strategies as LightningCLI would write it, or a note to ask for it."""
    path = f"lightning_glorot.{type(value).__name__}"
    if type(value) is _OUR_STRATEGIES.get(path) and is_dataclass(value):
        return {"class_path": path, "init_args": asdict(value)}
    return value if isinstance(value, str) else _AN_OBJECT + type(value).__name__


def _restored(argument: str, value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_AN_OBJECT):
        raise InputError(
            f"This model was built with {value} as its {argument}, which a checkpoint cannot "
            f"hold. Pass it again: MLP.load_from_checkpoint(path, {argument}=...)."
        )
    if isinstance(value, Mapping) and value.get("class_path") in _OUR_STRATEGIES:
        return _OUR_STRATEGIES[value["class_path"]](**value.get("init_args", {}))
    return value
