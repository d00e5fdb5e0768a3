"""Run by each rank: trains without and with monitors, and saves what the test compares."""

import gc
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests.helpers import Task, fingerprint, make_trainer
from tests.monitoring.test_bit_identity import Manual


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


class Contrastive(PerRank):
    """Rank 1 runs out of memory on the probe batch, just before a collective."""

    def loss(self, batch):
        logits = self.net(batch[0])
        if len(logits) == 4 and self.global_rank == 1 and self.global_step == 1:
            raise torch.OutOfMemoryError("The probe batch does not fit.")
        gathered = self.all_gather(logits, sync_grads=True).flatten(0, 1)
        return (logits @ gathered.T).logsumexp(1).mean()


class ShardedAndFailing(Sharded):
    """The same between two sharded layers."""

    def on_fit_start(self):
        self.net[2].register_forward_hook(self.fail)

    def fail(self, module, args, output):
        if len(output) == 4 and self.global_rank == 1 and self.global_step == 1:
            raise torch.OutOfMemoryError("The unsharded layer does not fit.")


class FSDP1OnCPU(FSDPStrategy):
    """Lightning's own strategy wants GPUs, though torch's FSDP does not."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    def barrier(self, name=None):
        torch.distributed.barrier()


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
        elif case == "fixed":
            run(case, Unlike, "ddp", lg.Initialize("lsuv"), **options)
            monitor = lg.GlorotMonitor(100, strict=True, stop_on_error=True)
            run("stopped", Poisoned, "ddp", monitor, log_every_n_steps=2, **options)
        elif case == "memory":
            for task, strategy in (
                (Contrastive, DDPStrategy),
                (ShardedAndFailing, CASES["fsdp2"][1]),
            ):
                monitor = lg.GlorotMonitor(probe_batch=[part[:4] for part in batch_of(0)])
                run(f"{task.__name__}-alone", task, strategy(), **options)
                run(task.__name__, task, strategy(), monitor, **options)
        elif case == "fsdp1":
            strategy = FSDP1OnCPU if accelerator == "cpu" else FSDPStrategy
            run(f"{case}-alone", PerRank, strategy(), **options)
            run(f"{case}-live", PerRank, strategy(), lg.GlorotMonitor(1, strict=True), **options)
            with pytest.raises(ValueError, match="FSDP1"):
                run("refused", PerRank, strategy(), lg.Initialize(), **options)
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
    # A gloo thread that frees a tensor while Python exits aborts the process. The threads end with
    # their group, which the trainers' cycles hold too.
    gc.collect()
    torch.distributed.destroy_process_group()
