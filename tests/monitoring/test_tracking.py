"""The diagnosis during a run."""

import json
import re

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests import designs
from tests.helpers import FIXTURES, Task, make_trainer, read_events
from tests.monitoring.test_bit_identity import Manual, scaler


@pytest.fixture
def reported(capsys):
    return lambda: re.findall(r"at step (\d+):\n(?:WARNING|ERROR) +(\w+)", capsys.readouterr().out)


def fit(net, batch, *callbacks, lr=0.01, ckpt_path=None, **options):
    task = net if isinstance(net, LightningModule) else Task(net, lambda p: torch.optim.SGD(p, lr))
    trainer = make_trainer(*callbacks, **{"max_steps": 20, **options})
    trainer.fit(task, DataLoader([batch] * 200, batch_size=None), ckpt_path=ckpt_path)
    return trainer


def at_step(step, change):
    def hook(trainer, task, *args):
        if trainer.global_step == step:
            with torch.no_grad():
                change(task.net)

    return LambdaCallback(on_train_batch_start=hook)


def test_a_finding_is_reported_once_in_both_places_and_not_again_after_a_resume(reported):
    net, batch = designs.dense(8, nn.Sigmoid)
    logger = TensorBoardLogger(".", "run", 0)
    trainer = fit(net, batch, lg.GlorotMonitor(1, strict=True), logger=logger)
    trainer.save_checkpoint("run.ckpt", weights_only=False)
    monitor = lg.GlorotMonitor(1, strict=True)
    fit(net, batch, monitor, ckpt_path="run.ckpt", max_steps=25)
    assert reported() == [("0", "vanishing_gradients")] and not monitor.diagnosis.healthy
    assert [finding.rule for finding in monitor.findings] == ["vanishing_gradients"]
    (event,) = read_events("run/version_0").Tensors("diagnosis/vanishing_gradients/text_summary")
    assert all(line[:4] == b"    " for line in event.tensor_proto.string_val[0].splitlines())


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_history_opens_whole_and_a_later_one_is_refused(version):
    stored, monitor = (
        json.loads((FIXTURES / f"history_v{version}.json").read_text()),
        lg.GlorotMonitor(),
    )
    expected = (
        lg.GlorotMonitor().state_dict()
        | {"run_id": None}
        | json.loads((FIXTURES / f"history_v{max(version, 2)}.json").read_text())
    )
    monitor.load_state_dict(stored)
    new_in_version_2 = {"findings": [], "series": {}, "validations": 0}
    assert monitor.state_dict() == expected | (new_in_version_2 if version == 1 else {}) | {
        "version": 4
    }
    assert [f.rule for f in monitor.findings] == ["vanishing_gradients"] * (version > 1)
    with pytest.raises(ValueError, match="Upgrade"):
        monitor.load_state_dict({**stored, "version": 5})


@pytest.mark.parametrize("name", ["zero_branches_and_head", "lora", "zero head", "post-norm"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_healthy_run_is_reported_nothing(reported, name, optimizer):
    net, batch = designs.HEALTHY[name]()
    if name == "post-norm":
        net, batch = net.append(nn.Flatten(0, 1)), (batch[0], batch[1].flatten())
    fit(Task(net, optimizer), batch, lg.GlorotMonitor(strict=True), max_steps=17)
    assert reported() == []


def test_only_an_error_stops_the_run():
    for depth, steps in ((8, 1), (5, 20)):
        net, batch = designs.dense(depth, nn.Sigmoid if depth == 8 else nn.Tanh)
        monitor = lg.GlorotMonitor(stop_on_error=True)
        assert fit(net, batch, monitor).global_step == steps and not monitor.diagnosis.healthy


@pytest.mark.parametrize("probe", [False, True])
def test_the_first_nan_is_named_before_the_update_spreads_it(reported, probe):
    net, batch = designs.dense(4, init="he")
    monitor = lg.GlorotMonitor(100, probe_batch=batch if probe else None, stop_on_error=True)
    poison = at_step(9, lambda net: net[4].weight[0].fill_(torch.inf))
    assert fit(net, batch, poison, monitor, log_every_n_steps=5).global_step == 10
    assert (
        reported() == [("9", "non_finite")] and monitor.diagnosis.findings[0].layers[0] == "net.4"
    )


def test_a_nan_under_manual_optimization_is_reported_at_its_step(reported):
    net, batch = designs.dense(2, init="he")
    poison = at_step(1, lambda net: net[0].weight.fill_(torch.nan))
    fit(Manual(net), batch, poison, lg.GlorotMonitor(100, strict=True), log_every_n_steps=3)
    assert reported() == [("1", "non_finite")]


@pytest.mark.parametrize(("lr", "step", "words"), [(100, "0", "overwrites"), (1e-6, "2", "barely")])
def test_a_rate_far_off(reported, lr, step, words):
    monitor = lg.GlorotMonitor(strict=True)
    fit(*designs.dense(3, nn.Tanh, "xavier"), monitor, lr=lr, max_steps=int(step) + 1)
    (finding,) = monitor.diagnosis.findings
    assert reported() == [(step, "learning_rate")] and words in finding.message
    exec(finding.remedy, names := {})
    assert 0.01 < names["lr"] < 0.5


def test_a_warm_up_is_no_fault(reported):
    def warming(parameters):
        optimizer = torch.optim.SGD(parameters, 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e6)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    net, batch = designs.dense(3)
    fit(Task(net, warming), batch, lg.GlorotMonitor(1, strict=True))
    assert reported() == []


@pytest.mark.parametrize(
    ("activation", "change", "rule", "words"),
    [
        (nn.ReLU, lambda net: net[2].bias[:52].fill_(-50), "dead_units", "Dead units have gone"),
        (nn.Tanh, lambda net: [net[n].weight.mul_(3) for n in (0, 2)], "saturation", "climbed"),
    ],
)
def test_what_training_does_to_the_units(reported, activation, change, rule, words):
    monitor = lg.GlorotMonitor(strict=True)
    fit(*designs.dense(3, activation, "xavier"), at_step(3, change), monitor, max_steps=5)
    assert reported() == [("4", rule)] and words in monitor.diagnosis.findings[0].message


def test_the_top_sigmoid_sinks_as_in_the_paper():
    monitor = lg.GlorotMonitor(500, strict=True)
    model = lg.MLP(1024, 9, [64, 64, 64, 600], "sigmoid", "standard", lr=0.3)
    make_trainer(monitor, max_steps=501, limit_val_batches=0).fit(model, lg.ShapesetDataModule())
    finding = monitor.diagnosis.findings[0]
    assert finding.layers == ("activations.3",) and "has sunk from 0.50" in finding.message


def test_a_finding_leaves_the_users_checkpoint_loadable():
    class Overflowing(Task):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if batch_idx >= 40 and batch_idx % 3:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            return loss

    (net, batch), monitor = designs.dense(1, nn.Tanh), lg.GlorotMonitor(strict=True)
    trainer = fit(Overflowing(net), batch, monitor, max_steps=90, plugins=[scaler("cpu")])
    assert "precision" in [finding.rule for finding in monitor.findings]
    # Whatever a rule may come to remember.
    monitor._results.history.series["x"] = [[np.int64(1), np.float32(2), torch.tensor(3.0)]]
    trainer.save_checkpoint("last.ckpt")
    state = torch.load("last.ckpt", weights_only=True)["callbacks"][monitor.state_key]
    assert state["series"]["x"] == [[1, 2, 3]]
