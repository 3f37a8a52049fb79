"""Data that are nearly what the model expects get the right fit, or a message with the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

from benchmarks.common import linear, logistic, poisson, positive, predictor
from numpyro_mmd import MMDWarning, Simulator, load
from tests.helpers import KEY, assert_recovers, assert_same, fit, fit_and_warnings, with_intercept

rng = np.random.default_rng(0)
X = with_intercept(rng.normal(size=400))
Y = rng.normal(X @ [1.0, 2.0])
COUNTS = rng.poisson(np.exp(2 + 0.3 * X[:, 1]))


def test_draws_that_fail_make_no_outliers():
    def sample(rng, params, X):
        return np.where(rng.random(len(X)) < 0.02, np.nan, rng.normal(X @ params["beta"]))

    simulator = Simulator(sample=sample, init_params={"beta": np.zeros(2)}, backend="numpy")
    with pytest.warns(MMDWarning, match="2% of the sampler's draws are NaN"):
        result = fit(simulator, X, Y)
    assert_recovers(result, beta=[1, 2])
    assert result.outliers.sum() < 6 and stats.kstest(result.residuals, "norm").pvalue > 0.001
    with pytest.raises(ValueError, match="no density"):
        result.versus_mle()


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_an_impossible_weight_is_refused_by_its_row(bad):
    def model(X, w, y):
        with numpyro.handlers.scale(scale=w):
            linear(X, y)

    with pytest.raises(ValueError, match="negative, missing or infinite in row 7 "):
        fit(model, X, np.where(np.arange(400) == 7, bad, 1), Y)


def test_names_that_arviz_keeps_for_itself(tmp_path):
    def model(X, y):
        with numpyro.plate("chain", 2):
            beta = numpyro.sample("draw", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)

    result = fit(model, X, Y)
    with pytest.warns(MMDWarning, match="exported as 'draw_'"):
        draws = result.to_arviz(KEY, 200)["posterior"]["draw_"]
    assert draws.dims == ("chain", "draw", "chain_dim")
    np.testing.assert_allclose(draws.mean(["chain", "draw"]), result.params["draw"], atol=0.02)
    result.save(tmp_path / "fit.nc")
    assert_same(load(tmp_path / "fit.nc", model), result)


@pytest.mark.parametrize("unit", [1.0, 0.1])
def test_a_shifted_count_is_a_count(unit):
    def model(X, y):
        shift = dist.transforms.AffineTransform(1.0, unit)
        law = dist.TransformedDistribution(dist.Poisson(jnp.exp(predictor(X))), shift)
        numpyro.sample("y", law, obs=y)

    result = fit(model, X, 1 + unit * np.random.default_rng(1).poisson(np.exp(0.3 * X[:, 1])))
    assert_recovers(result, beta=[0, 0.3])
    assert stats.kstest(result.residuals, "norm").pvalue > 0.001


@pytest.mark.parametrize("kind", [np.array, list, pd.Series, pd.Categorical])
def test_labels_as_words(kind):
    with pytest.raises(ValueError, match="'y' holds words, such as '(yes|no)'"):
        fit(logistic, X, kind(np.where(Y > 1, "yes", "no").tolist()))


@pytest.mark.parametrize("no, yes", [(1, 2), (-1, 1), (0, 2)])
def test_labels_in_another_coding(no, yes):
    with pytest.raises(ValueError, match=f"coded as {no}, {yes}, but"):
        fit(logistic, X, np.where(Y > 1, yes, no))


def test_separation_is_the_only_warning():
    said = fit_and_warnings(logistic, X, X[:, 1] > 0)[1]
    assert len(said) == 1 and "separated" in said[0]


def test_counts_after_arithmetic_are_counts():
    exposure = np.float32(rng.uniform(1, 9, 400))
    rounded = np.float32(COUNTS) / exposure * exposure
    assert np.any(rounded != COUNTS)
    assert_same(fit(poisson, X, COUNTS), fit(poisson, X, rounded), within=1e-6)
    with pytest.raises(ValueError, match="not whole numbers.*exposure"):
        fit(poisson, X, COUNTS / exposure)


@pytest.mark.parametrize("seed", range(3))
def test_a_negative_binomial_without_overdispersion(seed):
    def model(X, y):
        numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(predictor(X)), positive("k")), obs=y)

    y = np.random.default_rng(seed).binomial(12, np.exp(0.3 * X[:, 1]) / 3)
    result, said = fit_and_warnings(model, X, y)
    assert len(said) == 1 and "no overdispersion" in said[0]
    assert_recovers(result, beta=[np.log(4), 0.3])
