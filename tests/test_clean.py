"""Clean data from the model itself give the ordinary answer. The long form is benchmarks.clean."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from benchmarks import clean, references
from benchmarks.common import Z
from numpyro_mmd import regress
from tests.helpers import fit

R = json.loads(references.RECORD.read_text())
ROWS = 400
#: Each family's intercept, and its own parameter on the scale of log10.
RANGES = {
    "normal": ((-5, 5), (-4, 4)),
    "poisson": ((-3, 8), (0, 0)),
    "binomial": ((-5.5, 5.5), (0, 0)),
    "logistic": ((-2.5, 2.5), (0, 0)),
    "negative_binomial": ((1, 6), (-1.3, 0.7)),
    "gamma": ((-5, 5), (-1.5, 3)),
    "beta": ((-4, 0.5), (0.3, 3)),
}
LAWS = {
    "normal": lambda eta, own: stats.norm(eta, own),
    "poisson": lambda eta, own: stats.poisson(np.exp(eta)),
    "binomial": lambda eta, own: stats.binom(clean.TRIALS, special.expit(eta)),
    "logistic": lambda eta, own: stats.bernoulli(special.expit(eta)),
    "negative_binomial": lambda eta, own: stats.nbinom(own, own / (own + np.exp(eta))),
    "gamma": lambda eta, own: stats.gamma(own, scale=np.exp(eta) / own),
    "beta": lambda eta, own: stats.beta(own * special.expit(eta), own * special.expit(-eta)),
}


def maximum_likelihood(family, x, y, table):
    """By SciPy's own densities, in steps of the fit's standard errors."""
    start, errors = table.estimate.to_numpy(), table.std_error.to_numpy()

    def deviance(u):
        a, b, *own = start + errors * u
        law = LAWS[family](a + b * x, abs(own[0]) if own else None)
        return -(law.logpdf if hasattr(law, "pdf") else law.logpmf)(y).sum()

    return start + errors * optimize.minimize(deviance, 0 * start).x


def assert_ordinary(family, level, own, seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = clean.responses(family, rng, level + clean.SLOPE * x, own)
    frame = pd.DataFrame({"x": x, "y": y, "failures": clean.TRIALS - y})
    result = regress("y + failures ~ x" if family == "binomial" else "y ~ x", frame, family)
    table = result.summary()
    gaps = (table.estimate - maximum_likelihood(family, x, y, table)) / table.std_error
    assert result.converged and np.all(np.abs(gaps) < 3)
    assert np.all(np.abs(table.estimate[:2] - [level, clean.SLOPE]) < Z * table.std_error[:2])
    assert result.outliers.mean() <= 0.02
    return gaps


@pytest.mark.parametrize("family", RANGES)
@settings(max_examples=8)
@given(st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**16))
def test_any_parameters(family, first, second, seed):
    level, power = (
        np.interp(u, [0, 1], ends) for u, ends in zip((first, second), RANGES[family], strict=True)
    )
    assert_ordinary(family, level, 10**power, seed)


@pytest.mark.parametrize(
    "family, level, own, seed",
    [
        ("gamma", 1, 0.1, 2),
        ("negative_binomial", 2, 0.1, 0),
        ("beta", -2.5, 3, 0),
        ("beta", -2.5, 3, 2),
    ],
)
def test_spikes(family, level, own, seed):
    # At 94% efficiency the two fits differ by a quarter of an error.
    assert np.all(np.abs(assert_ordinary(family, level, own, seed, 500)) < Z / 4)


@pytest.mark.parametrize("seed", [10, 14, 27])
def test_rare_counts_are_not_taken_for_outliers(seed):
    assert_ordinary("poisson", -3.5, 1, [seed, 300], 300)


def test_intervals_of_a_small_skewed_sample_cover():
    (cell,) = (cell for cell in clean.CELLS if cell.name.endswith("shape 0.1"))
    found = pd.DataFrame([clean.replicate(cell, 30, seed) for seed in range(60)])
    assert not clean.misses(cell, 30, found)
    assert found.error.min() > 0.9  # A sandwich alone is often half of the likelihood's error.


@pytest.mark.parametrize("count", [60, 150])
@pytest.mark.parametrize("family, own", [("gamma", 0.1), ("negative_binomial", 0.1)])
def test_a_spike_still_resists_outliers(family, own, count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    frame = pd.DataFrame({"x": x, "y": clean.responses(family, rng, 1 + 0.5 * x, own)})
    good = regress("y ~ x", frame[count:], family).summary()
    frame.loc[: count - 1, "y"] = 5000 + np.arange(count)
    result = regress("y ~ x", frame, family)
    assert np.all(np.abs(result.summary().estimate - good.estimate) < good.std_error / 2)
    assert result.outliers[:count].all() and result.outliers[count:].mean() < 0.01


def few_rows(seed, rows, columns):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=X.sum(1) + rng.normal(size=rows))
    squares = np.linalg.lstsq(np.c_[np.ones(rows), X], frame.y)[1][0]
    return frame, np.sqrt(squares / rows)


def test_a_majority_that_lies_close_by_chance_is_not_preferred():
    frame, sigma = few_rows(108, 30, 4)
    assert regress("y ~ .", frame).params["sigma"] > 0.7 * sigma


def test_one_that_is_too_close_for_chance_draws_a_warning():
    with pytest.warns(match="can lie close together by chance"):
        regress("y ~ .", few_rows(31, 20, 4)[0])


def censored_weibull(share, seed, rows=500):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return x, *clean.censored_data("Weibull", 1.5, share, rng, x)


def weibull_likelihood(x, censored, y):
    """The estimates of a, b and the shape, with the observed information's errors."""

    def deviance(t):
        z = t[2] * (np.log(y) - t[0] - t[1] * x)
        return np.exp(z).sum() - np.sum((z + np.log(abs(t[2])))[~censored])

    best, steps = optimize.minimize(deviance, [1, 0.5, 1.5]).x, 1e-4 * np.eye(3)
    rows = [
        optimize.approx_fprime(best + s, deviance, 1e-5)
        - optimize.approx_fprime(best - s, deviance, 1e-5)
        for s in steps
    ]
    return best, np.sqrt(np.diag(np.linalg.inv(np.array(rows) / 2e-4)))


