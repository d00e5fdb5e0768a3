"""Trains with the real DeepSpeed and bitsandbytes, which change their process."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_glorot as lg
from tests.helpers import free_port
from tests.observe.plain import network, recorded, sgd, train, unwatched, warned

BUCKETS = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}


def under_deepspeed(watching, stage, precision=None):
    import deepspeed

    model, losses = network(), []
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, **BUCKETS},
        **({precision: {"enabled": True}} if precision else {}),
    }
    optimizer = torch.optim.AdamW(groups, 1e-2)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    dtype = next(model.parameters()).dtype
    with watching(engine, optimizer, log_dir="logs", strict=True) as monitor:
        for x in torch.randn(20, 32, 8):
            engine.backward(
                loss := F.cross_entropy(engine(x.to(dtype)).float(), x[:, :3].argmax(1))
            )
            engine.step()
            losses.append(loss.item())
    return losses, monitor


def check_deepspeed(stage, precision=None):
    losses, monitor = under_deepspeed(lg.watch, stage, precision)
    assert losses == under_deepspeed(unwatched, stage, precision)[0]
    assert recorded() == pytest.approx(torch.tensor(losses).view(10, 2).mean(1).tolist(), rel=1e-3)
    assert monitor.snapshot.layers["1"].backprop_std > 0 and not warned(monitor)
    assert ("DeepSpeed" in " ".join(monitor.snapshot.not_measured)) == (stage > 0)


def check_transformers_under_deepspeed():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from lightning_glorot.integrations.transformers import GlorotCallback

    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    arguments = TrainingArguments(
        "run",
        max_steps=3,
        deepspeed=config | {"zero_optimization": {"stage": 2, **BUCKETS}},
        gradient_accumulation_steps=2,
        logging_steps=1,
        optim="adamw_torch",
        save_strategy="no",
        report_to=[],
    )
    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=99))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (64, 8))]
    callback = GlorotCallback("logs", strict=True)
    (trainer := Trainer(model, arguments, train_dataset=rows, callbacks=[callback])).train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert recorded() == pytest.approx(logged, rel=1e-3) and not warned(callback)
    assert len(callback.snapshot.layers) == 6


def check_quantized_weights():
    import bitsandbytes as bnb

    for first in (bnb.nn.Linear8bitLt(8, 64, has_fp16_weights=False), bnb.nn.Linear4bit(8, 64)):
        model = nn.Sequential(first.requires_grad_(False).to("cpu"), nn.ReLU(), nn.Linear(64, 3))
        with lg.watch(model, optimizer := sgd(model[2]), strict=True) as monitor:
            train(model, optimizer, 3)
        assert monitor.snapshot.parameters["0.weight"].weights is None and not warned(monitor)
        assert any("quantized" in note for note in monitor.snapshot.not_measured)


if __name__ == "__main__":
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_PORT=str(free_port()))
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    check_quantized_weights()
    for setting in ([0], [1], [2], [2, "bf16"], [3]):
        check_deepspeed(*setting)
    check_transformers_under_deepspeed()
