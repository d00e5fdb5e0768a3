"""Loops that are composed from features. Each is unchanged, and its true loss is recorded."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_glorot import watch
from tests.helpers import fingerprint
from tests.observe.plain import (
    loss_of,
    network,
    nothing_is_attached,
    recorded,
    sgd,
    train,
    unwatched,
    warned,
)


@dataclass(frozen=True)
class Features:
    accumulate: int
    update: str
    clips: bool
    observes: bool
    unused_passes: int
    other_network: bool
    attacks: bool
    skipped_batch: int | None
    exit: type[BaseException] | None
    steps: int
    is_discovered: bool


FEATURES = st.builds(
    Features,
    accumulate=st.integers(1, 3),
    update=st.sampled_from(["plain", "closure", "LBFGS", "scaler", "scaler that overflows"]),
    clips=st.booleans(),
    observes=st.booleans(),
    unused_passes=st.sampled_from([0, 1, 6]),
    other_network=st.booleans(),
    attacks=st.booleans(),
    skipped_batch=st.none() | st.integers(0, 5),
    exit=st.sampled_from([None, KeyboardInterrupt, ValueError]),
    steps=st.sampled_from([3, 7, 23]),
    is_discovered=st.booleans(),
)


def run(features, watching, folder=None):
    """Returns what must not change, each step's loss, and the monitor."""
    model, other, losses = network(), network(4), []
    kind = torch.optim.LBFGS if features.update == "LBFGS" else torch.optim.SGD
    limits = {"max_iter": 2} if features.update == "LBFGS" else {}
    optimizer = kind(model.parameters(), lr=0.05, **limits)
    scaler = torch.amp.GradScaler("cpu", 2.0**10, enabled="scaler" in features.update)

    def evaluate():
        optimizer.zero_grad()
        total = 0
        for _ in range(features.accumulate):
            loss = loss_of(model)
            if features.observes:
                monitor.observe(loss)
            if features.update == "scaler that overflows" and step == 1:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            scaler.scale(loss / features.accumulate).backward()
            total += loss.item() / features.accumulate
        if features.clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        losses[step:] = losses[step:] or [total]
        return total

    given = (
        {} if features.is_discovered else {"model": model, "optimizer": optimizer, "scaler": scaler}
    )
    with suppress(features.exit or ()), watching(**given, log_dir=folder, strict=True) as monitor:
        for step in range(features.steps):
            for _ in range(features.unused_passes):
                model(torch.randn(1, 8)).argmax()
            if features.other_network:
                loss_of(other).backward()
            if features.attacks and features.update == "plain":
                (3 * loss_of(model)).backward()
            if step == features.skipped_batch:
                dropped = 100 * loss_of(model)
                if features.observes:
                    monitor.observe(dropped)
            if features.update in ("closure", "LBFGS"):
                optimizer.step(evaluate)
            else:
                evaluate()
                scaler.step(optimizer)
                scaler.update()
        if features.exit:
            loss_of(model)
            raise features.exit
    assert nothing_is_attached(optimizer)
    return fingerprint(model), losses, monitor


