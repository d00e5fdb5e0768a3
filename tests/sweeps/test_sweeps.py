"""Sweeps, with real processes, real kills and a real SLURM."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

import lightning_glorot as lg
from lightning_glorot.sweeps import results, spec
from lightning_glorot.sweeps import slurm as on_slurm
from lightning_glorot.sweeps.checkpointer import SweepCheckpointer
from lightning_glorot.sweeps.metrics import split_of
from lightning_glorot.sweeps.runs import Run, read_result
from tests import slurm
from tests.cli.test_cli import glorot  # noqa: F401
from tests.helpers import FIXTURES, ROOT, environment, make_trainer, python
from tests.viewer.runs import runs_in

OWN = """
import os, signal, time
from pathlib import Path
import lightning_glorot as lg
from examples.sweep_model import Classifier

def wait_to_be_killed(model, step):
    with open(f"steps-{type(model).__name__}", "a") as file:
        print(model.global_step, file=file)
    if model.global_step == step and Path("hold").exists():
        Path(f"held-{os.getpid()}").touch()
        time.sleep(600)

class Fragile(Classifier):
    def __init__(self, fate: str = "fine", lr: float = 0.03):
        super().__init__(lr=lr)
        self.fate = fate

    def on_train_batch_start(self, batch, batch_idx):
        if self.fate == "=raises":
            raise RuntimeError("As told.")
        if self.fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        wait_to_be_killed(self, 40)

class Titled(Classifier):
    def __init__(
        self, weights: dict[int, float], title: str = "", tag: str = "1e-3", most: float = 1e999
    ):
        super().__init__()
        Path("given").write_text(ascii((title, tag, most, weights)))

class Held(lg.MLP):
    def on_train_batch_start(self, batch, batch_idx):
        wait_to_be_killed(self, 130)
