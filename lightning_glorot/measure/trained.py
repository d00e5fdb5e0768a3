"""Distinguish trained weights from fresh ones by their values. In doubt, they count as trained.

Initializers fill a tensor with constants, or draw its entries independently from a uniform or a
normal distribution. Training changes that distribution, makes rows unequal and correlates them.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_glorot._utils.errors import contain
from lightning_glorot._utils.tensors import is_sharded

_MOST_ROWS, _MOST_COLUMNS = 128, 512
# Each test calls a fresh tensor trained with a probability of about exp(-_SURPRISE).
_SURPRISE = 12.0
# bfloat16 rounds values by up to this share, which moves their distribution as much.
_ROUNDING = 2**-8
# A value that fills this share of a tensor was put there, as an LSTM's forget bias is.
_FILLED_SHARE = 0.1
# On fewer weights than this, the tests miss too much training to vouch for a module alone.
_ENOUGH_WEIGHTS = 1024
# Weights that multiply the size of their input by more than this were not reached by training.
_UNTRAINED_GAIN = 8.0


def trained_modules(model: nn.Module) -> set[nn.Module]:
    """The modules whose own parameters look trained. Lazy ones have yet to be drawn."""
    values = {module: own for module in model.modules() if (own := _own_values(module))}
    trained = {module for module, own in values.items() if not _could_be_fresh(module, own)}
    if _is_large(values.values()) and not trained:
        return trained
    return trained | {
        m for m, own in values.items() if not (m in trained or _is_surely_fresh(m, own))
    }


def is_barely_trained(model: nn.Module) -> bool:
    """Whether all matrices still pass for random. Biases show far smaller updates than they do."""
    values = [_own_values(module) for module in model.modules()]
    matrices = (
        (module, {name: v for name, v in own.items() if _is_matrix(v)})
        for module, own in zip(model.modules(), values, strict=True)
    )
    return _is_large(values) and all(_could_be_fresh(m, own) for m, own in matrices if own)


def is_fresh(module: nn.Module) -> bool:
    """Whether the module's own parameters look untrained, judged without the rest of the model."""
    own = _own_values(module)
    return bool(own) and _could_be_fresh(module, own) and _is_surely_fresh(module, own)


def _own_values(module: nn.Module) -> dict[str, Tensor]:
    own = module.named_parameters(recurse=False)
    return {n: p.detach() for n, p in own if not (nn.parameter.is_lazy(p) or is_sharded(p))}


def _is_large(values: Iterable[dict[str, Tensor]]) -> bool:
    return sum(v.numel() for own in values for v in own.values()) >= _ENOUGH_WEIGHTS


def _could_be_fresh(module: nn.Module, own: dict[str, Tensor]) -> bool:
    try:
        matrices = [_sample(values) for values in own.values() if _is_matrix(values)]
        vectors = [_drawn(_sample(values)) for values in own.values() if not _is_matrix(values)]
    except Exception as error:  # A quantized or packed tensor, which someone has loaded.
        contain(error)
        return False
    if not matrices:  # A normalization. Training would have moved both its gain and its bias.
        return not all(map(len, vectors))
    bound = _default_bound(module, own)
    return all(map(_is_random_matrix, matrices)) and all(
        not len(bias) or _spans(bias, bound) or _is_drawn_alike(bias, matrices, bound)
        for bias in vectors
    )


def _is_surely_fresh(module: nn.Module, own: dict[str, Tensor]) -> bool:
    """Whether more speaks for a module than that it passes the tests."""
    matrices = [_sample(values).nan_to_num(0) for values in own.values() if _is_matrix(values)]
    if not matrices or sum(matrix.numel() for matrix in matrices) >= _ENOUGH_WEIGHTS:
        return True
    bound, weights = _default_bound(module, own), torch.cat([m.flatten() for m in matrices])
    biases = [_sample(v) for v in own.values() if not _is_matrix(v)]
    return (
        any(bias.numel() > 1 and bool(bias.min() == bias.max()) for bias in biases)
        or not len(_drawn(weights))
        or bool(weights.abs().max() <= bound * (1 + _ROUNDING))
        or _rms(weights) / bound > _UNTRAINED_GAIN
    )


def _is_matrix(values: Tensor) -> bool:
    return values.ndim > 1


