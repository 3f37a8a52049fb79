"""The models of the format-1 files, whose numbers in format_1.json are release aa76535's."""

import numpyro

from benchmarks import multilevel
from benchmarks.common import linear, linear_with_priors, logistic, poisson
from benchmarks.simulators import TWINS


def weighted(X, w, y=None):
    with numpyro.handlers.scale(scale=w):
        linear(X, y)


MODELS = {
    "flat": linear_with_priors,
    "survey": weighted,
    "hat": linear,
    "binary": logistic,
    "wide": linear,
    "warned": linear,
    "clustered": linear,
    "poisson": poisson,
    "multilevel": multilevel.MODELS["Normal"],
    "simulator": TWINS["Normal"].simulator,
}
