"""Finds the runs under some folders, and reads them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_glorot._utils.errors import InputError, check_version, describe
from lightning_glorot.writers.secrets import MASK, masked

_RUN_FILES, _EVENT_FILES = "glorot.*.jsonl", "events.out.tfevents.*"
_SWEEP_RESULT_VERSION = 1
_NANOSECONDS = 10**9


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
    """The runs. A folder's second run is called "name (2)", and so on."""
    # These need torch, which TensorBoard should not have to import as it starts.
    from lightning_glorot.viewer.event_files import read_event_files
    from lightning_glorot.viewer.run import Run
    from lightning_glorot.viewer.run_files import add_run_file

    runs = []
    for name, run_files, event_files, result in found:
        earliest = read_event_files(name, _without_run_file(event_files, run_files))
        own = [earliest] if earliest else []
        for path in run_files:
            add_run_file(own, name, path)
        if result:
            own = own or [Run(name)]
            _add_result(own[-1], result)
        for number, run in enumerate(own[1:], 2):
            run.name = f"{name} ({number})"
        runs += own
    return runs


def _without_run_file(event_files: list[Path], run_files: list[Path]) -> list[Path]:
    """The event files that may hold a run from before there were run files."""
    if not run_files:
        return event_files
    if not any(path.suffix == ".glorot" for path in event_files):
        return []  # The run files' own values are in these.
    first_write = run_files[0].name.split(".")[1]
    return [
        path
        for path in event_files
        if path.suffix != ".glorot" and str(path.stat().st_mtime_ns + _NANOSECONDS) < first_write
    ]


def _add_result(run: Any, path: Path) -> None:
    try:
        result = json.loads(path.read_bytes())
        check_version(f"result {path}", int(result["version"]), _SWEEP_RESULT_VERSION)
        values = {**result["values"], "seed": result["seed"]}
        values |= {name: text for name, text in masked(values).items() if MASK in text}
        run.result = {"values": values, "metrics": result["metrics"], "status": result["status"]}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        run.notes.append(f"The sweep's result {path.name} is damaged ({describe(error)}).")


def _inside(root: Path, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(root)]