def _default_bound(module: nn.Module, own: dict[str, Tensor]) -> float:
    """torch draws weights and biases uniformly within ±1/√fan-in."""
    matrix = next(filter(_is_matrix, own.values()))
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return module.hidden_size**-0.5
    return math.prod(matrix.shape[1:]) ** -0.5


def _sample(values: Tensor) -> Tensor:
    """A corner of the matrix, on the host, with no more rows than columns."""
    matrix = values.squeeze().flatten(1) if values.squeeze().ndim > 1 else values.reshape(1, -1)
    matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
    return matrix[:_MOST_ROWS, :_MOST_COLUMNS].cpu().double()


def _drawn(values: Tensor) -> Tensor:
    """The finite entries, sorted, without the constants that were filled in."""
    values = values[values.isfinite()]
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) == 1 and float(distinct) in (0, 1):
        return values[:0]
    is_filled = counts >= max(2, _FILLED_SHARE * len(values))
    if is_filled.sum() <= 2:  # More such values are a sign of rounding, not of filling.
        values = values[~torch.isin(values, distinct[is_filled]) & (values != 0)]
    return values.sort().values if len(values) > 1 or len(distinct) == 1 else values[:0]


def _is_random_matrix(matrix: Tensor) -> bool:
    if len(drawn := _drawn(matrix)) < 2 or drawn[0] == drawn[-1]:
        return True
    is_drawn = (
        drawn[torch.searchsorted(drawn, matrix.contiguous()).clamp(max=len(drawn) - 1)] == matrix
    )
    centred = torch.where(is_drawn, (matrix - drawn.mean()) / drawn.std(), 0)
    return _has_initial_distribution(drawn) and _has_independent_rows(
        centred[is_drawn.any(1)][:, is_drawn.any(0)]
    )


def _has_initial_distribution(ordered: Tensor) -> bool:
    """Kolmogorov's test against the uniform, the normal and the truncated normal distribution."""
    count = len(ordered)
    position = (ordered - ordered[0]) / (ordered[-1] - ordered[0])
    normal = torch.special.ndtr((ordered - ordered.mean()) / ordered.std())
    lowest, highest = torch.special.ndtr(ordered.new_tensor([-2, 2]))
    truncated = (torch.special.ndtr(4 * position - 2) - lowest) / (highest - lowest)
    observed = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    limit = math.sqrt(_SURPRISE / 2 / count)
    # A fitted mean and deviation bring a sample closer (Lilliefors, 1967).
    fits = ((position, limit), (truncated, limit), (normal, 0.65 * limit))
    return any((expected - observed).abs().max() < most + _ROUNDING for expected, most in fits)


def _has_independent_rows(matrix: Tensor) -> bool:
    rows, columns = matrix.shape
    if rows < 2:
        return True
    directions = nn.functional.normalize(matrix)
    cosines = (directions @ directions.T).triu(1)
    pairs = rows * (rows - 1) // 2
    squares = matrix.square()
    unevenness = columns * squares.mean(1).var() / squares.var().clamp(min=1e-30)
    return _is_chance(columns * cosines.square().sum() / pairs, pairs) and _is_chance(
        unevenness, rows - 1
    )


def _is_chance(mean_square: Tensor, terms: int) -> bool:
    """Whether a mean of squared standard normals gets this large (Laurent and Massart, 2000)."""
    return bool(mean_square < 1 + 2 * math.sqrt(_SURPRISE / terms) + 2 * _SURPRISE / terms)


def _spans(bias: Tensor, bound: float) -> bool:
    """Whether the values fill an interval as wide as the default one, and no wider."""
    if len(bias) == 1:
        return bool(bias.abs() <= bound * (1 + _ROUNDING))
    share = float(bias[-1] - bias[0]) / (2 * bound)
    return math.exp(-(_SURPRISE + math.log(len(bias))) / (len(bias) - 1)) < share < 1 + _ROUNDING


def _is_drawn_alike(bias: Tensor, matrices: Iterable[Tensor], bound: float) -> bool:
    """Whether one loop drew weights and bias alike. Near the default size, training does that."""
    sizes = (_rms(_drawn(matrix)) for matrix in matrices)
    unusual = (size for size in sizes if 0 < size < bound / 2 or size > 1.5 * bound)
    limit = math.sqrt(_SURPRISE / len(bias))
    return any(abs(math.log(_rms(bias) / size)) < limit for size in unusual)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
