"""Plain text for terminals."""

import shlex
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot break a line or drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(path: object) -> str:
    """For a command that the user is to paste."""
    return printable(shlex.quote(str(path)))


def table(header: Sequence[str], rows: Sequence[Sequence[str | float | None]]) -> str:
    """Align columns: the first to the left, the others to the right."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    )


def some(names: Sequence[str], most: int = 5) -> str:
    """List the first few names and count the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{('es' if noun.endswith(('s', 'ch')) else 's') * (count != 1)}"


def _cell(value: str | float | None) -> str:
    if value is None:
        return "-"
    return printable(value) if isinstance(value, str) else f"{value:.3g}"
