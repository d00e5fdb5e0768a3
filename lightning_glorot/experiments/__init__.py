"""The demo, the studies, and the baselines of Glorot and Bengio (2010), each usable alone."""

from lightning_glorot.experiments.costs import cost_surface
from lightning_glorot.experiments.direct_updates import DirectUpdates
from lightning_glorot.experiments.mcnemar import mcnemar
from lightning_glorot.experiments.pretraining import PretrainedMLP
from lightning_glorot.experiments.rates import ScaledRatesMLP
from lightning_glorot.experiments.svm import SVM

__all__ = ["SVM", "DirectUpdates", "PretrainedMLP", "ScaledRatesMLP", "cost_surface", "mcnemar"]
