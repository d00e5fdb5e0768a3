"""A run, and where its files lie. They count only for the config and the code that made them."""

import hashlib
import itertools
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from lightning_glorot._utils.errors import InputError, check_version
from lightning_glorot._utils.files import write_text
from lightning_glorot.sweeps import user_code
from lightning_glorot.sweeps.origin import libraries
from lightning_glorot.writers.secrets import without_secrets

RESULT_VERSION = 1
CHECKPOINT, JOURNAL, _ORIGIN = "last.ckpt", "code.txt", "origin.json"
# These tell a job what to do, and one may be waiting for them in a queue.
_INSTRUCTIONS = ("config.yaml", "values.json", _ORIGIN, "job", "lock")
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

    def lock(self, timeout: float = -1) -> FileLock:
        """Whoever holds it trains, should two sweeps want the same run."""
        return FileLock(self.folder / "lock", timeout)

    def result(self) -> Result | None:
        return read_result(self.out, self.name)

    def is_settled(self) -> bool:
        """A crash is tried again, since its cause may have been fixed."""
        result = self.result()
        return result is not None and result["status"] != "crashed" and not self.is_outdated()

    def is_outdated(self) -> bool:
        """Whether the user has edited the code that made its result or its checkpoint."""
        notes = (self.result() or {}).get("code", self._notes())
        if notes is not None:
            return user_code.is_edited(notes)
        # Where no code was noted, only the times of the files can tell.
        stored = [p for p in (self._result_path, self.folder / CHECKPOINT) if p.exists()]
        if not (stored and user_code.is_named_in(json.dumps(self.config))):
            return False
        files = user_code.imported().values()
        return any(file.stat().st_mtime > stored[0].stat().st_mtime for file in files)

    def set_aside_if_outdated(self) -> None:
        """Move what older code has made to ``outdated/``, so that the run starts again."""
        if not self.is_outdated():
            return
        folders = (self.out / "outdated" / str(n) for n in itertools.count(1))
        olds = (Run(self.config, folder) for folder in folders)
        old = next(run for run in olds if not run.folder.exists())
        old._write_config()
        # The journal and the result go last, so that what a kill leaves behind is still outdated.
        for path in sorted(self.folder.iterdir(), key=lambda path: path.name == JOURNAL):
            if path.name not in _INSTRUCTIONS:
                path.rename(old.folder / path.name)
        if self._result_path.exists():
            old._result_path.parent.mkdir(exist_ok=True)
            self._result_path.rename(old._result_path)

    def prepare(self, origin: dict[str, Any]) -> None:
        """``origin`` goes into the result, which another process or machine will write."""
        self._write_config()
        write_text(self.folder / "values.json", json.dumps(without_secrets(self.values)))
        write_text(self.folder / _ORIGIN, json.dumps(origin))
        with suppress(Timeout), self.lock(timeout=0):
            self.set_aside_if_outdated()
        if (self.result() or {}).get("status") == "crashed":
            self._result_path.unlink(missing_ok=True)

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
            **without_secrets({"values": self.values, "config": self.config}),
            "libraries": libraries(),
            **(json.loads(origin.read_text()) if origin.exists() else {}),
            **({} if (notes := self._notes()) is None else {"code": notes}),
            "metrics": {},
            **found,
            **without_secrets({"error": found["error"]} if "error" in found else {}),
        }
        write_text(self._result_path, json.dumps(_strict(result)) + "\n")

    @property
    def _result_path(self) -> Path:
        return _result_path(self.out, self.name)

    def _write_config(self) -> None:
        write_text(self.out / "work" / ".gitignore", "*\n")
        write_text(self.folder / "config.yaml", as_yaml(self.config))

    def _notes(self) -> list[str] | None:
        journal = self.folder / JOURNAL
        return user_code.notes_in(journal) if journal.exists() else None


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
