"""Rules that compare a layer with the others in its chain. docs/diagnosis.md has the reasons."""

from lightning_glorot.diagnosis.edge_rules import is_overconfident
from lightning_glorot.diagnosis.evidence import (
    Chain,
    Evidence,
    Series,
    Trend,
    depth,
    has_shortcuts,
    inverse,
    norm,
    rise,
    rms,
)
from lightning_glorot.diagnosis.findings import Finding

# Up to four layers, a higher rate makes up for the loss at each.
_DEEP = 5


def vanishing_gradients(evidence: Evidence) -> Finding | None:
    for chain in evidence.chains:
        # Averaging over positions spreads a gradient, and the weights sum it up again.
        sizes = [(n, norm(s.backprop_gradients), place.positions**0.5) for n, s, place in chain]
        trend = rise(inverse([(name, size and size * root) for name, size, root in sizes[::-1]]))
        is_deep = trend.steps + 1 >= _DEEP and not has_shortcuts(chain)
        paces = ((6, 1.5), (30, 1.25)) if is_deep else ()
        if trend.factor > 150 or any(trend.factor > f and trend.per_layer > p for f, p in paces):
            meaning = "back, so early layers barely learn"
            return _shrinks("vanishing_gradients", trend, "gradient", meaning)
    return None


def vanishing_activations(evidence: Evidence) -> Finding | None:
    for chain in evidence.chains:
        trend = rise(inverse(_sizes(evidence, chain)))
        is_deep = trend.steps >= _DEEP and not has_shortcuts(chain)
        if trend.factor > (100 if is_deep else 1000):
            meaning = "up, so little of it is left to read"
            return _shrinks("vanishing_activations", trend, "signal", meaning)
    return None


def exploding_activations(evidence: Evidence) -> Finding | None:
    trend = rise(_sizes(evidence, evidence.trunk))
    # Growth that a normalization takes out again is common in trained transformers.
    limit = 100 if evidence.clues.fit is None else 20 if is_overconfident(evidence) else 1e4
    if trend.factor < limit:
        return None
    return _grows("exploding_activations", trend, "signal", "up, so no rate suits all layers")


def exploding_gradients(evidence: Evidence) -> Finding | None:
    def backward(chain: Chain, relative: bool) -> Series:
        sizes = [(n, norm(s.backprop_gradients), rms(s.activations)) for n, s, _ in reversed(chain)]
        return [(name, g and z and g * (z if relative else 1)) for name, g, z in sizes]

    for chain in evidence.chains:
        # A small signal before a normalization has a large gradient, and that does no harm.
        trend = min(rise(backward(chain, relative)) for relative in (False, True))
        if trend.factor > (1e4 if has_shortcuts(chain) else 100):
            return _grows("exploding_gradients", trend, "gradient", "back, so no rate suits all")
    return _exploding_in_time(evidence)


def _exploding_in_time(evidence: Evidence) -> Finding | None:
    """Inside an RNN ‖∇W‖ ≤ ‖δ‖·‖h‖, which bounds from below the gradient δ that we cannot see."""
    for name, stats, _ in evidence.layers.values():
        scale = (norm(stats.backprop_gradients) or 0) * (norm(stats.activations) or 0)
        gradients = [norm(w.weight_gradients) or 0 for w in evidence.recurrent_weights(name)]
        if scale > 0 and (factor := max(gradients, default=0) / scale) > 3:
            message = (
                f"The gradient grows at least {_times(factor)} on its way back through time, so "
                "the updates are noise."
            )
            return Finding(
                "exploding_gradients", "error", (name,), message, values={"factor": factor}
            )
    return None


def input_collapse(evidence: Evidence) -> Finding | None:
    trunk = evidence.trunk
    shares = [
        # Pooling averages differences away, and that is its job.
        (name, v.spread / v.size * max(trunk[0].place.positions / place.positions, 1) ** 0.5)
        for name, _, place in trunk
        if (v := place.variety) and v.size > 0
    ]
    if depth(trunk) < _DEEP or not shares:
        return None
    start = evidence.clues.input
    first = start.spread / start.size if start and start.size > 0 else shares[0][1]
    if not (last := shares[-1][1]) < min(0.08, first / 4 if start or len(shares) > 1 else 1):
        return None
    layers = tuple(name for name, share in shares if share <= max(last, 0.08))
    message = (
        f"By the last layer only {last:.2%} of the signal depends on the input, so the examples "
        "look alike."
    )
    severity = "error" if last < 1e-3 else "warning"
    return Finding("input_collapse", severity, layers, message, values={"share": last})


def poor_isometry(evidence: Evidence) -> Finding | None:
    plain = [layer for layer in evidence.trunk if layer.stats.kind != "residual"]
    ranks = [(name, place.variety.rank) for name, _, place in plain if place.variety]
    ratio = sum(1 / layer.place.width for layer in plain)
    if len(ranks) < 20 or ratio < 0.5:
        return None
    first, last = ranks[0][1], ranks[-1][1]
    if not last < min(2.5, first / 3):
        return None
    message = (
        f"The examples differ in {first:.1f} directions at the first layer and {last:.1f} at the "
        f"last: at a depth of {ratio:.2g} widths, random weights lose the rest."
    )
    layers = tuple(name for name, rank in ranks if rank < first / 3)
    values = {"first_rank": first, "last_rank": last, "depth_over_width": ratio}
    return Finding("poor_isometry", "warning", layers, message, values=values)


def _sizes(evidence: Evidence, chain: Chain) -> Series:
    """By a percentile, which the few outlier features of a trained transformer do not move."""
    clues = evidence.clues
    sizes = [(name, stats.activation_p98) for name, stats, _ in chain]
    reads_input = chain is evidence.trunk and clues.input and not clues.input_is_normalized
    start = 2.3 * clues.input.size if reads_input and clues.input else None  # As if normal.
    return [("input", start), *sizes]


def _shrinks(rule: str, trend: Trend, what: str, meaning: str) -> Finding:
    return _finding(rule, trend, f"The {what} shrinks", meaning, 1 / trend.per_layer)


def _grows(rule: str, trend: Trend, what: str, meaning: str) -> Finding:
    return _finding(rule, trend, f"The {what} grows", meaning, trend.per_layer)


def _finding(rule: str, trend: Trend, change: str, meaning: str, per_layer: float) -> Finding:
    span = f"{trend.steps} layer{'s' * (trend.steps > 1)}"
    message = f"{change} {_times(trend.factor)} over {span} on its way {meaning}."
    values = {"factor": trend.factor, "factor_per_layer": per_layer}
    severity = "error" if trend.factor > 1000 else "warning"
    return Finding(rule, severity, trend.layers, message, values=values)


def _times(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}-fold" if factor < 1e6 else f"{factor:.0e}-fold"
