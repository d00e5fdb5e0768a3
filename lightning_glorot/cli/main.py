"""The entry point: picks a command, and reports a user's mistake without a traceback."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from inspect import signature
from pathlib import Path

from jsonargparse import ArgumentParser
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_glorot.cli.diagnosing import DiagnosisCLI
from lightning_glorot.errors import InputError
from lightning_glorot.experiments.demo import demo
from lightning_glorot.experiments.reproduce import reproduce
from lightning_glorot.sweeps.sweep import sweep
from lightning_glorot.training.cli import TrainingCLI

_COMMANDS: dict[str, Callable[..., None]] = {"demo": demo, "sweep": sweep, "reproduce": reproduce}

# Lightning's advice that a user of this command can do nothing about.
_NOISE = (
    r'.*add the following callbacks: \["GlorotMonitor[^"]*"\]',
    ".*LeafSpec.*",
    ".*configure_optimizers` will be overridden",
    ".*LightningCLI's args",
)


def main() -> None:
    """Run ``glorot``."""
    # As under ``python -m``, so that --model my.Module finds the user's own file.
    sys.path.append(str(Path.cwd()))
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    try:
        _run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        mistake = _mistake_behind(error)
        if mistake is None or os.environ.get("GLOROT_DEBUG"):
            raise
        message = f"glorot: error: {mistake}"
        if sys.argv[1:2] != ["diagnose"]:
            sys.exit(message)
        print(message, file=sys.stderr)
        sys.exit(2)  # There, 1 means a fault in the model.


def _run(args: list[str]) -> None:
    if args and args[0] in _COMMANDS:
        command = _COMMANDS[args[0]]
        parser = ArgumentParser(prog=f"glorot {args[0]}", description=_summary(command))
        switches = {n for n, p in signature(command).parameters.items() if p.default is False}
        parser.add_function_arguments(command, as_positional=True, skip={*switches})
        for name in sorted(switches):
            spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
            about = re.search(rf"^ +{name}: (.*)", command.__doc__ or "", re.M)
            parser.add_argument(*spellings, action="store_true", help=about and about[1])
        command(**parser.parse_args(args[1:]).as_dict())
    elif args[:1] == ["diagnose"]:
        DiagnosisCLI(args)
    else:
        others = " ".join(f"`glorot {name}`: {_summary(c)}" for name, c in _COMMANDS.items())
        TrainingCLI(args, epilog=f"`glorot diagnose`: Say why a model won't train. {others}")


def _summary(command: object) -> str:
    return (command.__doc__ or "").partition("\n")[0]


def _mistake_behind(error: BaseException | None) -> BaseException | None:
    """jsonargparse wraps what a constructor raises."""
    while error is not None and not isinstance(error, InputError | MisconfigurationException):
        error = error.__cause__
    return error
