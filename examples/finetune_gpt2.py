"""Watch a pre-trained language model being fine-tuned. It downloads the weights.

pip install '.[examples]'
python examples/finetune_gpt2.py
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_glorot import GlorotMonitor


class FineTuner(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens: Tensor) -> Tensor:
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text()).input_ids
    windows = torch.tensor(tokens).unfold(0, 64, 64)
    monitor = GlorotMonitor()
    trainer = L.Trainer(callbacks=[monitor], max_steps=args.steps, enable_checkpointing=False)
    trainer.fit(FineTuner(args.model), DataLoader(windows, batch_size=2, shuffle=True))
    print(monitor.snapshot)