"""
SPIRAL = {
    "model": "swept.Fragile",
    "data": "examples.sweep_model.Spiral",
    "trainer": {"max_epochs": 4},
}
COMMAND = ["-m", "lightning_glorot", "sweep", "sweep.yaml"]


def write(config, **sweep):
    Path("swept.py").write_text(OWN)
    Path("sweep.yaml").write_text(yaml.safe_dump({**config, "sweep": sweep}, sort_keys=False))


def outcomes(folder):
    found = (json.loads(path.read_text()) for path in Path(folder, "runs").glob("*.json"))
    return {r["run"]: (r["status"], r["metrics"], r.get("history")) for r in found}


def names():
    return [run.name for run in spec.load("sweep.yaml", Path("out").absolute())[1]]


def test_the_example_chooses_by_validation_and_pandas_reads_it(glorot, capsys, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(ROOT)
    text = (ROOT / "examples/sweep.yaml").read_text()
    Path("sweep.yaml").write_text(text.replace("max_epochs: 20", "max_epochs: 3"))
    glorot("sweep", "sweep.yaml", "--out", "my sweep", "--dry-run")
    assert capsys.readouterr().out.count("to do") == 12 and not Path("my sweep").exists()
    glorot("sweep", "sweep.yaml", "--out", "my sweep")
    runs, summary = (pd.read_csv(f"my sweep/{name}.csv") for name in ("results", "summary"))
    assert list(runs.status == "diverged") == list(runs["model.lr"] == 10)
    finished = runs[runs.status == "finished"]
    expected = finished.groupby(["model.depth", "model.lr"]).val_error.agg(["mean", "std"])
    best = expected.loc[expected.groupby("model.depth")["mean"].idxmin()]
    chosen = summary[summary.chosen]
    assert list(zip(chosen["model.depth"], chosen["model.lr"], strict=True)) == list(best.index)
    assert chosen[["val_error_mean", "val_error_std"]].to_numpy() == pytest.approx(best.to_numpy())
    assert (finished.groupby(["model.depth", "model.lr"]).test_loss.nunique() == 2).all()

    assert runs.first_finding[runs["model.lr"] == 10].notna().all()
    assert runs.first_finding[runs["model.lr"] == chosen["model.lr"].iloc[0]].isna().all()
    reported = {run["name"].split("/")[1]: run for run in runs_in(lg.report("my sweep"))}
    for row in finished.itertuples():
        assert reported[row.run]["result"]["metrics"]["val_error"] == pytest.approx(row.val_error)


def test_neither_the_test_error_nor_a_lucky_seed_decides():
    def setting(*pairs):
        found = [
            {
                "status": "finished" if v else "diverged",
                "metrics": {"val_error": v, "test_error": t},
            }
            for v, t in pairs
        ]
        return results.Setting({}, found)

    sound = setting((0.3, 0.9), (0.3, 0.9))
    others = setting((0.4, 0.1), (0.4, 0.1)), setting((0.1, 0.1), (None, None))
    assert results.choose([*others, sound], "val_error") is sound
    assert results.choose([*others, sound], "val_error", "max") is others[0]


def test_a_metrics_split_is_read_from_whole_words():
    expected = {
        "validation": ["val_loss", "valLoss", "acc/Valid", "VAL-F1", "eval_loss", "latest_val"],
        "test": ["test_error", "TestAcc", "test_interval", "test/eval_loss"],
        None: ["interval", "value_loss", "retrieval", "latest_loss", "train_loss"],
    }
    for split, metrics in expected.items():
        assert {name: split_of(name) for name in metrics} == dict.fromkeys(metrics, split)


def keep(steps, lr=0.01, ckpt_path=None, **options):
    torch.manual_seed(0)
    checkpointer, model = SweepCheckpointer(Path(), 0), lg.MLP(1024, 9, [4], "relu", lr=lr)
    options |= {"enable_checkpointing": True, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    trainer = make_trainer(checkpointer, max_steps=steps, **options)
    trainer.fit(model, lg.ShapesetDataModule(), ckpt_path=ckpt_path, weights_only=True)
    return checkpointer, trainer


@pytest.mark.parametrize("batches", [1, 2])
def test_a_run_that_validates_at_every_step_still_saves_and_resumes(batches):
    options = {"val_check_interval": batches, "accumulate_grad_batches": batches}
    steps = 100 // batches + 3
    whole = keep(steps, **options)[1].lightning_module.state_dict()
    assert torch.load("last.ckpt")["global_step"] == 100 // batches
    resumed = keep(steps, ckpt_path="last.ckpt", **options)[1].lightning_module.state_dict()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_run_that_validates_at_every_step_stops_when_it_diverges():
    checkpointer, trainer = keep(150, lr=1e38, val_check_interval=1)
    assert checkpointer.has_diverged and trainer.global_step == 100


def test_a_version_1_state_of_a_run_opens_and_a_later_one_is_refused():
    state, checkpointer = (
        torch.load(FIXTURES / "keeper_v1.pt", weights_only=True),
        SweepCheckpointer(Path(), 0),
    )
    checkpointer.setup(make_trainer(), None, "fit")
    checkpointer.load_state_dict(state)
    assert checkpointer.history == {100: {"val_loss": 2.5}} and checkpointer.seconds >= 7
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    with pytest.raises(ValueError, match="Upgrade"):
        checkpointer.load_state_dict({**state, "version": 2})


def test_a_crash_is_recorded_and_the_rest_go_on(glorot, capsys):  # noqa: F811
    write(SPIRAL, grid={"model.fate": ["=raises", "dies", "fine"]})
    glorot("sweep", "sweep.yaml", "--jobs=1")
    runs = pd.read_csv("sweep/results.csv")
    assert list(runs.status) == ["crashed", "crashed", "finished"]
    assert list(runs.error[:2]) == ["RuntimeError: As told.", "Its process ended with status -9."]
    assert runs["model.fate"][0] == "'=raises" and "3 of 3 runs" in capsys.readouterr().err


def test_after_a_kill_it_resumes_and_gives_the_same_results(glorot):  # noqa: F811
    """One run has dropout and torch's shuffling, and the other our endless stream."""
    held = {"class_path": "swept.Held", "init_args": {"hidden_sizes": [8]}}
    streaming = {
        "max_steps": 220,
        "val_check_interval": 100,
        "limit_val_batches": 3,
        "limit_test_batches": 3,
    }
    for config, first in ((SPIRAL, 32), ({"model": held, "trainer": streaming}, 101)):
        write(config, seeds=[1])
        glorot("sweep", "sweep.yaml", "--out=whole")
        Path("hold").touch()
        with subprocess.Popen(
            [sys.executable, *COMMAND], env=environment(GLOROT_SAVE_SECONDS="0")
        ) as sweep:
            slurm.wait_until(lambda: sweep.poll() is not None or any(Path().glob("held-*")))
            sweep.kill()
        (marker,) = Path().glob("held-*")
        status = Path("/proc", marker.name[5:], "status")
        slurm.wait_until(lambda s=status: not s.exists() or "zombie" in s.read_text(), 30)
        for path in (marker, Path("hold"), *Path().glob("steps-*")):
            path.unlink()
        for _ in range(2):
            glorot("sweep", "sweep.yaml")
        (steps,) = (list(map(int, path.read_text().split())) for path in Path().glob("steps-*"))
        assert steps == list(range(first, steps[-1] + 1))
        assert outcomes("sweep") == outcomes("whole")
    for name in outcomes("whole"):
        a, b = (
            torch.load(f"{out}/work/{name}/final.ckpt")["state_dict"] for out in ("sweep", "whole")
        )
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_a_config_reaches_its_run_as_fit_would_read_it(glorot):  # noqa: F811
    callbacks = [
        {"class_path": "StochasticWeightAveraging", "init_args": {"swa_lrs": 0.01}},
        {"class_path": "GradientAccumulationScheduler", "init_args": {"scheduling": {1: 2}}},
        "TQDMProgressBar",
    ]
    model = {"class_path": "swept.Titled", "init_args": {"weights": {2: 0.5, 10: 1.0}}}
    trainer = {"max_epochs": 2, "callbacks": callbacks, "devices": "1"}
    write({**SPIRAL, "model": model, "trainer": trainer}, grid={"model.title": ["first try 🚀"]})
    glorot("sweep", "sweep.yaml")
    assert Path("given").read_text() == ascii(("first try 🚀", "1e-3", math.inf, {2: 0.5, 10: 1.0}))
    assert [status for status, _, _ in outcomes("sweep").values()] == ["finished"]


