"""The answer depends on the data alone: not on the key, an order, a unit or the start."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.leverage import MODELS, simulate
from tests.helpers import fit_and_warnings

#: In standard errors.
TOLERANCE = 0.05


def dirty(family, seed, n, share):
    """Wrong covariates in the first rows, and wild responses in the last."""
    X, y, beta, k = simulate(family, seed, share, 7, n=n, p=3)
    if family != "logistic":
        y[n - k :] += 200
    return X, y, beta


def assert_invariant(family, X, y, beta, rng):
    model, first = MODELS[family], fit_and_warnings(MODELS[family], X, y)[0]
    rows, columns = rng.permutation(len(y)), np.append(0, 1 + rng.permutation(3))
    # Other covariates are X @ change: each has a new sign, unit and origin.
    units = rng.choice([-1, 1], 3) * 10 ** rng.uniform(-4, 4, 3)
    change = np.diag(np.append(1, units))
    change[0, 1:] = units * 10 ** rng.uniform(0, 5, 3)
    change = change[:, columns]
    unit = 10 ** rng.uniform(-5, 5) if family in ("Normal", "gamma") else 1
    other = fit_and_warnings(model, (X @ change)[rows], unit * y[rows], key=jax.random.key(1))[0]
    back = change @ other.params["beta"]
    back = back / unit if family == "Normal" else back - np.log(unit) * np.eye(4)[0]
    from_truth = fit_and_warnings(model, X, y, init_params={"beta": beta})[0]
    for found in (back, from_truth.params["beta"]):
        assert np.abs((found - first.params["beta"]) / first.std_errors["beta"]).max() < TOLERANCE
    np.testing.assert_array_equal(other.leverage_weights, first.leverage_weights[rows])


@pytest.mark.parametrize("family", MODELS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**16), share=st.sampled_from([0.04, 0, 0.15]))
def test_small_data(family, seed, share):
    assert_invariant(family, *dirty(family, seed, 500, share), np.random.default_rng(seed))


@pytest.mark.parametrize("family", ["Normal", "logistic"])
def test_beyond_every_subsample(family):
    assert_invariant(family, *dirty(family, 0, 24_000, 0.04), np.random.default_rng(0))


def test_an_exact_loss_ignores_the_key():
    X, y, _ = dirty("Poisson", 0, 500, 0.04)
    first, second = (
        fit_and_warnings(MODELS["Poisson"], X, y, key=jax.random.key(k))[0] for k in (0, 1)
    )
    assert first.summary().equals(second.summary())


def test_a_covariate_that_is_a_unix_time():
    X, y, _ = dirty("Normal", 0, 500, 0.04)
    plain, shifted = (
        fit_and_warnings(MODELS["Normal"], X + [0, c, 0, 0], y)[0] for c in (0, 1.7e9)
    )
    gaps = (plain.params["beta"] - shifted.params["beta"]) / plain.std_errors["beta"]
    assert np.abs(gaps[1:]).max() < TOLERANCE and not shifted.leverage_weights[:20].any()
