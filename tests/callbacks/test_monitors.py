"""What the monitors write, under real Trainers and loggers."""

import csv
import gc
import io
import logging
import math
import pickle
import re
import sys
from collections import defaultdict
from itertools import pairwise

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests import zoo
from tests.helpers import (
    QUIET,
    Task,
    all_tags,
    fingerprint,
    make_trainer,
    nothing_is_hooked,
    python,
    read_events,
)
from tests.monitoring.test_bit_identity import Manual, scaler
from tests.observe.plain import recorded

HISTOGRAMS = {"activations", "backprop_gradients", "weight_gradients", "weights"}
SCALARS = {
    "saturation",
    "dead_units",
    "activation_mean",
    "activation_std",
    "activation_p98",
    "backprop_std",
    "weight_gradient_std",
    "update_ratio",
}


def repeat(batch, times=2000):
    return DataLoader([batch] * times, batch_size=None)


def fit(task, batch, *callbacks, **options):
    logger = TensorBoardLogger("logs", default_hp_metric=False)
    make_trainer(*callbacks, logger=logger, **options).fit(task, repeat(batch))
    return read_events(logger.log_dir)


def families(events, kind):
    return {tag.partition("/")[0] for tag in events.Tags()[kind]}


def steps(events, tag="activation_std/01_net.1"):
    return [event.step for event in events.Scalars(tag)]


@pytest.fixture
def said(caplog, monkeypatch):
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    return caplog


def test_figures_6_to_8_are_in_the_logged_values():
    def by_depth(init):
        logger = TensorBoardLogger("logs", init)
        trainer = make_trainer(
            lg.GlorotMonitor(strict=True), logger=logger, max_steps=1, limit_val_batches=0
        )
        trainer.fit(lg.MLP(1024, 9, init=init), lg.ShapesetDataModule())
        events = read_events(logger.log_dir)
        tags = sorted(tag for tag in events.Tags()["scalars"] if not tag.endswith("bias"))
        return [
            [events.Scalars(tag)[0].value for tag in tags if tag.startswith(family)][:5]
            for family in ("activation_std", "backprop_std", "weight_gradient_std")
        ]

    activations, backprop, weights = by_depth("standard")
    assert activations == sorted(activations, reverse=True) and backprop == sorted(backprop)
    assert (activations[0], activations[-1]) == pytest.approx((0.296, 0.033), rel=0.15)
    assert backprop[-1] / backprop[0] == pytest.approx(10, rel=0.15)
    assert max(weights) / min(weights) < 1.3
    activations, backprop, weights = by_depth("normalized")
    assert (activations[0], activations[-1]) == pytest.approx((0.444, 0.288), rel=0.15)
    assert backprop[-1] / backprop[0] == pytest.approx(1.6, rel=0.15)
    assert max(weights) / min(weights) < 1.3


def test_every_tag_is_written_once_with_the_numbers_of_probe():
    net, batch = zoo.mlp()
    expected = lg.probe(task := Task(net), batch).layers["net.3"]
    kinds = (lg.GlorotMonitor, lg.SaturationMonitor, lg.GradientMonitor, lg.JacobianMonitor)
    events = fit(task, batch, *(kind(strict=True) for kind in kinds))
    assert families(events, "histograms") == HISTOGRAMS | {"jacobian_spectrum"}
    assert families(events, "scalars") == SCALARS | {
        "jacobian_mean_singular_value",
        "jacobian",
        "non_finite",
        "run",
    }
    assert all(steps(events, tag) == [0, 1, 2] for tag in events.Tags()["scalars"])
    assert events.Scalars("backprop_std/02_net.3")[0].value == pytest.approx(expected.backprop_std)
    histogram = events.Histograms("activations/02_net.3")[0].histogram_value
    assert (histogram.num, tuple(histogram.bucket)) == (48, expected.activations.counts)
    assert tuple(histogram.bucket_limit) == expected.activations.edges[1:]

    layout = Layout.FromString(
        events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0]
    )
    charts = {chart.title: chart.multiline.tag[0] for chart in layout.category[0].chart}
    assert set(charts) == SCALARS | {"jacobian_mean_singular_value"}
    assert sum(bool(re.match(charts["saturation"], tag)) for tag in all_tags(events)) == 3


