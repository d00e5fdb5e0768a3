"""The search for a learning rate."""

import copy
import json
import math
import os
import signal
import sys

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import lightning_glorot as lg
from lightning_glorot.cli.finding_lr import _SearchTrainer
from lightning_glorot.cli.main import main
from lightning_glorot.tuning.search import rounded
from tests import designs
from tests.helpers import DEVICES, Task, fingerprint, make_trainer, nothing_is_hooked


def loader(scale=1.0, **options):
    x = torch.randn(2048, 8, generator=torch.Generator().manual_seed(0))
    data, order = TensorDataset(scale * x, x[:, :3].argmax(1)), torch.Generator().manual_seed(0)
    return DataLoader(data, 32, shuffle=True, generator=order, **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
    )


def find(model, data=None, **options):
    return lg.find_learning_rate(
        model, data or loader(), **{"max_steps": 1000, "budget": 100, **options}
    )


@pytest.mark.parametrize("scale", [0.1, 1, 9])
def test_on_a_quadratic_the_rate_is_stable_and_follows_the_curvature(scale):
    x = scale * torch.randn(300, 64, 8)
    batches = list(zip(x, x.sum(2, keepdim=True) / scale + torch.randn(300, 64, 1), strict=True))
    found, limit = (
        find(nn.Linear(8, 1, bias=False), batches, optimizer=SGD, budget=200),
        1 / scale**2,
    )
    assert limit / 100 < found.lr < limit / 5 and found.low < found.lr <= found.high < limit
    assert found.doubt is None and found.updates <= 200


