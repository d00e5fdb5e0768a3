"""A run, and where its files lie. Its name is a digest of its config, so no result goes stale."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from lightning_glorot._utils.errors import InputError, check_version
from lightning_glorot._utils.files import write_text
from lightning_glorot.sweeps.origin import libraries

RESULT_VERSION = 1
CHECKPOINT, _ORIGIN = "last.ckpt", "origin.json"
Result = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """
    Attributes:
        config: What ``glorot fit --config`` takes.
        out: The folder of the sweep.
        values: The swept keys, for people to read.
    """

    config: dict[str, Any]
    out: Path
    values: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        config = json.loads(json.dumps(self.config))  # All keys become text, and then sort.
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def folder(self) -> Path:
        """For what is large: checkpoints, event files and the log."""
        return self.out / "work" / self.name

    @property
    def devices(self) -> int:
        return self.config.get("trainer", {}).get("devices", 1)

    @property
    def steps(self) -> int | None:
        return self.config.get("trainer", {}).get("max_steps")

    def result(self) -> Result | None:
        return read_result(self.out, self.name)

    def is_settled(self) -> bool:
        """A crash is tried again, since its cause may have been fixed."""
        result = self.result()
        return result is not None and result["status"] != "crashed"

    def prepare(self, origin: dict[str, Any]) -> None:
        """``origin`` goes into the result, which another process or machine will write."""
        write_text(self.out / "work" / ".gitignore", "*\n")
        write_text(self.folder / "config.yaml", as_yaml(self.config))
        write_text(self.folder / "values.json", json.dumps(self.values))
        write_text(self.folder / _ORIGIN, json.dumps(origin))
        if not self.is_settled():
            _result_path(self.out, self.name).unlink(missing_ok=True)

    @classmethod
    def prepared_in(cls, folder: Path) -> "Run":
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        values = json.loads((folder / "values.json").read_text())
        return cls(config, folder.parents[1], values)

    def progress(self) -> float:
        try:
            return float((self.folder / "progress").read_text())
        except (OSError, ValueError):
            return 0.0

    def record(self, status: str, **found: Any) -> None:
        """The status is "finished", "diverged" or "crashed"."""
        origin = self.folder / _ORIGIN
        result = {
            "version": RESULT_VERSION,
            "run": self.name,
            "status": status,
            "seed": self.config["seed_everything"],
            "values": self.values,
            "config": self.config,
            "libraries": libraries(),
            **(json.loads(origin.read_text()) if origin.exists() else {}),
            "metrics": {},
            **found,
        }
        write_text(_result_path(self.out, self.name), json.dumps(_strict(result)) + "\n")


def read_result(out: Path, name: str) -> Result | None:
    path = _result_path(out, name)
    try:
        result = json.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to run it again.") from error
    check_version(f"result {path}", result.get("version"), RESULT_VERSION)
    return result


def as_yaml(value: Any) -> str:
    """Unlike JSON, it keeps infinity, emoji and integer keys when jsonargparse reads it back."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False).removesuffix("\n...\n")


class _Dumper(yaml.SafeDumper):
    """It quotes text like "1e-3", which jsonargparse, unlike PyYAML, would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def _result_path(out: Path, name: str) -> Path:
    return out / "runs" / f"{name}.json"


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
