"""Which layers get tags, and what they are called."""

from collections.abc import Sequence

from lightning_glorot.text import printable

# At up to 10 tags a layer and 4 a parameter, these keep a run under 500 tags.
MOST_LAYERS = 24
MOST_PARAMETERS = 50


class Labels:
    """Numbers names by depth, for a run, and admits only so many unless the user chose them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._labels: dict[str, str] = {}
        self._shown: set[str] = set()

    def assign(
        self, names: Sequence[str], *, everything: bool, preferred: Sequence[str] = ()
    ) -> dict[str, str]:
        """The label of each name that is shown. A name keeps its label and stays shown."""
        new = [name for name in names if name not in self._labels]
        digits = max(2, len(str(len(self._labels) + len(new))))
        for name in new:
            self._labels[name] = f"{len(self._labels) + 1:0{digits}}_{printable(name)}"
        if not everything:
            waiting = [name for name in names if name not in self._shown]
            room = self._limit - len(self._shown)
            if len(waiting) > room and preferred:
                waiting = [name for name in preferred if name not in self._shown]
            self._shown.update(evenly(waiting, room))
        return {name: self._labels[name] for name in names if everything or name in self._shown}


def evenly(names: Sequence[str], count: int) -> list[str]:
    """At most ``count`` names, evenly spaced, with the first and the last."""
    if len(names) <= count:
        return list(names)
    return [names[round(i * (len(names) - 1) / max(count - 1, 1))] for i in range(count)]
