"""The rule about differences between training and validation."""

import math

from lightning_glorot.diagnosis import validations
from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.history import History
from lightning_glorot.diagnosis.outcome import warning_if
from lightning_glorot.diagnosis.remedies import Remedy
from lightning_glorot.diagnosis.rule import Doc, Fault, Phase, Requirement, Rule, tracked
from lightning_glorot.measure.batch_norm import Statistics
from lightning_glorot.measure.collectors.inputs import InputCollector
from lightning_glorot.measure.collectors.modes import ModeCollector
from lightning_glorot.measure.collectors.step_facts import StepFactsCollector
from lightning_glorot.measure.validation import Validation

train_eval_mismatch = Rule(
    "train_eval_mismatch",
    Doc(
        detects="""Dropout is active during validation, or a batch norm is in training mode. Or a
        batch norm's stored statistics never change, or are far from those of the batch. Or
        validation inputs have another scale than training inputs. Or the model stays in eval mode
        after a validation. Or it tells the classes of validation apart, and gives them other
        numbers than their labels. Or validation runs a copy of the model that has not learned.""",
        matters="Validation then measures a worse model than the one that you have trained.",
        example="h = F.dropout(h, 0.5)  # training is True by default.",
        fix="""Pass `training=self.training`, call `model.eval()` and `model.train()`, keep the
        default momentum of 0.1, and preprocess all splits alike.""",
        limits="""It follows one batch of the validations that you run anyway: the first four, and
        then ever fewer. It does so on rank 0, and not for a compiled model. Dropout is only info if
        the model runs several times on one input, as it does for Monte Carlo dropout. A batch norm
        in training mode is only info if the output meets no targets, if the pass could be one on
        the training batch, or if no weight matrix is trainable, as in test-time adaptation.""",
    ),
    needs=(ModeCollector, InputCollector, StepFactsCollector),
    requires=(
        Requirement("no validation has been seen", lambda evidence: evidence.history.validations),
    ),
    has_many_faults=True,
)
# Training batches differ from the stored statistics by far less. A validation batch may hold just
# one class, so it must be further off.
FAR_IN_TRAINING, FAR_IN_VALIDATION = 1, 2.5
# Statistics have caught up once less than this share of their first values is left.
STILL_STALE, STEPS_WITHOUT_A_PLAN = 0.05, 3000
# Weights change fast in the first steps, and the statistics lag behind.
FIRST_SETTLED_STEP = 50
# Augmentation and sampling change the inputs' deviation by less than this factor.
OTHER_SCALE = 2.5
# Few numbers vary a lot, so the scale is judged only if this many training batches agree on it.
STEADY_BATCHES, STEADY = 3, 1.5


@train_eval_mismatch.check(Phase.CAUSE, order=80)
def _statistics_never_change(evidence: Evidence) -> Fault | None:
    if not (layers := evidence[ModeCollector].stuck_statistics):
        return None
    message = "With a momentum of 0, the statistics that validation uses keep their first values."
    remedy = Remedy("momentum = 0.1", "In torch, it is the weight of the new batch.")
    return Fault("warning", layers, message, {"momentum": 0}, remedy)


@tracked
def is_in_training_mode(evidence: Evidence) -> float | None:
    return float(evidence[ModeCollector].is_training) if evidence.snapshot.layers else None


@train_eval_mismatch.check(Phase.CAUSE, order=81)
def _trains_in_eval_mode(evidence: Evidence) -> Fault | None:
    modes = evidence[ModeCollector]
    if modes.is_training or not (modes.switched_off and any(evidence.past(is_in_training_mode))):
        return None
    message = "The model began in training mode, and now it trains in eval mode."
    remedy = Remedy("model.train()", "After each validation.")
    return Fault(
        "warning", modes.switched_off, message, {"modules": len(modes.switched_off)}, remedy
    )


@train_eval_mismatch.check(Phase.VALIDATION, order=10)
def _dropout_in_validation(validation: Validation, history: History) -> Fault | None:
    if (dropout := validation.dropout) is None:
        return None
    message = "Dropout is active during validation, which makes its results noisy and worse."
    remedy = Remedy(comment="Pass training=self.training to the function, or dropout_p=0 in eval.")
    if dropout.is_module_training:
        remedy = Remedy("model.eval()", "Before validation. Make each nn.Dropout in __init__.")
    severity = "info" if validation.is_sampling else "warning"
    return Fault(severity, [dropout.module], message, {}, remedy, dropout.source)


