"""Forks two ranks for each program, and saves what each has seen."""

import json
import multiprocessing
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Imported before the forks, to save time.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_glorot import watch
from tests.helpers import free_port
from tests.observe.plain import network, sgd, train, warned


def under_join(model, rank, steps=(14, 18)):
    model = DistributedDataParallel(model)
    with watch(model, optimizer := sgd(model), strict=True) as monitor, model.join():
        train(model, optimizer, steps[rank])
    return monitor


def under_join_with_rank_0_longer(model, rank):
    return under_join(model, rank, (18, 14))


def only_rank_0_stays(model, rank):
    model = DistributedDataParallel(model)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        train(model, optimizer, 10)
        if rank:
            sys.exit(0)
    return monitor


def rank_0_leaves_with_the_store(model, rank):
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        train(model, optimizer, 3)
        time.sleep(3 * rank)
        train(model, optimizer, 37 * rank)
    return monitor


def only_rank_0_watches(model, rank):
    model = DistributedDataParallel(model)
    if rank:
        return train(model, sgd(model), 40)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        train(model, optimizer, 40)
    return monitor


def all_arrive(model, rank):
    """Its share is more than the store takes at once."""
    model = DistributedDataParallel(model)
    with watch(model, optimizer := sgd(model), strict=True) as monitor:
        train(model, optimizer, 10)
        assert monitor._run.monitor.ranks.combine("large", 10, bytes(9 << 20), b"".join) == bytes(
            18 << 20
        )
    return monitor


def run_rank(program, rank, port):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=4), 2, rank)
    model = network()
    torch.manual_seed(rank)
    if monitor := program(model, rank):
        snapshot = monitor.snapshot
        is_noted = any("late or had left" in note for note in snapshot.not_measured)
        seen = (
            snapshot.step,
            snapshot.layers["1"].activations.num // 1024,
            is_noted,
            warned(monitor),
        )
        Path(f"{program.__name__}-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        fork, port = multiprocessing.get_context("fork"), free_port()
        ranks = [fork.Process(target=run_rank, args=(globals()[name], n, port)) for n in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
        assert [rank.exitcode for rank in ranks] == [0, 0], name
