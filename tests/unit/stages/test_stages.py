"""Each stage alone, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize

from benchmarks.common import linear
from numpyro_mmd._fit import pipeline
from numpyro_mmd._objective.algebra import Dense, MatrixFree
from numpyro_mmd._stages.bandwidth.stage import choose_bandwidth
from numpyro_mmd._stages.screening.stage import screen
from numpyro_mmd._stages.solve import solve
from numpyro_mmd._stages.start.stage import find_start
from tests.unit.problems import context_with, errors_from, line, problem_of


def after(*stages, data, **options):
    return pipeline.run(
        stages, pipeline.first_state(problem_of(linear, *data), context_with(**options))
    )


def test_the_start_is_least_squares_on_the_good_rows():
    X, y = line(spoilt=60)
    # It trims the tails, which leaves the scale a little small.
    assert errors_from(after(find_start, data=(X, y)).theta[:2], X[60:], y[60:]) < 1


def test_screening_sets_aside_the_wrong_rows_and_no_others():
    weights = after(find_start, screen, data=line(spoilt=30)).leverage_weights
    np.testing.assert_array_equal(weights[:, 0], np.arange(200) >= 30)


def test_the_bandwidth_is_the_stated_multiple_of_the_spread():
    state = after(find_start, screen, choose_bandwidth, data=line())
    sigma = np.exp(state.scales.theta[2])
    np.testing.assert_allclose(state.loss.scaling.scale[0], 1.9 * (1 + 2 / 200) * sigma)
    assert sigma == pytest.approx(0.5, abs=0.1)


def test_the_solver_finds_the_minimum_of_the_closed_form():
    X, y = line()
    state = after(find_start, screen, choose_bandwidth, solve, data=(X, y), contamination=0)
    h = state.loss.scaling.scale[0][0, 0]

    def loss(theta):
        v, residuals = np.exp(2 * theta[2]), y - X @ theta[:2]
        between = np.exp(-(residuals**2) / (2 * (h**2 + v))) / np.sqrt(h**2 + v)
        return np.sum(1 / np.sqrt(h**2 + 2 * v) - 2 * between)

    best = optimize.minimize(loss, [1, 2, -0.7], method="Nelder-Mead", tol=1e-10).x
    np.testing.assert_allclose(state.theta, best, atol=0.01 * 0.035)


@pytest.mark.parametrize("algebra", [Dense, MatrixFree])
def test_a_scoring_step_is_weighted_least_squares(algebra):
    X, y = line()
    X[:, 1] += 3
    problem, weights = replace(problem_of(linear, X, y), algebra=algebra()), np.arange(200.0) % 3
    local = problem.algebra.linearise(problem, np.zeros((1, 3)), np.arange(200), prior=False)
    step = local.step(weights[None, :, None], np.zeros((1, 3)))[0][0]
    expected = np.linalg.solve(X.T * weights @ X, X.T * weights @ y)
    np.testing.assert_allclose(step[:2], expected, rtol=0.02)


@pytest.mark.parametrize("algebra", [Dense, MatrixFree])
def test_a_row_that_alone_informs_a_parameter_has_infinite_leverage(algebra):
    X, y = line()
    X[:, 1] = np.arange(200) == 7
    problem = replace(problem_of(linear, X, y), algebra=algebra())
    local = problem.algebra.linearise(problem, np.zeros((1, 3)), np.arange(100, 200), prior=False)
    preconditioner = problem.preconditioner(np.zeros(3), local.information(np.ones((1, 100, 1)))[0])
    found = problem.algebra.leverages(problem, np.zeros(3), preconditioner)
    assert np.flatnonzero(np.isinf(found)).tolist() == [7]
