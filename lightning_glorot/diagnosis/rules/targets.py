"""The rule about what the targets would teach."""

from lightning_glorot.diagnosis.evidence import Evidence
from lightning_glorot.diagnosis.outcome import has_learned_well, warning_if
from lightning_glorot.diagnosis.remedies import Remedy
from lightning_glorot.diagnosis.rule import (
    ANY_SYMPTOM,
    KNOWN_LOSS,
    Doc,
    Fault,
    Phase,
    Rule,
    tracked,
)
from lightning_glorot.diagnosis.rules.loss import ROUNDING, fault_at
from lightning_glorot.measure.collectors.copies import CopyCollector
from lightning_glorot.measure.collectors.dependence import DependenceCollector
from lightning_glorot.measure.collectors.loss import LossCall
from lightning_glorot.measure.collectors.loss_values import BINARY
from lightning_glorot.measure.collectors.tokens import TokenCollector

bad_targets = Rule(
    "bad_targets",
    Doc(
        detects="""Every target is the `ignore_index`, or every target in three batches in a row is
        the same. Or the targets of a binary or soft-label loss lie outside [0, 1]. Or the targets
        are among the inputs, with no noise on the way and no layer that is narrower than they are.
        That is a warning if the target is one column of a table or holds added noise, and otherwise
        info. Or the targets of a next-token model are the inputs shifted by anything but one
        position, or three quarters of them are padding, or its texts differ in length and no end
        token is a label. The last is only info unless the model has a method `generate`.""",
        matters="""The model learns exactly what the targets say, which is nothing, a constant, or
        how to copy its input.""",
        example="loss = gpt2(input_ids=ids[:, :-1], labels=ids[:, 1:]).loss  # It shifts again.",
        fix="Print one batch of targets just before the loss, and follow them back to the data.",
        limits="""Apart from the labels of a language model, it knows only torch's loss functions.
        Binary targets may be all 0 by chance, so they are reported only once the loss has been
        almost 0 for 32 steps. In a plain loop, it does not see noise that is drawn before the model
        is called. Wrong labels that look plausible show only as `no_progress`.""",
    ),
    explains=(*ANY_SYMPTOM, "non_finite", "target_leak"),
    needs=(CopyCollector, DependenceCollector, TokenCollector),
    requires=(KNOWN_LOSS,),
)
# So many targets are never all equal by chance, in so many batches in a row.
ENOUGH_TARGETS, CONSTANT_IN_A_ROW = 8, 3
# Constant targets matter if their terms make up this share of the loss.
MOST_OF_THE_LOSS = 0.99
# With two classes, one may be rare. It shows in this many labels, or else as a spike in the loss.
ENOUGH_BINARY_TARGETS, STEPS_WITHOUT_A_SPIKE, NO_SPIKE = 2000, 32, 0.01
# Of so many pairs of texts, fewer than this share end alike if there is no end token.
ENOUGH_ENDS, SAME_END = 50, 0.5
# With less padding among its labels than this, a model still trains well.
MOSTLY_PADDING = 0.75
_ALL_IGNORED = "Every target equals ignore_index, so there is nothing to learn from."
_CHECK_THE_MASK = (
    "Check what masks the labels: truncation may have cut off all that is not a prompt."
)


@bad_targets.check(Phase.CAUSE, order=30)
def _all_ignored(evidence: Evidence) -> Fault | None:
    calls = evidence.loss.calls or list(filter(None, [evidence.loss.first]))
    empty = [call for call in calls if not call.values.counted]
    # An occasional empty batch does no harm, and neither does an empty term that the code guards.
    is_guarded = len(empty) < len(calls) and evidence.loss.is_finite
    if not empty or is_guarded or any(evidence.past(counted_targets)):
        return None
    return fault_at(empty[0], "error", _ALL_IGNORED, _CHECK_THE_MASK)


@bad_targets.check(Phase.CAUSE, order=30)
def _wrong_labels_in_another_loss(evidence: Evidence) -> Fault | None:
    """Outside the model, a shift by two may be a second head's."""
    labels = evidence[TokenCollector].labels
    if evidence.loss.calls or not labels:
        return None
    if labels.shift is None and all(evidence.past(has_no_label)):
        return Fault("error", [], _ALL_IGNORED, {}, Remedy(comment=_CHECK_THE_MASK))
    is_twice = labels.is_inside and labels.shift == 2
    return _shifted_by(2, None) if is_twice else None


@tracked
def has_no_label(evidence: Evidence) -> float:
    labels = evidence[TokenCollector].labels
    return labels is not None and labels.shift is None


@tracked
def ends_of_texts(evidence: Evidence) -> dict[str, float] | None:
    labels = evidence[TokenCollector].labels
    if not labels or labels.shift != 1:
        return None
    return {"pairs": labels.ends, "equal": labels.equal_ends, "generates": labels.can_generate}


@bad_targets.check(Phase.CAUSE, order=34)
def _no_end_token(evidence: Evidence) -> Fault | None:
    """A recommender also predicts the next token, but it never has to stop."""
    pairs, equal = (sum(evidence.past(ends_of_texts, name)) for name in ("pairs", "equal"))
    if pairs < ENOUGH_ENDS or equal > SAME_END * pairs:
        return None
    message = "The texts differ in length and have no last label in common, so none says stop."
    advice = (
        "End each text in the end token. Mask the padding by attention_mask, and not by its id."
    )
    severity = warning_if(any(evidence.past(ends_of_texts, "generates")))
    return Fault(severity, [], message, {}, Remedy(comment=advice))


@tracked
def counted_targets(evidence: Evidence) -> float | None:
    return min((call.values.counted for call in evidence.loss.calls), default=None)


