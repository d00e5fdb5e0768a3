"""The command line, as typed."""

import re
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_glorot as lg
from lightning_glorot.cli.main import main
from tests.callbacks.test_monitors import HISTOGRAMS, SCALARS, families
from tests.helpers import FIXTURES, ROOT, python, read_events, real_data
from tests.image_files import write_folder

QUICK = ["--trainer.accelerator=cpu", "--trainer.limit_val_batches=2", "--trainer.max_steps=3"]
SMALL = [*QUICK, "--model.hidden_sizes=[8,8]"]
RUN = "lightning_logs/version_0"
FINAL = f"{RUN}/checkpoints/final.ckpt"

pytestmark = pytest.mark.filterwarnings(
    "ignore:The dirpath has changed", "ignore:Checkpoint directory"
)


@pytest.fixture
def glorot(monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["glorot", *map(str, args)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        main()

    return run


def test_fit_validate_and_test(glorot, capsys):
    glorot("fit", *SMALL, "--optimizer=Adam", "--optimizer.lr=1e-3")
    events = read_events(RUN)
    assert families(events, "histograms") == HISTOGRAMS
    assert families(events, "scalars") >= SCALARS | {"val_loss", "val_error"}
    checkpoint = torch.load(FINAL, weights_only=True)
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["betas"] == (0.9, 0.999)
    assert lg.MLP.load_from_checkpoint(FINAL, weights_only=True).input_size == 1024
    for command, metric in (("validate", "val_error"), ("test", "test_error")):
        glorot(command, "--ckpt_path", FINAL, "--data.batch_size=1000", "--trainer.accelerator=cpu")
        assert metric in capsys.readouterr().out


def test_a_bare_fit_has_an_end(glorot):
    Path("stop.py").write_text(
        "from lightning.pytorch import Callback\n"
        "class Stop(Callback):\n"
        "    def on_train_start(self, t, model):\n"
        "        raise SystemExit((t.max_steps, t.max_epochs, t.val_check_interval))\n"
    )
    for data, limits in ([], (10_000, -1, 2_000)), (["--data.train_size=50"], (-1, 10, 1.0)):
        with pytest.raises(SystemExit) as stopped:
            glorot("fit", "--trainer.callbacks+=stop.Stop", *data)
        assert stopped.value.code == limits


def test_named_monitors_compose_and_replace_the_default(glorot):
    files = [
        f"--trainer.callbacks+={ROOT}/callbacks/{name}.yaml" for name in ("saturation", "jacobian")
    ]
    glorot(
        "fit",
        *SMALL,
        *files,
        "--trainer.callbacks.layers=[activations.1]",
        "--data",
        ROOT / "datamodules/shapeset.yaml",
    )
    tags = read_events(RUN).Tags()["histograms"]
    assert {tag.partition("/")[0] for tag in tags} == {"activations", "jacobian_spectrum"} and len(
        tags
    ) == 3


@pytest.mark.parametrize(
    "path",
    sorted(ROOT.glob("callbacks/*.yaml")) + sorted(ROOT.glob("datamodules/*.yaml")),
    ids=lambda p: p.stem,
)
def test_each_yaml_works_in_a_users_own_cli(path, monkeypatch):
    is_callback = path.parent.name == "callbacks"
    args = [f"--trainer.callbacks+={path}"] if is_callback else ["--data", str(path)]
    args += ["--data.source=pictures"] * (path.stem == "images")
    monkeypatch.setattr(
        sys,
        "argv",
        [
            "mine.py",
            "--model.input_size=4",
            "--model.num_classes=2",
            "--model.hidden_sizes=[2]",
            *args,
        ],
    )
    cli = LightningCLI(lg.MLP, run=False)
    made = cli.trainer.callbacks if is_callback else [cli.datamodule]
    assert yaml.safe_load(path.read_text())["class_path"] in [
        f"lightning_glorot.{type(m).__name__}" for m in made
    ]


OWN = """
import torch
from lightning.pytorch import LightningDataModule, LightningModule

class Data(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(torch.ones(5), 1)] * 9)
    val_dataloader = train_dataloader

class Sized(LightningModule):
    def __init__(self, num_classes: int, width: int = 4):
        super().__init__()
        self.a, self.b = torch.nn.Linear(1024, width), torch.nn.Linear(width, num_classes)
    def training_step(self, batch):
        logits = self.b(self.a(batch[0].flatten(1)).relu())
        return torch.nn.functional.cross_entropy(logits, batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

class Plain(Sized):
    def __init__(self):
        super().__init__(9)

class SelfFed(Plain):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(torch.ones(1024), 1)] * 9)
"""


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize(
    ("args", "values"),
    [
        (["--model=own.Sized", "--model.width=6"], 10 * 6),
        (["--model=own.Plain"], 10 * 4),
        (["--model=own.SelfFed"], 4),
        (
            [
                "--data=own.Data",
                "--model.input_size=5",
                "--model.num_classes=2",
                "--model.hidden_sizes=[7]",
            ],
            7,
        ),
    ],
)
def test_the_users_own_classes(glorot, args, values):
    Path("own.py").write_text(OWN)
    glorot("fit", *QUICK, *args)
    events = read_events(RUN)
    assert events.Histograms(events.Tags()["histograms"][0])[0].histogram_value.num == values


def test_objects_from_yaml_survive_the_checkpoint(glorot):
    objects = [
        "--model.activation=torch.nn.LeakyReLU",
        "--model.activation.negative_slope=0.3",
        "--model.init=lightning_glorot.Orthogonal",
        "--model.init.gain=2",
    ]
    glorot("fit", *SMALL, *objects)
    assert (
        lg.MLP.load_from_checkpoint(FINAL, weights_only=True).activations[1].negative_slope == 0.3
    )
    glorot("validate", "--ckpt_path", FINAL, *QUICK)


def test_resuming_into_the_same_version_keeps_both_configs_and_says_what_wins():
    logger = [
        "--trainer.logger=TensorBoardLogger",
        "--trainer.logger.save_dir=.",
        "--trainer.logger.version=0",
    ]
    python("-m", "lightning_glorot", "fit", *SMALL, *logger)
    done = python(
        "-m",
        "lightning_glorot",
        "fit",
        "-c",
        f"{RUN}/config.yaml",
        "--ckpt_path",
        FINAL,
        "--trainer.max_steps=5",
        "--model.lr=0.5",
    )
    assert "replace --model's: lr=0.01." in done.stderr
    assert "max_steps: 3" in Path(RUN, "config.1.yaml").read_text()
    assert torch.load(FINAL, weights_only=True)["global_step"] == 5
    assert torch.load(Path(FINAL).with_name("final.1.ckpt"), weights_only=True)["global_step"] == 3


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("0.01", "1e-2").replace("tanh", "Tanh").encode(),
    ],
)
def test_a_version_1_config_runs_however_it_was_saved(glorot, encode):
    Path("config.yaml").write_bytes(encode((FIXTURES / "config_v1.yaml").read_text()))
    glorot("fit", "--config", "config.yaml")
    assert (
        torch.load(FINAL, weights_only=True)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--model.activation=tahn"], "Choose from: sigmoid, tanh"),
        (["fit", "--model.init=best"], "Choose from: standard"),
        (["fit", "--model.hidden_sizes=[64,0]"], "at least 1, got 0"),
        (["fit", "--model.hiden_sizes=[4]"], "hiden_sizes"),
        (["fit", "--data=MNIST"], "MNISTDataModule"),
        (["fit", "--data=MNISTDataModule", "--data.source=/no/such"], "does not exist"),
        (["fit", *SMALL, "--model.input_size=5"], "input_size 1024, not 5"),
        (["fit", "--trainer.max_epochs=3"], "endless"),
        (
            ["fit", "--trainer.callbacks+=GlorotMonitor", "--trainer.callbacks.every_n_steps=0"],
            "every_n_steps",
        ),
        (["test", "--ckpt_path=missing.ckpt"], "Cannot load"),
        (["demo", "--steps=0"], "steps"),
    ],
)
def test_a_mistake_gets_one_message(glorot, args, message):
    with pytest.raises(SystemExit, match=message) as stopped:
        glorot(*args)
    assert len(stopped.value.code.splitlines()) <= 8


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"trainer:\n", "nothing is indented under `trainer:`"),
        (b"trainer:\n\tmax_steps: 1", r"(?s)\\t.*line 2"),
        ("trainer:\n  max_steps:\xa01".encode(), "Line 2.*no-break space"),
        ("# caf\xe9".encode("cp1252"), "Line 1.*not UTF-8"),
    ],
)
def test_broken_yaml_is_refused_with_its_cause(glorot, content, message):
    Path("config.yaml").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        glorot("fit", "--config=config.yaml")


