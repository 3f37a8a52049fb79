"""The same checks and the same estimator, for every kind of model and at every size."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize

from benchmarks.common import linear, poisson, positive
from numpyro_mmd import MMD, Simulator, kernels
from numpyro_mmd._fit.checks import NAMES
from numpyro_mmd._objective.algebra import DENSE_LIMIT, MATRIX_LIMIT
from tests.helpers import (
    KEY,
    Z,
    assert_recovers,
    fit,
    fit_and_warnings,
    many_set_aside,
    with_intercept,
)

#: The kind of model, and its number of free intercepts.
CASES = [
    ("flat", 2),
    ("flat", DENSE_LIMIT + 2),
    ("flat", MATRIX_LIMIT + 2),
    ("multilevel", 2),
    ("multilevel", DENSE_LIMIT + 2),
    ("simulator", 2),
]
LAWS = {
    "labels": lambda eta: dist.Bernoulli(logits=eta),
    "counts": lambda eta: dist.Poisson(jnp.exp(eta)),
}


def fit_of(kind, size, law, x, y):

    def model(x, level, group, y=None):
        eta = numpyro.param("a", jnp.zeros(size))[level] + numpyro.param("b", 0.0) * x
        if kind == "multilevel":
            tau = numpyro.sample("tau", dist.HalfNormal(1))
            eta += numpyro.sample("u", dist.Normal(0, tau).expand([23]))[group]
        numpyro.sample("y", LAWS[law](eta), obs=y)

    def sample(key, params, X):
        return LAWS[law](params["a"][X[:, 1].astype(int)] + params["b"] * X[:, 0]).sample(key)

    rows = np.arange(len(x))
    if kind != "simulator":
        return fit_and_warnings(model, x, rows % size, rows % 23, y)
    simulator = Simulator(sample=sample, init_params={"a": np.zeros(size), "b": 0.0})
    return fit_and_warnings(simulator, np.c_[x, rows % size], y)


def assert_reported(result, said, name):
    checks = result.checks
    assert tuple(checks.index) == NAMES and list(checks) == ["status", "detail"]
    assert checks.status[name] == "failed"
    assert set(checks.detail[checks.status == "failed"]) == set(said)
    for check, reason in checks.detail[checks.status == "skipped"].items():
        assert reason and check in str(result)


@pytest.mark.parametrize("kind, size", CASES)
def test_overdispersion_is_reported(kind, size):
    rng, n = np.random.default_rng(0), max(1000, 30 * size)
    x = rng.normal(size=n)
    y = rng.poisson(np.exp(3.5 + 0.3 * x) * rng.gamma(8, 1 / 8, n))
    result, said = fit_of(kind, size, "counts", x, y)
    assert_reported(result, said, "dispersion")
    skipped = set(result.checks.index[result.checks.status == "skipped"])
    assert bool(skipped) == (size > MATRIX_LIMIT)


@pytest.mark.parametrize("kind, size", CASES[:-1])
def test_separation_is_reported(kind, size):
    x = np.random.default_rng(0).normal(size=max(600, 8 * size))
    result, said = fit_of(kind, size, "labels", x, 1 * (x > 0))
    assert_reported(result, said, "separation")
    assert not result.converged


@pytest.mark.parametrize("p", [3, DENSE_LIMIT + 2])
def test_collinear_columns_are_reported_by_the_fit_itself(p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, p))
    X[:, 2] = X[:, 0] - X[:, 1]
    result, said = fit_and_warnings(linear, X, rng.normal(X[:, 0]))
    assert_reported(result, said, "identification")
    assert "beta[0], beta[1], beta[2]" in result.checks.detail["identification"]


def test_fixed_options_skip_the_checks_that_they_turn_off():
    rng = np.random.default_rng(0)
    result = fit(linear, with_intercept(rng.normal(size=200)), rng.normal(size=200), adaptive=False)
    skipped = result.checks.index[result.checks.status == "skipped"]
    assert list(skipped) == ["covariates", "near_outliers", "ordinary_fit"]
    assert "not checked: covariates, near_outliers" in str(result)


@pytest.mark.parametrize("family", ["log-normal", "Poisson"])
def test_a_null_group_effect_changes_nothing(family):
    def model(x, group, y, grouped):
        eta = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
        if grouped:
            tau = numpyro.sample("tau", dist.HalfNormal(1))
            eta += numpyro.sample("u", dist.Normal(0, tau).expand([20]))[group]
        skewed = family == "log-normal"
        law = dist.LogNormal(eta, positive("sigma")) if skewed else dist.Poisson(jnp.exp(eta))
        numpyro.sample("y", law, obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = {
        "log-normal": rng.lognormal(1 + 0.5 * x) * np.where(rng.random(600) < 0.1, 1e-3, 1),
        "Poisson": rng.poisson(np.exp(3 + 0.5 * x) * rng.gamma(8, 1 / 8, 600)),
    }[family]
    flat, grouped = (fit_and_warnings(model, x, np.arange(600) % 20, y, g)[0] for g in (0, 1))
    for name, value in flat.params.items():
        assert abs(grouped.params[name] - value) < flat.std_errors[name]
    assert np.sum(flat.outliers != grouped.outliers) < flat.outliers.sum() / 3
    # A group scale of 0 lies at its own boundary.
    assert flat.checks.status.drop("boundary").equals(grouped.checks.status.drop("boundary"))
    assert (flat.checks.status["dispersion"] == "failed") == (family == "Poisson")


@pytest.mark.parametrize("mean, sd, seed", [(2, 1, 0), (2, 1, 2), (5, 2, 0)])
def test_many_dummies_give_the_mle_on_clean_counts(mean, sd, seed):
    rng, levels = np.random.default_rng(seed), np.arange(2600) // 20
    X = np.c_[np.ones(2600), rng.normal(size=2600), np.eye(130)[levels][:, 1:]]
    y = rng.poisson(np.exp(X @ np.r_[mean, 0.5, sd * rng.normal(size=129)]))
    best = sm.GLM(y, X, sm.families.Poisson()).fit()
    result = fit(poisson, X, y)
    # At an efficiency of 0.9 the gap has a third of the MLE's standard error.
    assert np.max(np.abs(result.params["beta"] - best.params) / best.bse) < Z / 2


def grouped(X, group, count, y):
    tau, sigma = (numpyro.sample(name, dist.HalfNormal(5)) for name in ("tau", "sigma"))
    u = numpyro.sample("u", dist.Normal(0, tau).expand([count]))
    mean = X @ numpyro.param("beta", jnp.zeros(X.shape[1])) + u[group]
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def grouped_data(count, size, p=1, tau=1.0):
    rng, group = np.random.default_rng(0), np.arange(count * size) % count
    X = np.c_[np.ones(len(group)), rng.normal(size=(len(group), p - 1))]
    return X, group, count, rng.normal(tau * rng.normal(size=count)[group])


def test_effects_are_integrated_out_beside_many_coefficients():
    result = fit(grouped, *grouped_data(1000, 4, DENSE_LIMIT + 2))
    assert_recovers(result, sigma=1, tau=1)
    assert result.checks.detail["effects"] == "they are integrated out"


def test_too_many_crossed_levels_are_refused():
    def crossed(first, second, y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        u, v = (numpyro.sample(name, dist.Normal(0, tau).expand([10_500])) for name in "uv")
        numpyro.sample("y", dist.Normal(u[first] + v[second], positive("sigma")), obs=y)

    rng = np.random.default_rng(0)
    first, second = (rng.permutation(42_000) % 10_500 for _ in range(2))
    with pytest.raises(ValueError, match="10500 levels in the crossed sets.*limit is 10000"):
        fit(crossed, first, second, rng.normal(size=42_000))


@pytest.mark.parametrize("bandwidth", [2, 10, 30])
def test_a_multilevel_scales_error_under_any_kernel(bandwidth):
    """No estimator does better than σ / √(2 (n - groups)) = 0.036, and a wide kernel nears that."""

    def model(group, y):
        tau, sigma = (
            numpyro.param(n, 1.0, constraint=dist.constraints.positive) for n in ("tau", "sigma")
        )
        u = numpyro.sample("u", dist.Normal(numpyro.param("mean", 0.0), tau).expand([20]))
        numpyro.sample("y", dist.Normal(u[group], sigma), obs=y)

    rng, group = np.random.default_rng(0), np.arange(400) // 20
    y = rng.normal(rng.normal(size=20)[group])
    result = fit(model, group, y, kernel=kernels.Gaussian(bandwidth))
    assert_recovers(result, sigma=1)
    assert 0.85 < result.std_errors["sigma"] / 0.036 < 1.5


def test_a_multilevel_objective_has_its_minimum_at_the_fit():
    arguments = grouped_data(60, 4, tau=0.5)
    result = fit(grouped, *arguments)
    objective = MMD(grouped, progress_bar=False).objective(KEY, *arguments)
    total = jax.jit(jax.value_and_grad(lambda t: objective.loss(t) + objective.penalty(t)))
    end = optimize.minimize(
        lambda t: tuple(np.asarray(v, float) for v in total(t)),
        np.asarray(objective.unconstrain(result.params), float),
        jac=True,
        method="L-BFGS-B",
    )
    for name in ("tau", "sigma", "beta"):
        gap = objective.constrain(end.x)[name] - result.params[name]
        assert abs(gap) < result.std_errors[name]


@many_set_aside
def test_a_fixed_contamination_owns_up_to_the_rows_set_aside():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = rng.normal(1 + 2 * x, 0.5)
    x[:60] = rng.normal(8, 0.5, 60)
    assert fit(linear, with_intercept(x), y, contamination=0).leverage_weights.all()
    assert fit(linear, with_intercept(x), y, contamination=0.05).contamination == pytest.approx(0.2)


def test_many_response_sites():
    def model(x, Y):
        slopes, sigma = numpyro.param("slopes", jnp.zeros(8)), positive("sigma")
        for k in range(8):
            numpyro.sample(f"y{k}", dist.Normal(slopes[k] * x, sigma), obs=Y[:, k])

    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    result = fit(
        model, x, rng.normal(0.5 * x[:, None], size=(300, 8)) + 100 * (rng.random((300, 8)) < 0.05)
    )
    assert_recovers(result, slopes=0.5, sigma=1)
    assert np.mean(result.std_errors["slopes"]) == pytest.approx((0.95**2 * x @ x) ** -0.5, rel=0.1)


@pytest.mark.parametrize("share", [0.15, 0.5])
def test_a_noisy_subgroup_is_named(share):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"one": 1.0, "x": rng.normal(size=400), "lab": 1.0 * (np.arange(400) < share * 400)}
    )
    result, said = fit_and_warnings(linear, frame, rng.normal(frame.x, 1 + 4 * frame.lab))
    assert_reported(result, said, "equal_spread")
    assert "unequal spread: where lab is 1" in result.checks.detail["equal_spread"]


@pytest.mark.parametrize("model, mean", [(poisson, 5), (linear, 2)])
def test_a_heap_of_zeros_near_the_bulk(model, mean):
    rng = np.random.default_rng(0)
    y = rng.poisson(mean, 600) if model is poisson else rng.normal(mean, 1, 600)
    X = with_intercept(rng.normal(size=600))
    assert fit(model, X, y).checks.status["heaps"] == "passed"
    assert_reported(*fit_and_warnings(model, X, y * (np.arange(600) >= 90)), "heaps")


def test_a_heap_of_event_times_is_told_from_censoring_at_one_time():
    def model(censored, y):
        law = dist.Weibull(positive("scale"), positive("shape"))
        numpyro.sample("y", dist.RightCensoredDistribution(law, censored), obs=y)

    times = 10 * np.random.default_rng(0).weibull(1.5, 500)
    assert fit(model, times > 12, np.minimum(times, 12)).checks.status["heaps"] == "passed"
    times[:40] = 1e-3
    assert fit(model, times > 12, np.minimum(times, 12)).outliers[:40].all()
    times[:40] = 1  # Too near the others to be flagged.
    assert_reported(*fit_and_warnings(model, times > 12, np.minimum(times, 12)), "heaps")


def test_few_rows_warn_of_a_chance_fit_but_not_of_a_gross_error():
    rng = np.random.default_rng(5)
    X = with_intercept(rng.normal(size=(12, 2)))
    y = rng.normal(X @ [1, 1, 0.5])
    assert_reported(*fit_and_warnings(linear, X, y), "sample_size")
    y = rng.normal(X @ [1, 1, 0.5]) + 100 * (np.arange(12) == 0)
    assert fit(linear, X, y).outliers[0]


def test_small_samples_cover_or_warn():
    covered, truth = [], np.array([1, 1, 0.5])
    for seed in range(60):
        rng, n = np.random.default_rng(seed), (8, 12, 20)[seed % 3]
        X = with_intercept(rng.normal(size=(n, 2)))
        result, said = fit_and_warnings(linear, X, rng.normal(X @ truth))
        errors = np.abs(result.params["beta"] - truth) / result.std_errors["beta"]
        assert said or errors.max() < 10
        covered.append(np.mean(errors < 1.96))
    assert np.mean(covered) > 0.95 - Z / 2 * np.sqrt(0.95 * 0.05 / 120)
