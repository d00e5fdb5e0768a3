"""Rules about the units of one layer."""

from collections import defaultdict
from statistics import median_high

from lightning_glorot.diagnosis import outcome
from lightning_glorot.diagnosis.evidence import Evidence, rms
from lightning_glorot.diagnosis.remedies import Remedy
from lightning_glorot.diagnosis.rule import (
    LAYERS,
    NEW_WEIGHTS,
    Doc,
    Fault,
    Phase,
    Rule,
    Symptom,
)
from lightning_glorot.measure.collectors.weights import SymmetryCollector

saturation = Rule(
    "saturation",
    Doc(
        detects="""Over half of a hidden layer's values lie near an asymptote, which is an error
        from 90%. In an RNN, it also finds a state that drives the gates with inputs over 3. During
        a run, it finds a top sigmoid whose mean sinks below 0.1, and two layers whose saturation
        rises by 25 points to 30%, as in Figures 2 and 3 of the paper.""",
        matters="Little gradient passes where an activation function is flat.",
        example="nn.init.normal_(layer.weight, std=1)  # Before a tanh.",
        fix="""At the start, call [`initialize(model, "auto", batch)`](initialization.md). If it
        builds up during a run, use softsign, a rectifier or a lower learning rate.""",
        limits="""Gates and a final sigmoid are not hidden layers, so they may saturate. A layer
        that a loop calls many times must be saturated in half of its calls.""",
    ),
    Symptom.UNSTABLE,
    explains=tuple(Symptom),
    requires=(LAYERS,),
    is_forecast=True,
)
# The share of a layer's values near an asymptote: most of them, and nearly all.
SATURATED, SATURATED_ENTIRELY = 0.5, 0.9
# A sigmoid gate with an input of this size is 95% open or shut.
GATE_INPUT = 3
# A sigmoid's mean starts at 0.5. It has sunk when it is this low, and lower by this factor.
SUNK, SUNK_BY = 0.1, 3
# Saturation climbs when this many layers have risen by this much, to at least this share.
CLIMBING_LAYERS, CLIMBED_BY, CLIMBED_TO = 2, 0.25, 0.3


@saturation.check(order=60)
def _flat_units(evidence: Evidence) -> Fault | None:
    if not (shares := _saturated_calls(evidence)):
        return _saturated_gates(evidence)
    layers = list(shares)
    message = (
        f"{shares[layers[0]]:.0%} of the values sit where the activation is flat, so little "
        "gradient passes."
    )
    values = {"saturation": shares[layers[0]], "highest": max(shares.values())}
    severity = "error" if values["highest"] > SATURATED_ENTIRELY else "warning"
    return Fault(severity, layers, message, values)


def _saturated_calls(evidence: Evidence) -> dict[str, float]:
    """Their saturation, by name. A layer in a loop counts only if half of its calls are so."""
    calls: dict[object, dict[str, float]] = defaultdict(dict)
    for name, stats, at in evidence.layers.values():
        if at.hidden and not _is_generated(evidence, name):
            calls[at.source, at.weights, evidence.graph.lines[name]][name] = stats.saturation or 0
    layers = (shares for shares in calls.values() if median_high(shares.values()) > SATURATED)
    return {name: share for shares in layers for name, share in shares.items() if share > SATURATED}


def _is_generated(evidence: Evidence, layer: str) -> bool:
    """A generator's pixels are mostly black or white, although a critic's weights read them."""
    has_targets = any(call.has_data_targets for call in evidence.loss.calls)
    return evidence.history.measurements > 0 and layer in evidence.graph.outputs and not has_targets


def _saturated_gates(evidence: Evidence) -> Fault | None:
    """An RNN hides its gates, but its state and its weights show what size their inputs have."""
    for name, stats, position in evidence.layers.values():
        gain = max((rms(w.weights) or 0 for w in evidence.recurrent_weights(name)), default=0)
        drive = gain * position.width**0.5 * (rms(stats.activations) or 0)
        if stats.saturation is not None and drive > GATE_INPUT:
            message = (
                f"The state drives the gates with inputs of size {drive:.1f}, so most are stuck "
                "open or shut."
            )
            return Fault("warning", [name], message, {"drive": drive})
    return None


@saturation.check(Phase.CHANGE, order=10)
def _top_sigmoid_sinks(evidence: Evidence) -> Fault | None:
    """Figure 2 of Glorot and Bengio (2010)."""
    if len(evidence.trunk) <= 1 or "sigmoid" not in (top := evidence.trunk[-1]).stats.kind:
        return None
    then, now = evidence.at_start(top.name, "activation_mean"), top.stats.activation_mean
    if then is None or now is None or not now < min(SUNK, then / SUNK_BY):
        return None
    message = (
        f"The top sigmoid's mean has sunk from {then:.2f} to {now:.2f}: the output leans on its "
        "biases and pushes this layer to where it is flat."
    )
    return Fault("warning", [top.name], message, {"mean": now})