@bad_targets.check(Phase.CAUSE, order=31)
def _wrong_shift(evidence: Evidence) -> Fault | None:
    found = evidence[DependenceCollector]
    if not (found.are_tokens and found.shifts) or 1 in found.shifts:
        return None
    # An autoencoder also has its inputs for targets, but it reads all of them first.
    if (shift := found.shifts[0]) == 0 and found.lookahead != 0:
        return None
    return _shifted_by(shift, found.source)


def _shifted_by(shift: int, source: str | None) -> Fault:
    if shift > 1:
        effect = f"the token {shift} positions ahead. The labels may have been shifted twice"
    else:
        effect = (
            f"{'the previous token' if shift else 'the input itself'}, which the model can copy"
        )
    remedy = Remedy(
        comment="Shift by one, once. The models of transformers shift labels themselves."
    )
    message = f"The target at each position is {effect}."
    return Fault("warning", [], message, {"shift": shift}, remedy, source)


@bad_targets.check(Phase.CAUSE, order=32)
def _out_of_range(evidence: Evidence) -> Fault | None:
    for call in evidence.loss.calls:
        low, high = call.values.smallest_target, call.values.largest_target
        is_soft = call.name == "cross_entropy" and call.output_shape == call.target_shape
        is_outside = low < -ROUNDING or high > 1 + ROUNDING
        if (call.name in BINARY or is_soft) and is_outside and not call.may_be_masked:
            message = (
                f"{call.name} needs targets between 0 and 1, and these run from {low:.3g} to "
                f"{high:.3g}."
            )
            return fault_at(call, "warning", message, "Map the targets to [0, 1].")
    return None


@tracked
def targets_are_constant(evidence: Evidence) -> float | None:
    return float(_constant_targets(evidence) is not None) if evidence.loss.calls else None


@bad_targets.check(Phase.CAUSE, order=33)
def _constant(evidence: Evidence) -> Fault | None:
    call, past = _constant_targets(evidence), evidence.past(targets_are_constant)
    if call is None or (evidence.is_in_run and not (all(past) and len(past) >= CONSTANT_IN_A_ROW)):
        return None
    has_two_classes = call.name in BINARY or call.output_shape[1:2] == (2,)
    recent = evidence.run.finite_losses[-STEPS_WITHOUT_A_SPIKE:]
    is_flat = len(recent) == STEPS_WITHOUT_A_SPIKE and max(recent) < NO_SPIKE
    is_certain = not has_two_classes or call.values.counted >= ENOUGH_BINARY_TARGETS or is_flat
    message = f"All targets in the batch are {call.values.largest_target:.3g}."
    if evidence.is_in_run:
        message += " No measured batch has had two different ones."
    advice = "Check how the labels are read and cast, and that the data are shuffled."
    fault = fault_at(
        call, "warning" if is_certain and evidence.is_in_run else "info", message, advice
    )
    return fault._replace(step=evidence.since(targets_are_constant))


def _constant_targets(evidence: Evidence) -> LossCall | None:
    """One side of a GAN has constant labels too, but it has another network to answer to."""
    calls = evidence.loss.calls
    is_constant = all(c.values.smallest_target == c.values.largest_target for c in calls)
    is_alone = len({call.values.largest_target for call in calls}) == 1
    is_whole_loss = evidence.loss.known_share > MOST_OF_THE_LOSS  # A boundary's values may be 0.
    if not (is_constant and is_alone and is_whole_loss) or evidence.run.settings.count > 1:
        return None
    judged = (
        c for c in calls if c.has_data_targets and c.head and c.values.counted >= ENOUGH_TARGETS
    )
    return next(judged, None)


@tracked
def has_copied_targets(evidence: Evidence) -> float | None:
    return float(evidence[CopyCollector] is not None) if evidence.loss.calls else None


@bad_targets.check(Phase.CAUSE, order=34)
def _target_is_an_input(evidence: Evidence) -> Fault | None:
    """An autoencoder copies too, but through a narrow layer or against a second term."""
    copy, past = evidence[CopyCollector], evidence.past(has_copied_targets)
    is_whole_loss = len(evidence.loss.calls) == 1 and evidence.loss.known_share > MOST_OF_THE_LOSS
    if not (copy and all(past) and is_whole_loss) or copy.narrowest < copy.targets:
        return None
    is_column = copy.targets == 1 < copy.inputs
    if is_column:
        message = "The target is one of the input's columns, so the model can copy it."
        advice = "Drop the target's column from the features."
    else:
        message = "The targets are the model's own input, and no layer is too narrow to copy it."
        advice = "Unless this is an autoencoder, compare the output with what it should predict."
    is_certain = is_column or (copy.has_noise and has_learned_well(evidence))
    severity = warning_if(is_certain and len(past) != 1)  # One batch may match by chance.
    since = evidence.since(has_copied_targets)
    return Fault(severity, [], message, {}, Remedy(comment=advice), copy.source, since)


@tracked
def share_of_padding(evidence: Evidence) -> float | None:
    return evidence[TokenCollector].padding


@bad_targets.check(Phase.CAUSE, order=34)
def _labels_are_padding(evidence: Evidence) -> Fault | None:
    shares, calls = evidence.past(share_of_padding), evidence.loss.calls
    if len(shares) < CONSTANT_IN_A_ROW or min(shares) < MOSTLY_PADDING or not calls:
        return None
    message = (
        f"{shares[-1]:.0%} of the labels only repeat the last token of their row. They are "
        "padding, so a low loss says little about the text."
    )
    advice = "Set the labels of the padding to -100, or pass its id as ignore_index."
    fault = fault_at(calls[0], "warning", message, advice)
    return fault._replace(step=evidence.since(share_of_padding))
