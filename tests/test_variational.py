"""The options of a model with a coefficient for every two rows."""

import numpy as np
import pytest

from benchmarks.common import linear_with_priors
from numpyro_mmd import MMD, _variational, kernels
from tests.helpers import KEY, fit, fit_and_warnings

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 30))
Y = RNG.normal(X @ RNG.normal(size=30)) + 30 * (np.arange(60) < 4)
BETA, (SQUARES,) = np.linalg.lstsq(X[4:], Y[4:])[:2]
ERRORS = np.sqrt(SQUARES / 26 * np.diag(np.linalg.inv(X[4:].T @ X[4:])))


def fitted(y=Y, **options):
    return fit_and_warnings(linear_with_priors, X, y, **options)[0]


def gap(result):
    """From least squares on the clean rows, in its standard errors."""
    return np.max(np.abs(result.params["beta"] - BETA) / ERRORS)


def test_the_default_converges_to_the_fit_of_the_clean_rows():
    result = fitted()
    assert result.converged and gap(result) < 0.1
    assert np.flatnonzero(result.weights == 0).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("max_steps", [1, 3])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_few_steps_do_not_converge(max_steps, offset):
    result = fitted(Y + offset, max_steps=max_steps)
    assert not result.converged and "Raise max_steps" in result.checks.detail["convergence"]
    assert gap(result) > 1


def test_further_steps_are_taken_until_it_converges(monkeypatch):
    monkeypatch.setattr(_variational, "_STEPS", 100)
    assert not fitted().converged
    result = fitted(max_steps=3000)
    assert result.converged and gap(result) < 1


def test_it_starts_from_init_params():
    assert gap(fitted(init_params={"beta": BETA}, max_steps=1)) < 0.1
    with pytest.raises(ValueError, match="not among the parameters"):
        fitted(init_params={"b": BETA})


def test_no_contamination_gives_the_papers_objective_on_all_rows():
    result = fitted(contamination=0)
    assert result.converged and result.weights.min() > 0 and gap(result) < 1
    assert "variational" not in result.checks.detail["effects"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("estimator", "hat"),
        ("kernel", kernels.Cauchy()),
        ("contamination", 0.1),
        ("gradient", "score"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(name, value):
    with pytest.raises(ValueError, match=f"variational fit .* cannot use (a fixed )?{name}"):
        fit(linear_with_priors, X, Y, **{name: value})


def test_an_objective_may_have_such_options():
    losses = []
    for share in (0.2, 0.4):
        objective = MMD(linear_with_priors, contamination=share).objective(KEY, X, Y)
        losses.append(objective.loss(objective.init_theta))
    assert losses[0] != losses[1]