def test_the_rate_ends_as_well_as_the_best_of_a_grid():
    def whole_run(lr):
        model, data = network(), loader()
        optimizer = Adam(model.parameters(), lr)
        scheduler = cosine(optimizer)
        for x, y in [*data] * 5:
            F.cross_entropy(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        x = torch.randn(4096, 8)
        return F.cross_entropy(model.eval()(x), x[:, :3].argmax(1)).item()

    def cosine(optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 320)

    found = find(network(), optimizer=Adam, scheduler=cosine, max_steps=320, budget=200)
    assert whole_run(found.lr) < 1.25 * min(map(whole_run, (0.003, 0.01, 0.03, 0.1, 0.3)))


def test_a_longer_run_gets_a_lower_rate():
    short, long = (find(network(), optimizer=Adam, max_steps=n) for n in (100, 10**7))
    assert long.lr < short.lr / 3


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_gives_the_trials_of_a_plain_module_whatever_rate_it_starts_with(package):
    class Module(pytest.importorskip(package).LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.net, self.lr = network()[::2], lr

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), self.lr)
            scheduler = lr_scheduler.OneCycleLR(
                optimizer, self.lr, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    batches = [*loader()]
    plain = find(
        network()[::2],
        batches,
        optimizer=SGD,
        scheduler=lambda o: lr_scheduler.OneCycleLR(o, 1, 1000),
    )
    for lr in (1e-6, 30):
        found = find(Module(lr), DataLoader(batches, batch_size=None))
        assert found.lr == plain.lr
        assert [t.loss for t in found.trials] == pytest.approx(
            [t.loss for t in plain.trials], rel=0.01
        )


@pytest.mark.parametrize("device", DEVICES)
def test_the_trainers_settings_the_groups_and_an_epoch_schedule_are_used(device):
    seen, dtypes = [], set()

    class Spy(SGD):
        def step(self, closure):
            loss = super().step(closure)
            norm = nn.utils.get_total_norm([p.grad for g in self.param_groups for p in g["params"]])
            seen.append((*(group["lr"] for group in self.param_groups), norm.item(), task.steps))
            return loss

    def optimizers(parameters):
        first, *rest = parameters
        optimizer = Spy([{"params": [first], "lr": 0.1}, {"params": rest}], 0.5)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.25)]

    task = Task(network(), optimizers)
    task.net.register_forward_hook(lambda module, x, z: dtypes.add(z.dtype))
    settings = {"precision": "bf16-mixed", "gradient_clip_val": 0.01, "accumulate_grad_batches": 2}
    found = find(task, trainer=make_trainer(accelerator=device, **settings), max_steps=128)
    first, rest, norms, batches = zip(*seen[-(steps := found.trials[0].steps) :], strict=True)
    assert [a / b for a, b in zip(first, rest, strict=True)] == pytest.approx([0.2] * steps)
    assert rest[-1] == pytest.approx(rest[0] / 4) and rest[steps // 2 - 2] == rest[0]
    assert max(norms) < 0.0101 and dtypes == {torch.bfloat16} and batches[-1] == 2 * steps
    assert len(seen) <= found.updates <= 100 and task.device.type == "cpu"


class Fails(Task):
    fail = None

    def training_step(self, batch, batch_idx):
        if self.fail and self.steps == 20:
            self.fail()
        return super().training_step(batch, batch_idx)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("in_lightning", [False, True])
@pytest.mark.parametrize(
    ("fail", "error"),
    [(None, None), (interrupt, KeyboardInterrupt), (lambda: next(iter(())), StopIteration)],
)
def test_everything_is_left_as_it_was(in_lightning, fail, error):
    def train(search):
        task, data = Fails(network()), loader()
        task.loss(next(iter(data))).backward()
        task.net[3].eval()
        if search:
            task.fail = fail
            options = (
                {"trainer": make_trainer(precision="64-true")}
                if in_lightning
                else {"optimizer": Adam}
            )
            if error:
                with pytest.raises(error):
                    find(task, data, **options)
            else:
                assert find(task, data, **options).lr
            task.fail = None
            assert task._trainer is None and task.dtype == torch.float32 and nothing_is_hooked()
        before = fingerprint(task)
        make_trainer().fit(task.train(), data)
        return before, fingerprint(task)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        results = []
        for search in (False, True):
            seed_everything(0, verbose=False)
            results.append(train(search))
        assert results[0] == results[1]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("init", ["normalized", "auto"])
def test_our_own_data_and_model_train_the_same_afterwards(init):
    def train(search):
        seed_everything(0, verbose=False)
        model, data = lg.MLP(1024, 9, [16], init=init, fused_sgd=True), lg.ShapesetDataModule()
        assert not search or find(model, data, budget=40).doubt
        make_trainer(limit_val_batches=0).fit(model, data)
        return fingerprint(model)

    assert train(True) == train(False)


def test_a_fault_that_no_rate_can_fix_is_reported_in_place_of_a_number():
    net, batch = designs.dense(8, nn.Sigmoid)
    found = find(net, [batch], optimizer=SGD)
    assert (found.lr, found.trials, found.findings[0].rule) == (None, (), "vanishing_gradients")
    assert "No learning rate can help" in str(found) and "<img" not in found._repr_html_()


def test_it_says_when_it_cannot_tell():
    noise = [(torch.randn(8, 8), torch.randint(3, (8,))) for _ in range(99)]
    assert "only a guess, since no trial lowered" in str(find(network(), noise, optimizer=Adam))
    found = find(network(), optimizer=Adam, budget=40)
    assert "updates each" in found.doubt and "<img" in found._repr_html_()


def test_what_it_cannot_do_is_refused():
    manual, two = Task(network()), Task(network(), lambda p: [SGD([x], 0.1) for x in p][:2])
    manual.automatic_optimization = False
    for words, model, data, options in [
        ("optimizer= as a function", network(), None, {}),
        (
            "optimizer= as a function",
            (net := network()),
            None,
            {"optimizer": Adam(net.parameters())},
        ),
        ("cannot be read again", network(), iter(loader()), {"optimizer": Adam}),
        ("no training batch", network(), DataLoader([]), {"optimizer": Adam}),
        ("budget", network(), None, {"optimizer": Adam, "budget": 5}),
        ("steps the optimizers", manual, None, {}),
        ("multiple optimizers", two, None, {}),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=words):
            lg.find_learning_rate(
                model, loader() if data is None else data, max_steps=99, **options
            )


def test_rounding():
    assert [rounded(x) for x in (0.0014, 0.0015, 3.1, 3.2, 7.1e-5)] == [0.001, 0.002, 2, 5, 1e-4]


def test_the_command_takes_the_arguments_of_fit(monkeypatch, capsys):
    arguments = (
        "--model.hidden_sizes=[32] --optimizer=Adam --trainer.max_steps=500 --budget=60 --json"
    )
    monkeypatch.setattr(sys, "argv", ["glorot", "find-lr", *arguments.split()])
    main()
    found = json.loads(capsys.readouterr().out)
    assert found["low"] <= found["lr"] <= found["high"] < 1 and found["updates"] <= 60


def test_the_command_counts_the_steps_of_several_loaders():
    class TwoSources(Task):
        def train_dataloader(self):
            return {"a": loader(), "b": DataLoader(range(9))}

    assert _SearchTrainer(max_epochs=3, logger=False)._planned_steps(TwoSources(None), None) == 192


def test_the_preconditioned_sharpness_matches_a_dense_hessian():
    x, y = torch.randn(32, 4, dtype=torch.float64), torch.randint(3, (32,))
    task, monitor = (
        Task(nn.Linear(4, 3, bias=False).double(), lambda p: Adam(p, 0.01)),
        lg.SharpnessMonitor(3),
    )
    task.loss = lambda batch: F.cross_entropy(task.net(batch[0]), batch[1])
    saved = {}

    def save(trainer, *args):
        saved.update(
            copy.deepcopy(trainer.optimizers[0].state[task.net.weight]),
            w=task.net.weight.detach().clone(),
        )

    trainer = make_trainer(monitor, LambdaCallback(on_train_batch_start=save), max_steps=4)
    trainer.fit(task, DataLoader([(x, y)] * 4, batch_size=None))
    hessian = torch.func.hessian(lambda w: F.cross_entropy(x @ w.T, y))(saved["w"]).reshape(12, 12)
    steps = ((saved["exp_avg_sq"] / (1 - 0.999**3)).sqrt() + 1e-8).flatten() * (1 - 0.9**3)
    expected = torch.linalg.eigvals(hessian / steps[:, None]).real.max().item()
    assert monitor.snapshot.preconditioned_sharpness == pytest.approx(expected, rel=1e-3)
    assert math.isclose(monitor.snapshot.preconditioned_stability_limit, 38 / 0.01)
