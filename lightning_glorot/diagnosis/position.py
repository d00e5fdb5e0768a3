"""Which batch, of which epoch and rank, a step's trouble came with."""

from lightning_glorot.diagnosis.timeline import Timeline
from lightning_glorot.measure.record.rows import between


def batch_at(timeline: Timeline, step: int, world_size: int) -> dict[str, float]:
    """What is known of the step's batch with the highest loss: its index, epoch and rank."""
    names = ("batch_idx", "epoch", "rank") if world_size > 1 else ("batch_idx", "epoch")
    rows = between(timeline.rows, step, step + 1)
    return {name: int(row[name]) for row in rows for name in names if row[name] >= 0}


def in_words(batch: dict[str, float]) -> str:
    """Such as "It began in batch 12 of epoch 3, on rank 1. ", or nothing."""
    place = f" in batch {batch['batch_idx']:.0f}" if "batch_idx" in batch else ""
    place += f" {'of' if place else 'in'} epoch {batch['epoch']:.0f}" if "epoch" in batch else ""
    place += f"{',' * bool(place)} on rank {batch['rank']:.0f}" if "rank" in batch else ""
    return place and f"It began{place}. "
