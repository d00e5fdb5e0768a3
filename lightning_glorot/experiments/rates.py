"""A learning rate for each parameter, from the Hessian's diagonal or the gradient's variance."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lightning_glorot._utils.errors import InputError, number_between, one_of
from lightning_glorot.models.mlp import MLP

_STEPS_BETWEEN_ESTIMATES, _MEMORY = 20, 30


class ScaledRatesMLP(MLP):
    """An ``MLP`` in which each weight and bias has its own learning rate.

    rate = lr · (1 + damping) / (d / mean(d) + damping)

    Every 20 steps the training batch gives a new estimate of d, and the last 30 or so are averaged.

    Args:
        rates: What d is. "hessian": the diagonal of the Hessian's Gauss-Newton part, which is
            never negative. "variance": the deviation of the gradient from example to example.
        damping: It bounds the learning rate of a parameter whose d is near 0.
        **options: Those of ``MLP``.

    Example:
        >>> model = ScaledRatesMLP("hessian", input_size=4, num_classes=3, hidden_sizes=[5])
        >>> model.estimate(torch.randn(10, 4), torch.randint(3, (10,))).shape
        torch.Size([43])
    """

    average: Tensor
    factors: Tensor

    def __init__(self, rates: str = "hessian", damping: float = 0.1, **options: Any) -> None:
        super().__init__(**options)
        self.rates = one_of("rates", rates, ("hessian", "variance"))
        self.damping = number_between("damping", damping)
        if self.fused_sgd or self.loss != "cross_entropy":
            raise InputError("ScaledRatesMLP needs the cross_entropy cost, and no fused_sgd.")
        self._sizes = [parameter.numel() for parameter in self.linears.parameters()]
        self.register_buffer("average", torch.zeros(sum(self._sizes)))
        self.register_buffer("factors", torch.ones(sum(self._sizes)))

    def estimate(self, images: Tensor, labels: Tensor) -> Tensor:
        """The Hessian's diagonal or the gradient's variance, ``[parameters of the linears]``."""
        inputs, outputs = [images.flatten(1)], []
        with torch.enable_grad():
            for linear, activation in zip(self.linears, [*self.activations, None], strict=True):
                outputs.append(linear(inputs[-1]).requires_grad_())
                inputs += [activation(outputs[-1].clone())] if activation else []
        p = outputs[-1].detach().softmax(1)

        def moment(powered_deltas: Iterable[Tensor], power: int) -> Tensor:
            """One example's weight gradient is δ·xᵀ, so a power of it is the product of theirs."""
            pairs = zip(powered_deltas, (x.detach() ** power for x in inputs), strict=True)
            parts = [part for d, x in pairs for part in ((d.T @ x).flatten(), d.sum(0))]
            return torch.cat(parts).div_(len(images))

        if self.rates == "variance":
            found = torch.autograd.grad(
                outputs[-1], outputs, p - F.one_hot(labels, self.num_classes)
            )
            return (moment((d**2 for d in found), 2) - moment(found, 1) ** 2).clamp_(min=0)
        # The softmax's own Hessian is the sum over c of p_c·(p − e_c)(p − e_c)ᵀ.
        residuals = p.T[..., None].sqrt() * (p - torch.eye(self.num_classes).to(p)[:, None])
        by_class = torch.autograd.grad(outputs[-1], outputs, residuals, is_grads_batched=True)
        return moment((d.square().sum(0) for d in by_class), 2)

    def adapt_rates(self, step: int, images: Tensor, labels: Tensor) -> None:
        """Take this step's batch into the learning rates, if an estimate is due."""
        count, rest = divmod(step, _STEPS_BETWEEN_ESTIMATES)
        if not rest:
            self.average.lerp_(self.estimate(images, labels), 1 / min(count + 1, _MEMORY))
            d = self.average.sqrt() if self.rates == "variance" else self.average
            torch.div(d, d.mean(), out=self.factors).nan_to_num_(1).add_(self.damping)
            self.factors.reciprocal_().mul_(1 + self.damping)

    def rate_factors(self) -> list[Tensor]:
        """The factors on ``lr``, in the shape of each weight and bias in turn."""
        parts = zip(self.factors.split(self._sizes), self.linears.parameters(), strict=True)
        return [factors.view_as(parameter) for factors, parameter in parts]

    @override
    def on_train_batch_start(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.adapt_rates(self.global_step, *batch)

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, factors in zip(self.linears.parameters(), self.rate_factors(), strict=True):
            if parameter.grad is not None:
                parameter.grad *= factors
