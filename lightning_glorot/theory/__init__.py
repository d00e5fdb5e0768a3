"""What an activation, a weight scale and a learning rate will do at depth, before any training.

Plain mathematics in float64. An activation is a name, a module or a function of a float64 tensor.
"""

from lightning_glorot.theory.chains import ScalarChain
from lightning_glorot.theory.criticality import critical_kind, critical_line, critical_point
from lightning_glorot.theory.finite_width import relu_fluctuation, simulate_correlations
from lightning_glorot.theory.isometry import product_spectrum
from lightning_glorot.theory.linear import linear_variances
from lightning_glorot.theory.mean_field import MeanField

__all__ = [
    "MeanField",
    "ScalarChain",
    "critical_kind",
    "critical_line",
    "critical_point",
    "linear_variances",
    "product_spectrum",
    "relu_fluctuation",
    "simulate_correlations",
]
