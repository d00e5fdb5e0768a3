"""One training run, as each kind of loop would make it. Each takes the monitor's options."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import lightning_glorot as lg
from tests.helpers import Task, fingerprint, make_trainer, nothing_is_hooked

LOSS_SCALE = 2.0**10


@dataclass
class Setting:
    dtype: torch.dtype | None = None
    accumulate: int = 1
    clip: float | None = None
    optimizer: object = field(default=partial(torch.optim.SGD, lr=0.05, momentum=0.9))
    scale: float = LOSS_SCALE
    steps: int = 3

    def scaler(self):
        return torch.amp.GradScaler("cpu", self.scale, enabled=self.dtype == torch.float16)


SETTINGS = {
    "plain": Setting(),
    "bf16": Setting(torch.bfloat16),
    "fp16": Setting(torch.float16),
    "accumulate": Setting(accumulate=3),
    "clip": Setting(clip=0.01),
}


class Model(Task):
    def forward(self, batch):
        return {"loss": self.loss(batch)}


def in_lightning(model, batch, setting, options, log_dir):
    monitor = options and lg.GlorotMonitor(**options)
    scaler = setting.scaler() if setting.dtype == torch.float16 else None
    kind = "16-mixed" if scaler else "bf16-mixed"
    trainer = make_trainer(
        *filter(None, [monitor]),
        plugins=setting.dtype and MixedPrecision(kind, "cpu", scaler),
        accumulate_grad_batches=setting.accumulate,
        gradient_clip_val=setting.clip,
        max_steps=setting.steps,
        logger=bool(log_dir) and TensorBoardLogger(log_dir, "", "", default_hp_metric=False),
    )
    trainer.fit(model, DataLoader([batch] * setting.steps * setting.accumulate, batch_size=None))
    return monitor


def in_plain_loop(model, batch, setting, options, log_dir):
    optimizer, scaler = model.configure_optimizers(), setting.scaler()
    watching = options and lg.watch(model, optimizer, scaler=scaler, log_dir=log_dir, **options)
    with watching or nullcontext() as monitor:
        for _ in range(setting.steps):
            optimizer.zero_grad()
            for _ in range(setting.accumulate):
                with torch.autocast("cpu", setting.dtype, enabled=bool(setting.dtype)):
                    loss = model(batch)["loss"]
                if monitor:
                    monitor.observe(loss)
                scaler.scale(loss / setting.accumulate).backward()
            if setting.clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), setting.clip)
            scaler.step(optimizer)
            scaler.update()
    return monitor


def transformers_trainer(model, batch, setting, callbacks, **arguments):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    arguments = {
        "max_steps": setting.steps,
        "gradient_accumulation_steps": setting.accumulate,
        "max_grad_norm": setting.clip or 0,
        "bf16": setting.dtype == torch.bfloat16,
        "per_device_train_batch_size": 1,
        "save_strategy": "no",
        "lr_scheduler_type": "constant",
        "report_to": [],
        "remove_unused_columns": False,
        **arguments,
    }
    trainer = Trainer(
        model,
        TrainingArguments("run", use_cpu=True, disable_tqdm=True, seed=0, **arguments),
        train_dataset=[0] * 99,
        data_collator=lambda rows: {"batch": batch},
        optimizers=(model.configure_optimizers(), None),
        callbacks=callbacks,
    )
    trainer.remove_callback(PrinterCallback)
    if setting.dtype == torch.float16:  # Accelerate sets this up by itself only on a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = setting.scaler(), True
        accelerator.state._mixed_precision = "fp16"
    return trainer


def in_transformers(model, batch, setting, options, log_dir):
    from lightning_glorot.integrations.transformers import GlorotCallback

    monitor = options and GlorotCallback(log_dir, **options)
    transformers_trainer(model, batch, setting, [monitor] if monitor else []).train()
    return monitor


LOOPS = [in_lightning, in_plain_loop, in_transformers]


def train(loop, build, setting=SETTINGS["plain"], log_dir=None, **options):
    """Without options there is no monitor. ``probe_batch=True`` means the training batch."""
    seed_everything(0, verbose=False)
    net, batch = build()
    model = Model(net, setting.optimizer)
    if options.get("probe_batch") is True:
        options |= {"probe_batch": batch, "loss_fn": lambda model, batch: model.loss(batch)}
    monitor = loop(model, batch, setting, options and {"strict": True, **options}, log_dir)
    assert nothing_is_hooked()
    return fingerprint(model), monitor