@pytest.mark.parametrize(
    ("kind", "histograms"),
    [(lg.SaturationMonitor, {"activations"}), (lg.GradientMonitor, HISTOGRAMS - {"activations"})],
)
def test_each_part_writes_its_own_tags(kind, histograms):
    net, batch = zoo.mlp()
    assert families(fit(Task(net), batch, kind(strict=True)), "histograms") == histograms


def test_the_default_schedule_and_no_hook_between():
    class Spy(Callback):
        def on_before_backward(self, trainer, task, loss):
            if not nothing_is_hooked():
                hooked.append(trainer.global_step)

    hooked, (net, batch) = [], zoo.mlp(depth=1)
    events = fit(Task(net), batch, Spy(), lg.GlorotMonitor(strict=True), max_steps=1030)
    assert steps(events) == hooked == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1000]


@pytest.mark.parametrize(
    ("task", "options"),
    [(Manual, {"max_steps": 9}), (Task, {"max_steps": 6, "accumulate_grad_batches": 3})],
)
def test_points_line_up_with_the_users_loss(task, options):
    net, batch = zoo.mlp()
    events = fit(task(net), batch, lg.GlorotMonitor(1, strict=True), log_every_n_steps=1, **options)
    assert steps(events) == steps(events, "loss") == [0, 1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_resuming_goes_on_with_the_schedule():
    net, batch = zoo.mlp()
    saver = ModelCheckpoint("saved", "at", every_n_train_steps=3)
    fit(Task(net), batch, lg.GlorotMonitor(2, strict=True), saver, enable_checkpointing=True)
    logger = TensorBoardLogger("resumed")
    options = {"logger": logger, "max_steps": 7, "enable_checkpointing": True}
    trainer = make_trainer(lg.GlorotMonitor(2, strict=True), saver, **options)
    trainer.fit(Task(net), repeat(batch), ckpt_path="saved/at.ckpt", weights_only=True)
    assert steps(read_events(logger.log_dir)) == [4, 6]


@pytest.mark.parametrize(
    ("given", "examples"),
    [(None, 300), ("live", 10), ((torch.rand(7, 1024), torch.zeros(7).long()), 7)],
)
def test_which_batch_is_measured(given, examples):
    monitor = lg.GlorotMonitor(probe_batch=given, strict=True)
    make_trainer(monitor, limit_val_batches=0).fit(lg.MLP(1024, 9, [4]), lg.ShapesetDataModule())
    assert monitor.snapshot.layers["activations.0"].activations.num == examples * 4


def test_manual_optimization_is_measured_live_without_a_loss_fn(said):
    net, (x, y) = zoo.mlp()
    monitor, jacobians = (
        lg.GlorotMonitor(probe_batch=(x[:2], y[:2]), strict=True),
        lg.JacobianMonitor(),
    )
    fit(Manual(net), (x, y), monitor, jacobians)
    assert monitor.snapshot.layers["net.1"].activations.num == 6 * 8
    assert "Pass loss_fn" in said.text and "Not measured: Jacobians" in said.text


def test_the_fast_path_is_reported(said):
    net, batch = zoo.frozen_teacher()
    fit(Task(net), batch, lg.GlorotMonitor(strict=True))
    assert "inference fast path (net.teacher)" in said.text


def test_a_deep_network_gets_an_even_sample_under_500_tags(said):
    net, batch = zoo.mlp(depth=120)
    monitors = lg.GlorotMonitor(strict=True), lg.JacobianMonitor(strict=True)
    events = fit(Task(net), batch, *monitors, max_steps=1)
    shown = [int(tag[11:14]) for tag in events.Tags()["scalars"] if tag.startswith("saturation/")]
    assert len(all_tags(events)) <= 500 and len(monitors[0].snapshot.layers) == 120
    assert (len(shown), shown[0], shown[-1]) == (24, 1, 120)
    assert {b - a for a, b in pairwise(shown)} == {5, 6}
    assert "24 of 120 layers" in said.text
    asked = fit(Task(net), batch, lg.SaturationMonitor(layers=nn.Tanh, strict=True), max_steps=1)
    assert len(asked.Tags()["histograms"]) == 120


def test_nan_is_counted_and_shown():
    net, batch = zoo.mlp(nn.ReLU)
    net[2].weight.data[0, 0] = math.nan
    events = fit(Task(net), batch, lg.GlorotMonitor(strict=True), lg.JacobianMonitor(strict=True))
    assert events.Scalars("non_finite/activations")[0].value == 6 + 48
    assert "NaN or inf: 54 activations in net.3, net.5" in str(
        events.Tensors("notes/GlorotMonitor/text_summary")
    )
    picture = Image.open(
        io.BytesIO(events.Images("by_depth/GlorotMonitor")[0].encoded_image_string)
    )
    assert (211, 47, 47) in {colour for _, colour in picture.convert("RGB").getcolors()}


def test_names_stay_text():
    name = "<b>*x*\n`[a](b)`\x1b"
    net = nn.Sequential()
    net.add_module(name, nn.Tanh())
    net.add_module("head", nn.Linear(8, 3))
    events = fit(Task(net), zoo.labelled(8), lg.GlorotMonitor(strict=True))
    assert "activation_std/01_net.<b>*x*\\n`[a](b)`\\x1b" in all_tags(events)
    text = events.Tensors("notes/GlorotMonitor/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "<b>" in text and all(line.startswith("    ") for line in text.splitlines())


def test_another_logger_gets_scalars_with_histograms_beside_it():
    net, batch = zoo.mlp()
    logger, monitor = CSVLogger("logs"), lg.GlorotMonitor(strict=True)
    make_trainer(monitor, logger=logger).fit(Task(net), repeat(batch))
    with open(f"{logger.log_dir}/metrics.csv") as file:  # noqa: PTH123
        *_, last = csv.DictReader(file)
    assert float(last["backprop_std/01_net.1"]) == monitor.snapshot.layers["net.1"].backprop_std
    assert families(read_events(logger.log_dir), "histograms") == HISTOGRAMS


@pytest.mark.parametrize("options", [{"logger": False}, {"logger": True, "fast_dev_run": True}])
def test_with_no_logger_there_is_a_snapshot_and_no_file(options, tmp_path):
    net, batch = zoo.mlp()
    monitor = lg.GlorotMonitor(strict=True)
    make_trainer(monitor, default_root_dir=tmp_path, **options).fit(Task(net), repeat(batch))
    assert len(monitor.snapshot.layers) == 3 and not list(tmp_path.iterdir())
    assert pickle.loads(pickle.dumps(monitor)).snapshot == monitor.snapshot


@pytest.mark.parametrize("where", ["live", "probe"])
def test_the_pytorch_lightning_package(where):
    class Old(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            return {"loss": nn.functional.cross_entropy(self.net(batch[0]), batch[1])}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model = Old()
    model.net, batch = zoo.mlp()
    monitor = lg.GlorotMonitor(probe_batch=batch if where == "probe" else where, strict=True)
    trainer = pytorch_lightning.Trainer(
        callbacks=[monitor], max_steps=3, accelerator="cpu", **QUIET
    )
    trainer.fit(model, repeat(batch))
    assert steps(read_events(trainer.log_dir)) == [0, 1, 2]


def test_our_data_works_in_pytorch_lightning_and_our_model_names_the_right_import():
    class Old(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0].flatten(1)), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def validation_step(self, batch):
            return self.training_step(batch)

    model, data = Old(), lg.ShapesetDataModule(train_size=500)
    model.net = nn.Linear(1024, 9)
    options = {"max_steps": 2, "accelerator": "cpu", "limit_val_batches": 0, **QUIET}
    trainer = pytorch_lightning.Trainer(**options)
    trainer.fit(model, datamodule=data)
    assert trainer.global_step == 2
    with pytest.raises(TypeError, match=r"from lightning\.pytorch import Trainer"):
        pytorch_lightning.Trainer(**options).fit(lg.MLP(1024, 9, [4]), datamodule=data)


def test_fabric_is_pointed_to_watch():
    from lightning.fabric import Fabric

    with pytest.warns(RuntimeWarning, match=r"nothing under Fabric.*watch\(model"):
        Fabric(accelerator="cpu", callbacks=[lg.GlorotMonitor()]).setup(nn.Linear(2, 2))


def test_importing_us_is_light_and_leaves_lightnings_messages_alone():
    code = (
        "import sys; from lightning_glorot import *;"
        "from lightning_utilities.core.rank_zero import log;"
        "print(log.name, {'datasets', 'tensorboard'} & set(sys.modules))"
    )
    assert python("-c", code).stdout.strip() == "lightning.pytorch.utilities.rank_zero set()"


class Hostile(torch.Tensor):
    """A tensor that trains well but cannot be measured."""

    def permute(self, *args):
        raise RuntimeError("no permuting")

    def detach(self):
        return super().detach().as_subclass(Hostile)


def hostile():
    torch.manual_seed(0)
    body, batch = zoo.mlp()
    return Task(
        zoo.Forward(
            lambda m, x: m.body(x).as_subclass(Hostile).tanh().as_subclass(torch.Tensor), body=body
        )
    ), batch


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "no permuting"), ({"loss_fn": lambda m, b: 1 / 0}, "ZeroDivisionError")],
)
def test_a_fault_warns_once_and_training_goes_on(options, cause):
    alone, batch = hostile()
    fit(alone, batch)
    watched, _ = hostile()
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        fit(watched, batch, lg.GlorotMonitor(**options))
    assert sum("GlorotMonitor" in str(warning.message) for warning in caught) == 1
    assert fingerprint(watched)["parameters"] == fingerprint(alone)["parameters"]
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        fit(*hostile(), lg.GlorotMonitor(**options, strict=True))
    assert nothing_is_hooked()