def test_a_checkpoint_for_other_data_is_refused(glorot):
    glorot("fit", *SMALL, "--data=ImageDataModule", f"--data.source={write_folder('set')}")
    with pytest.raises(SystemExit, match="input_size 1024, not 144"):
        glorot("test", "--ckpt_path", FINAL)


@pytest.mark.parametrize("command", ["fit", "validate", "test", "diagnose", "find-lr"])
def test_each_command_names_how_the_data_differ_from_the_checkpoints(glorot, command, capsys):
    checkpoint = FIXTURES / "images_v2/final.ckpt"
    write_folder("set", ["cat", "dog", "emu"])
    data = ["--data=ImageDataModule", "--data.source=set", "--data.pixels=centered"]
    with pytest.raises(SystemExit) as stopped:
        glorot(command, *data, "--ckpt_path", checkpoint)
    message = f"{stopped.value.code} {capsys.readouterr().err}"
    assert "pixels 'centered', not 'unit'; new classes: emu" in message


def test_the_demo(glorot, capsys):
    glorot("demo", "--steps=150", "--out=my logs")
    printed = capsys.readouterr().out
    broken, fixed = map(int, re.findall(r"network reads (\d+)%", printed))
    assert broken < 15 and fixed > 80
    assert "vanishing_gradients" in printed and "WARNING" not in printed.partition("\n2. ")[2]
    assert "--logdir 'my logs'" in printed and "broken/" in Path("my logs/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("shapeset", None),
        ("images", None),
        ("mnist", "mnist"),
        ("cifar10", "cifar10"),
        ("small_imagenet", "imagenet-1k-sample"),
    ],
)
@pytest.mark.filterwarnings("ignore:Small-ImageNet wants")
def test_each_data_set_trains_alone_and_on_two_ranks(glorot, name, folder):
    source = real_data(folder) if folder else name == "images" and write_folder("set")
    args = [
        "fit",
        *SMALL,
        "--data",
        ROOT / f"datamodules/{name}.yaml",
        *[f"--data.source={source}"] * bool(source),
    ]
    python("-m", "lightning_glorot", *args, "--trainer.devices=2", "--trainer.strategy=ddp")
    glorot(*args)
    for version in range(2):
        assert Path(f"lightning_logs/version_{version}/checkpoints/final.ckpt").exists()
        assert (
            families(read_events(f"lightning_logs/version_{version}"), "histograms") == HISTOGRAMS
        )


