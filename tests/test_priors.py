"""A prior that the data contradict moves the fit as it does an ordinary one, and flags no row."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

from benchmarks.clean import count_model, prior_model
from benchmarks.common import Z
from numpyro_mmd import load
from tests.helpers import KEY, fit, fit_and_warnings

README = np.array([50.0, 10, 5])
conflict = pytest.mark.filterwarnings("ignore:The data contradict the prior")


def data(sigma, wrong=0, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, 200))
    return x, 10 * x + sigma * (noise + 20 * (np.arange(200) < wrong))


def penalty(values, x, widths, y):
    a, b, sigma = values
    return -stats.norm.logpdf(y, a + b * x, abs(sigma)).sum() + np.sum((values / widths) ** 2) / 2


def ordinary(x, widths, y):
    start = np.array([0, 0, y.std()])
    return optimize.minimize(penalty, start, (x, widths, y)).x


@conflict
@pytest.mark.parametrize("wrong", [0, 20])
@pytest.mark.parametrize(
    "sigma, widths",
    [(15, README), (30, README), (100, README), (1, [50, 0.05, 5]), (1e4, [50, 10, 0.1])],
)
def test_the_ordinary_fit_of_the_clean_rows(sigma, widths, wrong):
    (x, y), widths = data(sigma, wrong), np.array(widths, float)
    result = fit(prior_model, x, widths, y)
    table = result.summary()
    assert result.converged
    assert np.all(np.abs(table.estimate - ordinary(x[wrong:], widths, y[wrong:])) < table.std_error)
    assert result.outliers[:wrong].all() and result.outliers[wrong:].mean() <= 0.01


@conflict
@pytest.mark.parametrize("sigma", [15, 100, 1e4])
@pytest.mark.parametrize("rows", [15, 30])
def test_a_prior_sinks_no_scale_of_few_rows(rows, sigma):
    x, y = (values[:rows] for values in data(sigma))
    result, vague = (fit(prior_model, x, widths, y) for widths in (README, np.full(3, 1e6)))
    table, kept = result.summary(), ~result.outliers
    assert vague.outliers[~kept].all()
    assert np.all(np.abs(table.estimate - ordinary(x[kept], README, y[kept])) < table.std_error)


def test_a_strong_conflict_is_reported_and_a_sound_prior_is_not():
    result, (text,) = fit_and_warnings(prior_model, data(30)[0], README, data(30)[1])
    assert "contradict the prior of sigma" in text and result.checks.status["prior"] == "failed"
    x, y = data(3)
    assert fit(prior_model, x, README, y).checks.status["prior"] == "passed"


@conflict
def test_counts_are_no_outliers_under_a_wrong_intercept():
    rng, widths = np.random.default_rng(0), np.array([0.01, 10])
    x = rng.normal(size=200)
    y = rng.poisson(np.exp(3 + 0.5 * x))

    def deviance(t):
        return (
            -stats.poisson.logpmf(y, np.exp(t[0] + t[1] * x)).sum() + np.sum((t / widths) ** 2) / 2
        )

    result = fit(count_model, x, widths, y)
    table = result.summary()
    assert np.all(np.abs(table.estimate - optimize.minimize(deviance, [1, 1]).x) < table.std_error)
    assert not result.outliers.any()


@conflict
def test_the_posterior_and_a_saved_fit_follow(tmp_path):
    x, y = data(100, wrong=20)
    result = fit(prior_model, x, README, y)
    a, b, sigma = best = ordinary(x[20:], README, y[20:])
    grid = sigma + np.linspace(-15, 15, 301)
    logs = np.array(
        [
            penalty(best, x[20:], README, y[20:])
            - penalty(np.array([a, b, s]), x[20:], README, y[20:])
            for s in grid
        ]
    )
    spread = np.sqrt(np.cov(grid, aweights=np.exp(logs)))
    draws = result.get_samples(KEY, 400, "nuts", num_warmup=200)["sigma"]
    assert abs(draws.mean() - sigma) < spread / 2
    assert draws.std() == pytest.approx(spread, rel=Z / np.sqrt(2 * 200))
    result.save(tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc", prior_model).summary().equals(result.summary())


def grouped(g, widths, y=None):
    tau, sigma = (
        numpyro.sample(n, dist.HalfNormal(widths[k])) for k, n in enumerate(["tau", "sigma"])
    )
    effects = numpyro.sample(
        "u", dist.Normal(numpyro.sample("a", dist.Normal(0, 100)), tau).expand([30])
    )
    numpyro.sample("y", dist.Normal(effects[g], sigma), obs=y)


@conflict
@pytest.mark.parametrize("widths", [(100, 1), (3, 100)])
def test_group_effects_under_a_tight_prior(widths):
    rng, g, widths = np.random.default_rng(0), np.repeat(np.arange(30), 6), np.array(widths, float)
    y = 20 * (rng.normal(size=30)[g] + rng.normal(size=180))
    means = y.reshape(30, 6).mean(axis=1)

    def restricted(t):
        between, within = t[0] ** 2 + t[1] ** 2 / 6, t[1] ** 2
        deviance = 29 * np.log(between) + 30 * means.var() / between + 150 * np.log(within)
        return (deviance + np.sum((y - means[g]) ** 2) / within + np.sum((t / widths) ** 2)) / 2

    result = fit(grouped, g, widths, y)
    table, best = result.summary().loc[["tau", "sigma"]], optimize.minimize(restricted, [9, 9]).x
    assert np.all(np.abs(table.estimate - best) < table.std_error)
    assert result.outliers.mean() <= 0.02 and not result.outlying_groups["u"].any()


@conflict
def test_the_errors_are_the_ordinary_ones_and_no_other_check_is_blamed():
    rng, widths = np.random.default_rng(0), np.array([0.05, 0.05])
    x = rng.normal(size=200)
    result = fit(count_model, x, widths, rng.poisson(np.exp(1 + x)))
    table, X = result.summary(), np.c_[np.ones(200), x]
    information = X.T * np.exp(X @ table.estimate) @ X + np.diag(widths**-2)
    np.testing.assert_allclose(table.std_error, np.diag(np.linalg.inv(information)) ** 0.5, 0.01)


@pytest.mark.filterwarnings("ignore:The fit did not converge. the data are separated")
def test_a_prior_keeps_a_perfect_fit_finite():
    def model(x, y):
        a, b = (numpyro.sample(name, dist.Normal(0, 2.5)) for name in "ab")
        numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)

    x = np.random.default_rng(0).normal(size=200)
    best = optimize.minimize(
        lambda t: np.logaddexp(0, -t[0] - t[1] * x).sum() + t @ t / 12.5, [1, 0]
    )
    table = fit(model, x, np.ones(200)).summary()
    assert np.all(np.abs(table.estimate - best.x) < table.std_error / 2)
