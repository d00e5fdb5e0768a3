"""What is particular to the transformers Trainer. The rest is in test_every_loop.py."""

from pathlib import Path

import pytest
import torch

import lightning_glorot as lg
from lightning_glorot.integrations.transformers import GlorotCallback
from tests import zoo
from tests.helpers import nothing_is_hooked, read_events
from tests.loops import Model, Setting, transformers_trainer
from tests.monitoring.test_every_loop import vanishing
from tests.observe.plain import recorded


def trainer_for(build, callback, steps, **arguments):
    net, batch = build()
    return transformers_trainer(Model(net), batch, Setting(steps=steps), [callback], **arguments)


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_run_goes_on_counting_and_repeats_no_finding(restore, capsys):
    before, after = GlorotCallback(every_n_steps=1), GlorotCallback("resumed", every_n_steps=1)
    trainer_for(vanishing, before, 4, save_strategy="steps", save_steps=4).train()
    assert "vanishing" in capsys.readouterr().out
    assert len(list(Path("run").glob("runs/*/glorot/events*"))) == 1

    trainer = trainer_for(vanishing, after, 6, restore_callback_states_from_checkpoint=restore)
    trainer.train(resume_from_checkpoint=True)
    events = read_events("resumed")
    assert [event.step for event in events.Scalars(events.Tags()["scalars"][0])] == [4, 5]
    assert after.findings == before.findings != [] and "vanishing" not in capsys.readouterr().out


def test_a_nan_between_measurements_is_found_and_can_stop_the_trainer():
    def poison(module, args, output):
        return output / (trainer.state.global_step != 3)

    callback = GlorotCallback(every_n_steps=1000, stop_on_error=True)
    trainer = trainer_for(zoo.mlp, callback, 50, logging_steps=5)
    trainer.model.net.register_forward_hook(poison)
    trainer.train()
    assert trainer.state.global_step <= 6 and callback.findings[0].rule == "non_finite"
    assert nothing_is_hooked()


def test_a_lightning_monitor_is_refused():
    with pytest.raises(ValueError, match="GlorotCallback"):
        trainer_for(zoo.mlp, lg.GlorotMonitor(), 1)


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_the_recorded_loss_and_steps_are_the_trainers_own(has_own_loss):
    """Under accumulation, with a short last step. A loss such as DPO's ignores the model's own."""
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    class Own(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).logits.square().mean()

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = (Own if has_own_loss else Trainer)(
        model,
        TrainingArguments("run", num_train_epochs=2, report_to=[], **quiet, **batches),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (20, 8))],
        callbacks=[GlorotCallback("logs", strict=True)],
    )
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert recorded() == pytest.approx([entry["loss"] for entry in logged], abs=1e-4)
    norms = [entry["grad_norm"] for entry in logged]
    assert recorded(name="gradient_norm") == pytest.approx(norms, rel=1e-3) and len(logged) == 6
