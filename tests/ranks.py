"""Run by each rank: trains without and with monitors, and saves what the test compares."""

import os
import pickle
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests.helpers import Task, fingerprint, make_trainer
from tests.test_promise import Manual


def network():
    seed_everything(0, verbose=False)
    layers = [nn.Linear(8, 9), nn.BatchNorm1d(9), nn.ReLU(True), nn.Linear(9, 8), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(8, 3))


def batch_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(6, 8, generator=generator) * (1 + 9 * rank), torch.arange(6) % 3


class PerRank(Task):
    def train_dataloader(self):
        return DataLoader([batch_of(self.global_rank)] * 4, batch_size=None)


class Sharded(PerRank):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for module in (self.net[0], self.net[3], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Branching(PerRank):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss + 0 * batch[0].sigmoid().sum() if self.global_rank else loss


class Unlike(PerRank):
    def on_fit_start(self):
        torch.manual_seed(self.global_rank)


class Poisoned(PerRank):
    def train_dataloader(self):
        x, y = batch_of(0)
        return DataLoader([(x, y), (x / (1 - self.global_rank), y)] * 2, batch_size=None)


class ManualPerRank(Manual, PerRank):
    pass


class Keep(Callback):
    def __init__(self, name):
        self.name, self.first = name, None

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        monitors = [c for c in trainer.callbacks if isinstance(c, lg.GlorotMonitor)]
        if monitors and batch_idx == 1:
            self.first = monitors[0].snapshot

    def on_train_end(self, trainer, task):
        result = pickle.dumps((fingerprint(task), self.first))
        Path(f"{self.name}-{trainer.global_rank}.pickle").write_bytes(result)


def fails_on_rank_1(task, batch):
    return task.loss(batch) / (1 // (1 - task.global_rank))


def run(name, task, strategy, *monitors, **options):
    logger = TensorBoardLogger("logs", name, 0)
    trainer = make_trainer(
        Keep(name),
        *monitors,
        strategy=strategy,
        logger=logger,
        use_distributed_sampler=False,
        **options,
    )
    trainer.fit(task(network()))


NODES = int(os.environ.get("GROUP_WORLD_SIZE", 1))
CASES = {
    "ddp": (PerRank, DDPStrategy),
    "static": (PerRank, lambda: DDPStrategy(static_graph=True)),
    "branching": (Branching, DDPStrategy),
    "manual": (ManualPerRank, DDPStrategy),
    "fsdp2": (Sharded, lambda: ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)),
}


def main(accelerator, *cases):
    options = {
        "accelerator": accelerator,
        "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
        "num_nodes": NODES,
    }
    for case in cases:
        if case == "fault":
            monitor = lg.GlorotMonitor(loss_fn=fails_on_rank_1)
            run(case, PerRank, "ddp", monitor, **options)
        elif case == "mended":
            run(case, Unlike, "ddp", lg.Initialize("lsuv"), **options)
            monitor = lg.GlorotMonitor(100, strict=True, stop_on_error=True)
            run("stopped", Poisoned, "ddp", monitor, log_every_n_steps=2, **options)
        elif case == "fsdp1":
            run(f"{case}-alone", PerRank, "fsdp", **options)
            run(f"{case}-live", PerRank, "fsdp", lg.GlorotMonitor(1, strict=True), **options)
        else:
            task, strategy = CASES[case]
            run(f"{case}-alone", task, strategy(), **options)
            for where, batch in (("live", "live"), ("probe", batch_of(0))):
                kinds = (
                    lg.GlorotMonitor,
                    lg.SaturationMonitor,
                    lg.JacobianMonitor,
                    lg.SharpnessMonitor,
                )
                monitors = [kind(1, probe_batch=batch, strict=True) for kind in kinds]
                run(f"{case}-{where}", task, strategy(), *monitors, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
