"""Communication between ranks. Every rank must make these calls, whatever it has seen."""

import atexit
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import InputError, describe, release_frames
from lightning_glorot._utils.tensors import is_sharded, tensors_in

Share = TypeVar("Share")
Result = TypeVar("Result")

_SECONDS_FOR_ROLL_CALL = 60
_SECONDS_BEFORE_EXIT = 0.2


def combine(share: Share, function: Callable[[list[Share]], Result]) -> Result:
    """Apply ``function``, which must not raise, to all ranks' shares; each rank gets the result."""
    if is_alone():
        return function([share])
    _register_pause_at_exit()
    shares: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(share, shares)
    result: list[Any] = [function(shares) if shares else None]
    dist.broadcast_object_list(result)
    return result[0]


@cache
def _register_pause_at_exit() -> None:
    """Our last collective may come just before the program ends.

    Gloo's threads take the GIL to free its tensors, and abort the process if Python is shutting
    down by then. Nothing tells when they are done, and ``destroy_process_group`` does not wait for
    them while a model holds the group.
    """
    atexit.register(time.sleep, _SECONDS_BEFORE_EXIT)


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """Whether any rank's flag is set. It is cheaper than ``combine``."""
    if is_alone():
        return flag
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count)
    return bool(count)


class _BeforeCollectives(torch_internals.DispatchMode):
    """Calls a function before each operation that communicates with other ranks."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, tensors_in(args))):
            return NotImplemented  # DTensor then makes its own calls, and this mode sees them.
        # The ranks cannot meet before a send or a wait, which need not happen on all of them.
        if "c10d" in func.namespace and not re.search("send|recv|wait|wrap", func.name()):
            with torch_internals.hidden_from_modes():
                self._check()
        return func(*args, **(kwargs or {}))


class _OtherRankFailed(RuntimeError):
    """An error that every rank already knows of."""


@contextmanager
def fail_together() -> Iterator[None]:
    """If one rank raises inside, all do, so that none is left waiting for it.

    The ranks meet before each collective and at the end. A rank that has failed comes to the next
    meeting, whichever that is, and brings its error.
    """
    if is_alone():
        yield
        return

    def meet(at: str, failure: str = "") -> None:
        places, failures = zip(*combine((at, failure), list), strict=True)
        if not failure and any(failures):
            raise _OtherRankFailed(f"On another rank: {max(failures)}")
        if not failure and len(set(places)) > 1:
            raise _OtherRankFailed("The ranks made different numbers of collective calls.")

    try:
        with _BeforeCollectives(lambda: meet("collective")):
            yield
    except _OtherRankFailed:
        raise
    except Exception as error:
        release_frames(error)  # The meeting needs memory too.
        meet("failure", describe(error))
        raise
    meet("end")


def without_collectives() -> AbstractContextManager[Any]:
    """Raise at the first collective, in a pass that the other ranks may not be making."""

    def refuse() -> None:
        raise RuntimeError("it communicates with other ranks")

    return nullcontext() if is_alone() else _BeforeCollectives(refuse)


class RollCall:
    """Checks that all ranks have made an object, without a collective, which would hang if not."""

    _made: ClassVar[Counter[str]] = Counter()

    def __init__(self, name: str) -> None:
        self._name, self._key = name, f"lightning_glorot/{name}/{self._made[name]}"
        self._made[name] += 1
        if not is_alone():
            torch_internals.default_store().add(self._key, 1)

    def check(self) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_ROLL_CALL
        while (
            not is_alone()
            and torch_internals.default_store().add(self._key, 0) < dist.get_world_size()
        ):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Only some ranks have called {self._name}. Call it on every rank: they "
                    "measure together, and only rank 0 prints and writes."
                )
            time.sleep(0.01)


def share_parameters(model: nn.Module) -> None:
    """Give every rank the first one's values, whichever device the model is on."""
    if is_alone():
        return
    needs_gpu = dist.get_backend() == "nccl"
    for parameter in (p.detach() for p in model.parameters() if p.requires_grad):
        values = (parameter.cuda() if needs_gpu else parameter).contiguous()
        dist.broadcast(values, 0)
        parameter.copy_(values)


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())
