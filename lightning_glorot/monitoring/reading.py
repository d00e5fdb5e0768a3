"""What all ranks learn when they pool their per-step records."""

import math
from typing import NamedTuple

import numpy as np

from lightning_glorot.diagnosis.excursions import Signal
from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.measure.record.rows import merge_ranks


class Reading(NamedTuple):
    """
    Attributes:
        verdict_step: The step at which the record calls for a measurement, or infinity.
        has_caught_nan: Whether some rank's own check has a NaN to report.
        is_not_finite: Whether the latest steps were not finite.
    """

    rows: np.ndarray
    verdict_step: float
    has_caught_nan: bool
    is_not_finite: bool


def pool(
    timeline: Timeline, is_measured: bool, is_sharded: bool, shares: list[tuple[np.ndarray, bool]]
) -> Reading:
    """Add to the timeline. Each share is a rank's new rows, and whether it has caught a NaN."""
    ranks, has_caught = zip(*shares, strict=True)
    timeline.add(rows := merge_ranks(ranks, is_sharded))
    if is_measured:
        timeline.note_measurement()
    step, is_not_finite = timeline.next_verdict(), timeline.current(Signal.NON_FINITE) is not None
    return Reading(rows, math.inf if step is None else step, any(has_caught), is_not_finite)
