"""Ranks that take different numbers of steps end as they do unwatched."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_glorot import watch
from tests.helpers import python
from tests.observe.plain import network, sgd, train, warned

# For each rank: the last measured step, how many ranks it counts, and whether a note says so.
EXPECTED = {
    "all_arrive": {0: [8, 2, False], 1: [8, 2, False]},
    "under_join": {0: [8, 2, False], 1: [16, 1, True]},
    "under_join_with_rank_0_longer": {0: [16, 1, True], 1: [8, 2, False]},
    "only_rank_0_stays": {0: [8, 2, False]},
    "rank_0_leaves_with_the_store": {1: [32, 1, True]},
    "only_rank_0_watches": {0: [32, 1, True]},
}


@pytest.mark.slow
def test_a_rank_that_is_late_or_gone_costs_a_wait_and_a_note():
    python("-m", "tests.observe.uneven_ranks", *EXPECTED, GLOO_SOCKET_IFNAME="lo")
    for program, ranks in EXPECTED.items():
        for rank, expected in ranks.items():
            *seen, warnings = json.loads(Path(f"{program}-{rank}.json").read_text())
            assert seen == expected and set(warnings) <= {"replica_drift"}, (program, rank)
            assert not warnings or program == "rank_0_leaves_with_the_store"


def test_a_group_of_one_rank_has_no_replicas_to_compare():
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(network())
        with watch(model, optimizer := sgd(model), strict=True) as monitor:
            train(model, optimizer, 10)
    finally:
        dist.destroy_process_group()
    assert not warned(monitor)
