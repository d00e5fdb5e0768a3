"""A NaN is caught at its step, and traced to the line that made it."""

import inspect
import linecache
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests import loops
from tests.helpers import fingerprint, make_trainer, nothing_is_hooked

BAD_STEP = 11  # The default schedule does not measure it.


def log_of_zero(output, x, is_bad):
    masked = output.masked_fill(output > 9, -torch.inf).softmax(1)  # This inf does no harm.
    logs = (masked * (1 - is_bad)).log()
    return -logs.mean()


def root_of_zero(output, x, is_bad):
    distance = (output.square().sum(1) * (1 - is_bad)).sqrt()
    return distance.mean()


def masked_row(output, x, is_bad):
    scores = output + torch.zeros(4).masked_fill(is_bad.bool(), -torch.inf)
    weights = scores.softmax(1)
    return weights.square().mean()


class Fragile(LightningModule):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)), loss

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def batches(spoil=lambda x: None):
    generator = torch.Generator().manual_seed(0)
    data = [
        (torch.randn(8, 6, generator=generator), torch.tensor(float(n == BAD_STEP)))
        for n in range(15)
    ]
    spoil(data[BAD_STEP][0])
    return data


def in_lightning(model, data, **options):
    monitors = [lg.GlorotMonitor(strict=True, **options)] if options else []
    make_trainer(*monitors, max_steps=15).fit(model, DataLoader(data, batch_size=None))
    return monitors and monitors[0]


def in_plain_loop(model, data, guard=False, **options):
    optimizer = model.configure_optimizers()
    with (
        lg.watch(model, optimizer, strict=True, **options) if options else nullcontext() as monitor
    ):
        for batch in data:
            loss = model.training_step(batch)
            if monitor:
                monitor.observe(loss, batch)
            optimizer.zero_grad()
            if not guard or loss.isfinite():
                loss.backward()
                optimizer.step()
    return monitor


def line_of(finding):
    path, _, number = finding.source.rpartition(":")
    assert path == inspect.getfile(line_of)
    return linecache.getline(path, int(number))


@pytest.mark.parametrize(
    ("loop", "traces"), [(in_lightning, False), (in_lightning, True), (in_plain_loop, True)]
)
@pytest.mark.parametrize(
    ("loss", "operation", "where"),
    [
        (log_of_zero, "log", "forward"),
        (root_of_zero, "sqrt", "backward"),
        (masked_row, "softmax", "forward"),
    ],
)
def test_the_operation_and_its_line_are_named(loop, traces, loss, operation, where):
    monitor = loop(watched := Fragile(loss), batches(), trace_non_finite=traces)
    after = fingerprint(watched)
    (finding,) = monitor.findings
    assert (finding.rule, finding.severity, finding.step) == ("non_finite", "error", BAD_STEP)
    assert operation in finding.message and f"{where} pass" in finding.message
    assert f".{operation}(" in line_of(finding) and nothing_is_hooked()
    loop(alone := Fragile(loss), batches())
    assert after == fingerprint(alone)


def test_the_batch_runs_again_with_the_same_random_numbers():
    def loss(output, x, is_bad):
        return output.square().mean() * (0.25 - torch.rand(())).neg().sqrt()

    (finding,) = in_lightning(Fragile(loss), batches(), stop_on_error=True).findings
    assert "sqrt" in finding.message


def test_a_nan_loss_whose_gradients_are_finite_does_not_run_the_batch_again():
    def loss(output, x, is_bad):
        calls.append(None)
        return output.square().mean() + (1 - is_bad).log() * 0

    calls = []
    findings = in_lightning(Fragile(loss), batches(), stop_on_error=True).findings
    assert len(calls) == 15 and [finding.severity for finding in findings] == ["info"]


def test_a_nan_gradient_is_traced_in_a_loop_that_clips():
    model = Fragile(root_of_zero)
    optimizer = model.configure_optimizers()
    with lg.watch(model, optimizer, loss_fn=Fragile.training_step, strict=True) as monitor:
        for batch in batches():
            monitor.observe(loss := model.training_step(batch), batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert ".sqrt(" in line_of(monitor.findings[0])


def test_a_step_that_cannot_be_repeated_recommends_the_option():
    (finding,) = in_plain_loop(Fragile(root_of_zero), batches(), every_n_steps=99).findings
    assert finding.step == BAD_STEP and "trace_non_finite=True" in finding.remedy


@pytest.mark.parametrize("loop", [in_lightning, in_plain_loop])
@pytest.mark.parametrize(
    ("index", "place"), [((5, 3), "example 5, column 3"), ((..., 2), "column 2"), (4, "example 4")]
)
def test_a_nan_in_the_data_is_located(loop, index, place):
    model = Fragile(lambda output, *batch: output.square().mean())
    data = batches(lambda x: x.__setitem__(index, torch.nan))
    (finding,) = loop(model, data, every_n_steps=99).findings
    assert finding.message.endswith(f"in {place}.") and finding.step == BAD_STEP


def test_a_nan_that_the_loop_drops_is_only_info():
    monitor = in_plain_loop(Fragile(log_of_zero), batches(), guard=True, stop_on_error=True)
    assert [f.severity for f in monitor.findings] == ["info"] and not monitor.should_stop


def test_diagnose_names_the_line_too():
    (finding,) = lg.diagnose(Fragile(root_of_zero), batches()[BAD_STEP]).findings
    assert ".sqrt(" in line_of(finding) and finding.step is None


def test_the_stop_message_prints_once(capsys):
    monitor = lg.GlorotMonitor(1, stop_on_error=True)
    trainer = make_trainer(monitor, max_steps=15, min_steps=15)
    trainer.fit(Fragile(log_of_zero), DataLoader(batches(), batch_size=None))
    assert capsys.readouterr().out.count("Stopping the run") == 1


def test_a_loss_scale_that_collapses_is_blamed_on_precision():
    model, scaler = Fragile(root_of_zero), torch.amp.GradScaler("cpu")
    optimizer, batch = model.configure_optimizers(), batches()[BAD_STEP]
    with lg.watch(model, optimizer, scaler=scaler, strict=True) as monitor:
        for _ in range(40):
            optimizer.zero_grad()
            monitor.observe(loss := model.training_step(batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [finding.rule for finding in monitor.findings] == ["precision"]


@pytest.mark.parametrize(("loss", "operation"), [(log_of_zero, "log"), (root_of_zero, "sqrt")])
def test_the_transformers_trainer_is_traced_too(loss, operation):
    from lightning_glorot.integrations.transformers import GlorotCallback

    model, data = Fragile(loss), iter(batches())
    model.forward = lambda batch: {"loss": model.training_step(next(data))}
    callback = GlorotCallback(trace_non_finite=True, strict=True)
    loops.transformers_trainer(model, 0, loops.Setting(steps=14), [callback]).train()
    (finding,) = callback.findings
    assert finding.step == BAD_STEP and f".{operation}(" in line_of(finding)
