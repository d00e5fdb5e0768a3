"""What a checkpoint records about how its data were prepared."""

from collections.abc import Mapping
from typing import Any, TypedDict

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.text import some


class Preparation(TypedDict, total=False):
    """Plain types, so that it loads with ``weights_only``.

    ``settings`` and the set of classes must be the same wherever the checkpoint is used. The rest
    was derived from the data, and the stored values replace those that today's data would give.
    """

    settings: dict[str, Any]
    class_names: list[str]  # In label order.
    statistics: list[list[float]]  # The mean and deviation of each channel, if they are used.
    cuts: dict[str, float] | None  # Where each held-out split ends. None for stratified splits.
    pool: int  # A checksum of the images from which stratified splits were drawn.
    trained: list[int]  # The lowest keys of the images that were in the training split alone.
    source: int  # A checksum of where the images were.


def data_state(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state of one of our DataModules. Lightning files it under the name of the class."""
    states = (value for value in checkpoint.values() if isinstance(value, dict))
    return next((state for state in states if {"version", "batches"} <= state.keys()), None)


def check_compatible(current: Preparation, stored: Preparation) -> None:
    """Name each difference that the stored values cannot make up for."""
    now = current["settings"]
    differences = [
        f"{name} {now[name]!r}, not {value!r}"
        for name, value in stored.get("settings", {}).items()
        if now.get(name, value) != value
    ]
    found = set(current["class_names"])
    known = set(stored.get("class_names", found))
    for kind, names in (("new", found - known), ("missing", known - found)):
        if names:
            differences.append(f"{kind} classes: {some(sorted(names))}")
    if differences:
        raise mismatch("; ".join(differences))


def mismatch(difference: str) -> InputError:
    return InputError(
        f"The data differ from those that the checkpoint was trained on. They have {difference}. "
        "Set the options to the checkpoint's values, and undo changes to the source. To use the "
        "weights on other data on purpose, load them with the model's load_from_checkpoint."
    )
