"""The copy that one trial trains. Of a long list of rows, it copies only those that are read."""

from collections import UserList
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_glorot.capture.private_copy import IMMUTABLE, PrivateCopy

_LONG_LIST = 1000


class TrialCopy(PrivateCopy):
    """Its original is a copy too, so a stream that can be read there is not the user's."""

    def __init__(self, *, share_arrays: bool) -> None:
        super().__init__(share_arrays=share_arrays, share_streams=True)
        self._is_on_demand = False

    @override
    def _make(self, value: Any) -> Any:
        if type(value) is not list or len(value) < _LONG_LIST:
            return super()._make(value)
        if IMMUTABLE.issuperset(map(type, value)):
            return list(value)
        if isinstance(value[0], Tensor):  # torch's functions take only a real list of these.
            return super()._make(value)
        twin = self._remember(value, _RowsOnDemand(value, self._on_demand))
        # Three rows stand for all. The first brings the classes and any storage that rows share,
        # the second gives the size of a row, and the last is shared if all would be too large.
        self._copy(value[0])
        before = self._bytes_seen
        self._copy(value[1])
        self._bytes_seen += (self._bytes_seen - before) * len(value)
        self._copy(value[-1])
        return twin

    @override
    def _fits(self, size: int) -> bool:
        """Sharing needs a dispatch mode, which cannot be entered in the middle of a trial."""
        return super()._fits(size) or (self._is_on_demand and not self._is_sharing)

    def _on_demand(self, row: Any) -> Any:
        self._is_on_demand = True
        return self.of(row)


class _RowsOnDemand(UserList):
    """Reading a row copies that row. Anything else copies them all, as ``data``."""

    def __init__(self, rows: Sequence[Any], copy: Callable[[Any], Any] = lambda row: row) -> None:
        self._rows, self._copy = rows, copy

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(map(self._copy, self._rows))

    def __len__(self) -> int:
        return len(vars(self).get("data", self._rows))

    def __getitem__(self, index: Any) -> Any:
        if "data" in vars(self):
            return self.data[index]
        found = self._rows[index]
        return list(map(self._copy, found)) if isinstance(index, slice) else self._copy(found)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned gets a plain list."""
        return list, (self.data,)
