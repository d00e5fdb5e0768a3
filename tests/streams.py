"""A run that writes down each batch, and can be killed. Its arguments come as JSON."""

import json
import multiprocessing
import os
import signal
import sys
import zlib
from pathlib import Path

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_glorot as lg
from tests.helpers import make_trainer


def checksums(images):
    return [zlib.crc32(image.numpy().tobytes()) for image in images]


class Recording(lg.MLP):
    kill_at = None
    name = "run"

    def note(self, stage, value):
        with Path(f"{self.name}-{stage}-{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps(value), file=file)

    def training_step(self, batch, batch_idx):
        if self.global_step == self.kill_at:
            os.killpg(0, signal.SIGKILL)  # The test gave this run a process group of its own.
        self.note("train", checksums(batch[0]))
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.note("test", checksums(batch[0]))
        super().test_step(batch, batch_idx)

    def on_train_end(self):
        self.note("weights", checksums(p.detach() for p in self.parameters()))

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches  # It starts the loader early, as schedulers do.
        return super().configure_optimizers()


def noted(name, stage, rank=0):
    return [
        json.loads(line) for line in Path(f"{name}-{stage}-{rank}.jsonl").read_text().splitlines()
    ]


def run(name, source=None, workers=0, kill_at=None, resume=None, test=False, **options):
    seed_everything(0, verbose=False)
    shared = {"batch_size": 4, "num_workers": workers}
    data = lg.ImageDataModule(source, **shared) if source else lg.ShapesetDataModule(**shared)
    model = Recording(data.input_size, data.num_classes, [3])
    model.name, model.kill_at = name, kill_at
    saver = ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1)
    defaults = {
        "max_steps": 13,
        "limit_val_batches": 1,
        "val_check_interval": 2,
        "num_sanity_val_steps": 0,
    }
    trainer = make_trainer(saver, enable_checkpointing=True, **{**defaults, **options})
    trainer.fit(model, data, ckpt_path=resume, weights_only=True)
    trainer.save_checkpoint(f"{name}/final.ckpt", weights_only=False)
    if test:
        model.note("error", trainer.test(model, data, verbose=False)[0]["test_error"])


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    for arguments in sys.argv[2:]:
        run(**json.loads(arguments))
