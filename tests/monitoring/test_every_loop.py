"""Lightning, a plain loop and the transformers Trainer pass the same tests."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn

from tests import zoo
from tests.helpers import all_tags, read_events
from tests.loops import LOOPS, SETTINGS, Setting, in_lightning, in_transformers, train
from tests.monitoring.test_bit_identity import compiled_function, compiled_module, is_trainable

OTHER_LOOPS = pytest.mark.parametrize("loop", LOOPS[1:])


@OTHER_LOOPS
@pytest.mark.parametrize(
    ("model", "setting"), [(m, s) for m in zoo.ZOO for s in SETTINGS if is_trainable(m, s, "cpu")]
)
def test_training_is_bit_identical(loop, model, setting):
    """Lightning's part of this matrix is in test_bit_identity.py, with all of its monitors."""
    if loop is in_transformers and model in ("lazy", "sparse_embedding"):
        pytest.skip("this Trainer cannot train it, even with no monitor")
    run = partial(train, loop, zoo.ZOO[model], replace(SETTINGS[setting], steps=2))
    alone, _ = run()
    for probe_batch in ("live", True):
        watched, monitor = run(every_n_steps=1, probe_batch=probe_batch)
        assert watched == alone, probe_batch
        layers = monitor.snapshot.layers.values()
        assert layers and all(layer.activations.num for layer in layers)


def vanishing():
    layers = [module for _ in range(12) for module in (nn.Linear(16, 16), nn.Sigmoid())]
    return nn.Sequential(*layers, nn.Linear(16, 4)), (torch.randn(64, 16), torch.arange(64) % 4)


def scalars(folder):
    events = read_events(folder)
    ours = set(events.Tags()["scalars"]) - {"loss", "epoch"}
    values = {(tag, e.step): e.value for tag in ours for e in events.Scalars(tag)}
    return values, set(all_tags(events)) - {"loss", "epoch"}


@OTHER_LOOPS
@pytest.mark.parametrize(
    "setting",
    [
        *SETTINGS.values(),
        Setting(torch.float16, accumulate=2, clip=0.01),
        Setting(torch.float16, optimizer=partial(torch.optim.AdamW, fused=True)),
        Setting(torch.float16, scale=2.0**19, steps=6),
    ],
    ids=[*SETTINGS, "all at once", "fused", "skipped steps"],
)
def test_the_tags_values_and_findings_are_those_of_lightning(loop, setting):
    def run(loop):
        _, monitor = train(loop, vanishing, setting, loop.__name__, every_n_steps=2)
        findings = [(f.rule, f.severity, f.layers, f.remedy) for f in monitor.findings]
        return *scalars(loop.__name__), findings

    (expected, expected_tags, expected_findings), (values, tags, findings) = (
        run(in_lightning),
        run(loop),
    )
    assert tags == expected_tags and len(tags) > 100
    assert values == approx(expected, rel=1e-4, abs=1e-12, nan_ok=True)
    assert findings == expected_findings != []


@pytest.mark.filterwarnings("ignore::UserWarning:torch._inductor")
@OTHER_LOOPS
@pytest.mark.parametrize("build", [compiled_module, compiled_function])
def test_compiled_code_gives_the_same_bits_and_every_layer(loop, build):
    results = []
    for options in ({}, {"every_n_steps": 1}):
        torch.compiler.reset()
        result, monitor = train(loop, build, Setting(steps=12), **options)
        results.append(result)
    assert results[0] == results[1]
    assert len(monitor.snapshot.layers) >= 3 and not monitor.snapshot.not_measured


@pytest.mark.parametrize("loop", LOOPS)
def test_a_finding_is_printed_once(loop, capsys):
    _, monitor = train(loop, vanishing, Setting(steps=6), every_n_steps=1)
    during, summary = capsys.readouterr()
    assert during.count(monitor.findings[0].rule) == summary.count(monitor.findings[0].rule) == 1
