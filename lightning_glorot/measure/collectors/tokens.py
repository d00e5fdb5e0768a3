"""Which of a batch's tokens are read, and which are labels. It needs no known loss function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.source import user_line
from lightning_glorot._utils.tensors import is_plain
from lightning_glorot.capture.hooks import Call
from lightning_glorot.measure.collectors import sequences
from lightning_glorot.measure.collectors.collector import Collector, Kept
from lightning_glorot.measure.collectors.loss_values import (
    LOSS_FUNCTIONS,
    has_class_labels,
    is_counted,
)

_FEWEST_TOKENS, _MOST_ROWS = 4, 64
_CANDIDATES = 2  # The labels, and an attention mask that is used after them.
# An end token and padding make fewer changes of token than this.
_CHANGES_IN_TEXT = 3


class Labels(NamedTuple):
    """
    Attributes:
        shift: By how many positions they are the tokens moved, or ``None`` if all are ignored.
        is_inside: Whether it was the model that last handled them.
        ends, equal_ends: How many pairs of rows end early, and how many in the same label.
        can_generate: Whether a module of the model has a method ``generate``.
    """

    shift: int | None
    is_inside: bool
    ends: float
    equal_ends: float
    can_generate: bool


@dataclass(frozen=True)
class Tokens:
    """
    Attributes:
        module, source: The embedding that reads them, and its line.
        cut_short: The share of the rows whose text goes on after the last token with a gradient.
        left_padded: The share of the rows that begin with the same token twice.
        padding: The share of a language model's labels that lie in a run at the end of a row.
        labels: Those of a language model.
    """

    module: str | None
    source: str | None
    cut_short: float
    left_padded: float
    padding: float | None
    labels: Labels | None = None


class TokenCollector(Collector[Tokens]):
    """The labels are among the batch's last integers that have about the tokens' shape."""

    subject = "token"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ids: Tensor | None = None
        self._candidates: dict[int, tuple[Tensor, bool]] = {}
        self._module: str | None = None
        self._source: str | None = None
        self._are_inside: list[bool] = []
        self._vocabulary = 0

    def after_call(self, call: Call, arguments: Sequence[Tensor], result: Tensor) -> None:
        if self._ids is not None:
            if call.name in LOSS_FUNCTIONS and not result.ndim:
                self._on_loss_call(call, len(self._ids), *arguments[:2])
            for tensor in arguments:
                if tensor.dtype is torch.int64 and self._may_be_labels(tensor, self._ids):
                    self._candidates.pop(key := torch_internals.memory_id(tensor), None)
                    self._candidates[key] = tensor, self.finder.is_in_module
        elif call.name == "embedding" and self._module is None:
            self._vocabulary = len(arguments[1])
            self._follow_embedding(arguments[0], result)

    def on_loss(self, loss: Tensor) -> None:
        latest = list(self._candidates.values())[::-1][:_CANDIDATES]
        for index, (labels, is_inside) in enumerate(latest if self._ids is not None else ()):
            self.keep(("shifts", index), _shifts, self._ids, labels)  # type: ignore[arg-type]
            self.keep(("ends", index), _ends, labels)
            self._are_inside.append(is_inside)
        self._ids, self._candidates = None, {}

    def result(self, kept: Kept) -> Tokens:
        cut_short, left_padded = kept.get("cut short", [0, 0])
        (padding,) = kept.get("padding", [None])
        tokens = Tokens(self._module, self._source, cut_short, left_padded, padding)
        for index, is_inside in enumerate(self._are_inside):
            shift = sequences.shifts_by_axis(kept.get(("shifts", index), ())).get(1)
            largest, ends, equal_ends = kept.get(("ends", index), (0, 0, 0))
            if shift or largest < 0:
                can_generate = any(hasattr(type(m), "generate") for m in self.finder.module_names)
                labels = Labels(shift, is_inside, ends, equal_ends, can_generate)
                return replace(tokens, labels=labels)
        return tokens

    def _on_loss_call(self, call: Call, rows: int, logits: Tensor, labels: Tensor) -> None:
        """A tagger has far fewer classes than words, and one of them may well fill a row."""
        if not has_class_labels(call.name, labels) or call.kwargs.get("weight") is not None:
            return
        is_text = logits.ndim > 1 and 2 * logits.shape[1] >= self._vocabulary
        if is_text and labels.numel() > rows and labels.numel() % rows == 0:
            labels = labels.reshape(rows, -1)[:_MOST_ROWS]
            self.keep("padding", _padding, labels, is_counted(labels, call.kwargs))

    def _may_be_labels(self, tensor: Tensor, ids: Tensor) -> bool:
        if not (is_plain(tensor) and not tensor.is_nested and tensor.ndim == 2):
            return False
        origin, fits = self.finder.dataflow[tensor], 0 <= ids.shape[1] - tensor.shape[1] <= 1
        is_data = origin.from_batch and not origin.depth
        # A clamp hides which labels are ignored.
        return fits and len(tensor) == len(ids) and is_data and "clamp" not in origin.made_by

    def _follow_embedding(self, ids: Tensor, vectors: Tensor) -> None:
        is_text = is_plain(ids) and not ids.is_nested and ids.ndim == 2
        if is_text and ids.shape[1] >= _FEWEST_TOKENS and self.finder.dataflow[ids].from_batch:
            self._ids, self._source = ids, user_line()
            self._module = self.finder.known_name(self.finder.running_module) or "model"
            self.finder.hooks.on_gradient(
                vectors, lambda gradient: self.keep("cut short", _cut_short, ids, gradient)
            )


def _last(is_set: Tensor) -> Tensor:
    """``[rows, 1]``: the last position that is set, or -1."""
    positions = torch.arange(is_set.shape[1], device=is_set.device)
    return positions.where(is_set, -1).amax(1, keepdim=True)


def _cut_short(ids: Tensor, gradient: Tensor) -> Tensor:
    """A maximum over time skips tokens too, but it does so all along the row."""
    ids, is_read = ids[:_MOST_ROWS], gradient[:_MOST_ROWS].any(2)
    is_later = torch.arange(ids.shape[1], device=ids.device) > _last(is_read)
    skips = (~is_read & ~is_later & (ids != ids[:, :1])).any(1)
    goes_on = ((ids != ids.roll(1, 1)) & is_later).sum(1) >= _CHANGES_IN_TEXT
    return torch.stack([goes_on & ~skips & is_read.any(1), ids[:, 0] == ids[:, 1]]).float().mean(1)


def _padding(labels: Tensor, counted: Tensor) -> Tensor:
    last_change = _last((labels != labels.roll(1, 1)) & counted)
    is_later = torch.arange(labels.shape[1], device=labels.device) > last_change
    return (is_later & counted & (last_change >= 0)).sum() / counted.sum()


def _shifts(ids: Tensor, labels: Tensor) -> Tensor:
    return sequences.agreements(ids[:_MOST_ROWS], labels[:_MOST_ROWS], labels[:_MOST_ROWS] >= 0)


def _ends(labels: Tensor) -> Tensor:
    """The largest label, and the fields ``ends`` and ``equal_ends``."""
    largest, labels = labels.amax(), labels[:_MOST_ROWS]
    last = _last(labels >= 0)
    is_early = (last >= 0) & (last < labels.shape[1] - 2)  # A shift masks the last position.
    pairs, final = (is_early & is_early.T).triu(1), labels.gather(1, last.clamp(min=0))
    return torch.stack([largest, pairs.sum(), (pairs & (final == final.T)).sum()])
