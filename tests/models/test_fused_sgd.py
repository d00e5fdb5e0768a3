"""The fused path against the plain one."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import seed_everything

import lightning_glorot as lg
from tests.helpers import DEVICES, fingerprint, make_trainer, python
from tests.monitoring.test_bit_identity import scaler


class Scheduled(lg.MLP):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


DATA = lg.ShapesetDataModule()


def fit(*callbacks, fused=True, ckpt_path=None, kind=Scheduled, **options):
    seed_everything(0, verbose=False)
    widths = [40, 520, 520]  # Small and large layers take different products.
    model = kind(1024, 9, widths, torch.nn.PReLU(), lr=0.05, fused_sgd=fused)
    model.linears[1].weight.requires_grad_(False)
    trainer = make_trainer(*callbacks, **{"max_steps": 12, "limit_val_batches": 0, **options})
    trainer.fit(model, DATA, ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "error"), [("32-true", 1e-6), ("64-true", 1e-14)])
def test_it_makes_the_same_updates(device, precision, error):
    fused, plain = (fit(fused=f, precision=precision, accelerator=device) for f in (True, False))
    assert fused.linears[0].weight.grad is None
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=error, rtol=0)
    torch.testing.assert_close(fused.trainer.callback_metrics, plain.trainer.callback_metrics)

    fused(torch.rand(2, 1024, dtype=fused.linears[0].weight.dtype)).sum().backward()
    assert fused.linears[0].weight.grad.any()


@pytest.mark.parametrize("batch", ["live", None])
def test_monitors_see_the_same_and_change_no_bit(batch):
    def watched(fused):
        kinds = lg.GlorotMonitor, lg.SharpnessMonitor, lg.JacobianMonitor
        monitors = [kind(11, probe_batch=batch, strict=True) for kind in kinds]
        model, (glorot, sharpness, _) = fit(*monitors, fused=fused), monitors
        weight = glorot.snapshot.parameters["linears.2.weight"]
        assert glorot.diagnosis.findings == [] and sharpness.snapshot.stability_limit
        layer = glorot.snapshot.layers["activations.0"]
        return model, [weight.weight_gradient_std, weight.update_ratio, layer.backprop_std]

    (model, seen), (_, expected) = watched(True), watched(False)
    assert seen == pytest.approx(expected, rel=1e-3)
    assert fingerprint(model)["parameters"] == fingerprint(fit())["parameters"]


def test_a_resumed_run_is_the_same_and_either_path_opens_the_checkpoint():
    fit(max_steps=5).trainer.save_checkpoint("run.ckpt", weights_only=False)
    whole = fit()
    assert fingerprint(fit(ckpt_path="run.ckpt"))["parameters"] == fingerprint(whole)["parameters"]
    torch.testing.assert_close(
        fit(fused=False, ckpt_path="run.ckpt").state_dict(), whole.state_dict()
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_weights_as_the_original_does(duplicate):
    def backward(model, optimizer):
        optimizer.zero_grad()
        with optimizer.deferring(model.linears):
            model(DATA.probe_batch()[0][:10]).square().mean().backward()

    model = fit(kind=lg.MLP, max_steps=2)
    original = model, model.trainer.optimizers[0]
    backward(*original)  # The copy is made in the middle of a step.
    before, copied = fingerprint(model)["parameters"], duplicate(original)
    for pair in (copied, original):
        assert fingerprint(pair[0])["parameters"] == before
        backward(*pair)
        pair[1].step()
    assert fingerprint(copied[0])["parameters"] == fingerprint(model)["parameters"] != before


class WithAdam(lg.MLP):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_clip_val": 1}, "clipping"),
        ({"accumulate_grad_batches": 2}, "accumulation"),
        ({"plugins": [scaler("cpu")]}, "scaler"),
        ({"kind": WithAdam}, "another optimizer"),
    ],
)
def test_it_refuses_what_it_cannot_honour(options, message):
    with pytest.raises(ValueError, match=f"cannot honour.*{message}"):
        fit(**options)


def test_it_refuses_several_ranks():
    ranks = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp_fork"]
    model = ["--model.hidden_sizes=[4]", "--model.fused_sgd=true"]
    done = python("-m", "lightning_glorot", "fit", *model, *ranks, check=False)
    assert done.returncode and "cannot honour several ranks" in done.stderr
