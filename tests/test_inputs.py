"""Awkward data: each gets the right answer, or a message that names the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

from benchmarks import common
from benchmarks.common import GLM_BETA, glm_data, linear, positive
from numpyro_mmd import MMD, MMDWarning, kernels
from tests.helpers import assert_recovers, assert_same, fit, line, with_intercept

X, Y = line()
DESIGN = with_intercept(X)


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0), positive("sigma")), obs=y)


def test_an_exact_line_with_one_wild_value():
    x = np.arange(1.0, 13)
    with pytest.warns(MMDWarning, match="scale has fallen to 0"):
        result = fit(linear, with_intercept(x), np.where(x == 9, 900, 2 * x))
    np.testing.assert_allclose(result.params["beta"], [0, 2], atol=1e-8)
    assert list(np.flatnonzero(result.outliers)) == [8]


@pytest.mark.parametrize("y, centre", [([4, 4, 7, 4, 4], 4), ([3] * 5, 3), ([0] * 5, 0)])
def test_ties(y, centre):
    with pytest.warns(MMDWarning, match="scale has fallen to 0"):
        result = fit(location, y)
    assert result.params["mu"] == pytest.approx(centre, abs=1e-8)
    assert np.isfinite(result.summary().to_numpy()).all()
    np.testing.assert_allclose(result.weights, np.equal(y, centre), atol=1e-3)


def test_five_rows_one_wild():
    result = fit(location, [9.8, 10.3, 10.1, 9.6, 250.0])
    assert result.params["mu"] == pytest.approx(9.95, abs=0.1)
    assert list(result.outliers) == [False] * 4 + [True]


def test_epoch_milliseconds():
    result = fit(linear, with_intercept(1.7e12 + 3.6e6 * X), Y)
    assert result.converged
    expected = fit(linear, DESIGN, Y)
    for found, reference in (
        (result.params, expected.params),
        (result.std_errors, expected.std_errors),
    ):
        assert found["beta"][1] * 3.6e6 == pytest.approx(reference["beta"][1], rel=1e-3)


def test_poisson_on_calendar_years():
    years = np.repeat(np.arange(1980, 2020), 5)
    y = np.random.default_rng(0).poisson(np.exp(2 + 0.04 * (years - 2000)))
    y[::10] = 500
    assert_recovers(fit(common.poisson, with_intercept(years), y), beta=[-78, 0.04])


def test_priors_on_a_raw_scale():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(170, 20))
        numpyro.sample("y", dist.Normal(mu, numpyro.sample("sigma", dist.Uniform(0, 50))), obs=y)

    y = np.r_[np.random.default_rng(0).normal(155, 8, 190), np.full(10, 1.6)]
    assert_recovers(fit(model, y), mu=155.0, sigma=8.0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_unmasked_nan_names_the_rows_and_the_remedy(value):
    holes = np.isin(np.arange(200), [3, 77])
    for args in (
        (DESIGN, np.where(holes, value, Y)),
        (with_intercept(np.where(holes, value, X)), Y),
    ):
        with pytest.raises(ValueError, match="'y'.*rows 3, 77.*handlers.mask"):
            fit(linear, *args)


@pytest.mark.parametrize("y", [Y[:, None], Y[:-1]])
def test_shapes_that_do_not_pair_up(y):
    with pytest.raises(ValueError, match="site 'y'.*shape"):
        fit(linear, DESIGN, y)


def test_a_value_outside_the_support_is_an_outlier():
    design, y = glm_data(common.gamma, 200)
    y[5] = -999
    with pytest.warns(MMDWarning, match="outside.*support in row 5"):
        result = fit(common.gamma, design, y)
    assert_recovers(result, beta=GLM_BETA)
    assert result.outliers[5] and result.weights[5] == 0


@pytest.mark.parametrize(
    "column, names",
    [
        (2 * X, r"beta\[1\], beta\[2\]:"),
        (0 * X + 3, r"beta\[0\], beta\[2\]:"),
        (0 * X, r"beta\[2\]:"),
    ],
)
def test_redundant_columns_are_named(column, names):
    with pytest.warns(MMDWarning, match="do not determine " + names):
        result = fit(linear, np.column_stack([DESIGN, column]), Y)
    assert np.isnan(result.std_errors["beta"][2])
    assert_recovers(result, sigma=0.5)


def test_more_parameters_than_rows():
    design, y = np.random.default_rng(0).normal(size=(5, 8)), np.arange(5.0)
    with pytest.raises(ValueError, match=r"9 parameters \(beta\[0\]"):
        fit(linear, design, y)


@pytest.mark.parametrize("model", [common.logistic, common.poisson])
def test_a_level_without_events_is_separation(model):
    design, y = glm_data(model, 200)
    design[:, 3], y[:20] = np.arange(200) < 20, 0
    with pytest.warns(MMDWarning) as caught:
        assert not fit(model, design, y).converged
    assert "separated" in str(caught[0].message) and "beta[3]" in str(caught[0].message)


def test_complete_separation_even_under_a_vague_prior():
    def with_prior(X, y):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)

    for model in (common.logistic, with_prior):
        with pytest.warns(MMDWarning) as caught:
            assert not fit(model, DESIGN, X > 0).converged
        assert "separated" in str(caught[0].message)


def test_separated_selection_does_not_pass_for_converged():
    X, y = common.heckman_data(200)
    selected = X[:, 4] > 0
    y = np.column_stack([selected * (X[:, 0] + X[:, 1] ** 2), selected])
    with pytest.warns(MMDWarning) as caught:
        assert not fit(common.heckman, X, y).converged
    assert "gamma[0]" in str(caught[0].message)


def test_a_parameter_at_its_bound_has_no_standard_error():
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Uniform(0, 5)), positive("s")), obs=y
        )

    with pytest.warns(MMDWarning, match="mu lies at the boundary"):
        result = fit(model, X - 0.4)
    assert result.params["mu"] < 1e-3 and np.isnan(result.std_errors["mu"])
    assert np.isfinite(result.std_errors["s"])


def test_every_kind_of_array_gives_the_same_fit():
    def model(x, flag, y):
        mean = numpyro.param("b", 0.0) * x * x + numpyro.param("c", 0.0) * flag
        numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    x, flag = np.arange(60), np.arange(60) % 2 == 0
    columns = (x, flag, x * x + 9 * flag + np.random.default_rng(0).integers(-5, 6, 60))
    floats = [column.astype(float) for column in columns]
    for column in floats:
        column.flags.writeable = False
    expected = fit(model, *floats)
    for convert in (np.asarray, np.ndarray.tolist, jnp.asarray, pd.Series, pl.Series, pd.array):
        assert_same(expected, fit(model, *map(convert, columns)))
    assert_same(expected, fit(model, x.astype(np.uint8), *columns[1:]))


def test_a_group_index_out_of_range():
    def model(group, y):
        numpyro.sample("y", dist.Normal(numpyro.param("a", jnp.zeros(4))[group]), obs=y)

    with pytest.raises(ValueError, match="out of range"):
        fit(model, np.arange(200) % 4 + 1, Y)


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": "bar"},
        {"gradient": "numeric"},
        {"contamination": 1.0},
        {"contamination": "some"},
        {"kernel": kernels.Gaussian},
        {"kernel": "gaussian"},
        {"batch_size": 0},
        {"max_steps": 2.5},
        {"optim": "adam"},
        {"covariates": ["X"]},
    ],
)
def test_invalid_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MMD(linear, **options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"init_params": {"gamma": 1.0}}, "gamma is not among"),
        ({"init_params": {"beta": np.zeros(3)}}, "'beta' has shape"),
        ({"init_params": {"sigma": -1.0}}, "'sigma' is not strictly inside"),
        ({"marginalize": ["noise"]}, "marginalize names noise"),
    ],
)
def test_options_that_do_not_fit_the_model(options, message):
    with pytest.raises(ValueError, match=message):
        fit(linear, DESIGN, Y, **options)
