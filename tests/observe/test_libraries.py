"""What users really train on."""

import os
import sys
from pathlib import Path

import pytest
import torch

import lightning_glorot as lg
from tests.helpers import ROOT, environment, python
from tests.observe.plain import network, sgd, train, warned

# transformers behaves differently once it can import them, so they are in a folder of their own.
LIBRARIES = Path(sys.prefix, "optional")


@pytest.mark.slow
@pytest.mark.skipif(not LIBRARIES.is_dir(), reason="needs the libraries that `make test` installs")
def test_deepspeed_and_bitsandbytes():
    paths = os.pathsep.join([environment()["PYTHONPATH"], str(LIBRARIES), str(ROOT)])
    programs = os.pathsep.join([str(LIBRARIES / "bin"), os.environ["PATH"]])
    options = {"PYTHONPATH": paths, "PATH": programs, "TRITON_CACHE_DIR": str(Path.cwd())}
    python("-m", "tests.observe.with_libraries", **options)


def test_weights_that_accelerate_has_offloaded_are_named():
    from accelerate import cpu_offload

    model = network()
    cpu_offload(model[0].requires_grad_(False), torch.device("cpu"))
    with lg.watch(model, optimizer := sgd(model[2]), strict=True) as monitor:
        train(model, optimizer, 3)
    assert any("offloaded" in note for note in monitor.snapshot.not_measured)
    assert monitor.snapshot.parameters["2.weight"].update_ratio > 0 and not warned(monitor)
