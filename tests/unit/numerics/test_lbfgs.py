import numpy as np
import pytest
from scipy import optimize

from numpyro_mmd._numerics import lbfgs
from numpyro_mmd._numerics.preconditioner import Preconditioner


def minimise(function, start, basis=None, **settings):
    start = np.array([start], float)
    basis = np.ones(start.shape[1]) if basis is None else basis
    settings = {"radius": 10.0, "tolerance": 1e-7, "max_steps": 300} | settings
    preconditioner = Preconditioner(basis, np.zeros(start.shape[1], bool))
    return lbfgs.minimise(lbfgs.single(function), start, preconditioner, **settings)


def bowl(theta):
    return theta @ theta / 2, theta


def rosenbrock(theta):
    return optimize.rosen(theta), optimize.rosen_der(theta)


def test_it_follows_a_curved_valley():
    found = minimise(rosenbrock, [-1.2, 1])
    np.testing.assert_allclose(found.thetas[0], 1, atol=1e-6)
    assert found.remaining[0] <= 1e-7 and found.steps < 100
    assert found.moved[0] == pytest.approx(2.2)


def test_the_right_metric_needs_one_step():
    root = np.array([[1e3, 2e3], [0, 1e-3]])

    def function(theta):
        return np.sum((root @ theta) ** 2) / 2, root.T @ (root @ theta)

    found = minimise(function, np.linalg.solve(root, [1, 2]), np.linalg.inv(root))
    assert found.steps == 1 and found.values[0] < 1e-14


def test_no_step_is_longer_than_the_radius():
    path = [np.array([[30.0, 40]])]
    found = minimise(bowl, path[0][0], radius=2.0, on_step=path.append)
    assert np.linalg.norm(np.diff(path, axis=0), axis=-1).max() == pytest.approx(2)
    assert found.values[0] < 1e-14


def test_it_stays_in_the_starts_basin():
    def wells(theta):
        near, far = 50 * np.exp(-(theta**2) / 2), 500 * np.exp(-((theta + 30) ** 2) / 2)
        return -(near + far).sum(), near * theta + far * (theta + 30)

    assert minimise(wells, [1.0], radius=1.5).thetas.item() == pytest.approx(0, abs=1e-6)
    assert minimise(wells, [1.0], radius=100.0).thetas.item() == pytest.approx(-30, abs=1e-6)


def test_it_backs_away_from_where_the_function_is_undefined():
    found = minimise(lambda t: (np.sum(50 * t - np.log(t)), 50 - 1 / t), [1.0])
    assert found.thetas.item() == pytest.approx(0.02)


def test_an_undefined_start_is_infinitely_far_from_a_minimum():
    found = minimise(lambda theta: (np.nan, theta), [1.0])
    assert (found.steps, found.remaining[0], found.thetas.item()) == (0, np.inf, 1)


def test_a_corner_stalls_and_does_not_pass_for_a_minimum():
    found = minimise(lambda theta: (np.abs(theta).sum(), np.where(theta > 0, 1, -1.0)), [0.7])
    assert found.steps < 300 and found.remaining[0] >= 1 and abs(found.thetas.item()) < 1e-3


def test_an_estimating_equation_is_solved_by_its_gradient_alone():
    def equation(theta):
        return -(theta @ theta), theta

    assert abs(minimise(equation, [3.0], trust_values=False).thetas.item()) < 1e-6
    assert abs(minimise(equation, [3.0]).thetas.item()) > 1


def test_it_stops_when_told_to():
    assert minimise(rosenbrock, [-1.2, 1], max_steps=3).steps == 3
    assert minimise(rosenbrock, [-1.2, 1], on_step=lambda thetas: True).steps == 1


def test_a_direction_without_information_is_left_alone():
    np.testing.assert_allclose(minimise(bowl, [3, 4], np.array([1.0, 0])).thetas, [[0, 4]])


def test_the_problems_of_a_batch_are_independent():
    def function(thetas):
        return tuple(map(np.array, zip(*map(rosenbrock, thetas), strict=True)))

    starts = np.array([[-1.2, 1], [1, 1], [np.nan, 0], [2, -1]])
    preconditioner = Preconditioner(np.ones(2), np.zeros(2, bool))
    found = lbfgs.minimise(
        function, starts, preconditioner, radius=10.0, tolerance=1e-7, max_steps=8
    )
    alone = [minimise(rosenbrock, start, max_steps=8).thetas[0] for start in starts]
    np.testing.assert_allclose(found.thetas, alone)
