"""The strategies that look at data, as a function, as a callback and in the MLP."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests import designs, zoo
from tests.helpers import FIXTURES, Task, fingerprint, make_trainer


@pytest.mark.parametrize("name", designs.BAD_WEIGHTS)
def test_auto_fixes_bad_weights(name):
    net, batch = designs.BAD_WEIGHTS[name][0]()
    report = lg.initialize(net, "auto", batch)
    assert report.diagnosis.healthy, str(report)
    assert set(report.skipped.values()) <= {"the diagnosis blames only the head"}


@pytest.mark.parametrize("name", designs.HEALTHY)
def test_auto_harms_no_healthy_design(name):
    net, *data = designs.HEALTHY[name]()
    assert lg.initialize(net, "auto", *data).diagnosis.healthy


@pytest.mark.parametrize(("activation", "depth"), [("sigmoid", 8), ("relu", 40), ("gelu", 20)])
def test_auto_trains_what_did_not_train(activation, depth):
    x = torch.randn(256, 20)
    batch = x, x[:, :4].argmax(1)

    def final_loss(init):
        model = lg.MLP(
            20, 4, [48] * depth, activation, init, lr=0.1 if activation == "sigmoid" else 0.02
        )
        trainer = make_trainer(max_steps=150)
        trainer.fit(model, DataLoader([batch] * 150, batch_size=None))
        return trainer.callback_metrics["train_loss"]

    assert final_loss("auto") < 0.5 and final_loss("normalized") > 1.2


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU, nn.LeakyReLU])
def test_a_deep_rectifier_network_starts_as_an_isometry(activation):
    net, batch = designs.dense(30, activation)
    lg.initialize(net, "auto", batch)
    values = torch.linalg.svdvals(torch.autograd.functional.jacobian(net[:-2], batch[0][0]))
    assert values[31] / values[0] > 0.999


def test_lsuv_gives_each_layer_unit_variance():
    net, (x, y) = designs.lenet()
    lg.initialize(net, "lsuv", (x * 50, y))
    stds = [net[: n + 1](x * 50).std().item() for n, m in enumerate(net) if hasattr(m, "weight")]
    assert stds == pytest.approx([1] * 5, rel=1e-4)


def test_what_is_frozen_excluded_tied_or_zero_on_purpose_stays_so():
    net, batch = designs.lora()
    net[-1].weight.data *= 100
    before = net[:-1](batch[0])
    report = lg.initialize(net, "auto", batch)
    assert report.changed and "0.base.weight" in report.skipped
    assert torch.equal(net[:-1](batch[0]), before)

    net, batch = zoo.gpt2()
    net.transformer.wte.weight.data.normal_(0, 10)
    spared = fingerprint(net.transformer.h[0])["parameters"]
    report = lg.initialize(net, "auto", batch, exclude="transformer.h.0")
    assert fingerprint(net.transformer.h[0])["parameters"] == spared
    assert net.lm_head.weight is net.transformer.wte.weight
    assert "transformer.wte.weight" in report.changed


def test_it_says_what_weights_cannot_fix():
    net, batch = designs.OTHER_FAULTS["bytes"][0]()
    assert "input_scale" in str(lg.initialize(net, "auto", batch))


@pytest.mark.parametrize("failing_pass", range(1, 8))
def test_a_failure_leaves_the_model_as_it_was(failing_pass):
    net, batch = zoo.resnet()
    nn.init.normal_([*net.parameters()][-2], std=100)
    before, passes = fingerprint(net), []

    def loss_fn(model, batch):
        passes.append(None)
        return nn.functional.cross_entropy(model(batch[0]), batch[1]) * (
            1 / (len(passes) < failing_pass)
        )

    with pytest.raises(ZeroDivisionError):
        lg.initialize(net, "auto", batch, loss_fn, generator=torch.Generator())
    assert fingerprint(net) == before
    with pytest.raises(ValueError, match="Pass batch="):
        lg.initialize(net, "auto")


def fit(net, batch, *callbacks, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    task = net if isinstance(net, lg.MLP) else Task(net, lambda p: torch.optim.SGD(p, lr=1e-30))
    trainer.fit(task, DataLoader([batch] * 9, batch_size=None), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_callback_runs_once_before_the_monitors_and_says_so(capsys, precision):
    net, batch = designs.dense(8, nn.Sigmoid)
    monitor, callback = lg.GlorotMonitor(100, stop_on_error=True), lg.Initialize()
    assert fit(net, batch, monitor, callback, precision=precision).global_step == 3
    assert monitor.diagnosis.findings == [] and len(callback.report.changed) == 18
    assert capsys.readouterr().out.count("overwrote weights. Set 18 parameters: net.0.weight") == 1


def test_the_callback_spares_healthy_and_resumed_weights():
    net, batch = designs.dense(4, init="he")
    before = net[0].weight.clone()
    fit(net, batch, lg.Initialize()).save_checkpoint("run.ckpt", weights_only=False)
    fit(net, batch, lg.Initialize("lecun"), ckpt_path="run.ckpt", max_steps=5)
    assert torch.equal(net[0].weight, before)
    fit(net, batch, lg.Initialize("lecun"))
    assert not torch.equal(net[0].weight, before)


def test_the_callback_sets_a_bad_head_and_spares_the_backbone():
    callback = lg.Initialize()
    fit(*designs.BAD_WEIGHTS["large head"][0](), callback)
    assert callback.report.changed == ("net.6.weight", "net.6.bias")
    assert callback.report.diagnosis.healthy


def test_the_mlp_initializes_on_its_first_batch_and_never_over_loaded_weights():
    def build(init="auto"):
        return lg.MLP(64, 10, [32] * 2, "relu", init, lr=1e-30)

    x, y = designs.labelled(64)
    model, batch, monitor = build(), (5 * x, y), lg.GlorotMonitor(100)
    fit(model, batch, monitor).save_checkpoint("run.ckpt", weights_only=False)
    assert model.linears[0](5 * x).square().mean().item() == pytest.approx(1, rel=1e-3)
    assert monitor.snapshot.layers["activations.0"].activation_std < 1

    loaded, from_other, other = lg.MLP.load_from_checkpoint("run.ckpt"), build(), build("he")
    other.load_state_dict(model.state_dict())
    from_other.load_state_dict(other.state_dict())
    for again in (model, loaded, from_other):
        fit(again, (x, y))
        assert torch.equal(again.linears[0].weight, other.linears[0].weight)


def test_a_checkpoint_from_before_the_flag_counts_as_initialized():
    assert lg.MLP.load_from_checkpoint(FIXTURES / "mlp_v1.ckpt", init="auto").initialized
