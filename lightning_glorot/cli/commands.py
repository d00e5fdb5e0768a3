"""Parse the arguments of one command, and run it."""

import re
from collections.abc import Callable
from inspect import signature

from jsonargparse import ArgumentParser

from lightning_glorot.cli.diagnosing import DiagnosisCLI
from lightning_glorot.cli.finding_lr import FindLearningRateCLI
from lightning_glorot.experiments.demo import demo
from lightning_glorot.experiments.reproduce import reproduce
from lightning_glorot.sweeps.sweep import sweep
from lightning_glorot.training.cli import TrainingCLI

# These commands are plain functions. The others are LightningCLIs.
_FUNCTIONS: dict[str, Callable[..., None]] = {"demo": demo, "sweep": sweep, "reproduce": reproduce}


def run(args: list[str]) -> None:
    if args and args[0] in _FUNCTIONS:
        command = _FUNCTIONS[args[0]]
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
    elif args[:1] in (["find-lr"], ["find_lr"]):
        FindLearningRateCLI(args)
    else:
        TrainingCLI(args)


def _summary(command: object) -> str:
    return (command.__doc__ or "").partition("\n")[0]
