"""What a step really does: its data, its loss, its backward passes and its optimizers."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import graph_leaves
from lightning_glorot._utils.source import call_site, calling_line
from lightning_glorot._utils.tensor_map import TensorMap
from lightning_glorot._utils.tensors import evenly_spaced, is_parameter, is_plain, sampled_values
from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.measure.optimizers import OptimizerView, weights_of

_MOST_TENSORS, _GRADIENTS_SAMPLED, _VALUES_SAMPLED = 4, 5, 2048
_USUAL_IGNORED = -100


@dataclass(frozen=True)
class StepFacts:
    """
    Attributes:
        inputs, targets: The ``dtype``, ``shape``, ``min`` and ``max`` of each tensor. The targets
            are the data that meet the model's output, and have the share that is ``ignored``.
        backward_passes: For each optimizer that stepped, how many led up to its update, and how
            many of their gradients were still there.
        lost_batches: How many of the cleared ones came from the same place as the last one, so that
            they are neither an attack's nor another network's.
        has_penalty: Whether the pass has reduced weights alone to a number.
        trainable: The names of the parameters that require a gradient.
        left_out: Those that have one, and are in no optimizer.
    """

    inputs: list[dict[str, Any]]
    targets: list[dict[str, Any]]
    loss_source: str | None
    backward_passes: list[tuple[int, int]]
    lost_batches: int
    has_penalty: bool
    autocast: str | None
    model: dict[str, Any]
    trainable: set[str]
    left_out: set[str]
    optimizers: list[dict[str, Any]]


class StepFactsCollector(Collector[StepFacts]):
    subject = "facts"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._described: dict[Hashable, dict[str, Any]] = {}
        self._targets: deque[tuple[Tensor, Any]] = deque(maxlen=_MOST_TENSORS)
        self._lines, self._has_loss = TensorMap[str | None](), False
        self._has_penalty = False
        self._loss_source: str | None = None
        self._autocast: str | None = None
        self._passes, self._stepped = defaultdict[Optimizer, list[int]](list), list[Optimizer]()
        self._left_out, self._in_eval_mode = set[str](), 0
        self._optimizers = [_described(x) for x in self.training.optimizers.optimizers]

    def on_batch(self, tensor: Tensor) -> None:
        """A batch that is inferred also has what the loop touches outside the model."""
        is_given = self.finder.is_in_module or not self.finder.infers_batch
        if (
            is_given
            and len(self._described) < 2 * _MOST_TENSORS
            and not self._has_loss
            and _is_data(tensor)
        ):
            self._describe(("input", _place_of(tensor)), tensor, None)

    def on_weights(self, module: str, tensors: Sequence[Tensor], owner: nn.Module) -> None:
        if tensors and torch.is_autocast_enabled(device := tensors[0].device.type):
            self._autocast = _name_of(torch.get_autocast_dtype(device))

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        if self._has_loss or not result.requires_grad or nn.parameter.is_lazy(result):
            return
        if result.numel() == 1:  # Scaling a loss does not move its line, and adding another does.
            lines = list(filter(None, map(self._lines.get, arguments)))
            self._lines[result] = lines[0] if len(lines) == 1 else calling_line()
            self._has_penalty |= bool(arguments) and all(map(self._is_of_weights, arguments))
        if any(map(is_parameter, arguments)):
            if not all(map(is_parameter, arguments)):
                self._targets.clear()  # Unlike a penalty on the weights, this is still the model.
            return
        for tensor in (t for t in arguments if not t.requires_grad):
            origin = self.finder.dataflow[tensor]
            is_new = not any(tensor is known for known, _ in self._targets)
            if is_new and origin.from_batch and not origin.is_filled and _is_data(tensor):
                usual = None if tensor.is_floating_point() else _USUAL_IGNORED
                self._targets.append((tensor, call.kwargs.get("ignore_index", usual)))

    def on_loss(self, loss: Tensor) -> None:
        if not self._has_loss:
            self._has_loss, self._loss_source = True, self._lines.get(loss)
            self._in_eval_mode = sum(not part.training for part in self.finder.module_names)
            for tensor, ignored in reversed(self._targets):
                self._describe(("target", _place_of(tensor)), tensor, ignored)
            self._targets.clear()

    def on_real_loss(self, loss: Tensor) -> None:
        waiting = [x for x in self.training.optimizers.optimizers if x not in self._stepped]
        if len(self.training.optimizers.optimizers) > 1:
            reached = set(graph_leaves([loss]))
            waiting = [x for x in waiting if not reached.isdisjoint(weights_of(x))]
        self.finder.hooks.on_gradient(loss, partial(self._before_backward, waiting, call_site()))

    def before_update(self, optimizer: Optimizer) -> None:
        self._stepped.append(optimizer)
        held, named = set(self.training.optimizers.parameters), self.finder.parameters.items()
        self._left_out |= {name for name, w in named if w.grad is not None and w not in held}

    def result(self, kept: Kept) -> StepFacts:
        found: dict[Any, dict[str, Any]] = {
            key: facts | dict(zip(("min", "max", "ignored"), kept[key], strict=False))
            for key, facts in self._described.items()
            if key in kept
        }
        targets = {place: facts for (role, place), facts in found.items() if role == "target"}
        inputs = [facts for (_, place), facts in found.items() if place not in targets]
        model = self.finder.model
        weights = {n: p for n, p in self.finder.parameters.items() if not nn.parameter.is_lazy(p)}
        trainable = {name for name, weight in weights.items() if weight.requires_grad}
        sizes = {name: getattr(p, "ds_numel", p.numel()) for name, p in weights.items()}
        counts = {x: self._counts(x, kept) for x in self._stepped if self._passes[x]}
        lost = (
            self._passes[x][:-reached].count(self._passes[x][-1])
            for x, (_, reached) in counts.items()
        )
        return StepFacts(
            inputs[:_MOST_TENSORS],
            list(targets.values()),
            self._loss_source,
            list(counts.values()),
            max(lost, default=0),
            self._has_penalty,
            self._autocast,
            {
                "class": getattr(model, "class_names", type(model).__name__),
                "modules": Counter(
                    type(module).__name__
                    for module in self.finder.module_names
                    if not hasattr(module, "class_names")
                ),
                "weights": sum(sizes.values()),
                "trainable": sum(sizes[name] for name in trainable),
                "in_eval_mode": self._in_eval_mode,
                "is_compiled": self.training.state is not None and self.training.state.is_compiled,
                "is_sharded": torch_internals.has_sharded_weights(model),
                "device": next((weight.device.type for weight in weights.values()), None),
                "dtypes": sorted({_name_of(weight.dtype) for weight in weights.values()}),
            },
            trainable,
            self._left_out,
            self._optimizers,
        )

    def _is_of_weights(self, tensor: Tensor) -> bool:
        origin = self.finder.dataflow[tensor]
        is_made_of_them = is_parameter(tensor) or (origin.depth and origin.source is None)
        return bool(is_made_of_them) and not origin.from_batch and tensor.numel() > 1

    def _describe(self, key: Hashable, tensor: Tensor, ignored: Any) -> None:
        self._described[key] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape)}
        self.keep(key, partial(_range, ignored), tensor)

    def _before_backward(self, optimizers: list[Optimizer], site: int, gradient: Tensor) -> None:
        for optimizer in optimizers:
            self._passes[optimizer].append(site)
            if (number := len(self._passes[optimizer])) > 1:
                found = [w.grad for w in weights_of(optimizer) if w.grad is not None]
                if gradients := evenly_spaced(found, _GRADIENTS_SAMPLED):
                    self.keep((id(optimizer), number), _any_is_set, *gradients)

    def _counts(self, optimizer: Optimizer, kept: Kept) -> tuple[int, int]:
        passes, reached = len(self._passes[optimizer]), 1
        if self.training.optimizers.is_deepspeed or torch_internals.has_sharded_weights(
            self.finder.model
        ):
            return passes, passes  # They add up the gradients in buffers of their own.
        while reached < passes and kept.get((id(optimizer), passes - reached + 1), [0])[0]:
            reached += 1
        return passes, reached


def _is_data(tensor: Tensor) -> bool:
    """The range of a single number would be that number."""
    return is_plain(tensor) and not (tensor.is_nested or tensor.is_meta) and tensor.numel() > 1


def _place_of(tensor: Tensor) -> tuple[int, int, int]:
    """It is the same for a tensor that has only been reshaped."""
    return torch_internals.memory_id(tensor), int(tensor.storage_offset()), tensor.numel()


def _range(ignored: int | None, tensor: Tensor) -> Tensor:
    if ignored is None:
        return torch.stack(tensor.aminmax() if tensor.itemsize > 1 else tensor.float().aminmax())
    values, is_ignored = tensor.float(), tensor.long() == ignored
    lowest, highest = values.where(~is_ignored, math.inf), values.where(~is_ignored, -math.inf)
    return torch.stack([lowest.amin(), highest.amax(), is_ignored.float().mean()])


def _any_is_set(*gradients: Tensor) -> Tensor:
    device = gradients[0].device
    return torch.cat([sampled_values(g, _VALUES_SAMPLED).to(device) for g in gradients]).any()


def _described(optimizer: Optimizer) -> dict[str, Any]:
    return {"class": type(optimizer).__name__, "groups": OptimizerView([optimizer]).group_settings}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
