"""Keys of any generator, raw or typed, and another default generator than JAX's own."""

import jax
import numpy as np
import pandas as pd

from benchmarks.common import poisson
from numpyro_mmd import MMD, regress
from tests.helpers import Z, assert_same, fit, with_intercept

RNG = np.random.default_rng(0)
X = with_intercept(RNG.normal(size=200))
COUNTS = RNG.poisson(np.exp(X @ [1, 0.5]))


def test_a_fit_and_its_draws_under_another_default_generator():
    """JAX cannot draw a Poisson count with that generator."""
    usual = fit(poisson, X, COUNTS, gradient="score")
    with jax.default_prng_impl("rbg"):
        raw = jax.random.PRNGKey(0)
        result = fit(poisson, X, COUNTS, gradient="score")
        drawn = result.predict(raw, X, num_samples=100)["y"]
        objective = MMD(poisson, gradient="score").objective(raw, X, COUNTS)
        assert np.isfinite(objective.loss(objective.init_theta, raw))
    assert_same(usual, result, within=1e-6)
    assert abs(drawn.mean() - COUNTS.mean()) < Z * np.sqrt(COUNTS.mean() / len(COUNTS))


def test_a_formula_needs_no_key_and_nuts_takes_a_raw_one():
    frame = pd.DataFrame({"x": X[:, 1], "y": COUNTS})
    usual = regress("y ~ x", frame, "poisson")
    with jax.default_prng_impl("rbg"):
        result = regress("y ~ x", frame, "poisson")
        drawn = result.get_samples(jax.random.PRNGKey(0), 50, "nuts", num_warmup=50)
    assert_same(usual, result, within=1e-6)
    for name, value in result.params.items():
        assert np.all(np.abs(drawn[name].mean(axis=0) - value) < result.std_errors[name])
