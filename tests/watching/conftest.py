"""A watch looks at the whole process, in which other tests have left their optimizers."""

import pytest
from torch.optim import Optimizer

from lightning_glorot.watching.models import instances_of


@pytest.fixture(autouse=True)
def _no_earlier_optimizers(monkeypatch):
    earlier = instances_of(Optimizer)
    ids = set(map(id, earlier))
    monkeypatch.setattr(
        "lightning_glorot.watching.discovery.instances_of",
        lambda kind: [value for value in instances_of(kind) if id(value) not in ids],
    )
    yield earlier  # While they are held, no new object gets their ids.
