"""What the loss is computed from, and whether it responds to the updates."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_glorot import diagnose, watch
from tests.diagnosis.test_contracts import examples, update
from tests.observe.plain import network, warned
from tests.zoo import Forward


def findings_of(model, loss, steps=300, optimizer=None, after_step=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    with watch(model, optimizer, strict=True) as monitor:
        for step in range(steps):
            update(optimizer, loss())
            after_step(step)
    return {finding.rule: finding for finding in monitor.findings}


def severities(findings):
    return {rule: finding.severity for rule, finding in findings.items()}


class TwoInputs(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.net, self.combine = network(), combine

    def forward(self, x, other):
        return self.net(self.combine(x, other))


def written_into_a_view(x, other):
    (result := x.clone())[:, :4].add_(other[:, :4])
    return result


def assigned(x, other):
    (result := x.clone())[:, :4] = other[:, :4]
    return result


@pytest.mark.parametrize(
    ("combine", "is_read"),
    [
        (lambda x, other: x, False),
        (lambda x, other: (x + other, x)[1], False),
        (lambda x, other: x.view(other.shape), False),
        (lambda x, other: x + other, True),
        (lambda x, other: x * other.max().item(), True),
        (lambda x, other: x if other.sum() > 1e9 else -x, True),
        (lambda x, other: x + torch.from_numpy(other.numpy()), True),
        (lambda x, other: checkpoint(torch.add, x, other, use_reentrant=False), True),
        (written_into_a_view, True),
        (assigned, True),
    ],
)
def test_an_input_counts_as_read_however_it_reaches_the_loss(combine, is_read):
    batch = torch.randn(64, 8), *examples(64)
    found = diagnose(TwoInputs(combine), batch).findings
    assert [(f.rule, f.severity) for f in found] == [("unused_input", "info")] * (not is_read)


@pytest.mark.parametrize(("matters", "severity"), [(True, "warning"), (False, "info")])
def test_an_unread_input_is_a_fault_if_the_run_learns_nothing(matters, severity):
    model = TwoInputs(lambda x, other: x)

    def loss():
        (x, y), noise = examples(64), torch.randn(64, 8)
        return F.cross_entropy(model(noise, x) if matters else model(x, noise), y)

    found = findings_of(model, loss)
    assert severities(found) == {"unused_input": severity}
    assert "argument 2" in found["unused_input"].message


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("is_class", [False, True])
def test_the_target_is_no_column_of_the_table(leaks, is_class):
    model = nn.Sequential(nn.Linear(9, 16), nn.ReLU(), nn.Linear(16, 3 if is_class else 1))

    def loss():
        x, y = examples(64)
        y = y if is_class else x[:, :2].sum(1)
        output = model(torch.cat([x, y[:, None] if leaks else torch.randn(64, 1)], 1))
        return F.cross_entropy(output, y) if is_class else F.mse_loss(output[:, 0], y)

    assert severities(findings_of(model, loss, 40)) == ({"bad_targets": "warning"} if leaks else {})


@pytest.mark.parametrize(
    ("width", "target", "expected"),
    [
        (32, "clean", {}),
        (32, "noisy", {"bad_targets": "warning"}),
        (32, "autoencoder", {"bad_targets": "info"}),
        (6, "noisy", {}),
    ],
)
def test_a_denoiser_does_not_aim_at_its_input(width, target, expected):
    def loss(self, clean):
        noisy = clean if target == "autoencoder" else clean + 0.3 * torch.randn_like(clean)
        return F.mse_loss(self.net(noisy), clean if target == "clean" else noisy)

    model = Forward(loss, net=nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8)))
    plane = torch.randn(2, 8)
    found = findings_of(model, lambda: model(torch.randn(64, 2) @ plane), 80)
    assert severities(found) == expected


@pytest.mark.parametrize(
    ("length", "ignored", "is_fault"), [(40, -100, True), (40, 0, False), (8, -100, False)]
)
def test_the_labels_are_not_mostly_padding(length, ignored, is_fault):
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))

    def loss():
        ids = F.pad((torch.randint(19, (16, 1)) + torch.arange(6)) % 19 + 1, (0, length - 6))
        logits = model(ids[:, :-1]).flatten(0, 1)
        return F.cross_entropy(logits, ids[:, 1:].flatten(), ignore_index=ignored)

    assert list(findings_of(model, loss, 20)) == ["bad_targets"] * is_fault


@pytest.mark.parametrize(
    ("combine", "is_fault"),
    [
        (lambda main, term: main + 0.5 * term(True), True),
        (lambda main, term: sum([term(True), main]), True),
        (lambda main, term: main + term(False), False),
        (lambda main, term: main * term(True), False),
        (lambda main, term: (main + term(True), main)[1], False),
    ],
)
def test_each_term_of_the_loss_passes_a_gradient(combine, is_fault):
    def loss(model, batch):
        logits, hints = model(batch[0]), batch[0][:, :3]
        term = lambda is_cut: F.mse_loss(logits.detach() if is_cut else logits, hints)  # noqa: E731
        return combine(F.cross_entropy(logits, batch[1]), term)

    found = diagnose(network(), examples(64), loss).findings
    assert [finding.rule for finding in found] == ["no_gradient"] * is_fault


def test_an_output_that_is_flat_everywhere_is_named():
    model = nn.Sequential(nn.Linear(8, 1), Forward(lambda _, x: (x - 20).relu()))

    def loss():
        x = torch.randn(64, 8)
        return F.mse_loss(model(x)[:, 0], x[:, 0].abs())

    assert list(findings_of(model, loss, 80)) == ["no_gradient"]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("is_binary", [False, True])
def test_the_sign_of_a_cross_entropy_that_is_written_out(sign, is_binary):
    model = network()

    def loss():
        x, y = examples(64)
        if not is_binary:
            return -sign * model(x).log_softmax(1).gather(1, y[:, None]).mean()
        p, y = model(x).sigmoid().clamp(1e-30, 1 - 1e-7), F.one_hot(y, 3)
        return -sign * (y * p.log() + (1 - y) * (1 - p).log()).mean()

    assert list(findings_of(model, loss, 20))[:1] == ["loss_mismatch"] * (sign < 0)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, {}), ("reloaded", {"no_progress": "warning"}), ("noise", {"no_progress": "info"})],
)
def test_any_loss_responds_as_its_gradient_predicts(fault, expected):
    model = network()
    start = {name: weights.clone() for name, weights in model.state_dict().items()}

    def loss():
        x = torch.randn(256, 8)
        targets = torch.randn(256, 3) if fault == "noise" else x[:, :3]
        return 1.5 - F.cosine_similarity(model(x), targets).mean()

    def reload(step):
        if fault == "reloaded":
            model.load_state_dict(start)

    assert severities(findings_of(model, loss, after_step=reload)) == expected


@pytest.mark.parametrize(
    ("is_training", "scored", "adapts_norms", "expected"),
    [
        (True, 2, False, {"train_eval_mismatch": "warning"}),
        (True, 2, True, {"train_eval_mismatch": "info", "not_optimized": "info"}),
        (True, 1, False, {"train_eval_mismatch": "info"}),
        (True, 0, False, {"train_eval_mismatch": "info"}),
        (False, 2, False, {}),
    ],
)
def test_a_batch_norm_is_in_eval_mode_in_validation(is_training, scored, adapts_norms, expected):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    model[::3].requires_grad_(not adapts_norms)

    def loss():
        x, y = examples(64)
        return F.cross_entropy(model(x), y)

    def validate(step):
        with torch.no_grad():
            if step % 20 == 19:
                model.train(is_training)
                [loss() for _ in range(scored)] or model(examples(64)[0])
                model.train()

    assert severities(findings_of(model, loss, 50, after_step=validate)) == expected


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_adam_makes_up_for_the_default_weights_of_five_layers(optimizer):
    hidden = [part for n in (8, *[64] * 4) for part in (nn.Linear(n, 64), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(64, 3))
    with watch(model, optimizer := optimizer(model.parameters(), 1e-3), strict=True) as monitor:
        for _ in range(300):
            x, y = examples(64)
            update(optimizer, loss := F.cross_entropy(model(x), y))
    assert (loss < 0.5) == isinstance(optimizer, torch.optim.Adam)
    assert bool(warned(monitor)) == (loss > 0.5)


def variance_alone():
    def loss():
        x = torch.randn(256, 8)
        mean, log_variance, _ = model(x).unbind(1)
        y = torch.randn(256) * (x[:, 0] / 2).exp()
        return ((mean - y).square() / log_variance.exp() + log_variance).mean()

    return (model := network()), loss


def conditional_vae():
    def loss(self, x):
        code = self.encoder(x) + 0.1 * torch.randn(len(x), 3)
        return F.mse_loss(self.decoder(code), x[:, :1])

    model = Forward(loss, encoder=network(), decoder=nn.Linear(3, 1))
    return model, lambda: model(torch.randn(64, 8))


def attack():
    def loss():
        x, y = examples(64)
        return -F.cross_entropy(model(x), y)

    return (model := nn.Sequential(network(), nn.Linear(3, 3).requires_grad_(False))), loss


def reading(forward, targets):
    model = Forward(forward, words=nn.Embedding(12, 32), head=nn.Linear(32, 12))

    def loss():
        ids = torch.randint(12, (32, 16))
        return F.cross_entropy(model(ids).flatten(0, -2), targets(ids).flatten())

    return model, loss


def fixed_word_vectors():
    return reading(lambda self, ids: self.head(self.words(ids).detach()), lambda ids: ids // 2)


def first_word():
    return reading(lambda self, ids: self.head(self.words(ids)[:, 0]), lambda ids: ids[:, 0] // 2)


def spelling():
    def corrected(ids):
        return ids.masked_fill((ids == 1) & (ids.roll(1, 1) < 3), 0)

    return reading(lambda self, ids: self.head(self.words(ids)), corrected)


def both_halves_of_a_stop_gradient():
    def loss():
        z = model(x := torch.randn(64, 8))
        return F.mse_loss(z, x[:, :3].round()) + F.mse_loss(z.detach(), x[:, :3].round())

    return (model := network()), loss


@pytest.mark.parametrize(
    "program",
    [
        *(variance_alone, conditional_vae, attack, fixed_word_vectors, first_word, spelling),
        both_halves_of_a_stop_gradient,
    ],
)
def test_a_choice_that_looks_like_a_fault(program):
    assert set(severities(findings_of(*program())).values()) <= {"info"}


@pytest.mark.parametrize(("every_n_steps", "latest"), [(1, 111), (50, 100)])
def test_a_graph_that_changes_is_examined_again(every_n_steps, latest):
    """The faulty term is too small to show in the record of the steps."""
    optimizer = torch.optim.Adam((model := network()).parameters())
    with watch(model, optimizer, every_n_steps=every_n_steps, strict=True) as monitor:
        for step in range(latest + 1):
            x, y = examples(64)
            logits = model(x)
            term = F.mse_loss(logits.detach() if step >= 60 else logits, x[:, :3])
            update(optimizer, F.cross_entropy(logits, y) + 1e-3 * term)
    assert warned(monitor) == ["no_gradient"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_among_the_inputs_is_passed_over():
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    model, (x, y) = TwoInputs(lambda x, other: x), examples(64)
    assert not diagnose(model, (x, y), lambda m, b: F.cross_entropy(m(b[0], ragged), b[1])).findings
