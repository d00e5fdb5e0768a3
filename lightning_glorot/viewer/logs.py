"""Finds the runs under some folders, and reads them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_glorot._utils.errors import InputError, check_version

_RUN_FILES, _EVENT_FILES = "glorot.*.jsonl", "events.out.tfevents.*"
_SWEEP_RESULT_VERSION = 1


class Logs(NamedTuple):
    """The files of one run, each kind from the oldest to the newest."""

    name: str
    run_files: list[Path]
    event_files: list[Path]
    sweep_result: Path | None


def find_logs(roots: Sequence[Path]) -> list[Logs]:
    """No file is taken from outside its root, wherever a link may point."""
    found: dict[Path, Logs] = {}
    roots = [root.resolve() for root in roots]
    common = Path(os.path.commonpath(roots))
    for root in roots:
        for folder in (Path(path) for path, _, _ in os.walk(root)):
            result = folder.parent.parent / "runs" / f"{folder.name}.json"
            is_of_sweep = folder.parent.name == "work" and _inside(root, [result])
            logs = Logs(
                folder.relative_to(common).as_posix() if folder != common else folder.name,
                _inside(root, sorted(folder.glob(_RUN_FILES))),
                _inside(root, sorted(folder.glob(_EVENT_FILES))),
                result if is_of_sweep else None,
            )
            if logs.run_files or logs.event_files or logs.sweep_result:
                found[folder] = logs
    return [found[folder] for folder in sorted(found)]


def read_logs(found: Sequence[Logs]) -> list[Any]:
    # These need torch, which TensorBoard should not have to import as it starts.
    from lightning_glorot.viewer.event_files import read_event_files
    from lightning_glorot.viewer.run import Run
    from lightning_glorot.viewer.run_files import read_run_files

    runs = []
    for name, run_files, event_files, result in found:
        run = read_run_files(name, run_files) if run_files else read_event_files(name, event_files)
        if result:
            run = run or Run(name)
            run.result = _read_result(result)
        runs += [run] if run else []
    return runs


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}).") from error
    check_version(f"result {path}", result.get("version"), _SWEEP_RESULT_VERSION)
    values = {**result["values"], "seed": result["seed"]}
    return {"values": values, "metrics": result["metrics"], "status": result["status"]}


def _inside(root: Path, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(root)]
