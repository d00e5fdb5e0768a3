"""Watch a pre-trained image model being fine-tuned. It downloads the weights.

pip install '.[examples]'
python examples/finetune_resnet.py [--model google/vit-base-patch16-224]
"""

import argparse

import lightning as L
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForImageClassification

from lightning_glorot import GlorotMonitor, ShapesetDataModule


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(
            name, num_labels=9, ignore_mismatched_sizes=True
        ).train()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images = F.interpolate(batch[0], 224).expand(-1, 3, -1, -1)
        loss = self.model(pixel_values=images, labels=batch[1]).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    # Shapeset's own probe batch of 300 would be too large at 224 pixels.
    monitor = GlorotMonitor(probe_batch="live")
    trainer = L.Trainer(callbacks=[monitor], max_steps=args.steps, limit_val_batches=0)
    trainer.fit(FineTuner(args.model), ShapesetDataModule(batch_size=4, pixels="centered"))
    print(monitor.snapshot)
