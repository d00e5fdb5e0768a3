"""Run the rules, and fold each consequence under its cause."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lightning_glorot.diagnosis import depth_rules, edge_rules, unit_rules
from lightning_glorot.diagnosis.evidence import Evidence, rms
from lightning_glorot.diagnosis.findings import SEVERITIES, Diagnosis, Finding
from lightning_glorot.text import some

# A cause comes before all that it can bring about.
_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    edge_rules.input_scale,
    unit_rules.symmetric_weights,
    unit_rules.attention_saturation,
    depth_rules.exploding_activations,
    edge_rules.non_finite,
    unit_rules.saturation,
    unit_rules.dead_units,
    unit_rules.no_gradient,
    depth_rules.vanishing_gradients,
    depth_rules.exploding_gradients,
    depth_rules.vanishing_activations,
    depth_rules.input_collapse,
    depth_rules.poor_isometry,
    edge_rules.output_scale,
    unit_rules.idle_parameters,
)

_FADING = {"vanishing_gradients", "vanishing_activations", "input_collapse", "poor_isometry"}
_STUCK = _FADING | {"dead_units", "no_gradient", "learning_rate"}
_WILD = _STUCK | {"saturation", "exploding_activations", "exploding_gradients", "output_scale"}
_CONSEQUENCES = {
    "input_scale": _WILD | {"attention_saturation"},
    "symmetric_weights": _WILD | {"attention_saturation"},
    "attention_saturation": _WILD,
    "exploding_activations": _WILD | {"non_finite"},
    "non_finite": _WILD | {"attention_saturation"},
    "saturation": _WILD,
    "dead_units": _STUCK,
    "no_gradient": {"no_gradient"},
    "vanishing_gradients": _FADING | {"learning_rate"},
    "exploding_gradients": {"poor_isometry", "learning_rate"},
    "vanishing_activations": _FADING,
    "input_collapse": {"poor_isometry"},
    "output_scale": {"learning_rate"},
    "learning_rate": _WILD | {"attention_saturation"},
}
# These hold whatever the loss is. The others only foretell trouble.
_CERTAIN = ("non_finite", "no_gradient")


def symptoms(evidence: Evidence) -> list[Finding]:
    return [finding for rule in _RULES if (finding := rule(evidence))]


def conclude(evidence: Evidence, findings: Sequence[Finding]) -> Diagnosis:
    families: list[list[Finding]] = []
    for finding in findings:
        if evidence.has_learned and finding.rule not in _CERTAIN:
            message = f"{finding.message} Yet the loss is well below that of guessing."
            finding = replace(finding, severity="info", message=message, remedy="")
        causes = (family for family in families if any(_explains(f, finding) for f in family))
        if family := next(causes, None):
            family.append(finding)
        else:
            families.append([finding])
    roots = [
        replace(root, severity=max([root, *rest], key=_gravity).severity, consequences=tuple(rest))
        for root, *rest in families
    ]
    notes = (*evidence.snapshot.not_measured, *_unseen(evidence))
    snapshot = replace(evidence.snapshot, not_measured=notes)
    return Diagnosis(sorted(roots, key=_gravity, reverse=True), snapshot)


def _explains(cause: Finding, effect: Finding) -> bool:
    is_excused = cause.severity == "info" != effect.severity
    return effect.rule in _CONSEQUENCES.get(cause.rule, ()) and not is_excused


def _gravity(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _unseen(evidence: Evidence) -> list[str]:
    if not evidence.snapshot.layers:
        return ["any layer, since the pass ran none"]
    if evidence.waking and any(rms(s.backprop_gradients) == 0 for _, s, _ in evidence.trunk):
        return [f"gradients behind weights that are still zero ({some(evidence.waking)})"]
    return []