@pytest.mark.parametrize("share, rows", [(0.7, 500), (0.95, 3000)])
@pytest.mark.parametrize("seed", range(3))
def test_heavy_censoring(share, rows, seed):
    arguments = censored_weibull(share, seed, rows)
    result, (best, errors) = (
        fit(clean.CENSORED["Weibull"], *arguments),
        weibull_likelihood(*arguments),
    )
    table = result.summary()
    assert result.converged and np.all(np.abs(table.estimate - best) < errors)
    assert np.all((0.8 < table.std_error / errors) & (table.std_error / errors < 1.25))
    np.testing.assert_allclose(result._versus_mle.mle_error, errors, rtol=0.02)


@pytest.mark.parametrize("share", [0.3, 0.7, 0.9])
@pytest.mark.parametrize("factor, count", [(100, 25), (1e-3, 10)])
def test_wild_times_among_censored_ones(share, factor, count):
    x, censored, y = censored_weibull(share, 0)
    best, errors = weibull_likelihood(x[count:], censored[count:], y[count:])
    y[:count], censored[:count] = factor * y[:count], False
    result = fit(clean.CENSORED["Weibull"], x, censored, y)
    assert np.all(np.abs(result.summary().estimate - best) < errors)
    assert result.outliers[:count].all()


@pytest.mark.parametrize("name", ["carData/Rossi", "survival/nwtco"])
def test_beside_survreg(name):
    table, theirs = references.censored_fit(name).summary(), R[name]
    assert np.all(np.abs(table.estimate - theirs["estimate"]) < 3 * table.std_error)
    assert np.all(table.std_error / theirs["error"] < 1.25)
