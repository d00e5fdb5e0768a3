"""What a measurement costs, where that can be counted and need not be timed."""

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

from benchmarks.speed.measurement import Unrolled, count_operations, training_step
from benchmarks.speed.memory import initialization_peak
from benchmarks.speed.models import twelve_blocks
from lightning_glorot import MLP
from lightning_glorot.capture.layer_finder import LayerFinder
from lightning_glorot.initialization.orthogonal import orthogonal_
from lightning_glorot.writers.events import masked_crc32c
from tests.helpers import DEVICES


def test_a_measurement_launches_at_most_five_steps_of_operations(tmp_path):
    plain, measured = (count_operations(twelve_blocks(), f).total() for f in (None, str(tmp_path)))
    assert plain < measured - plain <= 5 * plain


def test_a_large_model_writes_at_most_100_kb_and_every_value_is_in_a_bin(tmp_path):
    with training_step(twelve_blocks(), str(tmp_path)) as step:
        step()
        step()
    (path,) = tmp_path.rglob("events.*")
    events = [event for event in LegacyEventFileLoader(str(path)).Load() if event.step == 1]
    assert sum(event.ByteSize() for event in events) <= 100_000
    values = [value for event in events for value in event.summary.value]
    histograms = [value.histo for value in values if value.HasField("histo")]
    assert len(histograms) == 2 * (24 + 50) and any(value.HasField("image") for value in values)
    for histogram in histograms:
        assert sum(histogram.bucket) == histogram.num
        assert len(histogram.bucket) == len(histogram.bucket_limit)
        assert histogram.bucket_limit[-1] > histogram.max


@pytest.mark.parametrize(("depth", "width"), [(5, 1000), (20, 400)])
def test_initializing_a_deep_network_needs_little_memory_beyond_its_weights(depth, width):
    batch = torch.randn(32, width), torch.arange(32) % 9
    assert initialization_peak(MLP(width, 9, [width] * depth), batch) <= 1.5


def test_finding_the_layers_of_an_unrolled_cell_takes_linear_work():
    class Counting(set):
        additions = 0

        def add(self, item):
            self.additions += 1
            super().add(item)

    finder = LayerFinder(Unrolled(), None, live=False)
    finder.hidden = Counting()
    finder.run(lambda model, x: model(x).sum(), torch.randn(2, 200, 8))
    assert finder.hidden.additions == len(finder.hidden) >= 200


def test_the_quick_checksum_is_tensorboards():
    for data in (b"", b"123456789", bytes(range(256)) * 9):
        assert masked_crc32c(data) == pywrap_tensorflow.masked_crc32c(data)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(70, 70), (5, 9), (9, 5), (4, 3, 2, 2), (40, 3, 2), (1, 7)])
def test_the_orthogonal_matrix_is_the_one_that_torch_draws(shape, device):
    ours, theirs = (
        draw(torch.empty(shape, device=device), generator=torch.Generator(device).manual_seed(0))
        for draw in (orthogonal_, torch.nn.init.orthogonal_)
    )
    torch.testing.assert_close(ours, theirs)
