"""Robust regression for any NumPyro model, by maximum mean discrepancy."""

# ArviZ 1.3 loads NumPyro lazily, which breaks it if one of its modules is then imported first.
from numpyro import handlers as _  # noqa: F401

from . import distributions, kernels
from ._api.compare import compare, plot_compare
from ._api.fit import Fit
from ._api.mmd import MMD
from ._api.objective import Objective
from ._api.regress import regress
from ._api.robust import robust
from ._api.saving import load
from ._base.errors import MMDWarning
from ._model.simulator import Simulator
from ._model.tracer import to_simulator

__all__ = [
    "MMD",
    "Fit",
    "MMDWarning",
    "Objective",
    "Simulator",
    "compare",
    "distributions",
    "kernels",
    "load",
    "plot_compare",
    "regress",
    "robust",
    "to_simulator",
]
