"""Train a case under one treatment. Results are kept, by the bits of what was trained."""

import hashlib
import json
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

import lightning_glorot
from benchmarks.diagnosis.cases import Case
from benchmarks.diagnosis.training import STEPS, Batch, Pixels, best_loss, chance_loss, examples

_KEPT = Path("build/diagnosis")


def first_batch(case: Case) -> Batch:
    return examples(case.data, case.pixels, slice(64))


def trains(case: Case, loss: float) -> bool:
    """Whether it beats chance level by a tenth, and its twin after a third of the updates."""
    twin = _kept_loss(case, case.network(twin=True), None, STEPS // 3)
    return loss < min(twin, 0.9 * chance_loss(case.data))


def loss_after(case: Case, treatment: str) -> float:
    """The treatment is "nothing", "lsuv package", or a strategy of ``initialize``."""
    net = case.network()
    if treatment == "lsuv package":
        from lsuv import lsuv_with_singlebatch

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                net = lsuv_with_singlebatch(net, first_batch(case)[0], verbose=False).train()
        except (RuntimeError, AttributeError, TypeError, AssertionError):  # It gave up.
            net = case.network()
    elif treatment != "nothing":
        # Like the schemes beside it, LSUV is scored on its own weights, even over hand-made ones.
        overwrite = treatment == "lsuv"
        lightning_glorot.initialize(net, treatment, first_batch(case), overwrite=overwrite)
    return _kept_loss(case, net, case.pixels, STEPS)


def loss_after_remedy(case: Case, remedy: str) -> float:
    """Paste the printed line: once for ``model``, and for each input ``x``."""
    net = case.network()
    names = {"model": net, "batch": first_batch(case), "initialize": lightning_glorot.initialize}
    if not remedy.startswith("x ="):
        exec(remedy, names)
        return _kept_loss(case, net, case.pixels, STEPS)

    def pixels(x: Tensor) -> Tensor:
        exec(remedy, scope := {"x": case.pixels(x) if case.pixels else x})
        return scope["x"]

    return _kept_loss(case, net, pixels, STEPS)


def _kept_loss(case: Case, net: nn.Module, pixels: Pixels, steps: int) -> float:
    digest = hashlib.sha256(f"{net} {case.data} {case.optimizer} {steps}".encode())
    for tensor in (*net.state_dict().values(), examples(case.data, pixels, slice(1))[0]):
        digest.update(tensor.numpy().tobytes())
    digest.update(bytes(p.requires_grad for p in net.parameters()))
    path = _KEPT / f"{digest.hexdigest()[:24]}.json"
    if not path.exists():
        torch.set_flush_denormal(True)  # Vanishing signals would otherwise take minutes.
        loss = best_loss(net, case.data, pixels, case.optimizer, steps)
        torch.set_flush_denormal(False)
        _KEPT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(loss))
    return json.loads(path.read_text())