def test_a_remote_folder_is_refused_and_not_made_here(glorot):  # noqa: F811
    write(SPIRAL, seeds=[0])
    with pytest.raises(SystemExit, match="local folder"):
        glorot("sweep", "sweep.yaml", "--out=s3://bucket/study")


def test_slurm_is_asked_for_gpus_and_jobs_limits_the_whole_sweep(monkeypatch):
    def queue(field):
        command = ["squeue", "--noheader", f"--format=%{field}", "--sort=i"]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()

    write(SPIRAL, seeds=[0, 1, 2, 3])
    runs = spec.load("sweep.yaml", Path("out").absolute())[1]
    monkeypatch.setattr(on_slurm, "_LONGEST_ARRAY", 2)
    with slurm.cluster() as variables:
        monkeypatch.setenv("SLURM_CONF", variables["SLURM_CONF"])
        next(on_slurm.run_on_slurm(runs, 1, 1, {"additional_parameters": {"hold": True}}))
        assert queue("E") == ["(null)", "afterany:1_*(unfulfilled)"]
        assert [text[-2:] for text in queue("K")] == ["%1", "%1"]

    on_gpus = [Run({"trainer": {"accelerator": "gpu", "devices": 2}}, Path("out"))]
    assert on_slurm._executor(on_gpus, None, 1, {}).parameters["gpus_per_node"] == 2
    assert "gpus_per_node" not in on_slurm._executor(on_gpus, None, 1, {"gres": "gpu:2"}).parameters
    assert "gpus_per_node" not in on_slurm._executor(runs, None, 1, {}).parameters


