"""Which code a run has used."""

import functools
import platform
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_SECONDS_FOR_GIT = 2


def versions() -> dict[str, str]:
    """Of Python and of each package that has been imported."""
    return _versions_among(len(sys.modules))


@functools.lru_cache(1)
def _versions_among(module_count: int) -> dict[str, str]:
    """There are thousands of modules, so they are read again only when their number changes."""
    packages = {
        name: object.__getattribute__(module, "__dict__").get("__version__")  # It may be lazy.
        for name, module in sys.modules.copy().items()
        if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
        if issubclass(type(module), ModuleType)
    }
    found = {name: str(version) for name, version in packages.items() if isinstance(version, str)}
    return {"python": platform.python_version(), **dict(sorted(found.items()))}


def commit() -> dict[str, Any]:
    """That of the repository that holds the main script, or else the working directory."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "site-packages")
    is_own = not {"site-packages", "dist-packages", "bin"} & {*script.parts} and script.is_file()
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        lines = subprocess.run(
            command.split(),
            cwd=script.parent if is_own else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_FOR_GIT,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "has_local_changes": None}
    name = lines[0].split()[-1].decode()
    has_changes = any(not line.startswith(b"#") for line in lines)
    return {"commit": name if name.isalnum() else None, "has_local_changes": has_changes}
