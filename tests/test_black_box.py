"""Simulators that only draw: NumPy and SciPy code, loops, and laws far from a Normal."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import stats

from benchmarks.common import GLM_BETA, glm_data, linear
from benchmarks.simulators import CASES, TWINS
from numpyro_mmd import MMD, MMDWarning, Simulator, kernels, load
from tests.helpers import KEY, Z, assert_recovers, assert_same, fit

LINE = TWINS["Normal"].simulator
X, Y = glm_data(linear, 300, 0.1)


@pytest.fixture(scope="module")
def result():
    return fit(LINE, X, Y)


@pytest.mark.parametrize("name", ["g-and-k", "compound", "queue", "growth"])
def test_recovery_from_a_naive_guess(name):
    case = CASES[name]
    found = fit(case.simulator, *case.data(0, n=500))
    assert found.gradient == ("pathwise" if name == "g-and-k" else "difference")
    assert found.converged
    for site, value in case.truth.items():
        estimate, error = found.params[site], found.std_errors[site]
        # A positive parameter's interval is made on the log scale.
        positive = site in case.simulator.constraints
        assert (
            abs(estimate * np.log(estimate / value) if positive else estimate - value) < Z * error
        )
    assert found.outliers[:50].mean() > 0.9 and found.outliers[50:].mean() < 0.02


def test_a_black_box_agrees_with_its_law_in_numpyro(result):
    twin = fit(linear, X, Y)
    assert_same(twin, result, within=0.5)
    for name, errors in twin.std_errors.items():
        np.testing.assert_allclose(result.std_errors[name], errors, rtol=0.15)
    np.testing.assert_array_equal(result.outliers[:30], True)


def test_the_same_key_gives_the_same_fit_within_the_budget(result):
    calls = []

    def counted(*args):
        calls.append(None)
        return LINE.sample(*args)

    assert_same(result, fit(replace(LINE, sample=counted), X, Y), within=0)
    assert len(calls) <= 10_000


def test_all_that_follows_a_fit(result, tmp_path):
    errors = result.std_errors["beta"]
    draws = result.get_samples(KEY, 200, "bootstrap")["beta"]
    np.testing.assert_allclose(draws.std(axis=0), errors, rtol=0.3)
    predicted = result.predict(KEY, X[:5], num_samples=400)["y"]
    np.testing.assert_allclose(predicted.mean(axis=0), X[:5] @ result.params["beta"], atol=0.25)
    assert result.score(KEY, X[30:], Y[30:]).mean() > result.score(KEY, X[30:], Y[30:] + 1).mean()
    assert result.to_arviz(KEY, num_samples=50).posterior["beta"].shape[-1] == 4
    assert len(result.plot().axes) >= 4
    assert abs(np.std(result.residuals[30:]) - 1) < 0.15
    result.save(tmp_path / "fit.nc")
    for copy in (pickle.loads(pickle.dumps(result)), load(tmp_path / "fit.nc", LINE)):
        np.testing.assert_array_equal(copy.std_errors["beta"], errors)
    with pytest.raises(ValueError, match="NUTS needs a deterministic loss"):
        result.get_samples(KEY, 10, "nuts")


@pytest.mark.parametrize("options", [{"estimator": "hat"}, {"kernel": kernels.Cauchy(2.0)}])
def test_other_objectives(options):
    assert_recovers(fit(LINE, X[::3], Y[::3], **options), beta=GLM_BETA, sigma=1.0)


def test_a_prior_pulls_as_it_would_on_a_likelihood(result):
    """The prior is as precise as the data, and lies four standard errors from them."""
    value, error = result.params["beta"], result.std_errors["beta"]
    pulled = fit(replace(LINE, priors={"beta": dist.Normal(value + 4 * error, error)}), X, Y)
    np.testing.assert_allclose((pulled.params["beta"] - value) / error, 2, atol=0.8)


def test_units_far_from_the_first_guess():
    found = fit(LINE, X * [1, 100, 0.01, 1], 5000 + 300 * Y)
    assert_recovers(found, beta=300 * GLM_BETA / [1, 100, 0.01, 1] + [5000, 0, 0, 0], sigma=300)


@pytest.mark.parametrize(
    "amount, truth",
    [
        (lambda rng, eta: rng.poisson(np.exp(eta)), {"zero": 0.65, "a": 3.0, "b": 0.5}),
        (lambda rng, eta: rng.lognormal(eta, 0.8), {"zero": 0.25, "a": 7.0, "b": 0.5}),
    ],
)
def test_zeros_do_not_hide_amounts_far_from_the_first_guess(amount, truth):
    def sample(rng, p, x):
        return (rng.random(len(x)) > p["zero"]) * amount(rng, p["a"] + p["b"] * x)

    simulator = Simulator(
        sample=sample,
        backend="numpy",
        init_params={"zero": 0.5, "a": 0.0, "b": 0.0},
        constraints={"zero": constraints.unit_interval},
    )
    y = sample(np.random.default_rng(0), truth, X[:, 1]) + 10**7 * (np.arange(300) < 15)
    assert_recovers(fit(simulator, X[:, 1], y), **truth)


def test_a_shape_with_no_first_order_effect_at_the_first_guess():
    def sample(rng, p, x):
        first, second = rng.normal(size=(2, len(x)))
        noise = (p["skew"] * np.abs(first) + second) / np.hypot(p["skew"], 1)
        return p["a"] + p["b"] * x + p["scale"] * noise

    simulator = Simulator(
        sample=sample,
        backend="numpy",
        init_params={"a": 0.0, "b": 0.0, "skew": 0.0, "scale": 1.0},
        constraints={"scale": constraints.positive},
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = sample(rng, {"a": 2.0, "b": 1.0, "skew": -4.0, "scale": 2.0}, x)
    with warnings.catch_warnings(action="ignore"):  # Its valley is curved, so it may not settle.
        found = fit(simulator, x, y)
    assert found.params["skew"] < -2.5  # Two standard errors from the truth.


def test_a_sampler_may_read_a_frame_by_name_and_change_it(result):
    def sample(rng, p, frame):
        for name, slope in zip("abcd", p["beta"], strict=True):
            frame[name] *= slope
        return frame.to_numpy().sum(axis=1) + p["sigma"] * rng.normal(size=len(frame))

    frame = pd.DataFrame(X, columns=list("abcd"))
    found = fit(replace(LINE, sample=sample), frame, Y)
    np.testing.assert_allclose(found.params["beta"], result.params["beta"], atol=1e-4)
    np.testing.assert_array_equal(frame, X)


def test_bad_leverage_points_are_set_aside():
    wrong = X.copy()
    wrong[30:60, 1] = np.random.default_rng(0).normal(8, 0.5, 30)
    found = fit(LINE, wrong, Y)
    assert_recovers(found, beta=GLM_BETA, sigma=1.0)
    assert not found.leverage_weights[30:60].any()


def test_a_response_of_two_coordinates():
    def pair(rng, p, x):
        shared, own = rng.normal(size=(2, len(x)))
        return np.c_[p["a"] * x + shared, p["b"] + p["loading"] * shared + own]

    truth, rng = {"a": 2.0, "b": -1.0, "loading": 0.8}, np.random.default_rng(0)
    y = pair(rng, truth, X[:, 1]) + 40 * (np.arange(300) < 30)[:, None]
    simulator = Simulator(sample=pair, backend="numpy", init_params=dict.fromkeys(truth, 0.0))
    assert_recovers(fit(simulator, X[:, 1], y), **truth)


def test_parameters_that_scipy_refuses_do_not_end_the_fit():
    def sample(rng, p, X):
        return stats.norm.rvs(X @ p["beta"], p["sigma"], random_state=rng)

    unconstrained = replace(LINE, sample=sample, constraints=None)
    assert_recovers(fit(unconstrained, X, Y / 20), beta=GLM_BETA / 20, sigma=0.05)


def test_undefined_draws_at_the_fit_are_reported():
    def sample(rng, p, X):
        return np.where(rng.random(len(X)) < 0.1, np.nan, LINE.sample(rng, p, X))

    with pytest.warns(MMDWarning, match="of the sampler's draws are NaN"):
        assert_recovers(fit(replace(LINE, sample=sample), X, Y), beta=GLM_BETA)


@pytest.mark.parametrize(
    "sample, message",
    [
        (lambda rng, p, X: np.random.normal(X @ p["beta"]), "ignores the generator"),
        (lambda rng, p, X: X @ p["beta"], "its draws never change"),
        (lambda rng, p, X: rng.normal(size=3), r"returns shape \(3,\)"),
        (lambda rng, p, X: p["missing"], "failed at the first values.*KeyError"),
        (lambda rng, p, X: np.nan * rng.random(len(X)), "gives NaN at init_params"),
    ],
)
def test_faulty_samplers_are_named(sample, message):
    with pytest.raises(ValueError, match=message):
        fit(replace(LINE, sample=sample), X, Y)


def test_numpy_code_under_the_jax_backend_points_to_the_other():
    with pytest.raises(ValueError, match='backend="numpy"'):
        fit(replace(LINE, backend="jax"), X, Y)
    with pytest.raises(ValueError, match="continuous NumPyro distribution"):
        replace(LINE, priors={"sigma": constraints.positive})


def test_the_progress_bar_counts_calls_and_says_when_it_compiles(monkeypatch, capsys):
    monkeypatch.setattr("numpyro_mmd._objective.context._DELAY", 0)
    MMD(LINE).run(KEY, X[:77], Y[:77])
    shown = capsys.readouterr().err
    assert "stage 1 of 5: start" in shown and "calls of the sampler" in shown
    assert "compiling" in shown
