"""A program behaves under ``glorot run`` as it does under ``python``."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import environment, free_port
from tests.observe.plain import recorded, summary

GLOROT = [str(Path(sys.executable).with_name("glorot")), "run"]
SURROUNDINGS = """
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__module__, sys.argv))
shown = {k: type(v).__name__ for k, v in sorted(globals().items()) if k.startswith("__")}
print(sys.path, __file__, __name__, __package__, shown, input(), "torch" in sys.modules)
"""
TRAINING = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))
def train(model, steps=5):
    for _ in range(steps):
        model.zero_grad()
        x = torch.randn(32, 8)
        torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
"""
ON_RANKS = f"""{TRAINING}
def main(rank):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    torch.manual_seed(rank)
    train(torch.nn.parallel.DistributedDataParallel(model))
    torch.distributed.destroy_process_group()
if __name__ == "__main__":
    rank = os.environ.get("RANK")
    main(int(rank)) if rank else torch.multiprocessing.spawn(main, nprocs=2)
"""
IN_LIGHTNING = """
import sys, torch, pytorch_lightning as pl
class Module(pl.LightningModule):
    def __init__(self, token):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 1), torch.nn.Tanh())
    def training_step(self, x):
        self.log("train_loss", loss := (self.net(x) - x[:, :1]).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=6, log_every_n_steps=3)
trainer.fit(Module(sys.argv[1]), torch.utils.data.DataLoader(torch.randn(256, 8), 16))
trainer.save_checkpoint("last.ckpt")
assert not {"lightning", "transformers.trainer"} & sys.modules.keys()
"""


def run(*command, **env):
    options = {"capture_output": True, "text": True, "timeout": 300, "env": environment(**env)}
    return subprocess.run(command, input="typed\n", **options)


def script(text, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("launcher", [GLOROT, [sys.executable, "-m", "lightning_glorot", "run"]])
@pytest.mark.parametrize(
    "program", [["./app/train.py"], ["-m", "app.train"], ["-m", "app"], ["app"]]
)
def test_its_surroundings_are_the_same(launcher, program):
    script(SURROUNDINGS, "app/train.py"), script(SURROUNDINGS, "app/__main__.py")
    arguments = [*program, "--log-dir", "own", "-m", "--", "--help", "a b"]
    done = run(*launcher, *arguments)
    assert done.stdout == run(sys.executable, *arguments).stdout and "typed False" in done.stdout
    assert "saw no training step" in done.stderr and not Path("glorot_logs").exists()


@pytest.mark.parametrize(
    "ending",
    [
        "exit(3)",
        "exit('Why')",
        "raise KeyboardInterrupt",
        "def f():\n 1/0\ntry: f()\nfinally: x",
        "def (:",
    ],
)
def test_its_status_and_its_traceback_are_the_same(ending):
    plain, watched = (
        run(sys.executable, script(ending)),
        run(*GLOROT, "--fail-on", "info", "train.py"),
    )
    assert watched.returncode == plain.returncode != 0
    assert watched.stderr.partition("lightning-glorot")[0] == plain.stderr


def test_an_error_in_a_measured_pass_has_the_same_traceback_and_a_last_word():
    name = script(
        f"{TRAINING}\ntrain(model, 4)\nprint(model[0].bias.tolist())\nmodel(torch.ones(2, 5))"
    )
    plain, watched = run(sys.executable, name), run(*GLOROT, name)
    assert (watched.returncode, watched.stdout) == (1, plain.stdout)
    traceback, _, last_word = watched.stderr.partition("lightning-glorot")
    # A module with hooks takes another path through torch's own ``_call_impl``.
    frames = [
        [x for x in text.split("  File") if "modules/module.py" not in x]
        for text in (traceback, plain.stderr)
    ]
    assert frames[0] == frames[1] and "found in 4 steps" in last_word
    assert len(last_word.splitlines()) <= 15 and summary("glorot_logs/version_0")["steps"] == 4


def test_a_signal_still_kills_it_and_each_run_gets_the_next_folder():
    Path("glorot_logs/version_7").mkdir(parents=True)
    done = run(*GLOROT, script(f"{TRAINING}\ntrain(model)\nos.kill(os.getpid(), 15)\ntrain(model)"))
    assert done.returncode == -signal.SIGTERM and len(recorded("glorot_logs/version_8")) == 5


def test_it_can_fail_on_a_finding_and_imports_neither_a_trainer_nor_the_compiler():
    imported = (
        "print({'lightning', 'transformers', 'torch._dynamo', 'scipy.linalg'} & sys.modules.keys())"
    )
    name = script(f"{TRAINING}\nmodel[0].weight.data[0] = torch.nan\ntrain(model)\n{imported}")
    done = run(*GLOROT, "--fail-on", "Error", "--log-dir", "logs", name)
    assert (done.returncode, done.stdout) == (1, "set()\n") and "non_finite" in done.stderr
    assert summary()["findings"][0]["rule"] == "non_finite"


def test_it_adds_nothing_to_a_program_with_a_watch_of_its_own():
    name = script(
        f"{TRAINING}\nimport lightning_glorot\nlightning_glorot.watch(log_dir='logs')\ntrain(model)"
    )
    done = run(*GLOROT, "--fail-on", "warning", name)
    assert done.returncode == 0 and done.stderr.count("lightning-glorot") == 1
    assert summary()["steps"] == 5 and not Path("glorot_logs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "No such file"),
        (["-m", "missing"], "No module named missing"),
        (["config.yaml"], "not a Python script"),
        (["train"], "not a Python script"),
        ([], "Name a script"),
        (["--fail-on", "fatal", "train.py"], "invalid choice"),
    ],
)
def test_a_mistake_in_the_command_has_status_2(arguments, message):
    script("lr: 1", "config.yaml"), script("#!/bin/sh\nls", "train")
    done = run(*GLOROT, *arguments)
    assert done.returncode == 2 and message in done.stderr
    assert "Traceback" not in done.stderr and "no training step" not in done.stderr


@pytest.mark.parametrize("starter", ["torchrun", "spawn"])
def test_two_ranks_give_one_run(starter):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = (
        GLOROT if starter == "spawn" else [*torchrun, *address, "-m", "lightning_glorot", "run"]
    )
    done = run(*launcher, script(ON_RANKS))
    assert done.returncode == 0 and done.stderr.count("lightning-glorot") == 1, done.stderr
    (folder,) = Path("glorot_logs").iterdir()
    assert (summary(folder)["steps"], summary(folder)["facts"]["ranks"]) == (5, 2)
    assert summary(folder)["not_measured"] == []


def test_lightning_starts_its_ranks_under_it_and_no_text_of_the_command_is_kept():
    done = run(*GLOROT, script(IN_LIGHTNING), "typed-text")
    assert done.returncode == 0 and "No fault found in 6 steps" in done.stderr, done.stderr
    (folder,) = Path("glorot_logs").iterdir()
    found = summary(folder)
    assert found["facts"]["ranks"] == 2 and not found["not_measured"] and found["metrics"]
    assert not any(b"typed-text" in path.read_bytes() for path in folder.iterdir())
    assert b"lorot" not in Path("last.ckpt").read_bytes()
