"""What binding finds out about a model, before any fit."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_mmd import MMDWarning
from numpyro_mmd._model.source import Source
from numpyro_mmd._model.tracer import fidelity

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 50))


def bind(model, *args):
    return Source(model).bind((args, {}))


def binomial(x, trials, y):
    logits = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
    numpyro.sample("y", dist.Binomial(trials, logits=logits), obs=y)


@pytest.mark.parametrize("most, kind", [(7, "counts"), (2, "labels")])
def test_the_order_of_the_rows_does_not_decide_whether_a_binomial_is_sliced(most, kind):
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=1000), rng.integers(1, most + 1, 1000)
    y = rng.binomial(trials, 0.4)
    for rows in (np.argsort(trials), *(rng.permutation(1000) for _ in range(6))):
        program, data = bind(binomial, x[rows], trials[rows], y[rows])
        assert data.sliceable and program.responses[0].kind == kind


def shifted(x, y, shift):
    """NumPyro cannot run this on a list."""
    mean = numpyro.param("b", jnp.ones(())) * (x + shift())
    numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_a_model_that_runs_only_on_arrays_is_checked_on_them():
    bind(shifted, X.tolist(), Y, lambda: 0.0)
    with pytest.raises(ValueError, match="site 'y'.*same thing on every call"):
        bind(shifted, X.tolist(), Y, np.random.default_rng(0).normal)


def test_a_comparison_that_cannot_run_is_reported(monkeypatch):
    def failing(*args):
        raise KeyError("y")

    monkeypatch.setattr(fidelity, "numpyros_own", failing)
    with pytest.warns(MMDWarning, match="could not be checked.*KeyError: 'y'"):
        bind(shifted, X, Y, lambda: 0.0)
