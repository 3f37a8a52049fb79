import numpy as np
import pytest

from benchmarks.common import linear
from numpyro_mmd._stages.start import subsets
from numpyro_mmd._stages.start.policies import policy_of
from numpyro_mmd._stages.start.sample import draw_sample, with_reference
from tests.unit.problems import TRUTH, errors_from, least_squares, line, problem_of

X, Y = line(spoilt=70)
PLAIN = least_squares(X, Y)[0]


@pytest.fixture
def search():
    problem, rng = problem_of(linear, X, Y), np.random.default_rng(0)
    return policy_of(problem), with_reference(problem, draw_sample(problem, 512), PLAIN), rng


def test_some_subsets_escape_the_leverage_points(search):
    policy, sample, rng = search
    thetas = subsets.candidates(policy, sample, PLAIN, rng)
    near = np.abs(thetas[:, :2] - TRUTH[:2]).max(axis=1) < 1
    # A subset of three rows is clean with a chance of 0.27.
    assert near[:-2].sum() >= 3 and not near[-1]
    np.testing.assert_array_equal(thetas[-1], PLAIN)


def test_ranking_orders_the_candidates_and_drops_repeats(search):
    policy, sample, _ = search
    thetas = np.array([PLAIN, TRUTH, TRUTH + 1e-9, TRUTH + [0.5, 0, 0]])
    np.testing.assert_array_equal(subsets.ranked(policy, thetas, sample, 2), thetas[[1, 3]])


def test_the_trimmed_fit_is_that_of_the_clean_rows(search):
    policy, sample, rng = search
    (theta,) = subsets.trimmed_fit(policy, sample, PLAIN, rng)
    assert errors_from(theta, X[70:], Y[70:]) < 2 and errors_from(PLAIN, X[70:], Y[70:]) > 20
