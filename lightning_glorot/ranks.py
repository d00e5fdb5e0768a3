"""What the ranks tell each other. Every rank must call these, whatever it saw."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

Share = TypeVar("Share")
Result = TypeVar("Result")


def combine(share: Share, function: Callable[[list[Share]], Result]) -> Result:
    """Apply ``function``, which must not raise, to all ranks' shares; each rank gets the result."""
    if _is_alone():
        return function([share])
    shares: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(share, shares)
    result: list[Any] = [function(shares) if shares else None]
    dist.broadcast_object_list(result)
    return result[0]


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """Whether any rank's flag is set. It is cheaper than ``combine``."""
    if _is_alone():
        return flag
    count = torch.tensor(int(flag), device=device)
    dist.all_reduce(count)
    return bool(count)


@contextmanager
def all_or_none() -> Iterator[None]:
    """If one rank raises inside, all do, so that none waits for it afterwards."""
    try:
        yield
    except Exception as error:
        combine(f"{type(error).__name__}: {error}", max)
        raise
    if failure := combine("", max):
        raise RuntimeError(f"On another rank: {failure}")


def share_parameters(model: nn.Module) -> None:
    """Give every rank the first one's values, wherever the model lies."""
    if _is_alone():
        return
    needs_gpu = dist.get_backend() == "nccl"
    for parameter in (p.detach() for p in model.parameters() if p.requires_grad):
        values = (parameter.cuda() if needs_gpu else parameter).contiguous()
        dist.broadcast(values, 0)
        parameter.copy_(values)


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized())
