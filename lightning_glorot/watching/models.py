"""Finds the modules to which some weights belong."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.text import some
from lightning_glorot.capture.wrappers import unwrap

Kind = TypeVar("Kind")


class Models(nn.Module):
    """Holds the networks of one run, each under its name."""

    def __init__(self, members: dict[str, nn.Module]) -> None:
        super().__init__()
        for name, member in members.items():
            self.add_module(name, member)

    @property
    def training(self) -> bool:
        return all(member.training for member in self.children())

    @training.setter
    def training(self, value: bool) -> None:
        """The user's loop sets only those of the members."""

    @property
    def class_names(self) -> str:
        return some([name for name, _ in self.named_children()], 3)


def instances_of(kind: type[Kind]) -> list[Kind]:
    """All that exist. Only their classes are looked at, so no code of theirs runs."""
    everything = gc.get_objects()
    classes = {cls for cls in set(map(type, everything)) if issubclass(cls, kind)}
    return [value for value in everything if type(value) in classes]


def model_of(weights: Sequence[Tensor], called: nn.Module | None = None) -> nn.Module:
    """The outermost module that holds these weights, or a ``Models`` of several."""
    modules = [
        m for m in instances_of(nn.Module) if "_modules" in vars(m) and type(m) is not Models
    ]
    children = {id(child) for module in modules for child in module.children()}
    roots = [(root, ids_of(root.parameters())) for root in modules if id(root) not in children]
    left, found = {id(weight): weight for weight in weights}, []

    def merit(root: tuple[nn.Module, set[int]]) -> tuple[int, bool, int]:
        parts = list(root[0].modules())
        return len(root[1] & left.keys()), any(part is called for part in parts), len(parts)

    while roots := [root for root in roots if not root[1].isdisjoint(left)]:
        best, held = max(roots, key=merit)
        found.append(best)
        left = {key: weight for key, weight in left.items() if key not in held}
    order = {id(weight): position for position, weight in enumerate(weights)}
    found.sort(key=lambda root: min(order.get(id(p), len(order)) for p in root.parameters()))
    found += [torch_internals.holding(left.values())] * bool(left)
    return found[0] if len(found) == 1 else Models(dict(zip(_names(found), found, strict=True)))


def ids_of(values: Iterable[Any]) -> set[int]:
    return set(map(id, values))


def _class_of(member: nn.Module) -> str:
    return "tensors" if type(member) is nn.Module else type(unwrap(member)).__name__


def _names(members: list[nn.Module]) -> Iterable[str]:
    """Each is named after its variable in the main script, or else after its class."""
    variables = {
        id(value): name
        for name, value in vars(sys.modules["__main__"]).copy().items()
        if name[0] != "_"
    }
    taken = Counter[str]()
    for member in members:
        name = variables.get(id(member)) or _class_of(member)
        taken[name] += 1
        yield name if taken[name] == 1 and not hasattr(Models, name) else f"{name}_{taken[name]}"
