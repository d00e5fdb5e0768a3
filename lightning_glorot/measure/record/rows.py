"""The record as the host sees it: a structured array with a row for each step.

NaN means that a value is not known, and infinity that it was NaN or infinite.
"""

import math
from collections.abc import Sequence

import numpy as np

MOST_BLOCKS = 32

ROW = np.dtype(
    [
        ("step", "i8"),
        ("loss", "f8"),  # The mean over the step's batches and ranks.
        ("learning_rate", "f8"),
        ("gradient_norm", "f8"),  # Before clipping, and without the loss scale.
        ("input_size", "f8"),  # The root mean square of the batch's first tensor.
        ("input_is_integer", "?"),
        ("loss_scale", "f8"),
        # The batch with the step's highest loss. What is not known is -1.
        ("highest_loss", "f8"),
        ("epoch", "i8"),
        ("batch_idx", "i8"),
        ("rank", "i8"),
        ("block_gradient_norms", "f4", MOST_BLOCKS),
        ("block_weight_changes", "f4", MOST_BLOCKS),  # ‖Δw‖/‖w‖ since the step before.
    ]
)
_BYTES = np.dtype((np.void, ROW.itemsize))


def unknown_rows(count: int) -> np.ndarray:
    return np.frombuffer(bytearray(_UNKNOWN.tobytes() * count), ROW)


def joined(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """``concatenate`` would copy one column after another, which takes ten times as long."""
    return np.concatenate([earlier.view(_BYTES), later.view(_BYTES)]).view(ROW)


def merge_ranks(ranks: Sequence[np.ndarray], is_sharded: bool) -> np.ndarray:
    """One record from those of all ranks. The squares of sharded gradients add up."""
    if len(ranks) == 1:
        return ranks[0]
    merged = ranks[0].copy()
    rows = np.stack([rank for rank in ranks if np.array_equal(rank["step"], merged["step"])])
    if len(rows) == 1:
        return merged
    with np.errstate(all="ignore"):
        merged["loss"] = known_mean(rows["loss"])
        merged["input_size"] = known_mean(rows["input_size"] ** 2) ** 0.5
        for name in ("gradient_norm", "block_gradient_norms"):
            squares = known_mean(rows[name].astype(float) ** 2)
            merged[name] = (squares * (len(rows) if is_sharded else 1)) ** 0.5
    merged["block_weight_changes"] = np.fmax.reduce(rows["block_weight_changes"])
    highest = np.fmax(rows["highest_loss"], -np.inf).argmax(0)
    for name in ("highest_loss", "epoch", "batch_idx", "rank"):
        merged[name] = rows[name][highest, np.arange(len(merged))]
    return merged


def known_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis. ``nanmean`` would warn where nothing is known."""
    return np.nansum(values, 0) / (~np.isnan(values)).sum(0)


def between(rows: np.ndarray, first: float, end: float = np.inf) -> np.ndarray:
    """The rows from one step up to, and without, another."""
    return rows[slice(*np.searchsorted(rows["step"], [first, end]))]


def _unknown_row() -> np.ndarray:
    row = np.zeros(1, ROW)
    for name in ROW.names or ():
        row[name] = {"f": np.nan, "i": -1, "b": False}[ROW[name].base.kind]
    return row


_UNKNOWN = _unknown_row()


def finite_or_inf(value: float) -> float:
    """NaN is stored as infinity, since a stored NaN means that nothing was measured."""
    return value if math.isfinite(value) else math.inf
