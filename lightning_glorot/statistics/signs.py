"""Small measures of trouble, each taken on the device from a bounded sample."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_EXAMPLES, _VALUES, _ROWS = 32, 2048, 32
_SEQUENCES, _QUERIES = 4, 64
_MASKED = -9e3  # Masks add -1e4 or less.


def variety(examples: Tensor) -> Tensor:
    """The fields of ``Variety``, from ``[examples, ...]``."""
    step = math.ceil((examples[0].numel() / _VALUES) ** (1 / (examples.ndim - 1)))
    rows = examples[(slice(_EXAMPLES), *[slice(None, None, step)] * (examples.ndim - 1))]
    rows = rows.flatten(1).float()
    largest = rows.abs().amax().clamp(min=torch.finfo(rows.dtype).tiny)
    rows = rows / largest  # So that squares neither overflow nor vanish.
    centred = rows - rows.mean(0)
    gram = centred @ centred.T
    total = gram.trace()
    spread = (total / (rows.numel() - rows.shape[1])).sqrt()
    rank = 1 / (gram / total).square().sum()
    return torch.stack([rows.square().mean().sqrt() * largest, spread * largest, rank])


def identical_rows(weight: Tensor) -> Tensor:
    """The share of a weight's units that equal their neighbour."""
    rows = weight[:: math.ceil(len(weight) / _ROWS)].flatten(1)
    return (rows[1:] == rows[:-1]).all(1).float().mean()


def hard_attention(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Of the queries with a choice of keys, the share that gives one key over 99%."""
    if name == "softmax":
        axis = args[1] if len(args) > 1 else kwargs.get("dim", -1)
        logits = (args[0] if args else kwargs["input"]).movedim(axis, -1)[:_SEQUENCES]
        logits = logits[..., _some_queries(logits), :].float()
    elif name == "scaled_dot_product_attention":
        logits = _logits(*args, **kwargs)
    else:
        logits = _multi_head_logits(_MULTI_HEAD.bind(*args, **kwargs).arguments)
    has_choice = (logits > _MASKED).sum(-1) > 1
    return ((logits.softmax(-1).amax(-1) > 0.99) & has_choice).sum() / has_choice.sum()


def _some_queries(queries: Tensor) -> slice:
    return slice(None, None, math.ceil(queries.shape[-2] / _QUERIES))


def _logits(
    query: Tensor,
    key: Tensor,
    value: Any = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """The arguments are those of ``scaled_dot_product_attention``."""
    if query.ndim > 3 and 1 < key.shape[-3] < query.shape[-3]:  # Heads share their keys.
        query = query[..., :: query.shape[-3] // key.shape[-3], :, :]
        attn_mask = None if attn_mask is None or attn_mask.ndim < 3 else attn_mask[..., :1, :, :]
    if query.ndim == 2:
        query, key = query[None], key[None]
    some = (slice(_SEQUENCES), ..., _some_queries(query), slice(None))
    logits = query[some].float() @ key[:_SEQUENCES].float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        queries, keys = (torch.arange(t.shape[-2], device=t.device) for t in (query, key))
        return logits.masked_fill(keys > queries[some[-2], None], -math.inf)
    if attn_mask is None:
        return logits
    mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])[some]
    return logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _multi_head_logits(given: Mapping[str, Any]) -> Tensor:
    joint, bias = given["in_proj_weight"], given["in_proj_bias"]
    weights = [given.get(f"{n}_proj_weight") for n in "qk"] if joint is None else joint.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)

    def heads(name: str, weight: Any, bias: Any) -> Tensor:
        x = given[name] if given[name].ndim == 3 else given[name][:, None]
        x = F.linear(x[:, :_SEQUENCES].to(weight.dtype), weight, bias)
        return x.unflatten(-1, (given["num_heads"], -1)).permute(1, 2, 0, 3)

    query, key = map(heads, ("query", "key"), weights, biases)
    mask = given.get("attn_mask")  # The module has made it additive.
    is_shared = mask is not None and mask.ndim == 2 and mask.is_floating_point()
    return _logits(query, key, attn_mask=mask if is_shared else None)


REGRESSIONS = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
LOSSES = (
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *REGRESSIONS,
)


def fit(name: str, options: Any, output: Tensor, target: Tensor, result: Tensor) -> Tensor:
    """The numeric fields of ``Fit``, from a call of one of ``LOSSES``."""
    zero = result.new_zeros((), dtype=torch.float32)
    if name in REGRESSIONS:  # In squared error, whichever of them it is.
        target = target.float()
        loss = (output - target).square().mean()
        guessing = (target - target.mean(0)).square().mean()
        return torch.stack([loss, target.square().mean(), guessing, target.mean(), zero])

    classes, count, is_softmax = output.shape[min(1, output.ndim - 1)], zero + target.numel(), zero
    if name.startswith("binary"):
        ones = target.float().mean(0)
        classes, shares = 2, torch.stack([ones, 1 - ones])
    elif target.is_floating_point():
        shares, count = target.float().mean(0), count / classes
    else:
        labels = target.flatten().long()
        valid = (labels != options.get("ignore_index", -100)).float()
        count = valid.sum()
        shares = (
            zero.new_zeros(classes).scatter_add_(0, labels.clamp(0, classes - 1), valid) / count
        )
    if name == "cross_entropy" and output.ndim > 1:
        some = output[:_EXAMPLES].float()
        is_softmax = ((some.amin() >= 0) & ((some.sum(1) - 1).abs().amax() < 0.02)).float()
    loss = result.float().sum() / (1 if options.get("reduction", "mean") == "mean" else count)
    guessing = torch.special.entr(shares).sum(0).mean()
    return torch.stack([loss, zero + math.log(classes), guessing, zero, is_softmax])