def test_slurm_requeues_a_run_only_while_it_makes_progress():
    run, task = Run({"seed_everything": 0}, Path("out")), on_slurm._Task()
    run.prepare({})
    for second in (1, 2, 2, 3, 3):  # When the checkpoint was last written.
        (run.folder / "last.ckpt").touch()
        os.utime(run.folder / "last.ckpt", (second, second))
        task = task.checkpoint(run).function
    assert task.checkpoint(run) is None and "no progress" in run.result()["error"]


def test_a_run_may_use_several_devices():
    write({**SPIRAL, "trainer": {"max_epochs": 2, "accelerator": "cpu", "devices": 2}}, seeds=[0])
    python(*COMMAND)
    assert sorted(map(int, Path("steps-Fragile").read_text().split())) == sorted([*range(16)] * 2)
    assert [status for status, _, _ in outcomes("sweep").values()] == ["finished"]


def test_slurm_gives_the_results_of_a_local_sweep_and_finds_its_jobs_again(glorot):  # noqa: F811
    write(SPIRAL, grid={"model.fate": ["fine", "dies"]}, slurm={"time": 10})
    with slurm.cluster() as variables:
        with subprocess.Popen(
            [sys.executable, *COMMAND, "--slurm"], env=environment(**variables)
        ) as first:
            slurm.wait_until(
                lambda: first.poll() is not None or len([*Path().glob("sweep/work/*/job")]) == 2
            )
            first.kill()
        python(*COMMAND, "--slurm", **variables)
    assert Path("steps-Fragile").read_text().split() == list(map(str, range(64)))
    glorot("sweep", "sweep.yaml", "--out=local")
    assert outcomes("sweep") == outcomes("local")
    (fine,) = (name for name, (status, *_) in outcomes("sweep").items() if status == "finished")
    assert Path("sweep/work", fine, "job").read_text() == "1_0"


def test_a_runs_name_follows_its_config_and_not_its_spelling():
    Path("data.yaml").write_text("class_path: ShapesetDataModule\ninit_args: {batch_size: 5}")
    text = "data: data.yaml\nsweep:\n  grid:\n    model.lr: [0.001, 0.1]\n"
    Path("sweep.yaml").write_text(text)
    clean = names()
    other = f"model: {{lr: 3}}\ntrainer: {{max_steps: -1}}\n{text}".replace("0.001", "1e-3")
    for encoding in ("utf-8-sig", "utf-16"):
        Path("sweep.yaml").write_bytes(other.replace("\n", "\r\n").encode(encoding))
        assert names() == clean
    Path("data.yaml").write_text("class_path: ShapesetDataModule\ninit_args: {batch_size: 6}")
    assert len({*clean, *names()}) == 4


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("grid: {model.lrr: [1]}", "lrr"),
        ("grid: {trainer.max_step: [1]}", "max_step"),
        ("grid: {model.lr: [0.1, fast]}", "fast"),
        ("grid: {model.lr: 0.1}", "values of model.lr"),
        ("grid: {model.lr: [1], model.lr: [2]}", "sets `model.lr` again"),
        ("gird: {model.lr: [1]}", "Choose from: grid"),
        ("metric: test_error", "chooses by validation"),
        ("metric: test_interval", "chooses by validation"),
        ("per: [model.lr]", "no key of sweep.grid"),
        (f"{{seeds: {list(range(100))}, grid: {{data.seed: {list(range(100))}}}}}", "10,000 runs"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_refused_before_anything_starts(glorot, section, message):  # noqa: F811
    Path("sweep.yaml").write_text(f"sweep:\n  {section}")
    with pytest.raises(SystemExit, match=message):
        glorot("sweep", "sweep.yaml")
    assert not Path("sweep").exists()


def test_version_1_results_are_reused_and_later_ones_refused(glorot, capsys):  # noqa: F811
    shutil.copytree(FIXTURES / "sweep_v1", "sweep")
    glorot("sweep", "sweep/sweep.yaml")
    assert "chosen" in capsys.readouterr().out and not Path("sweep/work").exists()
    (path,) = Path("sweep/runs").iterdir()
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        read_result(Path("sweep"), path.stem)
