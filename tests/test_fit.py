"""Robustness, efficiency and invariance of the default fit."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import Predictive

from benchmarks import common
from benchmarks.common import BETA, GLM_BETA, glm_data, linear, linear_data
from numpyro_mmd import MMDWarning, kernels
from tests.helpers import KEY, assert_recovers, assert_same, fit, many_set_aside


@pytest.fixture(scope="module")
def design():
    X, y = linear_data(1000, 0.1)
    return X, y, fit(linear, X, y)


def error(result, unit=1.0):
    return np.linalg.norm(result.params["beta"][:8] / unit - BETA)


def test_leverage_outliers_are_found(design):
    X, y, result = design
    assert result.converged and result.gradient == "exact" and error(result) < 0.2
    assert result.outliers[:100].mean() >= 0.9 and result.outliers[100:].mean() <= 0.01
    assert result.contamination == pytest.approx(0.1, abs=0.03)
    assert np.linalg.norm(np.linalg.lstsq(X, y)[0] - BETA) > 2


@settings(max_examples=6)
@given(st.floats(-6, 6), st.floats(-4, 4), st.integers(0, 100))
def test_follows_units_and_ignores_row_order(design, y_power, x_power, seed):
    X, y, result = design
    order, units = np.random.default_rng(seed).permutation(1000), 10 ** np.linspace(0, x_power, 8)
    other = fit(linear, X[order] * units, y[order] * 10**y_power)
    gaps = other.params["beta"] * units / 10**y_power - result.params["beta"]
    assert np.all(np.abs(gaps) < 0.05 * result.std_errors["beta"])
    np.testing.assert_allclose(other.weights, result.weights[order], atol=0.01)


def test_extreme_values(design):
    X, y, _ = design
    for unit in (1e6, 1e-6):
        assert error(fit(linear, X, y * unit), unit) < 0.2
    assert error(fit(linear, X, np.where(np.arange(1000) == 500, 1e12, y))) < 0.2
    assert error(fit(linear, X * np.where(np.arange(1000) == 500, 1e9, 1)[:, None], y)) < 0.2
    assert error(fit(linear, np.column_stack([X + 1e4, np.ones(1000)]), y)) < 0.2


@pytest.mark.parametrize("seed", range(3))
@many_set_aside
def test_thirty_percent_outliers(seed):
    result = fit(linear, *linear_data(1000, 0.3, seed))
    assert error(result) < 0.2
    assert result.params["sigma"] == pytest.approx(1, abs=0.1)
    assert result.contamination == pytest.approx(0.3, abs=0.03)


def test_efficiency_and_coverage_on_clean_data():
    ours, least_squares, covered = [], [], []
    for seed in range(40):
        X, y = linear_data(1000, seed=seed)
        result = fit(linear, X, y)
        ours.append(error(result) ** 2)
        least_squares.append(np.sum((np.linalg.lstsq(X, y)[0] - BETA) ** 2))
        table = result.summary()[:8]
        covered += list((table.lower < BETA) & (BETA < table.upper))
    assert np.mean(least_squares) / np.mean(ours) > 0.9
    assert abs(np.mean(covered) - 0.95) < 3 * np.sqrt(0.95 * 0.05 / len(covered))


@pytest.mark.parametrize("model", [common.poisson, common.gamma, common.logistic])
def test_generalised_linear_models(model):
    for share in (0.0, 0.1):
        result = fit(model, *glm_data(model, 1000, share))
        assert_recovers(result, beta=GLM_BETA)
        expected = 0 if model is common.logistic else share
        assert result.contamination == pytest.approx(expected, abs=0.03)


def test_a_row_that_overflows_the_model_is_an_outlier():
    X, y = glm_data(common.poisson, 1000)
    X[7, 1], X[8, 1] = 1e9, -1e9
    result = fit(common.poisson, X, y + (np.arange(1000) == 8) * 9)
    assert_recovers(result, beta=GLM_BETA)
    assert result.outliers[7] and result.outliers[8]


def test_logistic_with_mislabelled_leverage_points():
    X, y = glm_data(common.logistic, 1000)
    X[:50, 1], y[:50] = 20, 0
    assert_recovers(fit(common.logistic, X, y), beta=GLM_BETA)


@pytest.mark.parametrize("gradient", ["pathwise", "score"])
def test_routes_and_keys_agree(design, gradient):
    X, y, exact = design
    first, second = (fit(linear, X, y, gradient=gradient, key=jax.random.key(k)) for k in (1, 2))
    assert first.gradient == gradient and first.converged
    assert_same(exact, first, within=0.3)
    assert_same(first, second, within=0.3)
    np.testing.assert_allclose(first.std_errors["beta"], exact.std_errors["beta"], rtol=0.15)


@many_set_aside
def test_same_key_same_result_and_nothing_is_compiled_or_changed(design, caplog):
    X, y = linear_data(1000, 0.1)
    before = X.copy()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        again = fit(linear, X, y)
        fit(linear, *linear_data(1000, 0.2, seed=5))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
    np.testing.assert_array_equal(again.params["beta"], design[2].params["beta"])
    np.testing.assert_array_equal(X, before)
    assert X.flags.writeable and not jax.config.jax_enable_x64


def test_result_is_immutable_and_usable_by_numpyro(design):
    X, _, result = design
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.converged = False
    with pytest.raises(ValueError, match="read-only"):
        result.weights[0] = 1
    assert "beta[7]" in str(result) and "converged" in str(result)
    assert result.losses[-1] <= result.losses[0]
    assert jax.jit(lambda i: result.params["beta"][i])(1) == pytest.approx(4, abs=0.2)
    draws = Predictive(linear, params=result.params, num_samples=5)(KEY, X)["y"]
    assert np.std(draws - X @ result.params["beta"]) == pytest.approx(
        result.params["sigma"], rel=0.05
    )


def test_batches_do_not_change_the_answer(design):
    X, y, result = design
    assert_same(result, fit(linear, X, y, batch_size=300))


@pytest.mark.parametrize(
    "options",
    [{"optim": numpyro.optim.Adagrad(0.05)}, {"optim": optax.adam(0.003), "batch_size": 250}],
)
def test_other_optimisers_reach_the_same_minimum(design, options):
    X, y, result = design
    start = {"beta": BETA + 0.2, "sigma": 1.3}
    settings = {"kernel": kernels.Gaussian(2.0), "init_params": start}
    assert_same(fit(linear, X, y, **settings), fit(linear, X, y, **settings, **options), within=0.3)


def test_running_out_of_steps_is_reported(design):
    X, y, _ = design
    with pytest.warns(MMDWarning, match="max_steps"):
        assert not fit(linear, X, y, max_steps=1).converged


def test_own_kernels(design):
    class Bell(kernels.Radial):
        width = 1.9

        def profile(self, distance):
            return jnp.exp(-(distance**2) / 2)

    X, y, result = design
    assert_same(result, fit(linear, X, y, kernel=Bell()), within=0.3)
    function = fit(linear, X, y, kernel=lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2) / 8))
    assert_same(fit(linear, X, y, kernel=kernels.Gaussian(2.0)), function, within=0.3)


def test_priors_weigh_as_much_as_they_do_against_a_likelihood():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 0.05)), 1), obs=y)

    y = np.random.default_rng(0).normal(0.3, 1, 400)
    free, shrunk = (fit(model, y, use_priors=flag).params["mu"] for flag in (False, True))
    assert free == pytest.approx(y.mean(), abs=0.04)
    assert shrunk / free == pytest.approx(0.49, abs=0.06)  # The prior is worth 400 rows.


def test_many_group_effects_without_a_matrix():
    def model(group, x, y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        effect = numpyro.sample("effect", dist.Normal(0, tau).expand([200]))
        mean = common.predictor(x) + effect[group]
        numpyro.sample("y", dist.Normal(mean, common.positive("sigma")), obs=y)

    rng = np.random.default_rng(0)
    group, effects, x = (
        rng.integers(200, size=8000),
        2 * rng.normal(size=200),
        rng.normal(size=(8000, 1)),
    )
    y = x[:, 0] + effects[group] + rng.normal(size=8000) + 50 * (np.arange(8000) < 400)
    result = fit(model, group, x, y)
    assert_recovers(result, beta=1.0, tau=2.0, effect=effects)
    assert np.median(result.std_errors["effect"]) == pytest.approx(38**-0.5, rel=0.15)


def test_a_rare_level_is_not_taken_for_outliers():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(20_000), rng.normal(size=20_000), np.arange(20_000) < 8])
    y = X @ [1, 2, 40] + rng.normal(size=20_000)
    y[-1000:] = 300
    assert_recovers(fit(linear, X, y), beta=[1, 2, 40])
