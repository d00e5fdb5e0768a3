"""What both the tests and the examples in docstrings need."""

import gc
import sys
from collections.abc import Iterator

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

import lightning_glorot
from lightning_glorot import experiments, theory
from lightning_glorot.watching.watch import close_all

pytest_plugins = ["pytester"]
# The search for doctests would import these, and so register a device for the whole process.
collect_ignore = ["tests/simulated_device.py", "tests/on_simulated_device.py", "tests/startup"]


def pytest_collection_finish() -> None:
    gc.freeze()  # Else each collection walks through all that the libraries have imported.


@pytest.fixture(autouse=True)
def _isolated(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[None]:
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("GLOROT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Spinning threads would starve other tests.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if accelerate := sys.modules.get("accelerate"):  # It keeps one precision for each process.
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    close_all(SystemExit())  # A watch starts at once, and would go on into the next test.


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace: dict[str, object]) -> None:
    public = {name: getattr(lightning_glorot, name) for name in lightning_glorot.__all__}
    public |= {name: getattr(theory, name) for name in theory.__all__}
    public |= {name: getattr(experiments, name) for name in experiments.__all__}
    doctest_namespace.update(public, torch=torch, nn=nn, Trainer=Trainer)
