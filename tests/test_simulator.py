import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

from benchmarks.common import GLM_BETA, glm_data, linear, linear_with_priors, poisson
from numpyro_mmd import Simulator, to_simulator
from numpyro_mmd._simulation import model as emulation
from tests.helpers import KEY, assert_recovers, assert_same, fit


def noisy_line(key, params, X):
    return X @ params["beta"] + params["scale"] * jax.random.normal(key, (len(X),))


def counts(key, params, X):
    return jax.random.poisson(key, jnp.exp(X @ params["beta"]))


LINE = Simulator(
    sample=noisy_line,
    init_params={"beta": jnp.zeros(4), "scale": 1.0},
    constraints={"scale": constraints.positive},
)


@pytest.mark.parametrize("share", [0.0, 0.1])
def test_a_sampler_alone_is_enough(share):
    X, y = glm_data(linear, 400, share)
    result = fit(LINE, X, 1000 * y)
    assert result.gradient == "pathwise"
    assert_recovers(result, beta=1000 * GLM_BETA, scale=1000)
    assert result.predict(KEY, X[:7])["y"].shape == (1000, 7)


def test_a_discrete_sampler_with_and_without_its_density():
    X, y = glm_data(poisson, 200, 0.1)
    result = fit(Simulator(sample=counts, init_params={"beta": jnp.zeros(4)}), X, y)
    assert result.gradient == "difference"
    assert_recovers(result, beta=GLM_BETA)

    def log_prob(params, X, y):
        return dist.Poisson(jnp.exp(X @ params["beta"])).log_prob(y)

    result = fit(
        Simulator(sample=counts, log_prob=log_prob, init_params={"beta": jnp.zeros(4)}), X, y
    )
    assert result.gradient == "score"
    assert_recovers(result, beta=GLM_BETA)


def test_a_sampler_too_large_for_a_table_gets_one_if_it_has_no_gradient(monkeypatch):
    monkeypatch.setattr(emulation, "_MOST_PARAMETERS", 3)
    X, y = glm_data(poisson, 200, 0.1)
    result = fit(Simulator(sample=counts, init_params={"beta": jnp.zeros(4)}), X, y)
    assert result.gradient == "difference"
    assert_recovers(result, beta=GLM_BETA)


def test_a_hidden_jump_in_the_sampler_is_detected():
    def sample(key, params, X):
        u, z = jax.random.normal(key, (2, len(X)))
        return params["loc"] + z + 4.0 * (u < params["probit"])

    simulator = Simulator(sample=sample, init_params={"loc": 0.0, "probit": 0.0})
    y = sample(KEY, {"loc": 0.0, "probit": -0.5}, np.zeros(300))
    result = fit(simulator, np.zeros(300), y)
    assert result.gradient == "difference"
    assert_recovers(result, loc=0.0, probit=-0.5)
    with pytest.raises(ValueError, match="not a smooth function"):
        fit(simulator, np.zeros(300), y, gradient="pathwise")


def test_bad_simulators_and_data():
    X, y = glm_data(linear, 50)
    with pytest.raises(ValueError, match="49 rows"):
        fit(LINE, X, y[1:])
    with pytest.raises(ValueError, match=r"shape \(50,\), but y has \(50, 1\)"):
        fit(LINE, X, y[:, None])
    with pytest.raises(ValueError, match="row 3"):
        fit(LINE, X, np.where(np.arange(50) == 3, np.nan, y))
    with pytest.raises(ValueError, match="would be biased"):
        fit(LINE, X, y, gradient="score")
    with pytest.raises(ValueError, match="not in init_params"):
        Simulator(sample=noisy_line, init_params={"a": 1}, constraints={"b": constraints.positive})


def test_the_tracer_extracts_sampler_and_density():
    X, y = glm_data(linear, 400, 0.1)
    simulator, inputs, response = to_simulator(linear_with_priors, X, y=y)
    params = {"beta": GLM_BETA, "sigma": 2.0}
    expected = stats.norm.logpdf(y, X @ GLM_BETA, 2)
    np.testing.assert_allclose(simulator.log_prob(params, inputs, response), expected, rtol=1e-4)
    residuals = simulator.sample(KEY, params, inputs) - X @ GLM_BETA
    assert stats.kstest(residuals, stats.norm(0, 2).cdf).pvalue > 1e-4
    assert_same(fit(linear_with_priors, X, y), fit(simulator, inputs, response))
