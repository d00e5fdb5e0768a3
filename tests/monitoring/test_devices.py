"""What would go wrong on an accelerator, found without one."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_glorot as lg
from tests import zoo
from tests.helpers import ROOT, python


@pytest.fixture(scope="module")
def simulated():
    """The simulated device takes a process's only spare backend, so it gets its own process."""
    return json.loads(python("-m", "tests.on_simulated_device").stdout.splitlines()[-1])


@pytest.mark.parametrize("work", ["diagnose", "probe", "live", "next_token"])
def test_a_measurement_waits_for_the_device_once(simulated, work):
    assert list(simulated["waits"][work].values()) == [1], simulated["waits"][work]


def test_the_record_waits_once_in_20_steps_and_launches_few_operations(simulated):
    assert simulated["record"]["waits"] == 10 and 0 < simulated["record"]["operations"] <= 15


def test_the_device_gives_the_results_of_the_cpu(simulated):
    assert simulated["on_device"] == pytest.approx(simulated["on_cpu"], rel=1e-3)


def test_a_nan_between_two_checks_has_its_step_and_recommends_tracing(simulated):
    finding = simulated["late_nan"]
    assert (finding["rule"], finding["step"]) == ("non_finite", 23)
    assert "trace_non_finite=True" in finding["remedy"]


def test_two_devices_a_default_device_and_a_learning_rate_on_the_device(simulated):
    assert simulated["placements"] == [True, 0.25, 0.25, 0.25]


def test_nothing_needs_what_apples_mps_lacks(simulated):
    assert simulated["float64"] == simulated["qr"] == []


def test_an_rnn_in_a_side_pass_avoids_cudnn_which_has_no_backward_in_eval_mode():
    net, batch = zoo.recurrent()
    net.gru.register_forward_hook(lambda *args: enabled.append(torch.backends.cudnn.enabled))
    enabled = []
    lg.diagnose(net.eval(), batch)
    assert enabled == [False] and torch.backends.cudnn.enabled


@pytest.mark.parametrize(("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_jacobians_are_taken_without_tf32(name, value):
    matmul, net, seen = torch.backends.cuda.matmul, nn.Linear(4, 4), set()
    net.register_forward_hook(lambda *args: seen.add(matmul.allow_tf32))
    setattr(matmul, name, value)
    try:
        lg.probe_jacobians(net, torch.randn(2, 4))
        assert seen == {False} and getattr(matmul, name) == value
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_gpu_check_in_its_cpu_mode_needs_neither_datasets_nor_jsonargparse():
    for name in ("datasets", "jsonargparse"):
        Path(f"{name}.py").write_text(f"raise ImportError('No module named {name}')")
    done = python("-m", "benchmarks.gpu", "--device=cpu", PYTHONPATH=f"{Path.cwd()}:{ROOT}")
    assert done.stdout.count("\nok ") == 16 and done.stdout.endswith("All checks passed.\n")
