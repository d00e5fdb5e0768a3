"""Rules about what goes into the network and what comes out."""

import math

from lightning_glorot.diagnosis.evidence import Evidence, module_of
from lightning_glorot.diagnosis.excursions import Signal
from lightning_glorot.diagnosis.outcome import warning_if
from lightning_glorot.diagnosis.remedies import NewWeights, Remedy
from lightning_glorot.diagnosis.rule import (
    KNOWN_LOSS,
    Doc,
    Fault,
    Rule,
    Symptom,
)
from lightning_glorot.measure.collectors.inputs import USUAL_SIZES, InputCollector

input_scale = Rule(
    "input_scale",
    Doc(
        detects="""What the first weights read has a root mean square over 10 or under 0.005, and no
        normalization follows, directly or after a ReLU. A batch norm in eval mode counts only if
        its output has a usual size.""",
        matters="""The first layer overreacts or barely moves, and no choice of weights fixes that
        at a usual learning rate.""",
        example="logits = model(images.float())  # The pixels run from 0 to 255.",
        fix="""Paste the standardization that it prints. For a table, that has a mean and a
        deviation for each column.""",
        limits="""The numbers come from one batch. Those of the whole training set are better.""",
    ),
    explains=(*Symptom, "attention_saturation"),
    needs=(InputCollector,),
    is_forecast=True,
)
# Columns whose scales differ by this factor need a standardization each.
OTHER_UNIT = 3
# The remedy spells out the numbers of at most this many columns.
WRITTEN_OUT_COLUMNS = 64
# In wider data, this share of the columns must come near the largest value for them to be pixels.
FULL_RANGE_SHARE = 0.1


@input_scale.check(order=10)
def _unusual_inputs(evidence: Evidence) -> Fault | None:
    inputs = evidence[InputCollector]
    mean, std = inputs.mean, inputs.std
    size, (smallest, largest) = math.hypot(mean, std), USUAL_SIZES
    if inputs.is_normalized or not 0 < std < math.inf or smallest < size < largest:
        return None
    effect = "the first layer overreacts" if size > 1 else "they barely move the first layer"
    message = f"The inputs have mean {mean:.3g} and deviation {std:.3g}, so {effect}."
    remedy = Remedy(_standardized("x", mean, std), "For every input.")
    if _is_table(inputs.columns):
        remedy = _standardize_columns(inputs.columns)
    # A later batch may be an outlier. The record shows whether the inputs have changed for good.
    history = evidence.history
    is_outlier = history.measurements and "input_scale" not in history.rules_at_start
    severity = warning_if(not is_outlier or evidence.lasting(Signal.INPUTS) is not None)
    return Fault(severity, [str(inputs.first_module)], message, {"mean": mean, "std": std}, remedy)


def _standardized(name: str, mean: float, std: float) -> str:
    return f"{name} = ({name} {'-+'[mean < 0]} {abs(mean):.5g}) / {std:.4g}"


def _is_table(columns: list[tuple[float, ...]]) -> bool:
    """Pixels share one range, even where many of them are dark. A table's columns have units."""
    if not columns:
        return False
    means, stds, largest = zip(*columns, strict=True)
    if len(columns) > WRITTEN_OUT_COLUMNS:
        return sum(size > max(largest) / 2 for size in largest) < FULL_RANGE_SHARE * len(columns)
    return max(stds) > OTHER_UNIT * min(stds) or max(means) - min(means) > OTHER_UNIT * max(stds)


def _standardize_columns(columns: list[tuple[float, ...]]) -> Remedy:
    if len(columns) > WRITTEN_OUT_COLUMNS:
        code = "x = (x - x.flatten(0, -2).mean(0)) / x.flatten(0, -2).std(0).clamp(min=1e-12)"
        return Remedy(code, "Once, for the whole training set. Keep these numbers for other data.")
    means = ", ".join(f"{mean:.6g}" for mean, _, _ in columns)
    stds = ", ".join(f"{std or 1:.3g}" for _, std, _ in columns)
    return Remedy(f"x = (x - x.new_tensor([{means}])) / x.new_tensor([{stds}])", "For every input.")


