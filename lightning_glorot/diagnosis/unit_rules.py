"""Rules about the units of one layer, and about gradients that never arrive."""

from statistics import median

from lightning_glorot.diagnosis.evidence import Evidence, module_of, rms
from lightning_glorot.diagnosis.findings import Finding


def saturation(evidence: Evidence) -> Finding | None:
    hidden = [layer for layer in evidence.layers.values() if layer.place.hidden]
    shares = {name: stats.saturation or 0 for name, stats, _ in hidden}
    if not (layers := [name for name, share in shares.items() if share > 0.5]):
        return _saturated_gates(evidence)
    message = (
        f"{shares[layers[0]]:.0%} of the values sit where the activation is flat, so little "
        "gradient passes."
    )
    values = {"saturation": shares[layers[0]], "highest": max(shares.values())}
    severity = "error" if values["highest"] > 0.9 else "warning"
    return Finding("saturation", severity, tuple(layers), message, values=values)


def _saturated_gates(evidence: Evidence) -> Finding | None:
    """An RNN hides its gates, but its state and its weights tell what size their inputs have."""
    for name, stats, place in evidence.layers.values():
        gain = max((rms(w.weights) or 0 for w in evidence.recurrent_weights(name)), default=0)
        drive = gain * place.width**0.5 * (rms(stats.activations) or 0)
        if stats.saturation is not None and drive > 3:
            message = (
                f"The state drives the gates with inputs of size {drive:.1f}, so most are stuck "
                "open or shut."
            )
            return Finding("saturation", "warning", (name,), message, values={"drive": drive})
    return None


def dead_units(evidence: Evidence) -> Finding | None:
    trunk = {layer.place.source for layer in evidence.trunk}
    shares = {}
    for name, stats, place in evidence.layers.values():
        # A custom activation is judged by its gradient, which a zero further on also stops.
        if not place.hidden or (stats.kind == "activation" and stats.activation_std):
            continue
        examples = stats.activations.num / place.width if stats.activations else 0
        if place.source in trunk:  # On few examples, sparse units look dead.
            limit = 0.9 if examples >= 16 else 1.0
        else:  # A branch has its shortcut, and a narrow one may be dead by chance.
            limit = 1.0 if place.width >= 16 else 2.0
        if (stats.dead_units or 0) >= limit:
            shares[name] = stats.dead_units or 0
    if not shares:
        return None
    share = next(iter(shares.values()))
    message = f"{share:.0%} of the units pass no gradient on any example, so they cannot learn."
    blocks = any(shares.get(layer.name) == 1 for layer in evidence.trunk)
    severity = "error" if blocks else "warning"
    return Finding("dead_units", severity, tuple(shares), message, values={"dead_units": share})


def attention_saturation(evidence: Evidence) -> Finding | None:
    if not (shares := evidence.clues.hard_attention):
        return None
    # Training makes a few later blocks hard on purpose; large weights make the first one so.
    is_general = max(next(iter(shares.values())), median(shares.values())) > 0.4
    if not (layers := [n for n, share in shares.items() if share > (0.4 if is_general else 0.8)]):
        return None
    share = shares[layers[0]]
    message = (
        f"{share:.0%} of the queries give one key over 99% of their weight, so the softmax passes "
        "little gradient."
    )
    values = {"hard_queries": share}
    return Finding("attention_saturation", "warning", tuple(layers), message, values=values)


def symmetric_weights(evidence: Evidence) -> Finding | None:
    """Equal units part ways if different units read them, and zeros may end a branch."""
    clues, parameters = evidence.clues, evidence.snapshot.parameters
    alike = set(clues.identical.values())
    layers = []
    for weight, module in clues.identical.items():
        readers = {reader for reader, sources in clues.feeds.items() if module in sources}
        is_zero = weight not in parameters or not rms(parameters[weight].weights)
        if module not in clues.branch_ends and (readers & alike if is_zero else readers):
            layers.append(module)
    if not layers:
        return None
    message = "All units of the layer have the same weights, so together they act as one."
    layers = list(dict.fromkeys(layers))
    values = {"layers": float(len(layers))}
    return Finding("symmetric_weights", "error", tuple(layers), message, values=values)


def no_gradient(evidence: Evidence) -> Finding | None:
    clues, parameters = evidence.clues, evidence.snapshot.parameters
    learning = {module_of(name) for name, s in parameters.items() if s.weight_gradients}
    cut_off = [name for name in clues.without_gradient if clues.used.get(name)]
    if clues.without_gradient and not learning:
        message = "The loss depends on no trainable parameter, so nothing can learn."
        return _cut(clues.without_gradient, message)

    # A teacher is cut off on purpose, and then only the loss reads it.
    read = {source for module in learning for source in clues.feeds.get(module, ())}
    if ends := [module_of(name) for name in cut_off if module_of(name) in read - learning]:
        message = (
            f"{len(cut_off)} trainable parameters feed later layers and get no gradient, since the "
            "graph is cut after this module."
        )
        return _cut([ends[-1], *map(module_of, reversed(cut_off))], message)

    sizes = {name: rms(stats.backprop_gradients) for name, stats, _ in reversed(evidence.trunk)}
    stopped = [name for name, size in sizes.items() if size == 0]
    underflows = any(size < 1e-20 for size in sizes.values() if size)
    flows = any(rms(stats.weight_gradients) for stats in parameters.values())
    if stopped and flows and not (underflows or evidence.waking):
        message = "The gradient is exactly 0 from this layer down, so none of them can learn."
        return _cut(stopped, message)
    return None


def idle_parameters(evidence: Evidence) -> Finding | None:
    if not (idle := evidence.clues.without_gradient):
        return None
    message = (
        f"{len(idle)} trainable parameters get no gradient: the pass does not use them, or uses "
        "them apart from autograd."
    )
    remedy = "# If that is meant, call requires_grad_(False) on them."
    return Finding("no_gradient", "info", tuple(idle), message, remedy, {"parameters": len(idle)})


def _cut(names: list[str], message: str) -> Finding:
    remedy = (
        "# Remove the detach(), .data, round() or argmax after it; or freeze what comes before."
    )
    layers = tuple(dict.fromkeys(names))
    return Finding("no_gradient", "error", layers, message, remedy, {"layers": len(layers)})
