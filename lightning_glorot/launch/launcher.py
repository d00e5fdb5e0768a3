"""Watches a program from the moment that it imports torch, in each process that it starts."""

import atexit
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wrapt import wrap_function_wrapper

from lightning_glorot._utils import lightning_internals
from lightning_glorot._utils.errors import contain, describe
from lightning_glorot._utils.folders import folders_in, numbered_folders
from lightning_glorot._utils.imports import after_import
from lightning_glorot.launch.program import Program, ProgramError

SEVERITIES = ("info", "warning", "error")
_DEFAULT_ROOT = "glorot_logs"
_NO_STEP = (
    "lightning-glorot saw no training step, so it has no verdict. A step is a backward pass and an "
    "update of the weights, in this process or in one that multiprocessing has started."
)


@dataclass(frozen=True)
class _Watching:
    """Unpickling it, as a spawned process does, starts it there too.

    Attributes:
        ledger: A file to which each run adds a line with the severities of its findings.
    """

    folder: str
    is_numbered: bool
    ledger: Path

    def start(self) -> None:
        after_import("torch", self._watch)
        after_import("multiprocessing.spawn", self._follow_spawns)

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_child, (self.folder, self.is_numbered, self.ledger)

    def _watch(self, torch: Any) -> None:
        try:
            from lightning_glorot.monitoring.last_word import LastWord
            from lightning_glorot.watching.watch import watch_program

            LastWord.listeners.append(self._note)
            watch_program((numbered_folders if self.is_numbered else folders_in)(self.folder))
        except Exception as error:
            contain(error)
            _say(
                f"lightning-glorot cannot watch, and the run goes on. The cause: {describe(error)}"
            )

    def _follow_spawns(self, spawn: Any) -> None:
        def with_us(prepare: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
            return {**prepare(*args, **kwargs), "lightning_glorot": self}

        wrap_function_wrapper(spawn, "get_preparation_data", with_us)

    def _note(self, summary: dict[str, Any]) -> None:
        with suppress(OSError), self.ledger.open("a") as file:
            print("run", *(finding["severity"] for finding in summary["findings"]), file=file)


def launch(program: Program, log_dir: Path | None, fail_on: str | None) -> None:
    """It returns, or raises, as the program does."""
    program.check()
    handle, name = tempfile.mkstemp(prefix="glorot-")
    os.close(handle)
    ledger, process, folder = Path(name), os.getpid(), log_dir or Path(_DEFAULT_ROOT).absolute()

    @atexit.register  # It is the first, and so runs after the runs have ended.
    def conclude() -> None:
        if os.getpid() == process:
            with suppress(OSError):
                if not ledger.read_text():
                    _say(_NO_STEP)
                ledger.unlink()

    _Watching(str(folder), log_dir is None, ledger).start()
    _follow_lightnings_ranks(["--log-dir", str(log_dir)] if log_dir else [])
    try:
        program.run()
    except ProgramError:
        ledger.unlink()
        raise
    except SystemExit as error:
        if error.code:
            raise
    if fail_on and (watching := sys.modules.get("lightning_glorot.watching.watch")):
        watching.close_all()
        if {*ledger.read_text().split()} & {*SEVERITIES[SEVERITIES.index(fail_on) :]}:
            sys.exit(1)


def _follow_lightnings_ranks(options: list[str]) -> None:
    """Lightning starts the script again for each further rank, with plain ``python``."""

    def under_us(make: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        command = made[0] if isinstance(made, tuple) else made
        command[1:1] = ["-m", "lightning_glorot", "run", *options]
        return made

    def follow(module: Any) -> None:
        for name in vars(module).keys() & lightning_internals.RANK_COMMANDS:
            wrap_function_wrapper(module, name, under_us)

    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.strategies.launchers.subprocess_script", follow)


def _start_in_child(*fields: Any) -> None:
    _Watching(*fields).start()


def _say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr)
