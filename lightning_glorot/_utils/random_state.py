"""Saving and restoring the random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def generator_states(device: torch.device) -> dict[str, Any]:
    """Those of the host and of this device, as values that load with ``weights_only``."""
    kind, keys, *rest = np.random.get_state()
    is_host = device.type in ("cpu", "meta")
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "device": None if is_host else torch.get_device_module(device).get_rng_state(device),
    }


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["device"] is None or device.type == "cpu":
        return
    backend = torch.get_device_module(device)
    # Setting a state, even the same one, may reseed the dropout inside cuDNN's RNNs.
    if not torch.equal(states["device"], backend.get_rng_state(device)):
        backend.set_rng_state(states["device"], device)


@contextmanager
def forked_generators(model: nn.Module | None = None) -> Iterator[None]:
    """Put the host's generators back afterwards, and those on any model's devices."""
    parameters = () if model is None else model.parameters()
    devices = {torch.device("cpu"), *(parameter.device for parameter in parameters)}
    saved = {device: generator_states(device) for device in devices}
    try:
        yield
    finally:
        for device, states in saved.items():
            restore_generators(states, device)
