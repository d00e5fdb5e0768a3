"""The top eigenvalue of the loss's Hessian, which bounds the stable learning rate."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_glorot._utils.errors import InputError, number_between, whole_number
from lightning_glorot.capture.derivatives import differentiable_kernels, widen
from lightning_glorot.capture.isolation import isolated_pass
from lightning_glorot.capture.loss import LossFn, scalar_loss
from lightning_glorot.capture.selection import Layers, Selection
from lightning_glorot.measure.lanczos import lanczos
from lightning_glorot.measure.side_pass import SidePass, prepare

DEFAULT_STEPS, DEFAULT_TOLERANCE = 50, 1e-3


class NoSecondDerivative(InputError):
    """Autograd cannot give this model's Hessian."""


def sharpness(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    layers: Layers | None = None,
    steps: int = DEFAULT_STEPS,
    tolerance: float = DEFAULT_TOLERANCE,
) -> float:
    """The largest eigenvalue of the Hessian in all trainable parameters.

    Plain gradient descent is stable near a minimum only while lr < 2/sharpness. The result is NaN
    if the loss is not finite.

    Args:
        model: Any module, in the mode that it is in.
        batch: As for ``probe``.
        loss_fn: Likewise.
        layers: Name globs or module types, to take the Hessian in their parameters alone.
        steps: The most Hessian-vector products for Lanczos to take.
        tolerance: It stops once the residual is below this share of the eigenvalue.

    Example:
        >>> batch = torch.tensor([[3.0, 0.0], [0.0, 1.0]]), torch.zeros(2)
        >>> round(sharpness(nn.Linear(2, 1, bias=False), batch), 3)
        9.0
    """
    model, selection, side = prepare(model, batch, loss_fn, layers)
    steps, tolerance = whole_number("steps", steps, 1, 1000), number_between("tolerance", tolerance)
    return measure_sharpness(model, selection, side, steps, tolerance)


def measure_sharpness(
    model: nn.Module,
    selection: Selection | None,
    side: SidePass,
    steps: int,
    tolerance: float,
    scales: Mapping[Tensor, Tensor] | None = None,
) -> float:
    """With ``scales`` by parameter, it is the top eigenvalue of scales · Hessian · scales."""
    real = list(model.parameters())
    with isolated_pass(model), differentiable_kernels():
        batch = widen(model, side.make_batch())
        chosen = selection.parameters(model) if selection else set(model.parameters())
        pairs = zip(model.parameters(), real, strict=True)
        originals = {p: original for p, original in pairs if p.requires_grad and p in chosen}
        parameters = list(originals)
        loss = scalar_loss(model, batch, side.loss_fn)
        if not parameters or loss is None or not loss.requires_grad:
            raise InputError("Sharpness needs a loss that depends on some trainable parameter.")
        gradient = _flat_gradient(loss, parameters, None)
        scale: Tensor | float = 1
        if scales is not None:
            parts = [
                scales[o] if o in scales else torch.zeros_like(p) for p, o in originals.items()
            ]
            scale = torch.cat([part.flatten() for part in parts]).to(gradient)

        def hessian_times(rows: Tensor) -> Tensor:
            if not gradient.requires_grad:  # The loss is linear.
                return torch.zeros_like(rows)
            return (scale * _flat_gradient(gradient, parameters, scale * rows[0]))[None]

        start = torch.randn(1, len(gradient), generator=torch.Generator().manual_seed(0))
        return float(lanczos(hessian_times, start.to(gradient), steps, tolerance)[0][0, -1])


def _flat_gradient(
    output: Tensor, parameters: Sequence[Tensor], direction: Tensor | None
) -> Tensor:
    try:
        parts = torch.autograd.grad(
            output,
            parameters,
            direction,
            retain_graph=True,
            create_graph=direction is None,
            materialize_grads=True,
        )
    except RuntimeError as error:
        if "use_reentrant" in str(error) or "not implemented" in str(error):
            raise NoSecondDerivative(
                "The model has no second derivative, because of a reentrant checkpoint or a kernel"
            ) from error
        raise
    return torch.cat([part.flatten() for part in parts])
