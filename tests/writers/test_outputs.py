"""Our logs never harm the user's, and each of our outputs fails alone."""

import csv
import io
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from lightning_glorot import GlorotMonitor, report
from tests.helpers import Task, make_trainer, read_events
from tests.viewer.runs import curve, network, runs_in, train

USUAL_LIMIT = resource.getrlimit(resource.RLIMIT_FSIZE)


class Logging(Task):
    def training_step(self, batch, batch_idx):
        self.log("mine", loss := super().training_step(batch, batch_idx))
        return loss


class At(Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_start(self, trainer, *args):
        self.actions.get(trainer.global_step, lambda: None)()


class Quiet(Task):
    def log(self, *args, **kwargs):
        pass


def fit(logger, *callbacks, task=Logging, steps=70):
    torch.manual_seed(0)
    batches = DataLoader([(x, (x[:, 0] > 0).long()) for x in torch.randn(steps, 32, 16)], None)
    trainer = make_trainer(*callbacks, logger=logger, max_steps=steps, log_every_n_steps=10)
    trainer.fit(task(network()), batches)
    return trainer


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, USUAL_LIMIT[1]))


@contextmanager
def full_disk(first, last, size=lambda: 1):
    try:
        with pytest.warns(RuntimeWarning, match="stopped writing"):
            yield At({first: lambda: limit_files_to(size()), last: lambda: limit_files_to(-1)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, USUAL_LIMIT)


def steps_of(folder, tag):
    return [event.step for event in read_events(folder).Scalars(tag)]


def our_file(pattern):
    return next(Path("logs").rglob(pattern))


@pytest.mark.parametrize("size", [lambda: 1, lambda: our_file("*.jsonl").stat().st_size + 99])
def test_a_disk_that_is_full_for_a_moment_costs_nobody_a_point(size):
    with full_disk(31, 36, size) as disk:
        folder = fit(TensorBoardLogger("logs"), disk, GlorotMonitor()).log_dir
    assert steps_of(folder, "mine") == list(range(9, 70, 10))
    assert steps_of(folder, "run/loss") == [0, 1, 2, 4, 8, 16, 32, 50, 64]
    (run,) = runs_in(page := report("logs"))
    assert list(curve(run, "loss")) == list(range(70)) and 32 in run["steps"] and not page.notes


@pytest.mark.parametrize(
    ("step", "room"),
    [(32, 99), (1, 99), (1, -99)],
    ids=["in a row", "in new columns", "below the file's size"],
)
def test_a_full_disk_leaves_the_users_table_whole(step, room):
    class Early(Logging):
        def on_train_start(self):
            self.logger.log_metrics({f"mine {n}": n for n in range(40)}, 0)
            self.logger.save()

    def rows_of(*callbacks):
        with Path(
            fit(CSVLogger("logs"), *callbacks, task=Early).log_dir, "metrics.csv"
        ).open() as f:
            rows = list(csv.DictReader(f))
        assert not any(None in row or None in row.values() for row in rows)
        own = ({k: v for k, v in row.items() if v and k.startswith("mine")} for row in rows)
        return list(filter(None, own))

    class Late(GlorotMonitor):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step:
                super().on_train_batch_start(trainer, *args)

    with full_disk(step, step + 3, lambda: our_file("*.csv").stat().st_size + room) as disk:
        watched = rows_of(disk, Late())
    assert watched == rows_of() and len(watched) == 8


def test_a_deleted_folder_does_not_crash_a_run_with_a_csv_logger():
    with pytest.warns(RuntimeWarning, match="stopped writing to CSVLogger"):
        remove = At({40: lambda: shutil.rmtree("logs")})
        assert fit(CSVLogger("logs"), remove, GlorotMonitor(), task=Quiet).global_step == 70


def test_a_picture_that_cannot_be_drawn_costs_no_measurement(monkeypatch):
    monkeypatch.delattr("PIL.ImageDraw.ImageDraw.line")
    with pytest.warns(RuntimeWarning, match="stopped writing to its pictures"):
        folder = fit(TensorBoardLogger("logs"), GlorotMonitor(), steps=10).log_dir
    (run,) = runs_in(report("logs"))
    events = read_events(folder)
    assert run["steps"] == [0, 1, 2, 4, 8] and not events.Tags()["images"]
    histograms = events.Histograms(events.Tags()["histograms"][0])
    assert [event.step for event in histograms] == run["steps"]


def test_the_users_layout_stays_and_their_file_is_the_one_that_tensorboard_follows():
    class Charts(Logging):
        def on_train_start(self):
            self.logger.experiment.add_custom_scalars({"MyCharts": {"c": ["Multiline", ["mine"]]}})
            self.logger.experiment.flush()

        def on_train_batch_start(self, *args):
            self.live = getattr(self, "live", None) or EventAccumulator(self.logger.log_dir)
            self.live.Reload()

    trainer = fit(TensorBoardLogger("logs"), GlorotMonitor(strict=True), task=Charts, steps=30)
    (layout,) = read_events(trainer.log_dir).Tensors("custom_scalars__config__")
    assert b"MyCharts" in layout.tensor_proto.string_val[0]
    assert len(trainer.lightning_module.live.Reload().Scalars("mine")) == 3


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_closed_stdout_ends_no_other_output(is_closed):
    (stdout := io.StringIO()).close()
    warns = pytest.warns(RuntimeWarning, match="the terminal") if is_closed else nullcontext()
    with warns, redirect_stdout(stdout if is_closed else io.StringIO()):
        train("logs", network(10, nn.Sigmoid), strict=False)
    (run,) = runs_in(report("logs"))
    assert run["verdict"]["findings"][0]["rule"] == "vanishing_gradients"
    assert steps_of("logs", "run/loss") == [0, 1, 2, 4, 8]


@pytest.mark.slow
def test_a_closed_pipe_leaves_the_exit_status_alone():
    code = "from tests.viewer.runs import *; train('logs', network(10, nn.Sigmoid), strict=False)"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("PYTHONUNBUFFERED", None)
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, env=environment) as process:
        process.stdout.close()
    assert process.returncode == 0 and runs_in(report("logs"))[0]["verdict"]["findings"]


def test_folders_are_resolved_at_the_start(monkeypatch):
    def leave(step, x):
        os.chdir(elsewhere)
        return x

    start, elsewhere = Path.cwd(), Path("elsewhere").absolute()
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(start / "home"))
    for given, meant in (("logs", "logs"), ("~/runs", "home/runs")):
        os.chdir(start)
        train(given, inputs=leave)
        assert steps_of(start / meant, "run/loss") == [0, 1, 2, 4, 8]
    os.chdir(start)
    fit(TensorBoardLogger("board"), At({0: lambda: os.chdir(elsewhere)}), GlorotMonitor(), steps=2)
    assert runs_in(report(start / "board"))[0]["steps"] == [0, 1]
    assert not list(elsewhere.rglob("*glorot*")) and not Path(start, "~").exists()