@saturation.check(Phase.CHANGE, order=20)
def _saturation_climbs(evidence: Evidence) -> Fault | None:
    """Figure 3 of Glorot and Bengio (2010)."""
    risen = _risen(evidence, "saturation", by=CLIMBED_BY, to=CLIMBED_TO)
    risen = {name: share for name, share in risen.items() if not _is_generated(evidence, name)}
    if len(risen) < CLIMBING_LAYERS:
        return None
    share = next(iter(risen.values()))
    message = (
        f"Saturation has climbed through {len(risen)} layers, to {share:.0%} in the lowest, so "
        "less and less gradient passes."
    )
    remedy = Remedy(comment="Use softsign or a rectifier, a lower learning rate, or weight decay.")
    return Fault("warning", risen, message, {"saturation": share}, remedy)


dead_units = Rule(
    "dead_units",
    Doc(
        detects="""90% of the units of a trunk layer have no slope on any example. On fewer than 16
        examples, or in a branch, it takes all of them. During a run, it also finds a rise of 40
        points to 75%.""",
        matters="A dead unit gets no gradient, so it cannot come back.",
        example="nn.init.constant_(layer.bias, -5)  # Before a ReLU.",
        fix="""At the start, call [`initialize(model, "auto", batch)`](initialization.md). If units
        die during a run, lower the learning rate.""",
        limits="""Sparse layers are healthy, so a smaller share is not reported. In reinforcement
        learning, a rise to less than 90% is only information.""",
    ),
    Symptom.STALLED,
    explains=(Symptom.FADING, Symptom.STALLED),
    requires=(LAYERS,),
)
# Sparse layers are healthy, so nearly all units must be dead.
DEAD = 0.9
# On fewer examples a sparse unit looks dead, and a narrower layer can be dead by chance.
ENOUGH_EXAMPLES, ENOUGH_UNITS = 16, 16
# Units are dying when their share has risen by this much, to at least this share.
DIED_BY, DIED_TO = 0.4, 0.75


@dead_units.check(order=70)
def _units_without_slope(evidence: Evidence) -> Fault | None:
    trunk = {layer.position.source for layer in evidence.trunk}
    shares = {}
    for name, stats, position in evidence.layers.values():
        # A custom activation is judged by its gradient, which a zero further on also stops.
        if not position.hidden or (stats.kind == "activation" and stats.activation_std):
            continue
        share = stats.dead_units or 0
        examples = stats.activations.num / position.width if stats.activations else 0
        if position.source in trunk:
            is_dead = share >= (DEAD if examples >= ENOUGH_EXAMPLES else 1)
        else:  # A branch has its shortcut, so it matters only if all of it is dead.
            is_dead = share >= 1 and position.width >= ENOUGH_UNITS
        if is_dead:
            shares[name] = share
    if not shares:
        return None
    share = next(iter(shares.values()))
    message = f"{share:.0%} of the units pass no gradient on any example, so they cannot learn."
    blocks_trunk = any(shares.get(layer.name) == 1 for layer in evidence.trunk)
    return Fault("error" if blocks_trunk else "warning", shares, message, {"dead_units": share})


@dead_units.check(Phase.CHANGE, order=30)
def _units_die(evidence: Evidence) -> Fault | None:
    if not (risen := _risen(evidence, "dead_units", by=DIED_BY, to=DIED_TO)):
        return None
    name, share = next(iter(risen.items()))
    message = (
        f"Dead units have gone from {evidence.at_start(name, 'dead_units'):.0%} to {share:.0%}, "
        "and with no gradient they cannot come back."
    )
    # Agents often lose most units and still learn, and their loss cannot show whether they do.
    severity = outcome.warning_if(share >= DEAD or not outcome.targets_move(evidence))
    return Fault(severity, risen, message, {"dead_units": share})


symmetric_weights = Rule(
    "symmetric_weights",
    Doc(
        detects="90% of the units of a hidden layer have equal weights.",
        matters="Equal units get equal gradients, so together they act as one.",
        example="nn.init.constant_(layer.weight, 0.01)",
        fix=NEW_WEIGHTS,
        limits="""Zeros count only where equal units read them, and never at the end of a residual
        branch, since the first update sets those apart.""",
    ),
    explains=(*Symptom, "attention_saturation"),
    needs=(SymmetryCollector,),
)
# Random units are never equal, and pruning makes only some of them so.
IDENTICAL = 0.9


@symmetric_weights.check(order=20)
def _identical_units(evidence: Evidence) -> Fault | None:
    """Equal units part ways if different units read them, and zeros may end a branch."""
    graph, parameters = evidence.graph, evidence.snapshot.parameters
    identical = dict(key for key, share in evidence[SymmetryCollector].items() if share > IDENTICAL)
    modules, layers = set(identical.values()), {}
    for weight, module in identical.items():
        readers = {reader for reader, sources in graph.feeds.items() if module in sources}
        is_zero = weight not in parameters or not rms(parameters[weight].weights)
        if module not in graph.branch_ends and (readers & modules if is_zero else readers):
            layers[module] = weight
    if not layers:
        return None
    message = "All units of the layer have the same weights, so together they act as one."
    return Fault("error", layers, message, {"layers": float(len(layers))})


def _risen(evidence: Evidence, statistic: str, by: float, to: float) -> dict[str, float]:
    risen = {}
    for name, stats, _ in evidence.trunk:
        then, now = evidence.at_start(name, statistic), getattr(stats, statistic)
        if then is not None and now is not None and now >= max(to, then + by):
            risen[name] = now
    return risen
