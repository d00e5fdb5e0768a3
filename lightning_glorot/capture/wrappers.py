"""Find the user's module inside the wrappers that distribute or compile it."""

from torch import nn

from lightning_glorot._utils import lightning_internals, torch_internals

PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


def unwrap(module: nn.Module) -> nn.Module:
    """Strip all wrappers: DDP, DataParallel, torch.compile's, Fabric's and DeepSpeed's."""
    if lightning_internals.is_instance_of(module, *_WRAPPERS):
        return unwrap(module.module)  # type: ignore[arg-type]
    for inner in (torch_internals.uncompiled(module), lightning_internals.fabric_module(module)):
        if inner is not None:
            return unwrap(inner)
    return module
