"""Where a result comes from, so that anybody can make it again."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import lightning
import numpy
import torch

from lightning_glorot._version import __version__


def of_command(out: Path) -> dict[str, Any]:
    """The command, and the commit of the folder in which it runs, if git knows one.

    A commit ends in "-dirty" if a tracked file differs from it, other than the results in ``out``.
    """
    try:
        root, commit = _git("rev-parse", "--show-toplevel", "HEAD").splitlines()
        changed = filter(
            None, _git("diff", "--name-only", "--no-relative", "-z", "HEAD").split("\0")
        )
        is_dirty = any(not Path(root, name).is_relative_to(out.resolve()) for name in changed)
        known: str | None = commit + "-dirty" * is_dirty
    except (OSError, subprocess.CalledProcessError):
        known = None
    return {"command": shlex.join(["glorot", *sys.argv[1:]]), "commit": known}


def libraries() -> dict[str, str]:
    others = {module.__name__: str(module.__version__) for module in (lightning, torch, numpy)}
    return {"lightning-glorot": __version__, **others, "python": platform.python_version()}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    if device.type != "cpu":
        return device.type
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"cpu ({platform.machine()}, {instructions}, threads: {torch.get_num_threads()})"


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, check=True)
    return os.fsdecode(done.stdout)
