"""Real processes: gloo on the CPU, NCCL on as many as two GPUs."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests import ranks
from tests.helpers import DEVICES, free_port, python, read_events


def torchrun(*args, nodes=1, processes=2):
    """Start one launcher for each node, all on loopback, and return what they printed."""
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]

    def launch(node):
        return python("-m", "torch.distributed.run", f"--node-rank={node}", *shape, *address, *args)

    with ThreadPoolExecutor(nodes) as pool:
        return "".join(done.stdout + done.stderr for done in pool.map(launch, range(nodes)))


def saved(name, rank=0):
    return pickle.loads(Path(f"{name}-{rank}.pickle").read_bytes())


def world_size(device):
    return 2 if device == "cpu" else min(2, torch.cuda.device_count())


def check(case, world):
    for where in ("live", "probe"):
        for rank in range(world):
            assert saved(f"{case}-{where}", rank)[0] == saved(f"{case}-alone", rank)[0], (
                case,
                where,
            )
            assert saved(f"{case}-{where}", rank)[1] == saved(f"{case}-{where}")[1]
        assert len(list(Path(f"logs/{case}-{where}/version_0").glob("events.*.glorot"))) == 1

    # The same step by hand, with the ranks one after another.
    net, batches = ranks.network(), [ranks.batch_of(rank) for rank in range(world)]
    hidden = torch.cat([net[:5](x) for x, _ in batches]).detach().double().numpy()
    (sum(F.cross_entropy(net(x), y) for x, y in batches) / world).backward()
    snapshot = saved(f"{case}-live")[1]
    layer, parameter = snapshot.layers["net.4"], snapshot.parameters["net.0.weight"]
    assert layer.activations.counts == tuple(np.histogram(hidden, layer.activations.edges)[0])
    assert layer.activation_p98 == pytest.approx(np.percentile(abs(hidden), 98), rel=1e-4)
    assert (parameter.weights.num, parameter.weight_gradients.num) == (72, 72)
    gradient = net[0].weight.grad
    assert parameter.weight_gradient_std == pytest.approx(
        gradient.std(correction=0).item(), rel=1e-4
    )
    expected_ratio = 0.05 * gradient.norm() / net[0].weight.norm()
    assert parameter.update_ratio == pytest.approx(expected_ratio.item(), rel=1e-3)
    assert (
        read_events(f"logs/{case}-live/version_0")
        .Histograms("activations/02_net.4")[0]
        .histogram_value.num
        == 48 * world
    )
    if case != "manual":
        assert saved(f"{case}-probe")[1].layers["net.4"].activations.num == 48


@pytest.mark.parametrize("device", DEVICES)
def test_ddp_and_fsdp2(device):
    world = world_size(device)
    output = torchrun("-m", "tests.ranks", device, *ranks.CASES, "fault", "fixed", processes=world)
    for case in ranks.CASES:
        check(case, world)
    assert "sharded" in output
    if world == 2:
        assert saved("fixed", 0)[0]["parameters"] == saved("fixed", 1)[0]["parameters"]
        assert output.count("The batch holds NaN or inf") == 1
        assert all(saved("stopped", rank)[0]["attributes"].endswith(" 2]") for rank in range(2))
        assert saved("branching-live")[1].layers["sigmoid"].activations.num == 48
        assert output.count("stopped measuring at step 0") == 1 and "ZeroDivisionError" in output
        assert all(saved("fault", rank)[0] == saved("ddp-alone", rank)[0] for rank in range(2))


def test_two_nodes():
    torchrun("-m", "tests.ranks", "cpu", "ddp", nodes=2, processes=1)
    check("ddp", 2)


@pytest.mark.parametrize("device", DEVICES)
def test_ddp_spawn_brings_the_snapshot_back(device):
    Path("spawn.py").write_text(f"""
from tests.ranks import *
if __name__ == "__main__":
    monitor = lg.GlorotMonitor(strict=True)
    options = dict(accelerator="{device}", devices={world_size(device)})
    run("alone", PerRank, "ddp_spawn", **options)
    run("live", PerRank, "ddp_spawn", monitor, **options)
    assert monitor.diagnosis.snapshot is not None
    print(monitor.snapshot.step, monitor.snapshot.layers["net.4"].activations.num)
""")
    assert python("spawn.py").stdout.split()[-2:] == ["2", str(48 * world_size(device))]
    assert saved("live")[0]["parameters"] == saved("alone")[0]["parameters"]


def test_a_side_pass_that_fails_on_one_rank_leaves_none_waiting():
    output = torchrun("-m", "tests.ranks", "cpu", "memory")
    assert output.count("stopped measuring at step 1") == 2 and "does not fit" in output
    for name in ("Contrastive", "ShardedAndFailing"):
        assert all(saved(name, rank)[0] == saved(f"{name}-alone", rank)[0] for rank in range(2))


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp1_is_measured_live_without_its_parameters_and_not_initialized(device):
    torchrun("-m", "tests.ranks", device, "fsdp1", processes=world_size(device))
    result, snapshot = saved("fsdp1-live")
    assert result == saved("fsdp1-alone")[0]
    assert len(snapshot.layers) == 2 and "FSDP1" in snapshot.not_measured[0]
    assert not snapshot.parameters
