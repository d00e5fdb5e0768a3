"""A whole measurement as one TensorBoard event: each ``add_scalar`` would be one of its own."""

import io
import math
from typing import Any

import google_crc32c

from lightning_glorot._utils import torch_internals
from lightning_glorot.statistics.histogram import Histogram

# A bin takes 16 bytes, so the more histograms an event has, the more of their bins are joined.
_BINS_IN_AN_EVENT, _FEWEST_BINS = 3000, 20


def add_summary(
    events: Any,
    step: int,
    scalars: dict[str, float],
    histograms: dict[str, Histogram],
    pictures: dict[str, Any],
) -> None:
    """Write to a ``SummaryWriter``. The pictures are Pillow's."""
    from tensorboard.compat.proto import summary_pb2  # It is slow to import.
    from tensorboard.summary.writer import record_writer

    record_writer.masked_crc32c = masked_crc32c
    summary = summary_pb2.Summary()
    most_bins = max(_BINS_IN_AN_EVENT // max(len(histograms), 1), _FEWEST_BINS)
    for tag, value in scalars.items():
        summary.value.add(tag=tag, simple_value=value)
    for tag, histogram in histograms.items():
        summary.value.add(tag=tag, histo=_fields(histogram, most_bins))
    for tag, picture in pictures.items():
        picture.save(png := io.BytesIO(), "PNG", compress_level=5)
        size = {"height": picture.height, "width": picture.width, "colorspace": 3}
        summary.value.add(tag=tag, image={**size, "encoded_image_string": png.getvalue()})
    if writer := torch_internals.file_writer(events):
        writer.add_summary(summary, step)


def _fields(histogram: Histogram, most_bins: int) -> dict[str, Any]:
    counts, joined = histogram.counts, math.ceil(len(histogram.counts) / most_bins) or 1
    # Readers take the first bin to begin at the minimum, and the last to end at the maximum.
    return {
        "min": histogram.min,
        "max": histogram.max,
        "num": histogram.num,
        "sum": histogram.mean * histogram.num,
        "sum_squares": histogram.rms * histogram.rms * histogram.num,
        "bucket_limit": histogram.edges[joined:-1:joined] + histogram.edges[-1:],
        "bucket": [sum(counts[n : n + joined]) for n in range(0, len(counts), joined)],
    }


def masked_crc32c(data: bytes) -> int:
    """The checksum of an event. TensorBoard's own gives the same, byte by byte in Python."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
