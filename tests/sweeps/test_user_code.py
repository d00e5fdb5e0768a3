"""A sweep's results and checkpoints count only for the code that made them."""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from lightning_glorot.sweeps import spec
from tests import slurm
from tests.cli.test_cli import glorot  # noqa: F401
from tests.helpers import FIXTURES, python

# The fixture sweep_v1_code holds the digest of this text.
MODEL = """
from pathlib import Path
import torch
from lightning.pytorch import LightningModule
from edited_parts import first

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1024, 9)

    def training_step(self, batch):
        with open("steps", "a") as file:
            print(self.global_step, file=file)
        if self.global_step == 3 and Path("fail").exists():
            raise RuntimeError("As told.")
        if Path("edit").exists():
            Path("edit").replace("edited_parts/first.py")
        return torch.nn.functional.cross_entropy(self.net(batch[0].flatten(1)), batch[1])

    def validation_step(self, batch):
        from edited_parts.late import VALUE
        self.log("val_loss", first.VALUE + VALUE)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""
SWEEP = """
model: edited.Model
trainer: {max_epochs: 2, limit_train_batches: 2, limit_val_batches: 1}
sweep: {seeds: [0]}
"""


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    Path("edited_parts").mkdir()
    Path("edited.py").write_text(MODEL)
    Path("sweep.yaml").write_text(SWEEP)
    set_value("first", 1)
    set_value("late", 10)
    monkeypatch.setenv("GLOROT_SAVE_SECONDS", "0")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.startswith("edited")]:
        del sys.modules[name]


def set_value(module, value):
    Path(f"edited_parts/{module}.py").write_text(f"VALUE = {value}.0\n")


def loss():
    return pd.read_csv("sweep/results.csv").val_loss.item()


def steps():
    """Those that have run since the last call."""
    Path("steps").touch()
    return list(map(int, Path("steps").replace("counted").read_text().split()))


def stored(pattern="runs/*.json"):
    return [json.loads(path.read_text()) for path in sorted(Path("sweep").glob(pattern))]


def the_run():
    return spec.load("sweep.yaml", Path("sweep").absolute())[1][0]


def test_an_edit_of_any_imported_module_runs_it_again_and_keeps_the_old(glorot, capsys):  # noqa: F811
    glorot("sweep", "sweep.yaml")
    assert (loss(), steps()) == (11, [0, 1, 2, 3])
    noted = {note.split()[2] for note in stored()[0]["code"]}
    assert noted == {"edited.py", "edited_parts/first.py", "edited_parts/late.py"}

    Path("unrelated.py").touch()
    set_value("late", 10)
    glorot("sweep", "sweep.yaml")
    assert steps() == []

    for module, value, expected in (("late", 200, 201), ("first", 30, 230)):
        set_value(module, value)
        glorot("sweep", "sweep.yaml", "--dry-run")
        assert capsys.readouterr().out.split()[-1] == "outdated"
        glorot("sweep", "sweep.yaml")
        assert (loss(), steps()) == (expected, [0, 1, 2, 3])
    assert [r["metrics"]["val_loss"] for r in stored("outdated/*/runs/*.json")] == [11, 201]
    assert len(list(Path("sweep").rglob("final.ckpt"))) == 3


LOADERS = """
import importlib.util, runpy, tempfile

class Loading(Model):
    def __init__(self, hf_token: str = "", api_key: str = ""):
        super().__init__()
        self.true_length = len(hf_token + api_key)

    def validation_step(self, batch):
        spec = importlib.util.spec_from_file_location("any", "edited_parts/by_spec.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        runpy.run_path("edited_parts/by_runpy.py")
        exec(Path("edited_parts/by_exec.py").read_text())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "generated.py").touch()
            runpy.run_path(f"{folder}/generated.py")
        self.log("val_loss", float(self.true_length))
"""


def test_files_that_run_without_an_import_count_too(glorot):  # noqa: F811
    Path("edited.py").write_text(MODEL + LOADERS)
    Path("sweep.yaml").write_text(SWEEP.replace("Model", "Loading"))
    for name in (names := ("by_spec", "by_runpy", "by_exec")):
        set_value(name, 1)
    glorot("sweep", "sweep.yaml")
    for name in names:
        assert the_run().is_settled()
        set_value(name, 20)
        assert the_run().is_outdated()
        set_value(name, 1)


def test_only_the_run_itself_gets_a_credential(glorot, capsys):  # noqa: F811
    Path("edited.py").write_text(MODEL + LOADERS)
    text = SWEEP.replace("edited.Model", "{class_path: edited.Loading, init_args: {api_key: ZZa}}")
    Path("sweep.yaml").write_text(text.replace("seeds: [0]", "grid: {model.hf_token: [ZZb, ZZcd]}"))
    for name in ("by_spec", "by_runpy", "by_exec"):
        set_value(name, 1)
    for options, count in ((["--dry-run"], 0), (["--jobs=1"], 8), ([], 0)):
        glorot("sweep", "sweep.yaml", *options)
        assert len(steps()) == count and "ZZ" not in str(capsys.readouterr())
    assert list(pd.read_csv("sweep/summary.csv").val_loss_mean) == [6, 7]
    assert not any(
        "ZZ" in p.read_text() for p in Path("sweep").rglob("*") if p.suffix in (".csv", ".json")
    )
    assert stored()[0]["config"]["model"]["init_args"] == {"hf_token": "***", "api_key": "***"}


@pytest.mark.parametrize(("value", "expected"), [(1, [2, 3]), (20, [0, 1, 2, 3])])
def test_a_checkpoint_is_resumed_only_by_the_code_that_saved_it(glorot, value, expected):  # noqa: F811
    Path("fail").touch()
    with pytest.raises(SystemExit, match="No run finished"):
        glorot("sweep", "sweep.yaml")
    Path("fail").unlink()
    assert steps() == [0, 1, 2, 3]
    set_value("first", value)
    glorot("sweep", "sweep.yaml")
    assert (loss(), steps()) == (value + 10, expected)


def test_an_edit_during_a_run_is_noticed(glorot):  # noqa: F811
    Path("edit").write_text("VALUE = 500.0")
    with pytest.raises(SystemExit, match="Your code was edited"):
        glorot("sweep", "sweep.yaml")
    assert stored()[0]["metrics"]["val_loss"] == 11 and not the_run().is_settled()


def test_slurm_runs_it_again_too(glorot):  # noqa: F811
    glorot("sweep", "sweep.yaml")
    set_value("late", 200)
    with slurm.cluster() as variables:
        python("-m", "lightning_glorot", "sweep", "sweep.yaml", "--slurm", **variables)
    assert loss() == 201 and the_run().is_settled()
    set_value("late", 3000)
    assert not the_run().is_settled()


def test_a_stored_result_with_notes_follows_the_content_of_the_files():
    shutil.copytree(FIXTURES / "sweep_v1_code", "sweep")
    assert the_run().is_settled()
    Path("edited_parts/late.py").unlink()
    assert the_run().is_outdated()


def test_a_stored_result_without_notes_stands_until_a_file_is_newer():
    run = the_run()
    run.record("finished")
    assert "code" not in run.result() and run.is_settled()
    later = next(Path("sweep/runs").iterdir()).stat().st_mtime + 1
    os.utime("edited_parts/first.py", (later, later))
    assert not run.is_settled()
    run.prepare({})
    assert run.result() is None and len(stored("outdated/1/runs/*.json")) == 1
