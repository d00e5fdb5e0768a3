"""What every correct run obeys, and findings that must not depend on spelling."""

import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.metrics import cohen_kappa_score
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from lightning_glorot import GlorotMonitor, diagnose, watch
from lightning_glorot.measure.score import Score, score_of_logits, score_of_values
from tests.helpers import make_trainer
from tests.observe.plain import loss_of, network, sgd, train, warned
from tests.zoo import Forward

CONTRACTS = {
    "one batch": "repeated_data",
    "each batch twice": "repeated_data",
    "sorted": "data_order",
    "random labels": "overfitting",
    "other numbers": "train_eval_mismatch",
    "left padding": "unused_input",
}


def examples(count):
    x = torch.randn(count, 8)
    return x, x[:, :3].argmax(1)


def classify(fault, scoring):
    (x, y), (x_held, y_held) = examples(128 if fault == "random labels" else 1024), examples(128)
    y, y_held = (torch.randint(3, z.shape) if fault == "random labels" else z for z in (y, y_held))
    y_held = (y_held + (fault == "other numbers")) % 3
    order = y.argsort() if fault == "sorted" else torch.arange(len(x))
    batches = order.split(32)[::-1] * 100
    if fault == "sorted":  # The first batches already differ.
        batches = (batches[-1], *batches)
    repeats = {"one batch": 1000, "each batch twice": 2}.get(fault, 1)
    optimizer = torch.optim.Adam((model := network(128)).parameters(), 1e-2)
    with watch(model, optimizer, strict=True) as monitor:
        for step in range(320):
            rows = batches[step // repeats]
            update(optimizer, F.cross_entropy(model(x[rows]), y[rows]))
            if step % 80 == 79:
                with torch.no_grad():
                    scoring(model.eval()(x_held), y_held)
                model.train()
    return warned(monitor)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("fault", [None, *list(CONTRACTS)[:-1]])
def test_the_batches_and_the_validation(fault):
    assert classify(fault, F.cross_entropy) == ([CONTRACTS[fault]] if fault else [])


@pytest.mark.parametrize("fault", [None, "other numbers"])
def test_a_validation_that_only_counts_mistakes(fault):
    found = classify(fault, lambda logits, y: (logits.max(1)[1].view(-1) != y).sum().item())
    assert found == ([CONTRACTS[fault]] if fault else [])


@pytest.mark.parametrize("decay", [0.9, 0.99999])
def test_an_average_of_the_weights_follows_them(decay):
    average = AveragedModel(model := network(), multi_avg_fn=get_ema_multi_avg_fn(decay)).eval()
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        for step in range(320):
            average.update_parameters(model)
            train(model, optimizer)
            if step % 40 == 39:
                x, y = examples(512)
                with torch.no_grad():
                    F.cross_entropy(average(x), y)
    assert warned(monitor) == ["train_eval_mismatch"] * (decay > 0.9)


@pytest.mark.parametrize("power", [1, 2])
def test_a_short_run_is_judged_when_it_ends(power):
    x = torch.linspace(-2, 2, 256)[:, None]
    with watch(model := nn.Linear(1, 1), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(150):
            update(optimizer, F.mse_loss(model(x), x**power))
    assert warned(monitor) == ["no_progress"] * (power == 2)


def test_scores_are_cohens_kappa_and_the_correlation():
    logits, labels = torch.randn(400, 5), torch.randint(5, (400,))
    logits[range(400), labels] += 1.5
    score = Score(*score_of_logits(logits, labels).tolist())
    assert score.agreement == pytest.approx(cohen_kappa_score(logits.argmax(1), labels), abs=0.005)
    correlation = torch.corrcoef(torch.stack([logits[:, 0], logits.sum(1)]))[0, 1].item()
    assert score_of_values(logits[:, 0], logits.sum(1))[0].item() == pytest.approx(correlation)


@pytest.mark.parametrize(("losses", "found"), [([9, 5, 4, 4], []), ([1, 1, 3, 4], ["overfitting"])])
def test_a_logged_validation_loss_that_passes_the_untrained_one(losses, found):
    with watch(model := network(), optimizer := sgd(model), strict=True) as monitor:
        for loss in losses:
            train(model, optimizer, 60)
            monitor.log({"val_loss": loss})
    assert warned(monitor) == found


class Reader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.words, self.rnn = nn.Embedding(20, 16), nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, outputs)

    def forward(self, ids):
        return self.head(self.rnn(self.words(ids))[0])


def texts():
    """They end in the token 1, which also pads them."""
    lengths = torch.randint(4, 14, (16, 1))
    return torch.randint(2, 20, (16, 16)).masked_fill(torch.arange(16) >= lengths, 1), lengths


@pytest.mark.parametrize("side", ["left padding", "right padding"])
def test_the_last_token_is_the_one_that_is_pooled(side):
    with watch(model := Reader(2), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(5):
            ids, lengths = texts()
            logits = model(ids.flip(1) if side == "left padding" else ids)
            update(optimizer, F.cross_entropy(logits[range(16), lengths[:, 0] - 1], ids[:, 0] % 2))
    assert warned(monitor) == ([CONTRACTS[side]] if side in CONTRACTS else [])


class Writer(Reader):
    def generate(self, ids):
        return torch.cat([ids, self(ids)[:, -1:].argmax(2)], 1)


@pytest.mark.parametrize(
    ("kind", "keeps_end", "severities"),
    [(Writer, False, ["warning"]), (Writer, True, []), (Reader, False, ["info"])],
)
def test_an_end_token_is_a_label_of_a_model_that_must_stop(kind, keeps_end, severities):
    with watch(model := kind(20), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(5):
            ids, lengths = texts()
            labels = ids.masked_fill(torch.arange(16) >= lengths + keeps_end, -100)
            update(optimizer, F.cross_entropy(model(ids)[:, :-1].mT, labels[:, 1:]))
    found = [(finding.rule, finding.severity) for finding in monitor.findings]
    assert found == [("bad_targets", severity) for severity in severities]


@pytest.mark.parametrize(
    ("shift", "found"), [(0, []), (1, ["bad_targets"]), (None, ["bad_targets"])]
)
def test_labels_for_a_model_with_a_loss_of_its_own(shift, found):
    class WithLoss(Reader):
        def forward(self, ids, labels):
            scores, labels = super().forward(ids)[:, :-1], labels[:, 1:]
            chosen = scores.gather(2, labels.clamp(min=0)[..., None])[..., 0]
            return ((scores.amax(2) - chosen) * (labels >= 0)).mean()

    with watch(model := WithLoss(20), optimizer := sgd(model), strict=True) as monitor:
        for ids in torch.randint(20, (3, 16, 16)):
            labels = torch.full_like(ids, -100) if shift is None else ids.roll(-shift, 1)
            update(optimizer, model(ids, labels))
    assert warned(monitor) == found


SPELLINGS = {
    "torch's": F.cross_entropy,
    "logsumexp": lambda z, y: (z.logsumexp(1) - z[range(len(y)), y]).mean(),
    "one-hot": lambda z, y: -(z.softmax(1).log() * F.one_hot(y, 3)).sum() / len(y),
    "gather": lambda z, y: -z.log_softmax(-1).gather(1, y[:, None]).mean(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("last", "is_shuffled", "found"),
    [
        (nn.Identity(), False, []),
        (nn.Sigmoid(), False, ["loss_mismatch"]),
        (nn.Softmax(1), False, ["output_scale"]),
        (nn.Identity(), True, ["no_progress"]),
    ],
)
def test_a_cross_entropy_gets_the_same_finding_however_it_is_written(
    spelling, last, is_shuffled, found
):
    with watch(model := network().append(last), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(270 if is_shuffled else 3):
            x, y = examples(64)
            update(optimizer, SPELLINGS[spelling](model(x), y.flip(0) if is_shuffled else y))
    assert warned(monitor) == found


@pytest.mark.parametrize("is_normalized", [False, True])
def test_ctc_takes_log_probabilities(is_normalized):
    def loss(model, batch):
        scores = model(batch[0]).log_softmax(2) if is_normalized else model(batch[0])
        return F.ctc_loss(scores, batch[1], [12] * 32, [3] * 32)

    found = diagnose(network(), (torch.randn(12, 32, 8), torch.randint(1, 3, (32, 3))), loss)
    assert [f.rule for f in found.findings] == ([] if is_normalized else ["loss_mismatch"])


@pytest.mark.parametrize("clears", ["before each batch", "after an attack", "once"])
def test_each_batch_of_an_update_reaches_it(clears):
    with watch(model := network(), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(5):
            for _ in range(3 * (clears == "after an attack")):
                optimizer.zero_grad()
                loss_of(model).backward()
            for index in range(4):
                if clears == "before each batch" or not index:
                    optimizer.zero_grad()
                (loss_of(model) / 4).backward()
            optimizer.step()
    assert warned(monitor) == ["stale_gradients"] * (clears == "before each batch")


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_passes_the_gradient_on(is_reentrant):
    def forward(model, x):
        return model.head(checkpoint(model.body, x, use_reentrant=is_reentrant))

    model = Forward(forward, body=nn.Linear(8, 8), head=network())
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        train(model, optimizer)
    assert warned(monitor) == ["no_gradient"] * is_reentrant


@pytest.mark.parametrize("unscales", [False, True])
def test_gradients_are_clipped_at_their_true_size(unscales):
    optimizer, scaler = sgd(model := network()), torch.amp.GradScaler("cpu")
    with watch(model, optimizer, scaler=scaler, strict=True) as monitor:
        scaler.scale(loss_of(model)).backward()
        if unscales:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert warned(monitor) == ([] if unscales else ["precision"])


@pytest.mark.parametrize("warm_up", [50, 2000])
def test_a_warm_up_ends_within_the_run(warm_up):
    class Module(LightningModule):
        def training_step(self, batch):
            return loss_of(self.net)

        def configure_optimizers(self):
            schedule = torch.optim.lr_scheduler.LambdaLR(sgd(self), lambda n: min(1, n / warm_up))
            return [schedule.optimizer], [{"scheduler": schedule, "interval": "step"}]

    (module := Module()).net = network()
    make_trainer(monitor := GlorotMonitor(strict=True), max_steps=100).fit(module, range(100))
    assert warned(monitor) == ["learning_rate"] * (warm_up == 2000)


@pytest.mark.parametrize("masked_steps", [2, 20])
def test_a_loss_whose_mask_hides_everything(masked_steps):
    with watch(model := network(), optimizer := sgd(model), strict=True) as monitor:
        for step in range(20):
            errors = (model(x := torch.randn(32, 8)) - x[:, :3]).cosh().log()
            (errors * torch.full((32, 1), step >= masked_steps)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert warned(monitor) == ["no_gradient"] * (masked_steps == 20)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_the_arguments_of_a_regression_loss_does_not_matter(order):
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        pair = model(0.2 * torch.randn(64, 4)).flatten(), 10 + 4 * torch.randn(64)
        F.mse_loss(*pair[::order]).backward()
        optimizer.step()
    assert not warned(monitor)


def test_a_usual_decay_is_not_blamed_for_a_huge_learning_rate():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))
    with watch(model, optimizer := torch.optim.AdamW(model.parameters(), 20)) as monitor:
        train(model, optimizer, 40)
    assert warned(monitor) == ["learning_rate"]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_muons_decay_is_not_multiplied_by_its_momentum():
    model = nn.Sequential(nn.Linear(8, 64, False), nn.ReLU(), nn.Linear(64, 3, False))
    optimizer = torch.optim.Muon(model.parameters(), 0.001, weight_decay=1.0)
    with watch(model, optimizer, strict=True) as monitor:
        train(model, optimizer)
    assert "weight_decay" not in warned(monitor)


@pytest.mark.parametrize("moves", [False, True])
def test_an_update_follows_a_backward_pass_or_moves_the_weights_without_one(moves):
    with watch(model := network(), optimizer := sgd(model), strict=True) as monitor:
        for _ in range(40):
            loss_of(model)
            with torch.no_grad():
                for weights in model.parameters():
                    weights += moves * 1e-3 * torch.randn_like(weights)
            optimizer.step()
    assert warned(monitor) == ["no_gradient"] * (not moves)


def test_a_loop_that_forgets_to_step_is_told_so():
    model = network()
    optimizer = sgd(model)
    with pytest.warns(RuntimeWarning, match=r"calls optimizer\.step"), watch():
        for _ in range(5):
            optimizer.zero_grad()
            loss_of(model).backward()


@pytest.mark.parametrize(
    "penalty", [None, lambda w: w.square().sum(), torch.norm, lambda w: w.flatten().abs().mean()]
)
def test_weights_that_shrink_are_blamed_on_a_penalty_only_if_there_is_one(penalty):
    optimizer = torch.optim.Adam((model := nn.Linear(8, 8, bias=False)).parameters(), 3e-3)
    with watch(model, optimizer, strict=True) as monitor:
        for _ in range(40):
            loss = model(torch.randn(256, 8)).cosh().mean()
            update(optimizer, loss + penalty(model.weight) if penalty else loss)
    assert warned(monitor) == ["weight_decay"] * bool(penalty)
