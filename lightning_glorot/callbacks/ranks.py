"""What the ranks tell each other. Every rank must call these, whatever it saw."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

Share = TypeVar("Share")
Result = TypeVar("Result")


def combine(share: Share, function: Callable[[list[Share]], Result]) -> Result:
    """Apply ``function``, which must not raise, to all ranks' shares; each rank gets the result."""
    if not (dist.is_available() and dist.is_initialized()):
        return function([share])
    shares: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(share, shares)
    result: list[Any] = [function(shares) if shares else None]
    dist.broadcast_object_list(result)
    return result[0]
