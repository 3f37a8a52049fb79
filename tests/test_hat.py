"""θ̂ against a dense minimiser of the paper's eq. (2)."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from benchmarks import common
from benchmarks.common import GLM_BETA, glm_data, linear
from numpyro_mmd import kernels
from tests.helpers import KEY, assert_recovers, assert_same, fit, with_intercept

PLAIN = {"kernel": kernels.Gaussian(1.0), "contamination": 0.0}


def curved(n, tied=False, seed=0):
    """A straight line is the wrong model here, so θ̂ and θ̃ have different targets."""
    rng = np.random.default_rng(seed)
    x = rng.exponential(size=n)
    x = np.round(x) if tied else x
    return with_intercept(x), x**2 + 0.5 * rng.normal(size=n)


def dense_minimum(X, y, width, start):
    weights = np.exp(-np.abs(X[:, 1, None] - X[:, 1]) / width)

    def expected(gap, variance):
        return np.exp(-(gap**2) / (2 + 2 * variance)) / np.sqrt(1 + variance)

    def squared_mmd(theta):
        mean, variance = (X @ theta[:2])[:, None], theta[2] ** 2
        terms = expected(mean - mean.T, 2 * variance) - 2 * expected(mean - y, variance)
        return np.mean(weights * (terms + expected(y[:, None] - y, 0)))

    found = optimize.minimize(squared_mmd, start, method="BFGS", options={"gtol": 1e-8})
    return found.x, np.sqrt(found.fun)


@pytest.mark.parametrize(
    "n, tied, width", [(300, False, 2.0), (300, True, 0.01), (900, False, 2.0), (900, True, 0.01)]
)
def test_equals_the_dense_minimiser(n, tied, width):
    X, y = curved(n, tied)
    tilde = fit(linear, X, y, **PLAIN).summary().estimate
    hat = fit(linear, X, y, estimator="hat", covariate_kernel=kernels.Laplace(width), **PLAIN)
    expected, distance = dense_minimum(X, y, width, tilde)
    assert hat.converged and np.abs(expected - tilde).max() > 0.05
    np.testing.assert_allclose(hat.summary().estimate, expected, atol=0.02 if n > 512 else 1e-3)
    assert hat.distance == pytest.approx(distance, rel=0.1 if n > 512 else 1e-4)


@settings(max_examples=3)
@given(st.integers(0, 100))
def test_tends_to_tilde_as_the_covariate_bandwidth_shrinks(seed):
    X, y = curved(300, seed=seed)
    tilde = fit(linear, X, y, **PLAIN).summary().estimate
    gaps = [
        np.abs(fit(linear, X, y, estimator="hat", covariate_kernel=kernels.Laplace(width), **PLAIN)
               .summary().estimate - tilde).max()
        for width in (1.0, 1e-4, 1e-8)
    ]  # fmt: skip
    assert gaps[0] > gaps[1] and gaps[2] < 1e-3


@pytest.mark.parametrize(
    "model, gradient", [(linear, "pathwise"), (common.poisson, "exact"), (common.gamma, "score")]
)
def test_every_route_recovers_with_defaults(model, gradient):
    result = fit(model, *glm_data(model, 600, 0.1), estimator="hat", gradient=gradient)
    assert_recovers(result, beta=GLM_BETA)
    assert result.contamination == pytest.approx(0.1, abs=0.04)


def test_default_covariate_kernel_ignores_units_and_the_bootstrap_agrees():
    X, y = glm_data(linear, 300, 0.1)
    X, y = X[:, :2], y - X[:, 2:] @ GLM_BETA[2:]
    first, second = (fit(linear, X * unit, y * unit, estimator="hat") for unit in (1, 1000))
    np.testing.assert_allclose(first.params["beta"], second.params["beta"], atol=0.002)
    assert_same(first, fit(linear, X, y, estimator="hat", covariates=["X"]))
    spread = first.get_samples(KEY, 100, "bootstrap")["beta"].std(axis=0)
    np.testing.assert_allclose(spread, first.std_errors["beta"], rtol=0.25)


def test_impossible_requests_are_refused():
    X, y = curved(100_000)
    with pytest.raises(ValueError, match="limit is 30,000,000"):
        fit(linear, X, y, estimator="hat", num_heavy_pairs=10**12)
    with pytest.raises(ValueError, match="covariates names Z"):
        fit(linear, X, y, estimator="hat", covariates=["Z"])
