"""``glorot reproduce``."""

from importlib import import_module
from pathlib import Path

from lightning_glorot.errors import InputError, one_of


def reproduce(study: str, out: str = "figures") -> None:
    """Draw the figures of a study.

    Args:
        study: "isometry" or "chains".
        out: The folder for the pictures.
    """
    study = one_of("study", study, ("isometry", "chains"))
    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    for name, draw in import_module(f"{__package__}.{study}").FIGURES.items():
        path = folder / f"{name}.png"
        draw().savefig(path)
        print(path)
