"""The README's code and the examples run."""

import re
from pathlib import Path

import pytest

from tests import zoo
from tests.cli.test_cli import QUICK, RUN, glorot  # noqa: F401
from tests.helpers import ROOT, python, read_events
from tests.monitoring.test_distributed import torchrun


def test_the_readme_prints_what_it_says():
    readme = (ROOT / "README.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.S))
    promised = re.search(r"```text\n(.*?)```", readme, re.S)[1]
    assert promised in python("-c", code).stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/paper/*.yaml")), ids=lambda p: p.stem)
def test_the_papers_networks(glorot, path):  # noqa: F811
    glorot(
        "fit",
        "--config",
        path,
        *QUICK,
        "--trainer.max_steps=1",
        "--trainer.enable_checkpointing=false",
    )
    assert (
        read_events(RUN).Histograms("activations/04_activations.3")[0].histogram_value.num
        == 300_000
    )


def test_own_model_alone_and_sharded():
    script = ROOT / "examples/own_model.py"
    assert python(script, "--steps=3").stdout.count("residual") == 4
    assert torchrun(script, "--steps=3", "--devices=2", "--strategy=fsdp2").count("residual") == 4


def test_the_fine_tuning_examples_on_small_models():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    zoo.hf_resnet()[0].save_pretrained("resnet")
    GPT2LMHeadModel(GPT2Config(vocab_size=2, n_embd=8, n_layer=2, n_head=2)).save_pretrained("gpt2")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "import": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("gpt2")
    for name, blocks in (("resnet", 3), ("gpt2", 2)):
        done = python(ROOT / f"examples/finetune_{name}.py", f"--model={name}", "--steps=2")
        assert done.stdout.count(" residual ") == blocks and "stopped measuring" not in done.stderr


def test_transferring_a_rate():
    printed = python(
        ROOT / "examples/transfer_rate.py", "--shallow=2", "--deep=4", "--steps=5"
    ).stdout
    rates = dict(re.findall(r"^  (.+?) +learning rate (\S+)", printed, re.M))
    assert len(rates) == 4 and float(rates["1/L rule"]) == pytest.approx(
        float(rates["unchanged"]) / 2, rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("plain_loop", []), ("fabric_loop", ["--devices=2"]), ("transformers_trainer", [])],
)
def test_the_examples_of_other_loops(name, arguments):
    done = python(ROOT / f"examples/{name}.py", "--steps=20", *arguments)
    assert "backprop_std" in done.stdout and done.stdout.count("No fault found") == 1
    assert done.stderr.count("lightning-glorot:") == done.stderr.count("No fault found in 20 ") == 1
    (events,) = Path("runs").rglob("events.*")
    assert read_events(events.parent).Tags()["histograms"]
