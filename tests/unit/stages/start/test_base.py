from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from benchmarks.common import linear
from numpyro_mmd._objective.algebra import Dense, MatrixFree
from numpyro_mmd._stages.start import base
from numpyro_mmd._stages.start.policies import policy_of
from numpyro_mmd._stages.start.sample import Sample
from tests.unit.problems import errors_from, least_squares, line, problem_of

ALL = Sample(np.arange(200), np.ones((200, 1)))


def guess(problem):
    return base.valid_guess(problem, ALL, np.random.default_rng(0))


def awkward(x, offset, y):
    """Neither factor has a gradient at 0, and the scale may be undefined there."""
    slope = numpyro.param("a", 0.0) * numpyro.param("b", 0.0)
    scale = jnp.sqrt(offset + jnp.tanh(numpyro.param("c", 0.0)))
    numpyro.sample("y", dist.Normal(slope * x, scale), obs=y)


def awkward_problem(offset):
    X, y = line()
    return problem_of(awkward, X[:, 1], offset * np.ones(200), y)


def test_a_good_first_guess_is_kept():
    problem = problem_of(linear, *line())
    np.testing.assert_array_equal(guess(problem), problem.data.guess)


def test_only_the_parameters_without_a_gradient_are_moved():
    assert (guess(awkward_problem(1.0)) != 0).tolist() == [True, True, False]


def test_a_guess_is_moved_to_where_the_model_is_defined():
    assert np.tanh(guess(awkward_problem(-0.9))[2]) > 0.9


def test_a_row_that_is_never_defined_is_named():
    with pytest.raises(ValueError, match=r"undefined at every trial value.*\b17\b"):
        guess(awkward_problem(np.where(np.arange(200) == 17, -2.0, 1)))


@pytest.mark.parametrize("algebra", [Dense, MatrixFree])
def test_wild_responses_do_not_drag_the_damped_fit(algebra):
    X, y = line()
    y[:10] = 1e6
    problem = replace(problem_of(linear, X, y), algebra=algebra())
    clean, errors = least_squares(X[10:], y[10:])
    theta = base.damped_fit(policy_of(problem), ALL, problem.data.guess, prior=False)
    assert np.all(np.abs(theta - clean)[:2] < errors[:2]) and abs(theta[2] - clean[2]) < np.log(1.5)
    assert errors_from(least_squares(X, y)[0], X[10:], y[10:]) > 1000


def test_a_hierarchical_scale_is_set_from_the_effects_unless_they_are_all_zero():
    def grouped(group, y):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        effects = numpyro.sample("effects", dist.Normal(0, scale).expand([8]).to_event(1))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    problem, effects = problem_of(grouped, np.arange(200) % 8, line()[1]), np.linspace(-30, 30, 8)
    assert problem.held.tolist() == [False] * 8 + [True]
    theta = base.best_hyperparameters(problem, np.append(effects, 0))
    np.testing.assert_array_equal(theta[:8], effects)
    assert np.exp(theta[8]) == pytest.approx(effects.std(), rel=0.03)
    np.testing.assert_array_equal(base.best_hyperparameters(problem, np.zeros(9)), 0)
