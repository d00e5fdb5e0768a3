"""The batches depend on the seed alone, and a resumed run sees the same ones."""

import json
import signal
import subprocess
import sys
from itertools import chain, islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_glorot import ImageDataModule, ShapesetDataModule
from lightning_glorot.datamodules.examples import LabelledImages, PixelScale
from lightning_glorot.datamodules.loaders import EpochLoader, EvaluationLoader
from tests.helpers import environment
from tests.image_files import write_folder
from tests.streams import checksums, noted, run

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:.*multi-threaded.*fork",
    "ignore:The dirpath has changed",
    "ignore:Checkpoint directory",
)


@pytest.fixture(params=["shapeset", "files"])
def source(request):
    """The files make an epoch of five batches, the last one short."""
    return str(write_folder("set", each=12)) if request.param == "files" else None


def launch(method, *runs):
    command = [sys.executable, "-m", "tests.streams", method, *map(json.dumps, runs)]
    return subprocess.run(
        command, env=environment(), start_new_session=True, timeout=300
    ).returncode


def test_workers_never_change_the_order_but_the_seed_does(source):
    def order(**options):
        data = (
            ImageDataModule(source, 4, **options) if source else ShapesetDataModule(300, **options)
        )
        return [checksums(images) for images, _ in islice(data.train_dataloader(), 5)]

    state = torch.get_rng_state()
    assert order() == order(num_workers=3) != order(seed=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_epoch_is_a_new_shuffle_of_everything():
    loader = ImageDataModule(write_folder("set"), 3).train_dataloader()
    next(iter(loader))
    first, second = ([c for images, _ in loader for c in checksums(images)] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 15


@pytest.mark.parametrize(
    "options", [{}, {"limit_train_batches": 3}, {"accumulate_grad_batches": 2, "max_steps": 7}]
)
def test_resuming_at_any_step(source, options):
    run("whole", source, **options)
    whole = noted("whole", "train")
    for step in range(1, options.get("max_steps", 13)):
        run(f"from{step}", source, resume=f"whole/step={step}.ckpt", **options)
        rest = noted(f"from{step}", "train")
        assert rest == whole[-len(rest) :], step
        assert noted(f"from{step}", "weights") == noted("whole", "weights"), step
    assert source or len(set(chain(*whole))) == 4 * len(whole)


@pytest.mark.parametrize("step", [3, 5, 7])
def test_going_on_after_max_steps(source, step):
    run("whole", source)
    run("first", source, max_steps=step)
    run("rest", source, resume="first/final.ckpt")
    assert noted("first", "train") + noted("rest", "train") == noted("whole", "train")


@pytest.mark.parametrize(("method", "ranks"), [("spawn", 1), ("fork", 2)])
def test_a_real_kill(source, method, ranks):
    common = {
        "source": source,
        "devices": ranks,
        "strategy": "ddp" if ranks > 1 else "auto",
        "limit_val_batches": 0,
        "max_steps": 9,
    }
    assert launch("fork", {"name": "whole", "test": bool(source), **common}) == 0
    assert (
        launch("fork", {"name": "killed", "workers": 2, "kill_at": 7, **common}) == -signal.SIGKILL
    )
    assert (
        launch(method, {"name": "rest", "workers": 1, "resume": "killed/step=7.ckpt", **common})
        == 0
    )
    for rank in range(ranks):
        assert noted("killed", "train", rank) + noted("rest", "train", rank) == noted(
            "whole", "train", rank
        )
        assert noted("rest", "weights", rank) == noted("whole", "weights")
    epoch = [
        c for rank in range(ranks) for batch in noted("whole", "train", rank)[:3] for c in batch
    ]
    assert len(epoch) == len(set(epoch))
    if source:
        tested = [
            c for rank in range(ranks) for batch in noted("whole", "test", rank) for c in batch
        ]
        assert sorted(tested) == sorted(
            checksums(next(iter(ImageDataModule(source).test_dataloader()))[0])
        )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(8, 60), st.integers(2, 9), st.integers(1, 8))
def test_ranks_share_the_examples_and_keep_in_step(size, batch_size, world):
    rows = LabelledImages(
        torch.zeros(size, 1, 1, 1, dtype=torch.uint8), torch.arange(size), PixelScale()
    )
    for kind, extra, left_out in (
        (EvaluationLoader, (), 0),
        (EpochLoader, (0, lambda: None), size % world),
    ):
        loaders = [kind(rows, batch_size, 1, 0, rank, world, *extra) for rank in range(world)]
        served = [[labels.tolist() for _, labels in loader] for loader in loaders]
        everything = list(chain(*chain(*served)))
        assert len(everything) == len(set(everything)) == size - left_out
        assert len({*map(len, served), *map(len, loaders)}) == 1
        assert all(0 < len(batch) <= batch_size for batch in chain(*served))