def test_mnist_errs_under_3_percent(glorot):
    data = ["--data.source", real_data("mnist")]
    glorot(
        "fit",
        "--config",
        ROOT / "examples/mnist.yaml",
        *data,
        "--trainer.enable_progress_bar=false",
    )
    glorot("test", "--config", f"{RUN}/config.yaml", "--ckpt_path", FINAL)
    assert read_events("lightning_logs/version_1").Scalars("test_error")[0].value < 0.03


@pytest.mark.parametrize("logger", ["true", "CSVLogger"])
def test_a_remote_root_folder_gets_every_file(glorot, logger):
    root = f"memory://bucket/{logger}"
    saving = [f"--trainer.logger.save_dir={root}"] * (logger != "true")
    glorot(
        "fit", *SMALL, f"--trainer.default_root_dir={root}", f"--trainer.logger={logger}", *saving
    )
    names = " ".join(path.rpartition("/")[2] for path in fsspec.filesystem("memory").find(root))
    assert all(name in names for name in ("final.ckpt", "config.yaml", "events.out"))
    assert not list(Path().iterdir())


def test_help_lists_every_command_without_importing_torch():
    done = python("-X", "importtime", "-m", "lightning_glorot", "--help")
    listed = re.findall(r"^  ([\w-]+)  ", done.stdout, re.M)
    assert listed == [
        "run",
        "fit",
        "validate",
        "test",
        "diagnose",
        "find-lr",
        "report",
        "compare",
        "sweep",
        "reproduce",
        "demo",
    ]
    assert "lightning_glorot" in done.stderr and "torch" not in done.stderr


def test_a_users_own_cli_finds_our_classes_by_their_short_names():
    code = """
import lightning_glorot
from lightning.pytorch.cli import LightningCLI
arguments = ["--model=MLP", "--model.input_size=4", "--model.num_classes=2"]
cli = LightningCLI(run=False, args=[*arguments, "--trainer.callbacks+=GlorotMonitor"])
print(type(cli.model).__name__, type(cli.trainer.callbacks[0]).__name__)
"""
    assert python("-c", code).stdout.endswith("MLP GlorotMonitor\n")


@pytest.mark.parametrize("command", ["fit", "test", "diagnose", "find-lr"])
@pytest.mark.parametrize(("content", "cause"), [(b"", "is empty"), (b"PK\x03\x04?", "is damaged")])
def test_a_bad_checkpoint_is_named_with_the_cause(glorot, capsys, command, content, cause):
    Path("bad.ckpt").write_bytes(content)
    with pytest.raises(SystemExit) as exit:
        glorot(command, "--ckpt_path=bad.ckpt")
    message = f"{exit.value} {capsys.readouterr().err}"
    assert "bad.ckpt" in message and cause in message
