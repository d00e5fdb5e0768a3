"""Ranks leave messages in their group's key-value store, so none can hang another's collective."""

import math
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist

from lightning_glorot._utils import torch_internals

Share = TypeVar("Share")
Result = TypeVar("Result")
# How often the run has gone back, the step, and the number of the exchange within that step.
Position = tuple[float, float, int]

_BEFORE_START, _GONE = (-1, 0, 0), (math.inf, 0, 0)
# A wait for a late rank, and one that must not fail. Neither exceeds half of the group's timeout.
_SECONDS, _PATIENT_SECONDS = 10, 600
# Ranks that train apart may wait for one another for this share of their time.
_SHARE_OF_TIME = 0.02
_LONGEST_VALUE = 2**22  # The store drops a connection that sends 8 MiB at once.


class RankExchange:
    """Each rank posts where it is and its share. Rank 0 merges what arrives, and posts the result.

    A rank is waited for only while it keeps up, so one that is late or gone costs a single wait.
    Each rank has a fixed set of keys, so the store does not grow.

    Args:
        name: The n-th exchange of this name on each rank meets the n-th on the others.
        are_coupled: Whether the ranks wait for one another at each step anyway.

    Attributes:
        absent: The ranks whose shares the latest result lacks.
        has_led: Whether this rank has computed the latest result itself.
    """

    _made: ClassVar[Counter[str]] = Counter()

    def __init__(self, name: str, *, are_coupled: bool = True) -> None:
        self.rank, self.size = (0, 1) if is_alone() else (dist.get_rank(), dist.get_world_size())
        self.absent: list[int] = []
        self.has_led, self._store = True, None
        self._position: Position = _BEFORE_START
        self._restarts, self._started, self._waited = 0, time.monotonic(), 0.0
        self._share_of_time = 1 if are_coupled else _SHARE_OF_TIME
        if self.size > 1:
            self._name = name
            self._store = torch_internals.default_store()
            self._most_seconds = self._store.timeout.total_seconds() / 2
            self._known: set[str] = set()

    def combine(
        self,
        subject: str,
        step: float,
        share: Share,
        function: Callable[[list[Share]], Result],
        *,
        is_patient: bool = False,
    ) -> Result:
        """``function`` of the shares that arrive. Without rank 0, a rank gets that of its own."""
        if self.size == 1:
            return function([share])
        earlier, now = self._position, (self._restarts, step)
        self._position = (*now, earlier[2] + 1 if earlier[:2] == now else 0)
        label, self.has_led = (self._position, subject), True
        self.absent = [rank for rank in range(self.size) if rank != self.rank]
        if self.rank:
            self._post(f"share/{self.rank}", label, share)
        self._post_position(f"at/{self.rank}", self._position)
        seconds = _PATIENT_SECONDS if is_patient else self._patience()
        arrived = self._wait([0] if self.rank else self.absent, earlier, seconds)
        if self.rank == 0:
            found = {rank: self._read(f"share/{rank}", label) for rank in arrived}
            self.absent = [rank for rank in self.absent if not found.get(rank)]
            result = function([share, *(item[0] for item in found.values() if item)])
            self._post("result", label, (result, self.absent))
            self._post_position("done", self._position)
            return result
        if arrived:  # Rank 0 is at work, for however long that takes.
            self._poll(self._has_rank_0_finished, _PATIENT_SECONDS)
        if not (answer := self._read("result", label)):
            return function([share])
        (result, self.absent), self.has_led = answer[0], False
        return result

    def restart(self) -> None:
        """The steps may go back from here."""
        self._restarts += 1

    def leave(self, *, may_wait: bool) -> None:
        """The store may end with rank 0's process, so that lets the others read its last result."""
        last, self._position = self._position, _GONE
        self._post_position(f"at/{self.rank}", _GONE)
        if may_wait and self._store and self.rank == 0 and last != _BEFORE_START:
            self._wait(range(1, self.size), last, _SECONDS)
        self._store = None

    def cancel(self) -> None:
        """Leave without a word. One that was never used does not count among those of its name."""
        self._store = None

    @cached_property
    def _prefix(self) -> str:
        self._made[self._name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # The store may outlive us.
        return f"lightning_glorot/{attempt}/{self._name}/{self._made[self._name]}"

    def _patience(self) -> float:
        earned = self._share_of_time * (time.monotonic() - self._started)
        return min(_SECONDS, _SECONDS + earned - self._waited)

    def _wait(self, ranks: Iterable[int], earlier: Position, seconds: float) -> list[int]:
        """Wait for those that reached our earlier position. Returns those that are now at ours."""
        keys, started = {rank: f"at/{rank}" for rank in ranks}, time.monotonic()
        positions: dict[int, Position] = {}

        def have_arrived() -> bool:
            positions.update(zip(keys, self._positions(list(keys.values())), strict=True))
            return not any(earlier <= other < self._position for other in positions.values())

        self._poll(have_arrived, seconds)
        self._waited += time.monotonic() - started
        return [rank for rank, other in positions.items() if other == self._position]

    def _has_rank_0_finished(self) -> bool:
        done, at = self._positions(["done", "at/0"])
        return done >= self._position or at > self._position

    def _poll(self, is_done: Callable[[], bool], seconds: float) -> None:
        started = time.monotonic()
        while not is_done() and (spent := time.monotonic() - started) < min(
            seconds, self._most_seconds
        ):
            time.sleep(min(0.0001 + spent / 10, 0.05))

    def _positions(self, keys: list[str]) -> list[Position]:
        """Reading a key that is not there would block."""
        self._known |= {k for k in keys if k not in self._known and self._ask("check", [k])}
        known = [key for key in keys if key in self._known]
        values = dict(zip(known, (known and self._ask("multi_get", known)) or (), strict=False))
        unknown = _BEFORE_START if self._store else _GONE
        return [pickle.loads(values[key]) if key in values else unknown for key in keys]

    def _post_position(self, key: str, position: Position) -> None:
        self._ask("multi_set", [key], [pickle.dumps(position)])

    def _post(self, key: str, label: Any, value: Any) -> None:
        """Each piece carries the label, since a later message may overwrite it during a read."""
        data = pickle.dumps(value)
        starts = range(0, len(data), _LONGEST_VALUE)
        pieces = [pickle.dumps((label, len(starts), data[n : n + _LONGEST_VALUE])) for n in starts]
        for number, piece in reversed(list(enumerate(pieces))):
            self._ask("multi_set", [f"{key}/{number}"], [piece])

    def _read(self, key: str, label: Any) -> list[Any]:
        """The value alone in a list, or an empty list if the key holds no such message."""
        pieces, count = list[bytes](), 1 if self._ask("check", [f"{key}/0"]) else 0
        while len(pieces) < count and (stored := self._ask("multi_get", [f"{key}/{len(pieces)}"])):
            found, count, piece = pickle.loads(stored[0])
            if found != label:
                return []
            pieces.append(piece)
        return [pickle.loads(b"".join(pieces))] if pieces and len(pieces) == count else []

    def _ask(self, method: str, keys: list[str], *values: Any) -> Any:
        """``None`` once the store is gone."""
        try:
            full_keys = self._store and [f"{self._prefix}/{key}" for key in keys]
            return self._store and getattr(self._store, method)(full_keys, *values)
        except dist.DistError:
            self._store = None
            return None


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())
