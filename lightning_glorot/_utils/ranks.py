"""Work that all ranks must do together, because the user has asked for a pass on all of them."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.errors import contain, describe
from lightning_glorot._utils.rank_exchange import RankExchange, Result, Share, is_alone
from lightning_glorot._utils.tensors import is_sharded, tensors_in


class OtherRankFailed(RuntimeError):
    """That rank has the error itself."""


def combine(share: Share, function: Callable[[list[Share]], Result]) -> Result:
    """Apply ``function`` to the shares of all ranks, which all call this and get the result."""
    exchange = _shared_exchange()
    result = exchange.combine("share", 0, share, function, is_patient=True)
    _check_attendance(exchange)
    return result


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """For ranks that we have started ourselves. It is cheaper than ``combine``."""
    if is_alone():
        return flag
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count)
    return bool(count)


@contextmanager
def fail_together(exchange: RankExchange | None = None, step: int = 0) -> Iterator[None]:
    """If one rank raises inside, all do, so that none is left waiting in a collective.

    The ranks meet before each collective and at the end. A rank that has failed comes to the next
    meeting, whichever that is, and brings its error.
    """
    if (ranks := exchange or _shared_exchange()).size == 1:
        yield
        return

    def meet(at: str, failure: str = "") -> None:
        is_needed = at == "collective" or exchange is None
        met = ranks.combine("meeting", step, (at, failure), list, is_patient=is_needed)
        places, failures = zip(*met, strict=True)
        if failure:
            return
        if any(failures):
            raise OtherRankFailed(f"On another rank: {max(failures)}")
        if len(set(places)) > 1:
            raise RuntimeError("The ranks made different numbers of collective calls.")
        if is_needed:
            _check_attendance(ranks)

    try:
        with _BeforeCollectives(lambda: meet("collective")):
            yield
    except OtherRankFailed:
        raise
    except Exception as error:
        contain(error)  # The meeting needs memory too.
        meet("failure", describe(error))
        raise
    meet("end")


def without_collectives() -> AbstractContextManager[Any]:
    """Raise at the first collective, in a pass that the other ranks may not be making."""

    def refuse() -> None:
        raise RuntimeError("it communicates with other ranks")

    return nullcontext() if is_alone() else _BeforeCollectives(refuse)


def share_parameters(model: nn.Module) -> None:
    """Give every rank the first one's values. Under NCCL, weights on the host go through a GPU."""
    if is_alone():
        return
    gpu = next((p.device for p in model.parameters() if p.is_cuda), "cuda")
    needs_gpu = dist.get_backend() == "nccl"
    for parameter in (p.detach() for p in model.parameters() if p.requires_grad):
        values = (parameter.to(gpu) if needs_gpu and parameter.is_cpu else parameter).contiguous()
        dist.broadcast(values, 0)
        parameter.copy_(values)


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


def _shared_exchange() -> RankExchange:
    return _exchange_in(None if is_alone() else torch_internals.default_store())


@lru_cache(1)
def _exchange_in(store: Any) -> RankExchange:
    return RankExchange("together")


def _check_attendance(exchange: RankExchange) -> None:
    if exchange.absent:
        raise RuntimeError(f"This needs every rank, and rank {exchange.absent[0]} did not come.")
