"""A model and data of one's own, for sweep.yaml: tell apart the two arms of a spiral."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(LightningModule):
    def __init__(self, depth: int = 2, lr: float = 0.01) -> None:
        super().__init__()
        hidden = [m for _ in range(depth) for m in (nn.Linear(32, 32), nn.ReLU(), nn.Dropout(0.05))]
        self.net, self.lr = nn.Sequential(nn.Linear(2, 32), *hidden, nn.Linear(32, 2)), lr

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self._evaluate("test", *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)

    def _evaluate(self, stage: str, x: Tensor, y: Tensor) -> None:
        logits = self.net(x)
        self.log(f"{stage}_loss", F.cross_entropy(logits, y), sync_dist=True)
        self.log(f"{stage}_error", (logits.argmax(1) != y).float().mean(), sync_dist=True)


class Spiral(LightningDataModule):
    def train_dataloader(self) -> DataLoader:
        return DataLoader(_spiral(0), batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(_spiral(1), batch_size=512)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(_spiral(2), batch_size=512)


def _spiral(seed: int, size: int = 512) -> TensorDataset:
    generator, arms = torch.Generator().manual_seed(seed), torch.arange(size) % 2
    radius = 3 * torch.rand(size, generator=generator)
    points = torch.view_as_real(torch.polar(radius, 2 * radius + torch.pi * arms))
    return TensorDataset(points + 0.15 * torch.randn(size, 2, generator=generator), arms)
