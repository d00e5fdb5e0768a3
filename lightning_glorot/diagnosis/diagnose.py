"""Say why a network won't train."""

from dataclasses import replace
from typing import Any

from torch import nn

from lightning_glorot.capture.loss import LossFn
from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.diagnosis.remedies import with_loss_fn
from lightning_glorot.diagnosis.verdict import conclude, symptoms
from lightning_glorot.measuring.measurement import Measurement, Needs
from lightning_glorot.measuring.probe import prepare
from lightning_glorot.measuring.readings import assemble


def diagnose(model: nn.Module, batch: Any, loss_fn: LossFn | None = None) -> Diagnosis:
    """Name the layer where trouble starts, the cause and the remedy. It leaves no trace.

    It takes one forward and backward pass, in the mode that the model is in.

    Args:
        model: Any module.
        batch: Real examples, 32 or more if you can, such as ``(x [batch, ...], y [batch])``.
        loss_fn: As for ``probe``.

    Example:
        >>> model = MLP(20, 3, [100] * 8, activation="sigmoid")
        >>> batch = torch.randn(64, 20), torch.randint(3, (64,))
        >>> finding = diagnose(model, batch).findings[0]
        >>> finding.rule, finding.remedy
        ('vanishing_gradients', 'initialize(model, "auto", batch)')
    """
    model, _, side = prepare(model, batch, loss_fn, None)
    measurement = Measurement(model, None, Needs(clues=True), live=False)
    measurement.run(side)
    readings = measurement.readings()
    evidence = Evidence(assemble([readings]), readings.clues)
    found = symptoms(evidence)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        message, remedy = "No parameter is trainable.", "model.requires_grad_(True)"
        found.append(Finding("no_gradient", "info", (), message, remedy))
    if loss_fn:
        found = [replace(f, remedy=with_loss_fn(f.remedy)) for f in found]
    return conclude(evidence, found)
