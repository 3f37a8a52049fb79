"""Each form of the Jacobian, against JAX's derivative of the NumPyro model's own predictors."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from numpyro_mmd._core.jacobians import Chained, Dense, Indexed
from numpyro_mmd._model.formula.model import Regression
from numpyro_mmd._model.source import Source
from numpyro_mmd._model.tracer.binding import bind
from numpyro_mmd._multilevel.conditional import Given, conditioned
from numpyro_mmd._multilevel.hierarchy import hierarchy_of
from numpyro_mmd._objective.algebra import make_problem
from numpyro_mmd._rows.traced import Products, predictor_of
from tests.formulas import helpers
from tests.unit.problems import context_with

N = 90
#: Whether the program is the formula's own, the problem that is made of it, and the form of its J.
FORMS = {
    "indexed": (True, "plain", Indexed),
    "innovations": (True, "standard", Chained),
    "conditioned": (True, "conditioned", Chained),
    "matrix-free": (False, "standard", Products),
    "conditioned, matrix-free": (False, "conditioned", Chained),
    "dense": (False, "flat", Dense),
}


@cache
def problems(explicit):
    """Three correlated effects of each group, and a crossed factor with two independent ones."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(N, 3)), columns=list("aby"))
    frame = frame.assign(g=np.arange(N) % 6, h=np.arange(N) % 5)
    design = helpers.design("y ~ a + b + (1 + a + b | g) + (1 + a || h)", frame)
    model, arguments = Regression(design), ((), design.arguments)
    plain = make_problem(*(Source(model).bind(arguments) if explicit else bind(model, arguments)))
    hierarchy = hierarchy_of(plain, context_with().options)
    q, d = len(hierarchy.effects), len(hierarchy.direct)
    given = Given(rng.normal(size=plain.size), *rng.random((2, q)), rng.normal(size=(q, d)))
    return {
        "plain": plain,
        "standard": hierarchy.problem,
        "conditioned": conditioned(hierarchy, given),
        "flat": replace(plain, program=replace(plain.program, effects=())),
    }


@cache
def truth(kind):
    """From theta to η (k, n) and J (k, n, p)."""
    problem = problems(False)[kind]

    def eta(theta):
        return jnp.stack(problem.program.predictors(theta, problem.data.inputs)[0].values)

    return jax.jit(jax.vmap(lambda theta: (eta(theta), jax.jacfwd(eta)(theta))))


@pytest.mark.parametrize("thetas_and_rows", ["one", "common", "own"])
@pytest.mark.parametrize("name", FORMS)
def test_products(name, thetas_and_rows):
    explicit, kind, form = FORMS[name]
    problem, rng = problems(explicit)[kind], np.random.default_rng(1)
    thetas, index = rng.normal(size=(3, problem.size)), rng.integers(N, size=(3, 40))
    index = index if thetas_and_rows == "own" else index[[0, 0, 0]]
    values, slopes = (np.asarray(a)[np.arange(3)[:, None], :, index] for a in truth(kind)(thetas))
    values, slopes = np.moveaxis(values, 2, 0), np.moveaxis(slopes, 2, 0)
    v, g = rng.normal(size=(4, 1, problem.size)), rng.normal(size=(2, 2, 3, 40))
    rows = index if thetas_and_rows == "own" else index[0]
    if thetas_and_rows == "one":
        thetas, values, slopes, v, g = thetas[0], values[:, 0], slopes[:, 0], v[:, 0], g[:, :, 0]
    predictor = predictor_of(problem.program, problem.data.inputs, problem.batches)
    ((eta, jacobian),) = predictor.at(thetas, rows)
    assert type(jacobian) is form
    moves, dense = jacobian.push(v), jacobian.dense().push(v)
    for j in range(2):
        expected = (slopes[j] @ v[..., None])[..., 0]
        for found, wanted in (eta.values[j], values[j]), (moves[j], expected), (dense[j], expected):
            np.testing.assert_allclose(found + 0 * wanted, wanted, atol=1e-10)
    expected = np.einsum("jc...r,j...rp->c...p", g, slopes)
    np.testing.assert_allclose(jacobian.pull(dict(enumerate(g))), expected, atol=1e-10)


def test_the_conditioned_prior_has_its_own_derivatives():
    space = problems(False)["conditioned"].space
    theta, step = np.random.default_rng(2).normal(size=space.size), 1e-5
    ends = [[space.penalty(theta + s * v) for v in np.eye(space.size)] for s in (step, -step)]
    for part, expected in enumerate([space.penalty(theta)[1], space.hessian(theta)]):
        above, below = (np.array([found[part] for found in side]) for side in ends)
        np.testing.assert_allclose((above - below) / (2 * step), expected, rtol=1e-6, atol=1e-6)
