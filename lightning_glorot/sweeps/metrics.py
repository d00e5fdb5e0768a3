"""Which split a logged metric belongs to, by the words of its name."""

import re
from collections.abc import Mapping
from typing import Any


def split_of(name: str) -> str | None:
    """So "valLoss" and "acc/valid" belong to "validation", and "interval" to no split."""
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+", name)).lower()
    if re.search(r"\btest", words):
        return "test"
    return "validation" if re.search(r"\be?val(?!ue)", words) else None


def scalars(metrics: Mapping[str, Any], split: str | None = None) -> dict[str, float]:
    """All as floats, or those of one split."""
    return {n: float(v) for n, v in metrics.items() if split is None or split_of(n) == split}
