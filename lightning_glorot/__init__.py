"""See why a deep network won't train: ``Trainer(callbacks=[GlorotMonitor()])``."""

from importlib import import_module
from types import ModuleType

from lightning_glorot import both_lightnings  # noqa: F401  It must be the first to import them.
from lightning_glorot.callbacks.glorot import GlorotMonitor
from lightning_glorot.callbacks.gradients import GradientMonitor
from lightning_glorot.callbacks.initialize import Initialize
from lightning_glorot.callbacks.jacobian import JacobianMonitor
from lightning_glorot.callbacks.saturation import SaturationMonitor
from lightning_glorot.callbacks.sharpness import SharpnessMonitor
from lightning_glorot.datamodules.cifar10 import CIFAR10DataModule
from lightning_glorot.datamodules.images import ImageDataModule
from lightning_glorot.datamodules.mnist import MNISTDataModule
from lightning_glorot.datamodules.shapeset import ShapesetDataModule
from lightning_glorot.datamodules.small_imagenet import SmallImageNetDataModule
from lightning_glorot.diagnosis.diagnose import diagnose
from lightning_glorot.diagnosis.findings import Diagnosis, Finding
from lightning_glorot.initialization.critical import Critical
from lightning_glorot.initialization.initialize import initialize
from lightning_glorot.initialization.strategies import Orthogonal, VarianceScaling
from lightning_glorot.measuring.jacobians import probe_jacobians
from lightning_glorot.measuring.probe import probe
from lightning_glorot.measuring.propagation import probe_propagation
from lightning_glorot.measuring.sharpness import sharpness
from lightning_glorot.mlp import MLP
from lightning_glorot.records import Snapshot

__all__ = [
    "MLP",
    "CIFAR10DataModule",
    "Critical",
    "Diagnosis",
    "Finding",
    "GlorotMonitor",
    "GradientMonitor",
    "ImageDataModule",
    "Initialize",
    "JacobianMonitor",
    "MNISTDataModule",
    "Orthogonal",
    "SaturationMonitor",
    "ShapesetDataModule",
    "SharpnessMonitor",
    "SmallImageNetDataModule",
    "Snapshot",
    "VarianceScaling",
    "diagnose",
    "initialize",
    "probe",
    "probe_jacobians",
    "probe_propagation",
    "sharpness",
]


def __getattr__(name: str) -> ModuleType:
    """``lightning_glorot.theory`` loads when first used, since SciPy is slow to import."""
    if name != "theory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.theory")
