import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import integrate, stats

from benchmarks import common
from benchmarks.common import BETA, glm_data, linear, linear_data, linear_with_priors
from numpyro_mmd import kernels
from tests.helpers import KEY, Z, fit, line, many_set_aside, with_intercept


@pytest.fixture(scope="module")
def result():
    return fit(linear_with_priors, *linear_data(500, 0.1))


def test_standard_error_equals_the_asymptotic_one():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0), 1), obs=y)

    y = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    found = fit(model, y, kernel=kernels.Gaussian(1.0), contamination=0.0).std_errors["mu"]
    meat = integrate.quad(lambda r: r**2 * np.exp(-(r**2) / 2) * stats.norm.pdf(r), -9, 9)[0]
    bread = integrate.quad(lambda r: r**2 * np.exp(-(r**2) / 4) * stats.norm.pdf(r), -9, 9)[0]
    assert found == pytest.approx(np.sqrt(meat / 2000) / bread, rel=0.005)


@many_set_aside
def test_intervals_cover_under_outliers():
    covered = []
    for seed in range(50):
        table = fit(linear_with_priors, *linear_data(500, 0.1, seed)).summary()
        covered += list((table.lower < [*BETA, 1]) & (table.upper > [*BETA, 1]))
    assert abs(np.mean(covered) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / len(covered))


def test_intervals_respect_constraints():
    def model(y):
        numpyro.sample("y", dist.Bernoulli(numpyro.sample("p", dist.Uniform(0, 1))), obs=y)

    row = fit(model, np.arange(40) < 2).summary().loc["p"]
    assert row.estimate == pytest.approx(0.05, abs=1e-3)
    assert row.estimate - 1.96 * row.std_error < 0 < row.lower


@pytest.mark.parametrize("method", ["normal", "bootstrap", "nuts"])
def test_draws_match_the_sandwich_and_feed_predictive(result, method):
    draws = result.get_samples(KEY, 400, method)
    assert draws["beta"].shape == (400, 8) and draws["sigma"].min() > 0
    np.testing.assert_allclose(draws["beta"].std(axis=0), result.std_errors["beta"], rtol=0.25)
    assert draws["sigma"].std() == pytest.approx(result.std_errors["sigma"], rel=0.25)
    gaps = (draws["beta"].mean(axis=0) - result.params["beta"]) / result.std_errors["beta"]
    assert np.abs(gaps).max() < 0.3
    assert Predictive(linear_with_priors, draws)(KEY, np.ones((3, 8)))["y"].shape == (400, 3)


@pytest.mark.parametrize("method", ["bootstrap", "nuts"])
def test_draws_for_counts(method):
    result = fit(common.poisson, *glm_data(common.poisson, 200, 0.1))
    draws = result.get_samples(KEY, 300, method, num_warmup=150)
    np.testing.assert_allclose(draws["beta"].std(axis=0), result.std_errors["beta"], rtol=0.25)


def test_failed_bootstrap_refits_are_reported():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        effect = numpyro.sample("effect", dist.Normal(mu, tau).expand([8]))
        numpyro.sample("y", dist.Normal(effect, 1), obs=y)

    y = np.random.default_rng(0).normal(size=(10, 8))
    y += np.linspace(-1.2, 1.2, 8) - y.mean(axis=0)
    with pytest.warns(UserWarning, match=r"\d+ of 100 bootstrap refits did not converge"):
        joint_mode = fit(model, y, marginalize=[])
        assert len(joint_mode.get_samples(KEY, 100, "bootstrap")["tau"]) < 100


def test_predictive_intervals_cover_new_clean_rows(result):
    X, y = linear_data(3000, seed=99)
    low, high = np.quantile(result.predict(KEY, X)["y"], [0.05, 0.95], axis=0)
    assert 0.86 < np.mean((low < y) & (y < high)) < 0.94
    assert result.predict(KEY, X[:1], y=y[:1], num_samples=50)["y"].std() > 0.5


def test_predictions_carry_the_parameters_uncertainty(result):
    far = 1000 * np.eye(8)[:1]
    spread = result.predict(KEY, far)["y"].std()
    assert spread == pytest.approx(1000 * result.std_errors["beta"][0], rel=Z / np.sqrt(2000))


def test_the_kernel_score_prefers_the_right_model_despite_outliers():
    (x, y), (new_x, new_y) = line(), line(seed=1)
    right = fit(linear, with_intercept(x), y)
    wrong = fit(linear, with_intercept(x > 0), y)
    gain = right.score(KEY, with_intercept(new_x), new_y)
    gain = gain - wrong.score(KEY, with_intercept(new_x > 0), new_y)
    assert gain.shape == (200,) and gain.mean() > Z * stats.sem(gain)

    variance, c = right.params["sigma"] ** 2, 1 - right.contamination
    residuals = new_y - with_intercept(new_x) @ right.params["beta"]
    cross = np.exp(-(residuals**2) / (2 + 2 * variance)) / np.sqrt(1 + variance)
    found = right.score(KEY, with_intercept(new_x), new_y, kernel=kernels.Gaussian(1.0))
    np.testing.assert_allclose(found, 2 * c * cross - c**2 / np.sqrt(1 + 2 * variance), atol=1e-9)


def test_bad_requests(result):
    with pytest.raises(ValueError, match="limit is 1,000,000,000.*num_samples"):
        result.predict(KEY, np.zeros((200_000, 8)), num_samples=10_000)
    with pytest.raises(ValueError, match="method must be"):
        result.get_samples(KEY, method="laplace")
    with pytest.raises(ValueError, match="num_samples"):
        result.get_samples(KEY, 0)
    with pytest.raises(ValueError, match="rng_key"):
        result.get_samples(jax.numpy.ones(3))
