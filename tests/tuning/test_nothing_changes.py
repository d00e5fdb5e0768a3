"""The search works on copies: the run after it is the run without it."""

import functools
import gc
import itertools
import multiprocessing
import queue
import random
import signal
import threading
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import lightning_glorot as lg
from lightning_glorot._utils.errors import InputError
from lightning_glorot.capture.private_copy import PrivateCopy
from tests.helpers import Task, Wrapped, all_tags, fingerprint, make_trainer, read_events

X = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)
BATCHES = list(zip(X.split(32), Y.split(32), strict=True))
NOISE = np.random.default_rng(0)
LARGE = 2**22 + 1  # So many floats are shared, and not copied.


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))


def seeded():
    return torch.Generator().manual_seed(1)


def find(model, data=BATCHES, **options):
    plain = {} if isinstance(model, Task) else {"optimizer": SGD}
    return lg.find_learning_rate(model, data, max_steps=200, budget=40, **plain | options)


def losses(found):
    return [found.first_loss, *(trial.loss for trial in found.trials)]


class Rows(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * float(self.noise()), Y[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows


class Reshuffled:
    """A hand-written loader, which shuffles a large array in place."""

    def __init__(self):
        self.order, self.rng = np.arange(LARGE // 2 + 1), np.random.default_rng(0)

    def __iter__(self):
        self.rng.shuffle(self.order[:256])
        return ((X[rows], Y[rows]) for rows in self.order[:256].reshape(8, 32).tolist())


class Lines(IterableDataset):
    """It has an open file, in a folder that it deletes when it is collected."""

    def __init__(self):
        self.folder = TemporaryDirectory()
        self.file = Path(self.folder.name, "rows").open("w+")  # noqa: SIM115
        self.file.write("".join(f"{n % 251}\n" for n in range(9999)))
        self.file.seek(0)

    def __iter__(self):
        return (DATA[int(line)] for line in self.file)

    def __del__(self):
        self.file.close()
        self.folder.cleanup()


def with_a_global_generator():
    class Noisy(Rows):
        def __getitem__(self, index):
            return X[index] + 0.1 * NOISE.normal(), Y[index]

    NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return DataLoader(Noisy(None), 32)


def with_a_collate_function():
    rng = random.Random(0)
    return DataLoader(
        DATA, 32, collate_fn=lambda rows: torch.utils.data.default_collate(rng.sample(rows, 16))
    )


def with_persistent_workers():
    loader = DataLoader(Rows(random.random), 32, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


class Wrapper:
    def __init__(self):
        self.loader = DataLoader(DATA, 32, shuffle=True, generator=seeded())

    def __iter__(self):
        yield from self.loader


LOADERS = {
    "numpy": lambda: DataLoader(Rows(np.random.default_rng(0).normal), 32),
    "torch": lambda: DataLoader(Rows(functools.partial(torch.rand, (), generator=seeded())), 32),
    "global": with_a_global_generator,
    "collate": with_a_collate_function,
    "workers": with_persistent_workers,
    "cycle": lambda: DataLoader(Stream(itertools.cycle(list(DATA)[:251])), 32),
    "stream_in_a_worker": lambda: DataLoader(Stream(row for row in DATA), 32, num_workers=1),
    "wrapper": Wrapper,
    "large_array": Reshuffled,
    "file": lambda: DataLoader(Lines(), 32),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_next_batch_is_the_same_after_a_search(kind):
    def next_batch(searches):
        model, loader = network(), LOADERS[kind]()
        workers = set(multiprocessing.active_children())
        assert not searches or find(model, loader).lr
        assert set(multiprocessing.active_children()) <= workers
        if kind == "file":
            gc.collect()
        return next(iter(loader))[0]

    assert torch.equal(next_batch(False), next_batch(True))


class Table(Dataset):
    """It changes each row that it reads."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 256

    def __getitem__(self, index):
        row = self.rows[index]
        row["x"] += 0.1
        row["reads"].append(index)
        return torch.as_tensor(row["x"][:8]) * len(row["reads"]), row["y"]


@pytest.mark.parametrize("width", [8, 4096])
@pytest.mark.parametrize("make", [torch.clone, Tensor.detach, lambda x: x.numpy().copy()])
def test_a_trial_copies_only_the_rows_that_it_reads_of_a_long_list(make, width, monkeypatch):
    def table(count):
        values = X.repeat(8, width // 8)[:count]
        return Table(
            [{"x": make(x), "y": int(Y[n % 256]), "reads": []} for n, x in enumerate(values)]
        )

    short, long, copied = table(256), table(2048), []
    expected, copy_items = losses(find(network(), DataLoader(short, 32))), PrivateCopy._copy_items

    def counted(self, value, *others):
        copied.append(isinstance(value, dict) and "reads" in value)
        return copy_items(self, value, *others)

    monkeypatch.setattr(PrivateCopy, "_copy_items", counted)
    assert losses(find(network(), DataLoader(long, 32))) == expected
    assert 2048 < sum(copied) < 3 * 2048
    for row, x in zip(long.rows, X.repeat(8, 1), strict=True):
        assert torch.equal(torch.as_tensor(row["x"][:8]), x) and not row["reads"]


class Augmented(Rows):
    def __getitem__(self, index):
        row = torch.from_numpy(self.noise[index])
        row[:4] += 0.01
        return X[index] + row, Y[index]


@pytest.mark.parametrize(("is_mapped", "workers"), [(False, 0), (True, 1)])
def test_an_array_that_torch_writes_to_is_copied(is_mapped, workers, tmp_path):
    shape = LARGE // 4, 8
    rows = np.memmap(tmp_path / "x", "f", "w+", shape=shape) if is_mapped else np.zeros(shape, "f")
    found, small = (
        find(network(), DataLoader(Augmented(x), 32, num_workers=workers))
        for x in (rows, np.zeros_like(X.numpy()))
    )
    assert not rows.any() and losses(found) == losses(small)


def test_writing_to_a_huge_memory_map_is_refused(tmp_path):
    rows = np.memmap(tmp_path / "x", "f", "w+", shape=(4 * LARGE, 8))
    with pytest.raises(InputError, match="memory-mapped array that is too large"):
        find(network(), DataLoader(Augmented(rows), 32))
    assert not rows[: len(X)].any()


def test_a_stream_that_cannot_be_rewound_is_refused_unread():
    rows = (row for row in DATA)
    with pytest.raises(InputError, match="generator that is already open"):
        find(network(), DataLoader(Stream(rows), 32))
    assert len(list(rows)) == len(DATA)


def test_a_stream_that_the_module_makes_for_each_fit_may_be_read():
    class Paired(Task):
        def on_train_start(self):
            self.others = itertools.cycle(DataLoader(DATA, 16))

        def loss(self, batch):
            return super().loss(batch) + super().loss(next(self.others))

    task = Paired(network())
    assert find(task).lr and not hasattr(task, "others")


def test_a_queue_of_batches_is_refused_unread():
    class Prefetching:
        def __iter__(self):
            return iter(ready.get, None)

    ready = queue.SimpleQueue()
    ready.put(BATCHES[0]), ready.put(None)
    with pytest.raises(InputError, match="SimpleQueue that is already open"):
        find(network(), Prefetching())
    assert ready.qsize() == 2


def test_a_datamodule_is_left_as_it_was():
    class Shuffled(LightningDataModule):
        def setup(self, stage):
            self.rows = torch.utils.data.random_split(DATA, [200, 56], self.generator)[0]

        def train_dataloader(self):
            return DataLoader(self.rows, 32, shuffle=True, generator=self.generator)

    data = Shuffled()
    data.generator = seeded()
    assert find(Task(network()), data).lr and find(network(), data).lr
    assert torch.equal(data.generator.get_state(), seeded().get_state())
    assert data.trainer is None and not hasattr(data, "rows")


class Quantized(nn.Linear):
    """As an 8-bit layer does, it moves its scale out of its weight in its first forward pass."""

    def __init__(self):
        super().__init__(8, 32)
        self.weight = nn.Parameter((self.weight * 100).round().to(torch.int8), False)
        self.weight.scale, self.scale = torch.tensor(0.01), None

    def forward(self, x):
        if self.scale is None:
            self.scale, self.weight.scale = self.weight.scale, None
        return F.linear(x, self.weight * self.scale, self.bias)


class Averaged(nn.Linear):
    """It has a large frozen tensor that it updates, and reads that through a view."""

    def __init__(self):
        super().__init__(8, 32)
        self.average = nn.Parameter(torch.zeros(LARGE), False)
        self.used = self.average[:32]

    def forward(self, x):
        self.average.data[:32].lerp_(self.bias.detach(), 0.5)
        return super().forward(x) + self.used.clone()


def old_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(8, 32))


def with_a_lock_and_a_hook():
    layer = nn.Linear(8, 32)
    layer.lock, layer.total = threading.Lock(), torch.zeros(())
    layer.register_forward_hook(lambda *_: layer.total.add_(0.01) and None)
    layer.register_forward_hook(lambda module, x, z: z + module.total.clone())
    return layer


def with_a_wrapped_buffer():
    layer = nn.Linear(8, 32)
    layer.total = Wrapped(torch.zeros(LARGE))
    layer.register_forward_hook(lambda m, x, z: z + m.total.add_(0.01).inner[0].clone())
    return layer


LAYERS = {
    "quantized": Quantized,
    "averaged": Averaged,
    "old_weight_norm": old_weight_norm,
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 32)),
    "lock_and_hook": with_a_lock_and_a_hook,
    "wrapped": with_a_wrapped_buffer,
    "compiled": lambda: torch.compile(nn.Linear(8, 32), backend="eager"),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32))),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_trial_is_a_real_run_and_the_model_stays_as_it_was(kind):
    def make():
        model = network()
        model[0] = LAYERS[kind]()
        return model

    model, untouched = make(), make()
    lr, steps, loss = find(model).trials[-2]
    assert fingerprint(model) == fingerprint(untouched) and torch.equal(model(X), untouched(X))

    model, batches = make(), itertools.cycle(BATCHES)
    optimizer = SGD([p for p in model.parameters() if p.requires_grad], lr)
    for x, y in itertools.islice(batches, steps):
        optimizer.zero_grad(), F.cross_entropy(model(x), y).backward(), optimizer.step()
    scores = [F.cross_entropy(model(x), y).item() for x, y in itertools.islice(batches, 8)]
    assert loss == pytest.approx(np.mean(scores), rel=1e-5)


def test_tied_weights_and_gradient_hooks_are_kept():
    def loss_fn(model, batch):
        seen.add((model[0].weight is model[2].weight, model[0].bias.any().item()))
        return F.cross_entropy(model(batch[0]), batch[1])

    seen, model = set(), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    nn.init.zeros_(model[0].bias).register_hook(torch.zeros_like)
    assert find(model, loss_fn=loss_fn).lr and seen == {(True, False)}


def test_weights_outside_the_model_are_trained_as_copies():
    model, head = network(), nn.Linear(3, 3)
    before = fingerprint(head)
    found = find(
        model,
        optimizer=lambda _, lr: Adam([*model.parameters(), *head.parameters()], lr),
        loss_fn=lambda _, batch: F.cross_entropy(head(model(batch[0])), batch[1]),
    )
    assert fingerprint(head) == before
    assert losses(found) == losses(find(nn.Sequential(model, head), optimizer=Adam))


def test_weights_that_no_copy_can_stand_in_for_are_refused():
    head = functools.cache(functools.partial(nn.Linear, 3, 3))
    model, before = network(), head().weight.clone()
    with pytest.raises(InputError, match="cannot lead to its copy"):
        find(
            model,
            optimizer=lambda own, lr: SGD([*own, *head().parameters()], lr),
            loss_fn=lambda model, batch: F.cross_entropy(head()(model(batch[0])), batch[1]),
        )
    assert torch.equal(head().weight, before) and head().weight.grad is None


def test_large_data_and_frozen_weights_are_shared_and_the_copies_are_freed():
    class Large(Rows):
        def __getitem__(self, index):
            shared.add(self.noise.ctypes.data)
            return DATA[index]

    def loss_fn(model, batch):
        shared.add(model.frozen.data_ptr()), copies.append(weakref.ref(model))
        assert sum(ref() is not None for ref in set(copies)) == 1
        return F.cross_entropy(model(batch[0]), batch[1])

    model, data, shared, copies = network(), Large(np.zeros(LARGE)), set(), []
    model.unused = nn.Parameter(torch.zeros(2 * LARGE))
    model.frozen, model.cycle = nn.Parameter(torch.zeros(LARGE), False), [model]
    assert find(model, DataLoader(data, 32), loss_fn=loss_fn).lr
    assert shared == {data.noise.ctypes.data, model.frozen.data_ptr()}
    assert all(ref() is None for ref in copies)


def test_no_log_gets_anything(tmp_path):
    class Logging(Task):
        def on_train_start(self):
            self.loggers[1].log_hyperparams({"width": 32})
            Path(self.logger.log_dir, "note").write_text(str(self.steps))

        def loss(self, batch):
            assert isinstance(self.logger, TensorBoardLogger)
            self.logger.experiment.add_scalar("own", 1, self.global_step)
            writer.add_scalar("outside", 1)
            return super().loss(batch)

    def files():
        writer.flush(), loggers[0].experiment.flush()
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    loggers = [TensorBoardLogger(tmp_path), CSVLogger(tmp_path, "csv")]
    task, trainer = Logging(network()), make_trainer(logger=loggers)
    with SummaryWriter(tmp_path / "outside") as writer:
        trainer.fit(task, DataLoader(DATA, 32))
        before = files()
        assert find(task, trainer=trainer).lr and find(task, optimizer=SGD).lr
        assert files() == before and task.trainer is trainer
    loggers[0].finalize("success")
    assert "own" in all_tags(read_events(loggers[0].log_dir))


@pytest.mark.parametrize(
    "combine", [dict, lambda d: list(d.values()), lambda d: CombinedLoader(d, "min_size")]
)
def test_several_loaders_give_the_batches_of_a_fit(combine):
    class TwoSources(Task):
        def loss(self, batch):
            a, b = batch.values() if isinstance(batch, dict) else batch
            seen.add((a[0].sum().item(), b[0].sum().item()))
            return super().loss(a) + super().loss(b)

    seen, data = set(), combine({"a": DataLoader(DATA, 64), "b": DataLoader(DATA, 48)})
    make_trainer(max_steps=12).fit(TwoSources(network()), data)
    of_a_fit = set(seen)
    for options in [{}] if isinstance(data, CombinedLoader) else [{}, {"optimizer": SGD}]:
        seen.clear()
        assert find(TwoSources(network()), data, **options).lr and seen == of_a_fit


def test_an_optimizer_may_call_its_closure_without_autograd():
    adafactor = functools.partial(
        pytest.importorskip("transformers.optimization").Adafactor, relative_step=False
    )
    found = find(network(), optimizer=adafactor)
    task = Task(network(), lambda parameters: adafactor(parameters, 0.1))
    assert min(losses(found)) < found.first_loss and find(task).lr == found.lr


def test_ctrl_c_before_the_trials_reaches_the_caller():
    class Slow(Task):
        def setup(self, stage):
            raise KeyboardInterrupt

    task, handler = Slow(network()), signal.getsignal(signal.SIGINT)
    before = fingerprint(task)
    with pytest.raises(KeyboardInterrupt):
        find(task)
    assert signal.getsignal(signal.SIGINT) is handler and fingerprint(task) == before
