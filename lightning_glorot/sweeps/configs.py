"""Check a config and spell it out, without building anything."""

import inspect
import json
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from typing_extensions import override

from lightning_glorot.datamodules.base import BaseDataModule
from lightning_glorot.errors import InputError
from lightning_glorot.training.arguments import readable
from lightning_glorot.training.cli import TrainingCLI, feeds_itself


def resolve(base: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The config with these keys set, and with the files that it names read in."""
    parser = _parser()
    # A class must be chosen before its arguments are.
    settings = sorted(values.items(), key=lambda item: item[0].count("."))
    args = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in settings]
    parsed = parser.parse_args([f"--config={json.dumps(base)}", *map(readable, args)])
    config = json.loads(parser.dump(parsed, format="json", skip_none=False))
    for key in values:  # argparse takes the start of a name for the name.
        if json.dumps(key.rpartition(".")[2].rstrip("+")) + ":" not in json.dumps(config):
            raise InputError(f"The grid's key {key!r} is no setting of this config.")
    trainer = _without_defaults(Trainer, config["trainer"])
    if trainer.get("num_nodes", 1) != 1 or not isinstance(trainer.get("devices", 1), int):
        raise InputError("A run of a sweep takes one node, and trainer.devices must be a count.")
    config = {key: value for key, value in config.items() if value is not None}
    return _pruned({**config, "trainer": trainer})


def seeded(config: dict[str, Any], seed: int) -> dict[str, Any]:
    """The seed draws the weights and, with our DataModules, orders the data."""
    config = {**config, "seed_everything": seed}
    data = config.get("data")
    is_ours = data and issubclass(resolve_name(data["class_path"]), BaseDataModule)
    if data and is_ours and seed and not feeds_itself(config["model"]["class_path"]):
        config["data"] = {**data, "init_args": {"seed": seed, **data.get("init_args", {})}}
    return config


class _Parsing(TrainingCLI):
    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    @override
    def instantiate_classes(self) -> None:
        pass


@cache
def _parser() -> LightningArgumentParser:
    return _Parsing(["--seed_everything=false"], run=False).parser


def _pruned(value: Any) -> Any:
    """Leave out the libraries' defaults, so that an upgrade that adds an option keeps the names.

    A user's own defaults stay in: editing one changes the run.
    """
    if isinstance(value, list):
        return [_pruned(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _pruned(item) for key, item in value.items()}
    if str(value.get("class_path")).partition(".")[0] in ("lightning_glorot", "lightning", "torch"):
        value["init_args"] = _without_defaults(
            resolve_name(value["class_path"]), value.get("init_args", {})
        )
    return value


def _without_defaults(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for base in reversed(cls.__mro__)
        for name, parameter in inspect.signature(base.__init__).parameters.items()  # type: ignore[misc]
    }
    # To Lightning, 1 batch is not 1.0 of them.
    return {k: v for k, v in arguments.items() if repr(v) != repr(defaults.get(k, ...))}
