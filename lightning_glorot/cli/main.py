"""The entry point: picks a command, and reports a user's mistake without a traceback."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from lightning_glorot._utils.errors import InputError
from lightning_glorot._version import __version__

# Written out, so that asking for help does not have to import torch.
COMMANDS = {
    "run": "Run a script as python would, and say what its training did.",
    "fit": "Train a model, with a monitor that says what is wrong.",
    "validate": "Run a model on its validation set.",
    "test": "Run a model on its test set.",
    "diagnose": "Say why a model won't train, from one step or an incident file.",
    "find-lr": "Suggest a learning rate, from a few short trials.",
    "report": "Write one page that shows and compares runs.",
    "compare": "Name the first thing that differs between two runs.",
    "sweep": "Run a config over a grid of values, and choose by validation.",
    "reproduce": "Run the experiments of a paper, and draw its figures.",
    "demo": "Train a network that fails, fix it, and compare the two runs.",
}

# Lightning's advice that a user of this command can do nothing about.
_NOISE = (
    r'.*add the following callbacks: \["GlorotMonitor[^"]*"\]',
    ".*LeafSpec.*",
    ".*configure_optimizers` will be overridden",
    ".*LightningCLI's args",
)


def main() -> None:
    """Run ``glorot``."""
    if sys.argv[1:] in ([], ["-h"], ["--help"], ["--version"]):
        print(f"lightning-glorot {__version__}" if "--version" in sys.argv else _help())
        sys.exit(0 if sys.argv[1:] else 2)
    if sys.argv[1] == "run":
        from lightning_glorot.cli.running import run_program

        return run_program(sys.argv[2:])
    if sys.argv[1] == "compare":
        from lightning_glorot.cli.comparing import compare_folders

        return compare_folders(sys.argv[2:])
    command = _command(sys.argv[1:])

    # As under ``python -m``, so that --model my.Module finds the user's own file.
    sys.path.append(str(Path.cwd()))
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        mistake = _mistake_behind(error)
        if mistake is None or os.environ.get("GLOROT_DEBUG"):
            raise
        message = f"glorot: error: {mistake}"
        if sys.argv[1] not in ("diagnose", "find-lr"):
            sys.exit(message)
        print(message, file=sys.stderr)
        sys.exit(2)  # There, 1 means a fault in the model.


def _command(args: list[str]) -> Callable[[], None]:
    """A report and an incident file need no Lightning, which takes seconds to import."""
    if args[0] == "report":
        return partial(_imported("reporting").write_report, args[1:])
    if args[0] == "diagnose" and args[1:] and not args[1].startswith("-"):
        return partial(_imported("incidents").show_incident, args[1:])
    return partial(_imported("commands").run, args)


@cache
def _imported(module: str) -> ModuleType:
    """Keeps the garbage collector off the libraries' objects, which saves a third of the start."""
    gc.disable()
    try:
        return import_module(f"{__package__}.{module}")
    finally:
        gc.freeze()
        gc.enable()


def _help() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: glorot [--help] [--version] COMMAND [OPTIONS]\n\n"
        f"See why a deep network won't train.\n\ncommands:\n{commands}\n\n"
        "Run `glorot COMMAND --help` for a command's options."
    )


def _mistake_behind(error: BaseException | None) -> BaseException | None:
    """jsonargparse wraps what a constructor raises."""
    if isinstance(error, InputError):  # A command that needs no Lightning must not wait for it now.
        return error
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    while error is not None and not isinstance(error, InputError | MisconfigurationException):
        error = error.__cause__
    return error