def test_hooks_go_when_the_users_step_raises_or_skips_the_epoch():
    class Skipping(Task):
        def on_train_batch_start(self, batch, batch_idx):
            return -1

    net, (x, y) = zoo.mlp()
    with pytest.raises(IndexError):
        fit(Task(net), (x, y + 9), lg.GlorotMonitor(strict=True))
    assert nothing_is_hooked()
    fit(Skipping(net), (x, y), lg.GlorotMonitor(strict=True), max_epochs=2)
    assert nothing_is_hooked()


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_a_full_disk_does_not_kill_the_run(logger):
    code = f"""
import resource, signal
from lightning.pytorch.loggers import {logger}
from tests.callbacks.test_monitors import *
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
net, batch = zoo.mlp()
monitor = lg.GlorotMonitor(1)
trainer = make_trainer(monitor, logger={logger}("logs"), max_steps=30, log_every_n_steps=5)
trainer.fit(Task(net), repeat(batch))
print(monitor.snapshot.step)
"""
    done = python("-c", code, timeout=120)
    assert done.stdout.strip() == "29" and done.stderr.count("stopped writing") == 1


def test_memory_is_flat_over_1000_measurements():
    class Gauge(Callback):
        def on_train_batch_start(self, trainer, task, batch, batch_idx):
            task.history["draws"].clear()
            if batch_idx in (100, 1099):
                gc.collect()
                tensors = sum(type(o) in (torch.Tensor, nn.Parameter) for o in gc.get_objects())
                readings.append((tensors, sys.getallocatedblocks()))

    readings, (net, batch) = [], zoo.mlp(depth=1)
    monitors = (
        lg.GlorotMonitor(1, strict=True),
        lg.SaturationMonitor(1, probe_batch=batch, strict=True),
    )
    make_trainer(Gauge(), *monitors, max_steps=1100).fit(Task(net), repeat(batch))
    (tensors, memory), (tensors_later, memory_later) = readings
    assert (
        tensors_later == tensors and memory_later - memory < 1000
    )  # Under one block a measurement.


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_steps": 0},
        {"probe_batch": "val"},
        {"margin": 0.7},
        {"loss_fn": "mse"},
        {"layers": 3},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(ValueError, match=f"Expected {next(iter(options))}"):
        lg.GlorotMonitor(**options)


@pytest.mark.parametrize("plugins", [list, lambda: [scaler("cpu")]], ids=["plain", "scaled"])
def test_the_recorded_loss_and_steps_are_the_trainers_own(plugins):
    """Under accumulation, with a short last step in each epoch."""

    class Keeping(Task):
        def training_step(self, batch, batch_idx):
            losses[self.global_step].append((loss := self.loss(batch)).item())
            return loss

    losses, logger = defaultdict(list), TensorBoardLogger("logs")
    batches = DataLoader([zoo.labelled(8) for _ in range(5)], None)
    options = {"accumulate_grad_batches": 3, "max_epochs": 2, "max_steps": -1, "plugins": plugins()}
    trainer = make_trainer(lg.GlorotMonitor(strict=True), logger=logger, **options)
    trainer.fit(Keeping(zoo.mlp()[0]), batches)
    assert recorded() == pytest.approx([sum(own) / len(own) for own in losses.values()], rel=1e-5)
    assert len(losses) == trainer.global_step == 4
