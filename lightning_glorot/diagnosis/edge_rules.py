"""Rules about what goes into the network and what comes out."""

import math

from lightning_glorot.diagnosis.evidence import Evidence, module_of
from lightning_glorot.diagnosis.findings import Finding
from lightning_glorot.diagnosis.remedies import NEW_WEIGHTS, new_weights_for


def non_finite(evidence: Evidence) -> Finding | None:
    """Masked values may be inf and do no harm, so the loss or a gradient must show it."""
    clues = evidence.clues
    weights, activations, backprop, gradients = (
        [name for name, count in evidence.snapshot.non_finite(family).items() if count]
        for family in ("weights", "activations", "backprop_gradients", "weight_gradients")
    )
    if clues.loss_is_finite and not gradients:
        return None
    if not clues.batch_is_finite:
        layers, message = activations, "The batch holds NaN or inf, which spreads to the loss."
        remedy = "x = x.nan_to_num(0, 0, 0)  # Better: find where the data get them."
    elif weights:
        layers = [*map(module_of, weights), *activations]
        message, remedy = f"{len(weights)} parameters hold NaN or inf, first here.", NEW_WEIGHTS
    elif activations:
        layers, message = activations, "NaN or inf first appears here, and spreads to the loss."
        remedy = "# Guard the log, division, root or exp just before this layer."
    elif not clues.loss_is_finite:
        layers = [clues.fit.head] if clues.fit and clues.fit.head else list(evidence.layers)[-1:]
        message = "The layers are finite and the loss is not, so it arises after this one."
        remedy = "# Guard the log, division, root or exp in the loss."
    else:
        layers = [*reversed(backprop), *map(module_of, reversed(gradients))]
        message = "The forward pass is finite, and the gradient is NaN or inf from here down."
        remedy = "# Guard the root, norm or where() just after this layer: its slope is infinite."
    values = {"layers": len(activations), "weights": len(weights), "gradients": len(gradients)}
    return Finding("non_finite", "error", tuple(dict.fromkeys(layers)), message, remedy, {**values})


def input_scale(evidence: Evidence) -> Finding | None:
    clues = evidence.clues
    mean, std = clues.input_mean, clues.input_std
    size = math.hypot(mean, std)
    if clues.input_is_normalized or not 0 < std < math.inf or 0.005 < size < 10:
        return None
    effect = "the first layer overreacts" if size > 1 else "they barely move the first layer"
    message = f"The inputs have mean {mean:.3g} and deviation {std:.3g}, so {effect}."
    remedy = f"x = (x {'-+'[mean < 0]} {abs(mean):.5g}) / {std:.4g}  # For every input."
    layers = (str(clues.first_module),)
    return Finding("input_scale", "warning", layers, message, remedy, {"mean": mean, "std": std})


def output_scale(evidence: Evidence) -> Finding | None:
    fit = evidence.clues.fit
    if fit is None or not math.isfinite(fit.loss):
        return None
    layers = (fit.head,) if fit.head else ()
    values = {"loss": fit.loss, "loss_of_zeros": fit.blank}
    if fit.takes_probabilities:
        message = "The loss gets probabilities and applies softmax again, so it can barely fall."
        remedy = "# Remove the final softmax: cross_entropy takes logits."
    elif is_overconfident(evidence):
        message = (
            f"The loss is {fit.loss:.3g} where an output of zeros would get {fit.blank:.3g}, so "
            "the first updates only shrink the output."
        )
        # A head that is tied to an embedding cannot be set alone.
        matrices = (n for n, s in evidence.snapshot.parameters.items() if len(s.shape) > 1)
        is_own = any(module_of(name) == fit.head for name in matrices)
        remedy = new_weights_for(str(fit.head)) if is_own else NEW_WEIGHTS
    elif fit.is_regression and fit.blank > 100**2 and fit.loss > 0.9 * fit.blank:
        message = f"The targets have a size of {fit.blank**0.5:.3g}, far beyond the outputs."
        remedy = f"y = (y - {fit.target_mean:.5g}) / {fit.guessing**0.5 or 1:.4g}  # Every target."
    else:
        return None
    return Finding("output_scale", "warning", layers, message, remedy, values)


def is_overconfident(evidence: Evidence) -> bool:
    """Whether the output is so large that zeros would do far better."""
    if (fit := evidence.clues.fit) is None:
        return False
    limit = 1000 * max(fit.blank, 0.01) if fit.is_regression else max(3 * fit.blank, fit.blank + 8)
    return not fit.loss < limit
