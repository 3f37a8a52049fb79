"""Robust regression for any NumPyro model, by maximum mean discrepancy."""

from . import distributions, kernels
from ._errors import MMDWarning
from ._mmd import MMD
from ._objective import Objective
from ._result import Fit
from ._robust import robust
from ._simulator import Simulator
from ._tracer import to_simulator

__all__ = [
    "MMD",
    "Fit",
    "MMDWarning",
    "Objective",
    "Simulator",
    "distributions",
    "kernels",
    "robust",
    "to_simulator",
]
