"""The facts, the metrics and the last word, against what the loop itself knows."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_glorot as lg
from lightning_glorot._utils.errors import InputError
from lightning_glorot.cli.reporting import write_report
from lightning_glorot.viewer.logs import find_logs, read_logs
from tests.helpers import ROOT, make_trainer
from tests.observe.plain import loss_of, network, sgd, summary, train


def metrics(folder="logs"):
    return read_logs(find_logs([Path(folder)]))[0].metrics


def train_with_faults(monitor):
    """It drops three of four batches, repeats its data, and validates in training mode."""
    torch.manual_seed(7)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 3))
    model[0].requires_grad_(False)
    labels = torch.tensor([0, 1, 2, -100] * 8)
    data = [torch.rand(32, 8) * 4 - 1 for _ in range(5)]
    groups = [{"params": model[2].parameters(), "name": "secret"}, {"params": [model[3].weight]}]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n + 1, 34 - n) / 20)
    norms = []
    for step in range(30):
        for index in range(4):
            optimizer.zero_grad(set_to_none=step % 2)
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(data[(4 * step + index) % 5]), labels)  # The loss.
            (loss / 4).backward()
        norms.append(nn.utils.clip_grad_norm_(model[2].parameters(), 0.045))
        optimizer.step()
        schedule.step()
        if step % 10 == 9:
            with torch.no_grad():
                monitor.log({"val_loss": F.cross_entropy(model(data[0]), labels), "n": step})
    return torch.stack(data), sum(norm.item() > 0.045 for norm in norms)


def test_the_facts_are_what_the_loop_did(capsys):
    with lg.watch(log_dir="logs", strict=True) as monitor:
        data, clipped = train_with_faults(monitor)
    facts = summary()["facts"]
    counts = [facts["model"][key] for key in ("weights", "trainable", "got_gradients", "moved")]
    assert counts == [288 + 1056 + 99, 1056 + 99, 1056 + 99, 1056 + 96]
    assert facts["model"]["unmoved"] == ["3.bias"] and facts["model"]["modules"]["Linear"] == 3
    ((inputs,), (targets,)) = facts["inputs"], facts["targets"]
    assert (inputs["dtype"], inputs["shape"]) == ("float32", [32, 8])
    assert data.min() <= inputs["min"] < -0.9 and 2.9 < inputs["max"] <= data.max()
    assert [targets[key] for key in ("dtype", "min", "max", "ignored")] == ["int64", 0, 2, 0.25]
    assert facts["batches"] == {"seen": 120, "distinct": 5}
    assert facts["backward_passes"] == {"made": 4, "reached_update": 1}
    path, line = facts["loss"]["source"].rsplit(":", 1)
    assert Path(path).read_text().splitlines()[int(line) - 1].endswith("# The loss.")
    assert facts["learning_rate"] == pytest.approx({"first": 0.005, "peak": 0.085, "last": 0.025})
    groups = facts["optimizers"][0]["groups"]
    assert [(group["weights"], group["momentum"]) for group in groups] == [(1056, 0.5), (96, 0.5)]
    assert facts["clipping"] == {"by": "norm", "limit": 0.045, "calls": 30, "acted": clipped}
    assert 0 < clipped < 30 and facts["precision"]["autocast"] == "bfloat16"
    assert facts["validation"] == {"count": 3, "in_training_mode": 3, "with_gradients": 0}
    assert facts["start"]["median"] == pytest.approx(3**-0.5, 0.1)
    assert (facts["seed"], facts["ranks"], facts["versions"]["torch"]) == (7, 1, torch.__version__)
    assert list(metrics()["val_loss"]) == [10, 20, 30] and summary()["metrics"]["n"] == 29
    assert not any(b"secret" in path.read_bytes() for path in Path("logs").iterdir())

    last_word = capsys.readouterr().err
    assert len(last_word.splitlines()) <= 15
    write_report(["logs", "--text"])
    for text in (last_word, capsys.readouterr().out):
        assert "1 of 4 backward passes reached an update" in text and "val_loss" in text
    assert not Path("report.html").exists()


def test_one_hot_batches_are_told_apart():
    with lg.watch(model := network(), optimizer := sgd(model), log_dir="logs"):
        for _ in range(200):
            model(F.one_hot(torch.randint(8, (32,)), 8).float()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert summary()["facts"]["batches"] == {"seen": 200, "distinct": 200}


def test_the_commit_and_its_local_changes():
    def git(*words):
        name = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *name, *words], text=True).strip()

    def found():
        with lg.watch(model := network(), optimizer := sgd(model), log_dir="logs"):
            train(model, optimizer)
        return summary()["facts"]["commit"], summary()["facts"]["has_local_changes"]

    assert found() == (None, None)
    Path("train.py").write_text("")
    git("init"), git("add", "train.py"), git("commit", "-m", "First")
    assert found() == (git("rev-parse", "HEAD"), False)
    Path("train.py").write_text("pass")
    assert found() == (git("rev-parse", "HEAD"), True)


def test_metrics_before_the_first_step_and_after_the_end_are_kept():
    with lg.watch(log_dir="logs") as monitor:
        monitor.log({"error": 0.9})
        train(model := network(), sgd(model), 3)
        monitor.log({"error": torch.tensor(float("nan"))})
    monitor.log({"test_error": 0.25})
    assert metrics() == {"error": {0: 0.9, 3: float("inf")}, "test_error": {3: 0.25}}
    assert summary()["metrics"] == {"error": None, "test_error": 0.25}
    assert lg.report("logs").runs == ("logs",) and "No fault was found" in lg.report("logs").text
    for bad in ({"name": "text"}, {"many": torch.ones(2)}, 0.5):
        with pytest.raises(InputError, match="Expected"):
            monitor.log(bad)


class Logs(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        self.log("train_loss", loss := loss_of(self.net))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net), batch_size=1)

    def configure_optimizers(self):
        return sgd(self)


def test_a_lightning_trainer_under_watch_gives_its_metrics_and_keeps_its_checkpoint():
    options = {"max_steps": 16, "log_every_n_steps": 4, "gradient_clip_val": 1e-3}
    trainer, loader = make_trainer(**options), DataLoader(range(8))
    callbacks = list(trainer.callbacks)
    with lg.watch(log_dir="logs", strict=True) as monitor:
        trainer.fit(Logs(), loader, loader)
    assert list(metrics()["train_loss"]) == [3, 7, 11, 15] and list(metrics()["val_loss"]) == [
        7,
        15,
    ]
    assert summary()["metrics"]["val_loss"] == trainer.logged_metrics["val_loss"].item()
    facts = summary()["facts"]
    assert (summary()["steps"], facts["clipping"]["acted"], facts["validation"]["count"]) == (
        16,
        16,
        2,
    )
    assert trainer.callbacks == callbacks and monitor.snapshot.step == 8


def test_a_trainer_that_has_a_monitor_gets_no_second(capsys):
    with lg.watch(log_dir="logs", strict=True):
        make_trainer(lg.GlorotMonitor(), max_steps=8).fit(Logs(), *[DataLoader(range(8))] * 2)
    assert not Path("logs").exists() and capsys.readouterr().err.count("found in 8 steps") == 1


def test_a_monitor_that_has_failed_gives_no_verdict(monkeypatch, capsys):
    with pytest.warns(RuntimeWarning), lg.watch(model := network(), optimizer := sgd(model)):
        train(model, optimizer, 3)
        monkeypatch.setattr("lightning_glorot.monitoring.diagnosis_task.track", None)
        train(model, optimizer, 3)
    assert "No verdict" in capsys.readouterr().err


def test_version_2_of_the_run_file_and_version_1_of_the_summary_still_open():
    stored = shutil.copytree(ROOT / "tests/fixtures/run_v2", "stored")
    expected = json.loads(Path(stored, "summary.json").read_text())
    assert (
        "1 of 4 backward passes" in lg.report(stored).text
        and not read_logs(find_logs([Path(stored)]))[0].notes
    )
    assert metrics(stored)["val_loss"][30] == expected["metrics"]["val_loss"]
    with lg.watch(log_dir="logs") as monitor:
        train_with_faults(monitor)
    assert expected["version"] == summary()["version"] and expected.keys() <= summary().keys()
    assert expected["facts"].keys() <= summary()["facts"].keys()


def test_the_inputs_are_what_reaches_the_model():
    text, model = torch.randint(9, (99,)), nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))
    with lg.watch(model, optimizer := sgd(model), log_dir="logs"):
        for _ in range(3):
            logits = model(text[:32])
            torch.full((64, 8), torch.nan).numpy(), text.flip(0)  # As a loop that prefetches does.
            F.cross_entropy(logits, text[1:33]).backward()
            optimizer.step()
            optimizer.zero_grad()
    facts = summary()["facts"]
    assert [x["shape"] for x in (*facts["inputs"], *facts["targets"])] == [[32], [32]]


def test_a_line_inside_lightning_is_not_given_as_that_of_the_loss():
    batches = DataLoader([(torch.randn(32, 8), torch.randint(3, (32,)))] * 3, None)
    trainer = make_trainer(lg.GlorotMonitor(strict=True), logger=True, default_root_dir="logs")
    trainer.fit(lg.MLP(8, 3, [16]), batches)
    (path,) = Path("logs").rglob("summary.json")
    assert json.loads(path.read_text())["facts"]["loss"].keys() == {"first", "peak", "last"}


@pytest.mark.parametrize("has_probe_batch", [False, True])
def test_the_facts_say_when_they_are_those_of_a_probe_batch(has_probe_batch, capsys):
    batches = DataLoader([(torch.randn(32, 8), torch.randint(3, (32,)))] * 3, None)
    probe = (torch.randn(50, 8), torch.randint(3, (50,))) if has_probe_batch else None
    make_trainer(lg.GlorotMonitor(probe_batch=probe, strict=True)).fit(lg.MLP(8, 3, [16]), batches)
    said = "[50] from 0 to 2 in the probe batch" if has_probe_batch else "[32] from 0 to 2"
    assert f"targets     int64 {said}\n" in capsys.readouterr().err
