import numpy as np
import pytest

from benchmarks.common import linear
from numpyro_mmd._stages.start.policies import as_given, policy_of
from numpyro_mmd._stages.start.sample import Sample
from numpyro_mmd._stages.start.scoring import fisher_scoring
from tests.unit.problems import errors_from, least_squares, line, problem_of

X, Y = line()
ALL = Sample(np.arange(200), np.ones((200, 1)))


def climbed(problem, thetas, sample=ALL, max_steps=60):
    return fisher_scoring(
        policy_of(problem), thetas, sample, as_given, max_steps=max_steps, tolerance=1e-5
    )


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_scoring_reaches_least_squares_from_any_distance(unit):
    starts = np.array([[0.0, 0, 0], [5, -5, 3], [0, 0, -3]])
    for theta in climbed(problem_of(linear, X, unit * Y), starts):
        assert errors_from(theta, X, unit * Y) < 0.01


def test_each_candidate_fits_its_own_rows():
    rows = np.arange(60).reshape(3, 20)
    found = climbed(problem_of(linear, X, Y), np.zeros((3, 3)), Sample(rows, np.ones((3, 20, 1))))
    assert max(errors_from(t, X[r], Y[r]) for t, r in zip(found, rows, strict=True)) < 0.01


def test_a_weight_counts_a_row_so_many_times():
    counts = np.arange(200) % 3
    sample = ALL._replace(weights=1.0 * counts[:, None])
    theta = climbed(problem_of(linear, X, Y), np.zeros((1, 3)), sample)[0]
    assert errors_from(theta, X.repeat(counts, 0), Y.repeat(counts)) < 0.01


def test_held_parameters_do_not_move():
    problem = problem_of(linear, X, Y).holding(np.array([False, True, False]))
    theta = climbed(problem, np.array([[0, 1.5, 0]]))[0]
    assert theta[1] == 1.5 and errors_from(theta[::2], X[:, :1], Y - 1.5 * X[:, 1]) < 0.01


def test_the_maximum_is_a_fixed_point():
    best = least_squares(X, Y)[0][None]
    np.testing.assert_allclose(climbed(problem_of(linear, X, Y), best, max_steps=1), best)
