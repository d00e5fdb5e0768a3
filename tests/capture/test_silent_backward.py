"""The extra backward pass gives autograd's result, and nothing notices it."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_glorot as lg
from lightning_glorot.capture.silent_backward import _between, _in_autograds_order, dependence
from lightning_glorot.measure.collectors.dependence import NOT_PROBED
from tests.helpers import fingerprint
from tests.zoo import Forward


def in_place(x):
    y = x * 2
    y[:, 0] = y[:, 1].tanh()
    return y.relu_() + x.mean(1, keepdim=True)


BODIES = {
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "lstm": lambda: Forward(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 8, 2)),
    "gru": lambda: Forward(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8)),
    "convolution": lambda: nn.Conv1d(5, 5, 3, padding=1),
    "in place": lambda: Forward(lambda m, x: in_place(x)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_it_equals_autograd_and_runs_no_hook(name, autocast):
    x, calls = torch.randn(3, 5, 8, requires_grad=True) + 0, []
    with torch.autocast("cpu", enabled=autocast and name != "lstm"):
        y = BODIES[name]()(x)
    for tensor in (x, y):
        tensor.register_hook(calls.append)
    y.grad_fn.register_hook(lambda *args: calls.append(args))
    direction = torch.randn_like(y)
    ((_, found),) = dependence(get_gradient_edge(y), direction, [get_gradient_edge(x)])
    assert not calls
    torch.testing.assert_close(found, torch.autograd.grad(y, x, direction)[0], atol=1e-2, rtol=1e-2)


def test_it_visits_the_nodes_of_a_scan_in_autograds_order():
    """Else each time step's gradient waits, and the heap grows with the square of their number."""
    x, state, states = torch.randn(2, 9, 4, requires_grad=True) + 0, 0, []
    gates, inputs = x.sigmoid(), x.tanh()
    for step in range(9):
        states.append(state := gates[:, step] * state + inputs[:, step])
    y, autograds = torch.stack(states), []
    graph = _between(y.grad_fn, {x.grad_fn})
    for node in graph:
        node.register_prehook(lambda _, node=node: autograds.append(node))
    y.sum().backward()
    assert list(_in_autograds_order(graph)) == autograds and len(graph) > 36


class Counting(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Counting.calls += 1
        return gradient + torch.randn(())


def hooked(body, h):
    h.register_hook(lambda gradient: gradient + torch.randn(()))
    return body(h)


@pytest.mark.parametrize(
    ("call", "is_probed"),
    [
        (hooked, True),
        (lambda body, h: body(Counting.apply(h * 1)), False),
        (lambda body, h: checkpoint(body, h, use_reentrant=False), False),
        (lambda body, h: checkpoint(body, h, use_reentrant=True), False),
    ],
)
def test_a_leak_is_found_or_listed_as_not_measured_and_the_run_is_unchanged(call, is_probed):
    def run(is_watched):
        torch.manual_seed(0)
        body = nn.Sequential(BODIES["attention"](), nn.BatchNorm1d(12))
        parts = {"embed": nn.Embedding(20, 8), "body": body, "head": nn.Linear(8, 20)}
        model = Forward(lambda m, ids: m.head(call(m.body, m.embed(ids))), **parts)
        optimizer, ids = torch.optim.SGD(model.parameters(), 0.01), torch.randint(20, (6, 13))
        monitor = lg.watch(model, optimizer, strict=True)
        with monitor if is_watched else torch.enable_grad():
            loss = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])
            if is_watched:
                monitor.observe(loss)
            loss.backward()
            optimizer.step()
        return fingerprint(model), monitor

    (watched, monitor), (alone, _) = run(True), run(False)
    assert watched == alone
    assert ("target_leak" in [finding.rule for finding in monitor.findings]) == is_probed
    assert (NOT_PROBED in monitor.snapshot.not_measured) != is_probed
    assert ("target_leak" in monitor.diagnosis.not_checked) != is_probed


@pytest.mark.parametrize("is_masked", [True, False])
def test_an_encoder_may_see_all_of_an_input_with_the_decoders_shape(is_masked):
    def loss_fn(m, batch):
        source, target = batch
        mask = nn.Transformer.generate_square_subsequent_mask(12) if is_masked else None
        h = m.body(m.embed(source), m.embed(target[:, :-1]), tgt_mask=mask)
        return F.cross_entropy(m.head(h).mT, target[:, 1:])

    body = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    model = nn.ModuleDict({"embed": nn.Embedding(20, 8), "body": body, "head": nn.Linear(8, 20)})
    findings = lg.diagnose(
        model, (torch.randint(20, (6, 12)), torch.randint(20, (6, 13))), loss_fn
    ).findings
    assert [finding.rule for finding in findings] == ["target_leak"] * (not is_masked)