@settings(max_examples=120, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(FEATURES)
def test_the_weights_are_identical_and_the_loss_is_right(features):
    with tempfile.TemporaryDirectory() as folder:
        watched, losses, monitor = run(features, watch, folder)
        assert recorded(folder) == pytest.approx(losses, rel=1e-5)
    assert watched == run(features, unwatched)[0]
    assert monitor.state_dict()["step"] == features.steps
    assert list(monitor.snapshot.layers) == ["1"] and monitor.snapshot.layers["1"].backprop_std
    assert monitor.snapshot.layers["1"].activations.num == 32 * 32


class Lookahead(torch.optim.Optimizer):
    """Like many copies of it, this does not call ``Optimizer.__init__``."""

    def __init__(self, base):
        self.base, self.param_groups = base, base.param_groups

    def step(self):
        self.base.step()

    def zero_grad(self):
        self.base.zero_grad()


class Bare(Lookahead):
    """Nor does it hold another optimizer."""

    def __init__(self, base):
        self.param_groups = base.param_groups

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.1 * weight.grad

    def zero_grad(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = None


class Scheduled(torch.optim.Optimizer):
    """Its learning rate is a function."""

    step = Bare.step

    def __init__(self, base):
        super().__init__(base.param_groups[0]["params"], {"lr": lambda step: 0.1})


class Noam:
    """It is no optimizer at all."""

    def __init__(self, base):
        self.optimizer, self.step, self.zero_grad = base, base.step, base.zero_grad


class StepsTwice(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups[0]["params"], {})
        self.inner = base

    def step(self):
        self.inner.step()
        self.inner.step()


@pytest.mark.parametrize("wrap", [Lookahead, Bare, Scheduled, Noam, StepsTwice])
def test_a_step_ends_at_the_outermost_optimizer(wrap):
    model, losses, methods = network(), [], dict(vars(Bare))
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1))
    with watch(model, optimizer, log_dir="logs", strict=True) as monitor:
        for _ in range(5):
            (loss := loss_of(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert recorded() == pytest.approx(losses) and not monitor.findings
    assert monitor.snapshot.parameters["0.weight"].update_ratio > 0 and vars(Bare) == methods


def test_a_closure_keeps_its_arguments():
    class LineSearch(torch.optim.SGD):
        def step(self, closure):
            closure()
            super().step()
            return closure(backward=False)

    def closure(backward=True):
        loss = loss_of(model)
        return loss.backward() if backward else loss

    model = network()
    with watch(model, optimizer := LineSearch(model.parameters(), 0.1), strict=True) as monitor:
        assert optimizer.step(closure) > 0
    assert monitor.snapshot.parameters["0.weight"].weight_gradient_std > 0


@pytest.mark.parametrize(
    ("backward", "factor"),
    [
        (lambda loss: loss.backward(torch.tensor(-1.0)), -1),
        (lambda loss: torch.autograd.backward([loss, 2 * loss]), 3),
        (lambda loss: torch.autograd.backward(tensors=loss), 1),
    ],
)
def test_each_way_to_call_backward_gives_what_it_minimizes(backward, factor):
    model = network()
    with watch(model, optimizer := torch.optim.Adam(model.parameters()), log_dir="logs"):
        backward(loss := loss_of(model))
        optimizer.step()
    assert recorded() == pytest.approx([factor * loss.item()])


def test_the_losses_of_single_examples_are_summed_with_their_weights():
    model, weights = network(), torch.rand(32)
    with watch(model, optimizer := sgd(model), log_dir="logs"):
        (losses := model(torch.randn(32, 8)).square().mean(1)).backward(weights)
        optimizer.step()
    assert recorded() == pytest.approx([(losses @ weights).item()])


def runs_out_of_memory(gradient):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("fault", ["NaN loss", "NaN gradients", "no memory"])
@pytest.mark.parametrize("when", [0, 4, 6])
def test_a_batch_that_the_loop_drops_after_its_backward_pass_does_not_count(fault, when):
    model, losses = network(), []
    with watch(model, optimizer := sgd(model), log_dir="logs", strict=True) as monitor:
        for index in range(12):
            loss = loss_of(model) * (torch.nan if (index, fault) == (when, "NaN loss") else 1)
            if index == when:
                loss.register_hook(
                    runs_out_of_memory if fault == "no memory" else lambda g: g * torch.nan
                )
            with suppress(torch.OutOfMemoryError):
                loss.backward()
                if nn.utils.clip_grad_norm_(model.parameters(), 9).isfinite():
                    optimizer.step()
                    losses.append(loss.item())
            optimizer.zero_grad()
    assert recorded() == pytest.approx(losses) and len(losses) == 11 and not warned(monitor)


def test_an_optimizer_that_is_replaced_is_named():
    model = network()
    with pytest.warns(RuntimeWarning, match="no update"), watch(model, optimizer := sgd(model)):
        train(model, optimizer, 3)
        train(model, sgd(model), 20)


@pytest.mark.parametrize("width", [8, 2048])
def test_a_loop_may_resize_its_batch_in_place(width):
    model, x = nn.Linear(width, 1), torch.empty(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with watch(model, optimizer, strict=True):
        for size in (4, 8, 16, 32):
            model(x.resize_(size, width).fill_(1)).square().mean().backward()
            optimizer.step()
    assert all(tensor.untyped_storage().resizable() for tensor in (x, *model.parameters()))
