"""Watch a residual CNN of your own, on one device or many.

python examples/own_model.py
python examples/own_model.py --devices 2 --strategy ddp
torchrun --nproc-per-node 2 examples/own_model.py --devices 2 --strategy fsdp2
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from lightning_glorot import GlorotMonitor, ShapesetDataModule


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.relu(self.norm(self.conv(x)), inplace=True)


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = (Block(16) for _ in range(4))
        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 9))
        self.net = nn.Sequential(nn.Conv2d(1, 16, 4, stride=2), *blocks, *head)

    def configure_model(self) -> None:
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--strategy", default="auto", help="ddp, ddp_spawn or fsdp2")
    args = parser.parse_args()

    sharded = ModelParallelStrategy(args.devices * args.nodes, tensor_parallel_size=1)
    monitor = GlorotMonitor(probe_batch="live")  # Live histograms pool the batches of all ranks.
    trainer = L.Trainer(
        callbacks=[monitor],
        max_steps=args.steps,
        limit_val_batches=0,
        devices=args.devices,
        num_nodes=args.nodes,
        strategy=sharded if args.strategy == "fsdp2" else args.strategy,
    )
    trainer.fit(Classifier(), ShapesetDataModule(batch_size=32))
    trainer.print(monitor.snapshot)
