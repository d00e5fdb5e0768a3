"""The facts of a run in a few lines, for the terminal and the report alike."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_glorot._utils.text import counted, printable, some

Row = tuple[str, str]
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "transformers")
_SETTINGS = ("momentum", "weight_decay")


def facts_in_words(facts: Mapping[str, Any]) -> list[Row]:
    """A label and a text for each topic on which something is known."""
    if not facts:
        return []
    where = " in the probe batch" if facts.get("has_probe_batch") else ""
    inputs, targets = (
        [_tensor(x) + where for x in facts.get(name, [])[:2]] for name in ("inputs", "targets")
    )
    topics: dict[str, Iterable[str | None]] = {
        "model": _model(facts.get("model"), facts.get("start")),
        "inputs": [*inputs, _batches(facts.get("batches"))],
        "targets": targets,
        "loss": [_loss(facts.get("loss", {})), _passes(facts.get("backward_passes"))],
        "updates": [_optimizers(facts), _clipping(facts.get("clipping")), _precision(facts)],
        "validation": [_validation(facts.get("validation"))],
        "setup": [_setup(facts)],
    }
    rows = ((label, "; ".join(filter(None, parts))) for label, parts in topics.items())
    return [(label, text) for label, text in rows if text]


def metrics_in_words(latest: Mapping[str, float | None], most: int = 1000) -> list[Row]:
    """Those of validation come first."""
    names = sorted(latest, key=lambda name: not any(x in name for x in ("val", "test")))
    return [("metrics", some([f"{n} {_number(latest[n])}" for n in names], most))] * bool(names)


def as_line(row: Row) -> str:
    return f"  {row[0]:<12}{printable(row[1])}"


def _number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "NaN or inf"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _model(model: Any, start: Any) -> list[str]:
    if not model:
        return []
    total = model["weights"]
    verbs = {"trainable": "trainable", "got_gradients": "got gradients", "moved": "moved"}
    counts = [
        f"{'all' if model[key] == total else format(model[key], ',')} {verb}"
        for key, verb in verbs.items()
        if key in model
    ]
    parts = [f"{model['class']} with {counted(total, 'weight')}: {', '.join(counts)}"]
    if start:
        zero = f", and {start['zero']} at zero" if start["zero"] else ""
        parts.append(f"matrices began near {_number(start['median'])}/√fan-in{zero}")
    return parts


def _tensor(tensor: Any) -> str:
    ignored = f", {tensor['ignored']:.0%} ignored" if tensor.get("ignored") else ""
    extremes = f"from {_number(tensor['min'])} to {_number(tensor['max'])}"
    return f"{tensor['dtype']} {list(tensor['shape'])} {extremes}{ignored}"


def _batches(batches: Any) -> str | None:
    return batches and f"{batches['distinct']:,} distinct in {counted(batches['seen'], 'batch')}"


def _loss(loss: Any) -> str:
    parts = [f"{_number(loss[when])} at {when}" for when in ("first", "last") if when in loss]
    return ", ".join(parts + [f"from {loss.get('source')}"] * ("source" in loss))


def _passes(passes: Any) -> str | None:
    if not passes:
        return None
    made, reached = counted(passes["made"], "backward pass"), passes["reached_update"]
    is_whole = reached == passes["made"]
    return f"{made} in each update" if is_whole else f"{reached} of {made} reached an update"


def _optimizers(facts: Any) -> str:
    optimizers = facts.get("optimizers", [])
    shown = ("lr", *_SETTINGS) if len(optimizers) > 1 else _SETTINGS
    parts = [some([_optimizer(optimizer, shown) for optimizer in optimizers], 3)]
    if rates := facts.get("learning_rate"):
        first, peak, last = (_number(rates[key]) for key in ("first", "peak", "last"))
        name = "highest learning rate" if len(optimizers) > 1 else "learning rate"
        changing = f"{first} at first, {peak} at its peak, {last} at last"
        parts.append(f"{name} {first if first == peak == last else changing}")
    return ", ".join(filter(None, parts))


def _optimizer(optimizer: Any, settings: Iterable[str]) -> str:
    groups = optimizer["groups"]
    details = [counted(len(groups), "group")] * (len(groups) > 1)
    for key in settings:
        values = dict.fromkeys(group[key] for group in groups if key in group)
        if any(values):
            details.append(f"{key} {' or '.join(map(_number, list(values)[:2]))}")
    name = (
        "not by an optimizer of torch's" if optimizer["class"] == "ByHand" else optimizer["class"]
    )
    return f"{name} ({', '.join(details)})" if details else name


def _clipping(clipping: Any) -> str | None:
    if not clipping:
        return None
    text = f"clipping to a {clipping['by']} of {_number(clipping['limit'])}"
    if clipping["acted"] is None:
        return text
    return f"{text} acted in {clipping['acted']:,} of {counted(clipping['calls'], 'call')}"


def _precision(facts: Any) -> str | None:
    if not (precision := facts.get("precision")):
        return None
    autocast = precision["autocast"] and f"autocast to {precision['autocast']}"
    parts = [*precision["weights"], autocast, precision["loss_scaler"] and "a loss scaler"]
    return ", ".join(filter(None, parts))


def _validation(validation: Any) -> str:
    if not validation:
        return "none was seen"
    count = validation["count"]
    unusual = {
        "in training mode": validation["in_training_mode"],
        "with gradients": validation["with_gradients"],
    }
    modes = [mode if n == count else f"{n:,} {mode}" for mode, n in unusual.items() if n]
    usual = ["in eval mode"] * (not validation["in_training_mode"])
    return ", ".join([f"ran {counted(count, 'time')}", *usual, *modes])


def _setup(facts: Any) -> str:
    parts = [f"seed {facts['seed']}", counted(facts["ranks"], "rank")] if "seed" in facts else []
    parts += [
        f"{name} {facts['versions'][name]}" for name in _LIBRARIES if name in facts["versions"]
    ]
    if name := facts.get("commit"):
        parts.append(f"commit {name[:7]}{' with local changes' * facts['has_local_changes']}")
    return ", ".join(parts)
