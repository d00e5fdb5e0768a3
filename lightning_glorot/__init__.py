"""See why a deep network won't train: ``Trainer(callbacks=[GlorotMonitor()])``, or ``watch``.

Each name is imported when it is first used. So ``glorot --help`` needs no torch, and a plain
training loop needs no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_glorot._utils.imports import before_import
from lightning_glorot._version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_glorot.callbacks.glorot import GlorotMonitor as GlorotMonitor
    from lightning_glorot.callbacks.gradients import GradientMonitor as GradientMonitor
    from lightning_glorot.callbacks.initialize import Initialize as Initialize
    from lightning_glorot.callbacks.jacobian import JacobianMonitor as JacobianMonitor
    from lightning_glorot.callbacks.saturation import SaturationMonitor as SaturationMonitor
    from lightning_glorot.callbacks.sharpness import SharpnessMonitor as SharpnessMonitor
    from lightning_glorot.datamodules.cifar10 import CIFAR10DataModule as CIFAR10DataModule
    from lightning_glorot.datamodules.images import ImageDataModule as ImageDataModule
    from lightning_glorot.datamodules.mnist import MNISTDataModule as MNISTDataModule
    from lightning_glorot.datamodules.shapeset import ShapesetDataModule as ShapesetDataModule
    from lightning_glorot.datamodules.small_imagenet import (
        SmallImageNetDataModule as SmallImageNetDataModule,
    )
    from lightning_glorot.diagnosis.diagnose import diagnose as diagnose
    from lightning_glorot.diagnosis.findings import Diagnosis as Diagnosis
    from lightning_glorot.diagnosis.findings import Finding as Finding
    from lightning_glorot.initialization.critical import Critical as Critical
    from lightning_glorot.initialization.initialize import initialize as initialize
    from lightning_glorot.initialization.strategies import Orthogonal as Orthogonal
    from lightning_glorot.initialization.strategies import VarianceScaling as VarianceScaling
    from lightning_glorot.measure.jacobians import probe_jacobians as probe_jacobians
    from lightning_glorot.measure.probe import probe as probe
    from lightning_glorot.measure.propagation import probe_propagation as probe_propagation
    from lightning_glorot.measure.sharpness import sharpness as sharpness
    from lightning_glorot.measure.snapshot import Snapshot as Snapshot
    from lightning_glorot.models.mlp import MLP as MLP
    from lightning_glorot.training.learning_rate import find_learning_rate as find_learning_rate
    from lightning_glorot.viewer.comparison.compare import compare as compare
    from lightning_glorot.viewer.report import report as report
    from lightning_glorot.watching.watch import watch as watch

_MODULE_OF = {
    "CIFAR10DataModule": "datamodules.cifar10",
    "Critical": "initialization.critical",
    "Diagnosis": "diagnosis.findings",
    "Finding": "diagnosis.findings",
    "GlorotMonitor": "callbacks.glorot",
    "GradientMonitor": "callbacks.gradients",
    "ImageDataModule": "datamodules.images",
    "Initialize": "callbacks.initialize",
    "JacobianMonitor": "callbacks.jacobian",
    "MLP": "models.mlp",
    "MNISTDataModule": "datamodules.mnist",
    "Orthogonal": "initialization.strategies",
    "SaturationMonitor": "callbacks.saturation",
    "ShapesetDataModule": "datamodules.shapeset",
    "SharpnessMonitor": "callbacks.sharpness",
    "SmallImageNetDataModule": "datamodules.small_imagenet",
    "Snapshot": "measure.snapshot",
    "VarianceScaling": "initialization.strategies",
    "compare": "viewer.comparison.compare",
    "diagnose": "diagnosis.diagnose",
    "find_learning_rate": "training.learning_rate",
    "initialize": "initialization.initialize",
    "probe": "measure.probe",
    "probe_jacobians": "measure.jacobians",
    "probe_propagation": "measure.propagation",
    "report": "viewer.report",
    "sharpness": "measure.sharpness",
    "watch": "watching.watch",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module(f"{__name__}.theory")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "theory"})


def _import_everything() -> None:
    for name in __all__:
        __getattr__(name)


# A LightningCLI finds a class by its short name only among the classes that have been imported.
before_import({"lightning.pytorch.cli", "pytorch_lightning.cli"}, _import_everything)
