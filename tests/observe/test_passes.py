"""A pass counts once backward reaches it, and the others cost almost nothing."""

import gc
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.speed.steps import count_python_calls, policy_gradient
from lightning_glorot import watch
from tests.observe.plain import loss_of, network, sgd, train, unwatched, warned


def test_a_step_that_is_not_measured_makes_at_most_60_python_calls():
    assert 0 < count_python_calls() <= 60


def test_passes_that_no_loss_uses_keep_no_tensors_and_are_no_layers():
    def live_bytes():
        tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor]
        return sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided)

    model = network(256)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        sizes = []
        for _ in range(2):
            for _ in range(200):
                model(torch.randn(512, 8)).argmax(1)
            sizes.append(live_bytes())
        train(model, optimizer)
        assert list(monitor.snapshot.layers) == ["1"] and monitor.diagnosis is None
        train(model, optimizer)
    assert sizes[0] == sizes[1] and monitor.diagnosis.healthy


def test_the_facts_of_a_step_are_not_those_of_the_passes_that_choose_actions():
    model = network()
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        for _ in range(5):
            model(torch.full((1, 8), 1e4)).argmax()
            train(model, optimizer)
    assert not warned(monitor) and not monitor.snapshot.not_measured


def test_the_cost_of_a_measurement_does_not_grow_with_the_calls_of_an_episode():
    def operations(watching, calls):
        with torch.profiler.profile() as profile:
            policy_gradient(watching, updates=1, calls=calls)
        return Counter(event.name for event in profile.events())["aten::clone"]

    assert operations(watch, 60) == operations(watch, 40) > operations(unwatched, 40)


def test_a_pass_that_failed_and_was_tried_again_adds_no_layers():
    def fail_once(module, args):
        handle.remove()
        raise torch.OutOfMemoryError

    model = network()
    handle = model[2].register_forward_pre_hook(fail_once)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        for _ in range(2):
            with suppress(torch.OutOfMemoryError):
                train(model, optimizer)
    assert list(monitor.snapshot.layers) == ["1"] and monitor.diagnosis.healthy


def test_a_cell_that_the_loop_unrolls_keeps_all_of_its_steps():
    cell, state = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
    with watch(cell, optimizer := sgd(cell), strict=True) as monitor:
        for _ in range(30):
            state = cell(state)
        state.square().mean().backward()
        optimizer.step()
    assert len(monitor.snapshot.layers) == 30


def test_both_networks_of_a_gan_have_autograds_gradients():
    def backward(x, target):
        logits = nets.D(x)[:, 0]
        F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, target)).backward()

    def keep(module, args):
        kept.append(args[0])
        args[0].retain_grad()

    generator = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    nets, kept = nn.ModuleDict({"G": generator, "D": network()}), []
    generator[1].register_forward_pre_hook(keep)
    of_g, of_d = sgd(nets.G), sgd(nets.D)
    with watch(nets, [of_d, of_g], strict=True) as monitor:
        for _ in range(5):
            of_d.zero_grad()
            backward(torch.randn(64, 8) + 2, 1)
            fake = nets.G(torch.randn(64, 8))
            backward(fake.detach(), 0)
            of_d.step()
            of_g.zero_grad()
            backward(fake, 1)
            of_g.step()
    layers = monitor.snapshot.layers
    assert layers["G.1"].backprop_std == pytest.approx(kept[4].grad.std(correction=0).item())
    assert layers["D.1"].backprop_std > 0 and not warned(monitor)


def test_torchscript_and_tracing_work_during_a_run():
    model, teacher, x = network(), torch.jit.script(network(16)), torch.randn(32, 8)
    with watch(model, optimizer := sgd(model), strict=True):
        for _ in range(10):
            F.mse_loss(model(x), teacher(x).detach()).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert torch.equal(torch.jit.trace(model.eval(), x)(x), model(x))
            model.train()


def test_a_step_that_calls_no_module_names_that_and_not_the_compiler(monkeypatch):
    monkeypatch.setattr("lightning_glorot._utils.torch_internals.graphs_compiled", lambda: 0)
    model = nn.Linear(8, 3)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        loss_of(lambda x: F.linear(x, model.weight, model.bias)).backward()
        optimizer.step()
    assert any("did not call the model" in note for note in monitor.snapshot.not_measured)


class Adapter(nn.Module):
    """It is called without autograd, and turns that on to learn from each batch."""

    def __init__(self):
        super().__init__()
        self.network = network()
        self.optimizer = sgd(self.network)

    @torch.enable_grad()
    def forward(self):
        train(self.network, self.optimizer)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_model_that_turns_autograd_on_itself_is_measured(is_given):
    def snapshot(has_autograd):
        model = Adapter()
        given = model if is_given else None
        with watch(given, strict=True) as monitor, torch.set_grad_enabled(has_autograd):
            for _ in range(9):
                model()
        return monitor.snapshot

    found, expected = snapshot(False), snapshot(True)
    assert expected.layers and found == expected


def test_a_validation_that_turns_autograd_on_is_followed_to_its_end():
    class ForceField(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = network()

        @torch.enable_grad()
        def forward(self, x):
            energy = F.dropout(self.energy(x.requires_grad_()), 0.1).sum()  # Also in eval mode.
            return torch.autograd.grad(energy, x, create_graph=self.training)[0]

    with watch(model := ForceField(), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(3):
            train(model.train(), optimizer, 3)
            with torch.no_grad():
                loss_of(model.eval())
    assert "train_eval_mismatch" in warned(monitor)