output_scale = Rule(
    "output_scale",
    Doc(
        detects="""The loss is 3 times that of an output of zeros and 8 above it, or 1,000 times for
        a regression. It also finds a softmax before `cross_entropy`, and targets of a size over 100
        that the outputs are far from.""",
        matters="""The first updates only shrink or grow the output, and they can wreck the layers
        below.""",
        example="loss = F.cross_entropy(model(x).softmax(1), y)",
        fix="""Paste the remedy, which sets the head alone or standardizes the targets. Or remove
        the softmax.""",
        limits="Trained logits may be large, so their size alone says nothing.",
    ),
    Symptom.UNSTABLE,
    explains=("learning_rate",),
    requires=(KNOWN_LOSS,),
)
# Trained logits may be large, so the loss must be far above that of zeros, by both measures.
OVERCONFIDENT_FACTOR, OVERCONFIDENT_MARGIN = 3, 8
# A squared error varies far more. The floor keeps targets near 0 from making any output too large.
OVERCONFIDENT_FACTOR_IN_REGRESSION, LEAST_LOSS_OF_ZEROS = 1000, 0.01
# Outputs start near 1 and take many updates to reach targets this large.
LARGE_TARGETS = 100
# With a loss above this share of the loss of zeros, they have not begun to.
NOT_YET_REACHED = 0.9
# The first updates of a healthy run can throw the loss up for a few steps.
FIRST_CALM_STEP = 8


@output_scale.check(order=140)
def _unusual_outputs(evidence: Evidence) -> Fault | None:
    call = evidence.loss.first
    if call is None or not math.isfinite((baseline := call.baseline).loss):
        return None
    loss, loss_of_zeros, head = baseline.loss, baseline.loss_of_zeros, call.head
    has_large_targets = call.is_regression and math.sqrt(loss_of_zeros) > LARGE_TARGETS
    if baseline.takes_probabilities:
        message = "The loss gets probabilities and applies softmax again, so it can barely fall."
        remedy = Remedy(comment="Remove the final softmax: cross_entropy takes logits.")
    elif is_overconfident(evidence):
        message = (
            f"The loss is {loss:.3g} where an output of zeros would get {loss_of_zeros:.3g}, so "
            "the first updates only shrink the output."
        )
        # A head that is tied to an embedding cannot be set alone.
        matrices = (n for n, s in evidence.snapshot.parameters.items() if len(s.shape) > 1)
        remedy = NewWeights(head if any(module_of(name) == head for name in matrices) else None)
    elif has_large_targets and loss > NOT_YET_REACHED * loss_of_zeros:
        message = f"The targets have a size of {loss_of_zeros**0.5:.3g}, far beyond the outputs."
        code = _standardized("y", baseline.target_mean, baseline.chance_loss**0.5 or 1)
        remedy = Remedy(code, "For every target. If they are returns, scale the rewards.")
    else:
        return None
    values = {"loss": loss, "loss_of_zeros": loss_of_zeros}
    return Fault("warning", [head] if head else [], message, values, remedy, call.source)


def is_overconfident(evidence: Evidence) -> bool:
    """Whether the output is so large that zeros would do far better."""
    if (call := evidence.loss.first) is None or call.is_maximized:
        return False
    history = evidence.history
    if history.measurements and not history.rules_at_start and evidence.step < FIRST_CALM_STEP:
        return False
    zeros = call.baseline.loss_of_zeros
    if call.is_regression:
        limit = OVERCONFIDENT_FACTOR_IN_REGRESSION * max(zeros, LEAST_LOSS_OF_ZEROS)
    else:
        limit = max(OVERCONFIDENT_FACTOR * zeros, zeros + OVERCONFIDENT_MARGIN)
    return not call.baseline.loss < limit
