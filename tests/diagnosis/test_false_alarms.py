"""Correct programs that look like faults, and findings that have to say what is true."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_glorot import diagnose, watch
from tests.diagnosis.test_contracts import examples, update
from tests.observe.plain import network, sgd, train, warned


def values():
    return nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 1))


def test_the_loss_rises_with_the_values_of_a_target_network():
    target, optimizer = copy.deepcopy(model := values()), torch.optim.Adam(model.parameters(), 3e-4)
    with watch(model, optimizer, strict=True) as monitor:
        for step in range(600):
            x = torch.randint(20, (128, 1)) / 20
            with torch.no_grad():
                y = 1 + 0.99 * (x < 0.925) * target(x + 0.05)
            update(optimizer, F.mse_loss(model(x), y))
            if step % 50 == 49:
                target.load_state_dict(model.state_dict())
    assert not warned(monitor) and "targets move" in monitor.diagnosis.not_checked["divergence"]


@pytest.mark.parametrize("acts", [False, True])
def test_the_loss_rises_with_the_returns_of_an_agent(acts):
    with watch(model := values(), optimizer := sgd(model), strict=True) as monitor:
        for step in range(200):
            if acts and step % 50 == 49:
                with torch.no_grad():
                    model(torch.full((1, 1), 9.0))
            x = torch.randn(64, 1) / 4
            update(optimizer, F.mse_loss(model(x), x + torch.randn(64, 1) * (0.1 + (step > 150))))
    assert warned(monitor) == ([] if acts else ["divergence"])


def test_a_summed_loss_grows_with_its_batch():
    optimizer = torch.optim.Adam((model := values()).parameters(), 3e-3)
    with watch(model, optimizer, strict=True) as monitor:
        for step in range(200):
            x = torch.randn(10 if step < 150 else 200, 1)
            y = x + torch.randn_like(x) / 2
            update(optimizer, F.smooth_l1_loss(model(x), y, reduction="sum"))
    assert not warned(monitor)


def test_a_cell_adds_up_its_gradient_over_many_calls():
    def loss(model, wave):
        state, outputs = None, []
        for value in wave[:, :-1].unbind(1):
            state = model[0](value, state)
            outputs.append(model[1](state[0]))
        return F.mse_loss(torch.stack(outputs, 1), wave[:, 1:])

    wave = torch.sin(torch.arange(101) / 15 + 6 * torch.rand(32, 1))[..., None]
    assert diagnose(nn.ModuleList([nn.LSTMCell(1, 32), nn.Linear(32, 1)]), wave, loss).healthy


def test_an_encoder_may_see_the_text_that_its_decoder_corrects():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(num_layers=1, decoder_start_token_id=0, **sizes))
    text = torch.randint(2, 64, (16, 14))
    found = diagnose(model, {"input_ids": text, "labels": text[:, 1:].contiguous()}).findings
    assert not {"target_leak", "bad_targets"} & {f.rule for f in found if f.severity != "info"}


def test_one_fault_does_not_hide_another_of_the_same_rule():
    model = network().insert(2, nn.Dropout(0.5))
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        for _ in range(4):
            train(model, optimizer, 10)
            with torch.no_grad():
                model(255 * torch.randn(32, 8))
    assert warned(monitor) == ["train_eval_mismatch"] * 2


def test_a_sudden_break_is_not_dated_back_into_the_descent():
    hidden = (part for n in (8, 32, 32, 32, 32) for part in (nn.Linear(n, 32), nn.ReLU()))
    model = nn.Sequential(*hidden, nn.Linear(32, 3))
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 2e-3)) as monitor:
        train(model, optimizer, 150)
        model[4].weight.data.mul_(1000)
        train(model, optimizer, 50)
    assert 150 <= next(f.step for f in monitor.findings if f.rule == "divergence") <= 155


@pytest.mark.parametrize("clips", [False, True])
def test_a_spike_is_called_one_and_clipping_is_advised_only_without_it(clips, capsys):
    with watch(model := network(), optimizer := sgd(model), log_dir="logs") as monitor:
        for step in range(340):
            x, y = examples(64)
            F.cross_entropy(model(x), y if step != 300 else (y + 1) % 3).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
    (finding,), printed = monitor.findings, "".join(capsys.readouterr())
    assert "INFO     spike" in printed and "divergence" not in printed
    assert ("clip" in finding.remedy) != clips


def test_weights_that_start_at_zero_do_move():
    nn.init.zeros_((model := nn.Embedding(12, 12)).weight)
    with watch(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01)) as monitor:
        for x in torch.randint(12, (280, 128)):
            update(optimizer, F.cross_entropy(model(x), (x + torch.randint(8, x.shape)) % 12))
    assert not warned(monitor)


def test_the_validation_of_a_time_series_may_lie_beyond_its_training_data():
    with watch(model := nn.Linear(4, 1), optimizer := sgd(model), strict=True) as monitor:
        for step in range(100):
            update(optimizer, F.mse_loss(model(x := torch.randn(64, 4)), 0.9 * x[:, :1]))
            if step % 50 == 49:
                with torch.no_grad():
                    F.mse_loss(model.eval()(x := 2 + torch.randn(64, 4) / 5), 0.9 * x[:, :1])
                model.train()
    assert not warned(monitor)


@pytest.mark.parametrize(
    ("batch", "recovers", "floor", "is_fault"),
    [(32, False, 1, True), (32, True, 1, False), (32, True, 0, True), (2, False, 1, False)],
)
def test_outputs_may_be_alike_at_first_or_in_a_tiny_batch(batch, recovers, floor, is_fault):
    optimizer = torch.optim.SGD((model := nn.Linear(8, 16)).parameters(), 1.0)
    with watch(model, optimizer, ignore=["weight_decay"]) as monitor:  # The weight does go to 0.
        for step in range(300):
            x = torch.randn(batch, 8)
            wanted = 1 + x.repeat(1, 2) * (recovers and step > 140)
            update(optimizer, floor + 1 - F.cosine_similarity(model(x), wanted).mean())
    assert ("collapse" in warned(monitor)) == is_fault


@pytest.mark.parametrize("acts", [False, True])
def test_an_agent_may_lose_most_of_its_units(acts):
    model = nn.Sequential(nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 1))
    with watch(model, optimizer := sgd(model), every_n_steps=20) as monitor:
        for step in range(100):
            if acts and step % 10 == 9:
                with torch.no_grad():
                    model(torch.randn(1, 8))
            model[0].bias.data[: min(step, 80)] = -30
            x = torch.randn(64, 8)
            update(optimizer, F.mse_loss(model(x), x[:, :1] + torch.randn(64, 1)))
    found = [f.severity for f in monitor.findings if f.rule == "dead_units"]
    assert found == ["info" if acts else "warning"]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()])
def test_a_normalization_after_a_relu_undoes_the_scale_of_the_inputs(activation):
    model = nn.Sequential(nn.Linear(8, 8), activation, nn.LayerNorm(8), network())
    found = diagnose(model, (5000 * torch.randn(64, 8), torch.randint(3, (64,)))).findings
    assert [f.rule for f in found] == ["input_scale"] * isinstance(activation, nn.Tanh)


def test_saturation_that_comes_with_learning_is_no_warning():
    model = nn.Sequential(
        nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)
    )
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.02), strict=True) as run:
        for _ in range(600):
            x = torch.randn(64, 8)
            update(optimizer, F.cross_entropy(model(x), x[:, :3].argmax(1)))
    assert [(f.rule, f.severity) for f in run.findings][:1] == [("saturation", "info")]
    assert not warned(run)


@pytest.mark.parametrize(("large_steps", "rules"), [(2, []), (12, ["saturation"])])
def test_a_layer_in_a_loop_is_saturated_only_if_half_of_its_calls_are(large_steps, rules):
    def loss_fn(model, x):
        return sum(model(step).square().mean() for step in x.unbind(1))

    model, x = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3)), torch.randn(64, 20, 8)
    x[:, -large_steps:] *= 8
    diagnosis = diagnose(model, x, loss_fn)
    assert diagnosis.snapshot.layers["1:20"].saturation > 0.6
    assert [finding.rule for finding in diagnosis.findings] == rules
