"""No credential reaches a run file or a report."""

import json
import shutil
from pathlib import Path

import pytest
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lightning_glorot import GlorotMonitor, report
from lightning_glorot.writers.run_file import LONGEST_SETTING
from lightning_glorot.writers.secrets import masked
from tests import zoo
from tests.helpers import FIXTURES, Task, make_trainer
from tests.viewer.runs import runs_in

SECRET = "s3cr3tvalue"
NAMES = (
    "token hf_token HF_TOKEN use_auth_token apiKey api-key APIKEY wandb_key password db_passwd "
    "db_pass client_secret aws_access_key_id credentials auth Authorization github_pat hftoken "
    "slack_webhook sentry_dsn tokens token_hf hub.token bearer input_key.token"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_value_that_is_named_like_a_credential_is_masked_at_any_depth(name):
    for settings in (
        {f"model.{name}": SECRET},
        {name: [SECRET]},
        {"config": {"lr": 0.1, "hub": {name: SECRET}}},
        {"config": [{name: f"it's a {SECRET}"}]},
        {"config": {name: {"user": "me", "value": SECRET}}},
        {"config": json.dumps({name: SECRET})},
        {"headers": [("Accept", "all"), (name, SECRET)]},
        {"headers": [[name.encode(), SECRET.encode()]]},
        {"env": [{"name": name, "type": "text", "value": SECRET}]},
        {"env": json.dumps([{"Value": SECRET, "Key": name}])},
        {"cut": str([{"name": name, "value": SECRET}])[:-3]},
        {"cut": str([(name, SECRET)])[:-3]},
        {"argv": ["train.py", f"--{name}", SECRET]},
        {"command": f"train.py --{name}={SECRET}"},
        {"url": f"https://host/file?a=1&{name}={SECRET}"},
    ):
        (text,) = masked(settings).values()
        assert SECRET not in text and "***" in text, settings


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"postgresql://me:{SECRET}@host:5432/db", "postgresql://me:***@host:5432/db"),
        (f"redis://:{SECRET}@host", "redis://:***@host"),
        (f"s3://id:a/b@c{SECRET}@bucket/x", "s3://id:***@bucket/x"),
        (f"https://{SECRET}@host/repo.git", "https://***@host/repo.git"),
        (f"https://me:{SECRET}", "https://me:***"),  # As a stored setting that was cut off.
        (["ftp://me:12a@one", "ftp://you:b@two"], "['ftp://me:***@one', 'ftp://you:***@two']"),
    ],
)
def test_a_password_in_a_url_is_masked(url, expected):
    assert masked({"source": url}) == {"source": expected}


def test_a_value_can_give_itself_away():
    found = masked({"instance_token": "glpat-8fK2mQ9xLw4Zr7Tb", "header": f"Bearer {SECRET}"})
    assert SECRET not in str(
        masked({"a": [("API Key", SECRET)], "b": {"name": "API Key", "value": SECRET}})
    )
    assert found == {"instance_token": "***", "header": "Bearer ***"}


def test_ordinary_settings_stay():
    settings = {
        "max_tokens": 512,
        "tokenizer": "gpt2",
        "pad_token": "[PAD]",
        "eos_token_id": 2,
        "key_dim": 64,
        "placeholder_token": "<cat>",
        "class_token": "dog",
        "instance_token": "sks",
        "blank_token": "_",
        "token_level": "char",
        "auth_mode": "none",
        "first_pass": "greedy",
        "secret_size": 100,
        "target_modules": ["query", "key", "value"],
        "image_key": "image",
        "keypoints": "coco",
        "author": "unknown",
        "use_auth_token": True,
        "hf_token": None,
        "source": "http://host:8080/data@v1",
        "servers": ["http://host:8080", "hf://datasets/a@b"],
        "optimizer": {"lr": 0.1, "betas": (0.9, 0.99), "num_tokens": 10},
    }
    assert masked(settings) == {name: str(value) for name, value in settings.items()}


class Model(Task):
    def __init__(self, logger, note, hf_token=None):
        super().__init__(zoo.mlp()[0])
        self.save_hyperparameters("note", "hf_token", logger=logger)
        self.hparams.added_later = SECRET


class Data(LightningDataModule):
    def __init__(self, logger, source):
        super().__init__()
        self.save_hyperparameters("source", logger=logger)

    def train_dataloader(self):
        return DataLoader([zoo.mlp()[1]] * 2, None)


def settings_of(model, data, **options):
    make_trainer(GlorotMonitor(strict=True), logger=True, max_steps=2, **options).fit(model, data)
    page = report("lightning_logs")
    (stored,) = Path("lightning_logs").rglob("*.jsonl")
    assert SECRET[:4] not in stored.read_text() and SECRET not in page.html
    return {k: v for k, v in runs_in(page)[0]["settings"].items() if k[:5] in ("model", "data.")}


def test_what_is_kept_from_the_loggers_is_not_recorded():
    assert settings_of(Model(False, SECRET), Data(False, SECRET)) == {"model": "Model"}


def test_nothing_is_recorded_if_the_trainer_logs_no_hyperparameters():
    found = settings_of(Model(True, SECRET), Data(True, SECRET), enable_autolog_hparams=False)
    assert found == {"model": "Model"}


def test_what_the_loggers_get_is_masked_before_it_is_cut():
    source = f"{'x' * (LONGEST_SETTING - 12)}://me:{SECRET}@host"
    found = settings_of(Model(True, "deep", SECRET), Data(True, source))
    assert (found["model.note"], found["model.hf_token"]) == ("deep", "***")


def test_a_stored_run_file_and_a_sweeps_values_are_masked_in_the_report():
    shutil.copytree(FIXTURES / "run_v1", "study/work/a")
    (path,) = Path("study/work/a").glob("*.jsonl")
    leaked = json.dumps({"model.token": SECRET, "model.hub": str({"key": SECRET})})
    path.write_text(path.read_text().replace('"settings": {', f'"settings": {leaked[:-1]}, '))
    result = {"version": 1, "seed": 0, "metrics": {}, "status": "done"}
    Path("study/runs").mkdir()
    values = {"data.url": f"pg://me:{SECRET}@host", "model.lr": 0.1}
    Path("study/runs/a.json").write_text(json.dumps(result | {"values": values}))
    (run,) = runs_in(page := report("study"))
    assert SECRET not in page.html
    assert run["settings"]["model.token"] == "***" and run["result"]["values"]["model.lr"] == 0.1