@tracked
def matrices_are_frozen(evidence: Evidence) -> float:
    matrices = {name for name, s in evidence.snapshot.parameters.items() if len(s.shape) > 1}
    return bool(matrices) and matrices.isdisjoint(evidence[StepFactsCollector].trainable)


@train_eval_mismatch.check(Phase.VALIDATION, order=11)
def _batch_norm_in_training_mode(validation: Validation, history: History) -> Fault | None:
    """The pass may draw a GAN's samples, refresh the statistics or score the training batch."""
    if (norm := validation.batch_norm) is None or validation.dropout:
        return None
    message = (
        "A batch norm is in training mode in a pass without gradients. Each result depends on the "
        "rest of its batch, and the stored statistics learn from these data."
    )
    remedy = Remedy("model.eval()", "Before that pass, if it is a validation.")
    is_other_size = validation.examples != validations.of_training(history, "examples")
    is_validation = bool(validation.score) and (validation.is_repeated or is_other_size)
    # Test-time adaptation trains only the norms, and wants the statistics of each batch.
    is_adapting = history.past(matrices_are_frozen.__name__)[-1:] == [True]
    severity = warning_if(is_validation and not is_adapting)
    return Fault(severity, [norm.module], message, {}, remedy, norm.source)


@tracked
def input_moments(evidence: Evidence) -> dict[str, float] | None:
    inputs = evidence[InputCollector]
    if not (inputs.first_module and inputs.std > 0):
        return None
    return {f"mean/{inputs.first_module}": inputs.mean, f"std/{inputs.first_module}": inputs.std}


@train_eval_mismatch.check(Phase.VALIDATION, order=20)
def _inputs_on_another_scale(validation: Validation, history: History) -> Fault | None:
    score, chance = validation.score, validations.of_training(history, "chance")
    if score and not score.has_classes and score.error < validations.FITTED * chance:
        return None  # The inputs of a time series may drift, and the model copes with that.
    for module, (mean, std) in validation.inputs.items():
        means, stds = (history.past("input_moments", f"{n}/{module}") for n in ("mean", "std"))
        if len(stds) < STEADY_BATCHES or max(stds) > STEADY * min(stds) or not 0 < std < math.inf:
            continue
        is_shifted = min(abs(mean - earlier) for earlier in means) > STEADY * max(std, *stds)
        if is_shifted or not min(stds) / OTHER_SCALE < std < OTHER_SCALE * max(stds):
            message = (
                f"The inputs have mean {mean:.3g} and deviation {std:.3g} in validation, against "
                f"{means[-1]:.3g} and {stds[-1]:.3g} in training."
            )
            remedy = Remedy(comment="Normalize the validation data as you do the training data.")
            return Fault("warning", [module], message, {"mean": mean, "std": std}, remedy)
    return None


@train_eval_mismatch.check(Phase.VALIDATION, order=30)
def _statistics_far_from_validation(validation: Validation, history: History) -> Fault | None:
    far = [layer for layer in validation.statistics if layer.distance > FAR_IN_VALIDATION]
    # Other inputs, or weights that are thrown about, leave the statistics behind too.
    if history.standing() or _inputs_on_another_scale(validation, history):
        return None
    return _stale(far, validation.step, validation.planned_steps, "validation")


@train_eval_mismatch.check(Phase.CAUSE, order=82)
def _statistics_far_from_training(evidence: Evidence) -> Fault | None:
    """With a usual momentum they cannot lag, and would differ only where batches do on purpose."""
    layers = evidence[ModeCollector].statistics
    far = [x for x in layers if x.distance > FAR_IN_TRAINING and _is_stale(x, evidence.step)]
    return _stale(far, evidence.step, evidence.run.planned_steps, "training")


def _is_stale(layer: Statistics, steps: int) -> bool:
    return (1 - layer.momentum) ** steps > STILL_STALE


def _stale(far: list[Statistics], step: int, planned: int | None, split: str) -> Fault | None:
    """Statistics that are still catching up, and will have done so by the end, are no fault."""
    far = [
        x for x in far if _is_stale(x, planned or STEPS_WITHOUT_A_PLAN) or not _is_stale(x, step)
    ]
    if not far or step < FIRST_SETTLED_STEP:
        return None
    message = (
        f"The stored statistics of this batch norm are far from those of a {split} batch, so the "
        "model computes something else in eval mode."
    )
    advice = "Check that all splits are preprocessed alike."
    if _is_stale(far[0], step):
        advice = f"Its momentum is {far[0].momentum:.3g}, and 0.1 is usual."
    layers, values = [layer.module for layer in far], {"distance": far[0].distance}
    return Fault("warning", layers, message, values, Remedy(comment=advice), far[0].source)
