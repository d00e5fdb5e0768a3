"""Which of the weights that the pass uses are trained by an optimizer, and which are not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.source import user_line
from lightning_glorot._utils.tensors import evenly_spaced, is_parameter, leaves_in, sampled_values
from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.measure.collectors.loss_values import LOSS_FUNCTIONS
from lightning_glorot.measure.trained import is_fresh

_INITIALIZERS = ("uniform", "normal", "kaiming_uniform", "kaiming_normal")
_MOST_JUDGED = 8  # Telling fresh weights from trained ones takes milliseconds for each module.
_VALUES = 256
_verdicts: WeakKeyDictionary[nn.Module, tuple[Any, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class IdleModule:
    """A module whose weight matrix the pass uses, and no optimizer updates.

    Attributes:
        name: Its name in the model, or else that of the attribute that holds it, or of its class.
        is_fresh: Whether its weights look random. It is ``None`` if they were not examined.
        is_outside: Whether the model has no reference to it, as with a critic in the loss.
        is_recreated: Whether the pass itself has made it.
    """

    name: str
    source: str | None
    is_fresh: bool | None
    is_registered: bool
    is_outside: bool
    is_recreated: bool


@dataclass(frozen=True)
class Ownership:
    """
    Attributes:
        used: The names of the parameters that the pass read while autograd was on.
        unheld: The modules that get gradients, and are in no optimizer. Without optimizers, those
            that are missing from ``model.parameters()``.
        frozen: The model's modules that ran and are frozen.
        checksum: Of the weights of ``unheld``, to see whether something else updates them.
        reached, reached_and_held: How many parameters the loss depends on, and how many of those
            an optimizer holds.
        foreign: How many of the optimizers' parameters are neither in the model nor in the graph.
    """

    used: set[str]
    unheld: list[IdleModule]
    frozen: list[IdleModule]
    checksum: float
    reached: int
    reached_and_held: int
    foreign: int
    has_trainable: bool


class OwnershipCollector(Collector[Ownership]):
    subject = "parameter"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._named = self.finder.parameters
        self._used: set[str] = set()
        self._first_use: dict[Tensor, tuple[nn.Module, str | None]] = {}
        self._trainable: set[Tensor] = set()
        self._recreated: set[Tensor] = set()
        self._reached: set[Tensor] = set()
        self._teachers: set[Tensor] = set()
        self._unheld: dict[nn.Module, Tensor] = {}

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        for given in filter(is_parameter, arguments):
            name, parameter = self.finder.parameter_names.get(given), self._real(given)
            if name and torch_internals.is_grad_recorded():
                self._used.add(name)
            if given.requires_grad:
                self._trainable.add(parameter)
            if call.name in _INITIALIZERS:
                self._recreated.add(parameter)
            elif given.ndim > 1 and parameter not in self._first_use:
                module = self.finder.running_module
                if any(given is own or parameter is own for own in module.parameters()):
                    self._first_use[parameter] = module, user_line()
        if call.name in LOSS_FUNCTIONS and len(arguments) > 1 and arguments[1].requires_grad:
            self._teachers |= self._leaves(arguments[1]) - self._leaves(arguments[0])

    def on_loss(self, loss: Tensor) -> None:
        self._reached |= self._leaves(loss)

    def finish(self) -> None:
        # FSDP and DeepSpeed run the pass on other tensors than those that the optimizer holds.
        is_flat = self.training.optimizers.is_deepspeed
        if is_flat or torch_internals.has_sharded_weights(self.finder.model):
            self._reached.clear()
        held = set(self.training.optimizers.parameters or self._named.values())
        left_out = self._reached - held - self._teachers
        self._unheld = {m: p for p, (m, _) in self._first_use.items() if p in left_out}
        for index, parameter in enumerate(evenly_spaced(list(self._unheld.values()), _MOST_JUDGED)):
            if parameter not in self._recreated:
                self.keep(index, lambda w: sampled_values(w, _VALUES).sum(), parameter)

    def result(self, kept: Kept) -> Ownership:
        own, held = set(self._named.values()), set(self.training.optimizers.parameters)
        frozen = {
            module: parameter
            for parameter, (module, _) in self._first_use.items()
            if parameter in own and not (parameter.requires_grad or parameter in self._trainable)
        }
        return Ownership(
            used=self._used,
            unheld=self._describe(self._unheld),
            frozen=self._describe(frozen),
            checksum=sum(value for (value,) in kept.values()),
            reached=len(self._reached),
            reached_and_held=len(self._reached & held),
            foreign=len(held - own - self._reached),
            has_trainable=bool(self._trainable) or any(p.requires_grad for p in own | held),
        )

    @staticmethod
    def lasts(result: Ownership) -> bool:
        return not result.unheld

    def _real(self, tensor: Tensor) -> Tensor:
        """A side pass runs on stand-ins for the parameters."""
        return self._named.get(self.finder.parameter_names.get(tensor) or "", tensor)

    def _leaves(self, tensor: Tensor) -> set[Tensor]:
        leaves = graph_leaves([tensor])
        return {self._real(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}

    def _describe(self, modules: dict[nn.Module, Tensor]) -> list[IdleModule]:
        judged = set(evenly_spaced(list(modules), _MOST_JUDGED))
        described = []
        for module, parameter in modules.items():
            registered = self.finder.known_name(module)
            name = registered or _held_as(module, self.finder.model)
            is_recreated = not registered and parameter in self._recreated
            described.append(
                IdleModule(
                    name or type(module).__name__,
                    self._first_use[parameter][1],
                    _is_fresh(module) if module in judged else None,
                    is_registered=registered is not None,
                    is_outside=not (name or is_recreated),
                    is_recreated=is_recreated,
                )
            )
        return described


def _is_fresh(module: nn.Module) -> bool:
    """These weights rarely change, so the verdict is kept until they do."""
    version = [(id(p), torch_internals.version_of(p)) for p in module.parameters(recurse=False)]
    if module not in _verdicts or _verdicts[module][0] != version:
        _verdicts[module] = version, is_fresh(module)
    return _verdicts[module][1]


def _held_as(module: nn.Module, model: nn.Module) -> str | None:
    """The attribute whose list or dict holds an unregistered module."""

    def holds(value: Any) -> bool:
        found: Iterable[nn.Module] = leaves_in(value, nn.Module)
        return isinstance(value, list | tuple | dict) and any(module in m.modules() for m in found)

    for prefix, owner in model.named_modules():
        for attribute, value in vars(owner).items():
            if holds(value):
                return f"{prefix}.{attribute}".lstrip(".")
    return None
