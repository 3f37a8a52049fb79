"""Each route's gradient against SciPy: dense sums over a grid, differentiated numerically.

A comparison fails if its own tolerance is 3% of the gradient or more. The observations lie off
the model's centre, which makes the gradient large, and the rows are tiled, which makes it precise.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import cdist

from numpyro_mmd import MMD, Simulator, distributions, kernels, regress
from numpyro_mmd._core.data import KernelScaling
from numpyro_mmd._jax.precision import precise
from numpyro_mmd._kernels import gradients
from numpyro_mmd._kernels import loss as paper
from numpyro_mmd._kernels.gradients import Route
from numpyro_mmd._kernels.pairs import Pairs
from numpyro_mmd._model.source import Source
from numpyro_mmd._objective import routes
from numpyro_mmd._objective.algebra import make_problem
from numpyro_mmd._objective.loss import Loss
from numpyro_mmd._rows.fused import FusedLaws
from tests.helpers import KEY

few_examples = settings(max_examples=3, phases=[Phase.generate])

#: Shares of the gradient's norm: the most that a tolerance may be, and the part of it that allows
#: for the reference's grid and the package's quadrature.
POWER, GRID_ERROR = 0.03, 0.003
#: Of each comparison. About 450 are made, so all pass with a chance above 99.9%.
FALSE_ALARM = 2e-6
#: Three distinct rows, tiled so as to fill several blocks and leave the last one padded.
#: Nodes have little or no noise, so they need fewer tiles than draws do.
X, TILES, FEW_TILES = np.array([-0.5, 0.6, 1.2]), 250, 45
STEP = 0.02
REAL, POSITIVE = (np.arange(*ends, STEP) + STEP / 2 for ends in [(-10, 10), (0, 25)])
COUNTS, AXIS = np.arange(150.0), np.arange(-6, 6, 0.3)
PLANE = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)
START = {"a": 0.0, "b": 0.0, "log_s": 0.0}

GAUSSIAN, LAPLACE, CAUCHY = kernels.Gaussian(1.0), kernels.Laplace(1.0), kernels.Cauchy(1.0)
MATERN = kernels.Matern(1.0, nu=1.5)
PROFILES = {
    GAUSSIAN: lambda d: np.exp(-(d**2) / 2),
    LAPLACE: lambda d: np.exp(-d),
    CAUCHY: lambda d: 1 / (1 + d**2),
    MATERN: lambda d: (1 + np.sqrt(3) * d) * np.exp(-np.sqrt(3) * d),
}


class Family(NamedTuple):
    """A law with the parameters ``eta = a + b x`` and ``s = exp(log_s)``."""

    model: Callable | Simulator
    grid: np.ndarray
    mass: Callable  #: SciPy's, on the grid, up to a factor
    y: list  #: for each of `X`
    #: For censored rows: which points of the grid lie in the tail beyond ``y``.
    tail: Callable | None = None


def model_of(law):
    def model(x, y):
        eta = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
        s = jnp.exp(numpyro.param("log_s", 0.0))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", law(eta, s, x), obs=y)

    return model


def simulator_of(sample, log_prob=None):
    def unpacked(params, x):
        return params["a"] + params["b"] * x, jnp.exp(params["log_s"])

    return Simulator(
        sample=lambda key, params, x: sample(key, *unpacked(params, x)),
        log_prob=log_prob and (lambda params, x, y: log_prob(y, *unpacked(params, x))),
        init_params=START,
    )


def poisson_lognormal(y, eta, s):
    t, w = np.polynomial.hermite_e.hermegauss(40)
    return stats.poisson.pmf(y[:, None], np.exp(eta + s * t / 2)) @ w


def mixture(eta, s, x):
    shares = dist.Categorical(jnp.stack([1, s]) / (1 + s))
    return dist.MixtureSameFamily(shares, dist.Normal(jnp.stack([eta, -eta - 2], -1)))


def switching(eta, s, x):
    # The logits keep clear of 0, where NumPyro's log-density has the wrong derivative.
    return dist.Bernoulli(logits=eta + 2 * numpyro.sample("z", dist.Bernoulli(s / (1 + s))) - 1)


def switching_mass(y, eta, s):
    return stats.bernoulli.pmf(y[:, None], special.expit([eta - 1, eta + 1])) @ [1, s]


def correlated(eta, s, x):
    root = jnp.array([[1, 0], [0.6, 0.8]]) * s
    return dist.MultivariateNormal(jnp.stack([eta, eta / 2], -1), scale_tril=root)


def binormal(correlation, y, eta, s):
    covariance = s**2 * np.array([[1, correlation], [correlation, 1]])
    return stats.multivariate_normal.pdf(y, [eta, eta / 2], covariance)


def heckman_mass(y, eta, s):
    selected = stats.norm.cdf((eta / 2 + 0.6 * (y[:, 0] - eta) / s) / 0.8)
    seen = STEP * stats.norm.pdf(y[:, 0], eta, s) * selected
    return np.where(y[:, 1] == 1, seen, stats.norm.cdf(-eta / 2))


def pareto_mass(y, eta, s):
    """Each value is shared between its two neighbours on the grid, so that its mean is kept.

    Plain cells would misplace the edge of the support by up to half a step, and so its slope by 2%.
    """
    low, shape = np.exp(eta), 4 * s

    def excess(t):  # E (Y - t)⁺
        above = np.maximum(t, low)
        return above * stats.pareto.sf(above, shape, scale=low) / (shape - 1) + above - t

    return excess(y - STEP) - 2 * excess(y) + excess(y + STEP)


def bernoulli_mass(y, eta, s):
    return stats.bernoulli.pmf(y, special.expit(eta + s - 1))


HIGH, LOW, BINARY = [1.5, 1.8, 2.0], [-1.5, -1.8, -2.0], np.arange(2.0)
FAMILIES = {
    "normal": Family(model_of(lambda eta, s, x: dist.Normal(eta, s)), REAL, stats.norm.pdf, HIGH),
    "gamma": Family(
        model_of(lambda eta, s, x: dist.Gamma(4 * s, 4 * s * jnp.exp(-eta))), POSITIVE,
        lambda y, eta, s: stats.gamma.pdf(y, 4 * s, scale=np.exp(eta) / (4 * s)), [2.5, 3.0, 3.2],
    ),
    "negative binomial": Family(
        model_of(lambda eta, s, x: dist.NegativeBinomial2(jnp.exp(eta), 3 * s)), COUNTS,
        lambda y, eta, s: stats.nbinom.pmf(y, 3 * s, 3 * s / (3 * s + np.exp(eta))), [3, 4, 4],
    ),
    "poisson": Family(
        model_of(lambda eta, s, x: dist.Poisson(s * jnp.exp(eta))), COUNTS,
        lambda y, eta, s: stats.poisson.pmf(y, s * np.exp(eta)), [3, 4, 4],
    ),
    "zero-inflated": Family(
        model_of(lambda eta, s, x: dist.ZeroInflatedPoisson(s / (s + 3), jnp.exp(eta))), COUNTS,
        lambda y, eta, s: s * (y == 0) + 3 * stats.poisson.pmf(y, np.exp(eta)), [3, 2, 4],
    ),
    "uniform": Family(
        model_of(lambda eta, s, x: dist.Uniform(eta - s, eta + s)), REAL,
        lambda y, eta, s: special.expit((s - np.abs(y - eta)) / STEP), HIGH,
    ),
    "pareto": Family(
        model_of(lambda eta, s, x: dist.Pareto(jnp.exp(eta), 4 * s)), POSITIVE,
        pareto_mass,
        [2.2, 2.5, 2.8],
    ),
    "weibull": Family(
        model_of(lambda eta, s, x: dist.Weibull(jnp.exp(eta), 2 * s)), POSITIVE,
        lambda y, eta, s: stats.weibull_min.pdf(y, 2 * s, scale=np.exp(eta)), [2.2, 2.5, 2.8],
    ),
    "curved": Family(
        model_of(lambda eta, s, x: dist.Normal(jnp.tanh(2 * eta), s)), REAL,
        lambda y, eta, s: stats.norm.pdf(y, np.tanh(2 * eta), s), HIGH,
    ),
    "binomial": Family(
        model_of(lambda eta, s, x: dist.Binomial(6, logits=eta + s - 1)), np.arange(7.0),
        lambda y, eta, s: stats.binom.pmf(y, 6, special.expit(eta + s - 1)), [5, 5, 4],
    ),
    "mixture": Family(
        model_of(mixture), REAL,
        lambda y, eta, s: stats.norm.pdf(y, eta) + s * stats.norm.pdf(y, -eta - 2), HIGH,
    ),
    "latent": Family(
        model_of(lambda eta, s, x: dist.Poisson(
            jnp.exp(numpyro.sample("noise", dist.Normal(eta, s / 2)))
        )),
        COUNTS, poisson_lognormal, [0, 0, 0],
    ),
    "independent pair": Family(
        model_of(lambda eta, s, x: dist.Normal(jnp.stack([eta, eta / 2], -1), s).to_event(1)),
        PLANE, partial(binormal, 0.0), np.c_[HIGH, [0.5, 1.0, 0.0]],
    ),
    "correlated pair": Family(
        model_of(correlated), PLANE, partial(binormal, 0.6), np.c_[HIGH, [0.5, 1.0, 0.0]]
    ),
    "heckman": Family(
        model_of(lambda eta, s, x: distributions.Heckman(eta, eta / 2, s, 0.6)),
        np.r_[[[0, 0]], np.c_[REAL, np.ones(len(REAL))]], heckman_mass,
        [[0, 0], [1.8, 1], [2.0, 1]],
    ),
    "right-censored": Family(
        model_of(lambda eta, s, x: dist.RightCensoredDistribution(dist.Normal(eta, s), x > 0)),
        REAL, stats.norm.pdf, [1.5, 0.4, 1.2], np.greater,
    ),
    "left-censored": Family(
        model_of(lambda eta, s, x: dist.LeftCensoredDistribution(dist.Normal(eta, s), x > 0)),
        REAL, stats.norm.pdf, [-1.5, -0.4, -1.2], np.less,
    ),
    "simulator": Family(
        simulator_of(lambda key, eta, s: eta + s / 2 * jax.random.logistic(key, eta.shape)),
        REAL, lambda y, eta, s: stats.logistic.pdf(y, eta, s / 2), LOW,
    ),
    "simulator of counts": Family(
        simulator_of(lambda key, eta, s: jnp.floor(
            jnp.exp(eta) * jax.random.exponential(key, eta.shape) ** (1 / s)
        )),
        COUNTS, lambda y, eta, s: -np.diff(np.exp(-((np.append(y, y[-1] + 1) / np.exp(eta)) ** s))),
        [3, 4, 4],
    ),
    "simulator with a density": Family(
        simulator_of(
            lambda key, eta, s: jax.random.bernoulli(key, jax.nn.sigmoid(eta + s - 1)),
            lambda y, eta, s: jax.nn.log_sigmoid((2 * y - 1) * (eta + s - 1)),
        ),
        BINARY, bernoulli_mass, [0, 1, 1],
    ),
    "bernoulli": Family(
        model_of(lambda eta, s, x: dist.Bernoulli(logits=eta + s - 1)), BINARY, bernoulli_mass,
        [0, 1, 1],
    ),
    "categorical": Family(
        model_of(lambda eta, s, x: dist.Categorical(
            logits=jnp.stack([0 * eta, eta / 2, 0 * eta + s - 1], -1)
        )),
        np.arange(3.0), lambda y, eta, s: np.exp([0, eta / 2, s - 1]), [0, 2, 2],
    ),
    "enumerated": Family(model_of(switching), BINARY, switching_mass, [1, 0, 0]),
}  # fmt: skip
# Every case is compiled anew, so the kernels are shared out among them.
CASES = [
    ("normal", "normal", GAUSSIAN),
    ("normal", "normal", LAPLACE),
    ("normal", "nodes", CAUCHY),
    ("normal", "pathwise", MATERN),
    ("normal", "shifted", LAPLACE),
    ("normal", "score", GAUSSIAN),
    ("gamma", "nodes", GAUSSIAN),
    ("gamma", "shifted", MATERN),
    ("gamma", "pathwise", CAUCHY),
    ("negative binomial", "nodes", LAPLACE),
    ("zero-inflated", "nodes", MATERN),
    ("zero-inflated", "score", GAUSSIAN),
    ("uniform", "pathwise", GAUSSIAN),
    ("pareto", "pathwise", GAUSSIAN),
    ("weibull", "nodes", GAUSSIAN),
    ("weibull", "shifted", LAPLACE),
    ("curved", "normal", GAUSSIAN),
    ("gamma", "shifted", GAUSSIAN),
    ("gamma", "score", GAUSSIAN),
    ("poisson", "nodes", GAUSSIAN),
    ("negative binomial", "nodes", GAUSSIAN),
    ("negative binomial", "score", GAUSSIAN),
    ("binomial", "nodes", GAUSSIAN),
    ("binomial", "score", GAUSSIAN),
    ("bernoulli", "nodes", GAUSSIAN),
    ("mixture", "normal", GAUSSIAN),
    ("mixture", "score", LAPLACE),
    ("latent", "score", CAUCHY),
    ("independent pair", "normal", GAUSSIAN),
    ("correlated pair", "pathwise", CAUCHY),
    ("heckman", "nodes", GAUSSIAN),
    ("right-censored", "normal", GAUSSIAN),
    ("left-censored", "pathwise", CAUCHY),
    ("simulator", "pathwise", LAPLACE),
    ("simulator with a density", "score", GAUSSIAN),
]

thetas = st.tuples(*[st.floats(-0.25, 0.25)] * 3).map(np.array)
bandwidths = st.tuples(*[st.floats(1, 2)] * len(X)).map(np.array)
inlier_shares = st.floats(0.7, 1)


def as_points(values):
    return np.reshape(values, (len(values), -1)).astype(float)


def masses(family, theta, x):
    found = np.array(
        [family.mass(family.grid, theta[0] + theta[1] * v, np.exp(theta[2])) for v in x]
    )
    return found / found.sum(axis=1, keepdims=True)


def differentiated(function, theta, h=1e-3):
    """Five points leave an error of about h⁴."""
    stencil = {-2: 1, -1: -8, 1: 8, 2: -1}
    steps = h * np.eye(len(theta))
    return np.array(
        [sum(w * function(theta + k * step) for k, w in stencil.items()) for step in steps]
    ) / (12 * h)


def true_gradient(family, kernel, bandwidth, theta, c, x, y, between):
    """Of the paper's eq. (2) with these covariate weights. The identity makes it eq. (3).

    A censored row stands for its tail under ``theta``, which the derivative leaves alone.
    """
    grid = as_points(family.grid)
    gram, seen = (PROFILES[kernel](cdist(grid, z) / bandwidth) for z in (grid, as_points(y)))
    for i in np.flatnonzero(x > 0) if family.tail else ():
        tail = masses(family, theta, x)[i] * family.tail(family.grid, y[i])
        seen[:, i] = gram @ tail / tail.sum()

    def loss(theta):
        p = masses(family, theta, x)
        return np.sum(between * (c**2 * p @ gram @ p.T - 2 * c * p @ seen))

    return differentiated(loss, theta)


def true_tilde_gradient(family, kernel, widths, theta, c):
    """Summed over the distinct rows, each with its own bandwidth."""
    rows = zip(widths, X[:, None], np.array(family.y)[:, None], strict=True)
    return sum(true_gradient(family, kernel, width, theta, c, x, y, 1) for width, x, y in rows)


class Biased(AssertionError):
    """Distinct from a lack of power, so that a negative control cannot pass by that."""


def assert_unbiased(estimates, expected, *, random, batch=16, most=2000):
    """Seeds are added until the tolerance is small enough, whatever their mean may be."""
    size = np.linalg.norm(expected)
    found = np.asarray(estimates(range(batch if random else 1)))
    tolerance = np.full(len(expected), GRID_ERROR * size)
    while random:
        noise = stats.t.isf(FALSE_ALARM / 2, len(found) - 1) * stats.sem(found)
        if np.linalg.norm(tolerance + noise) < POWER * size or len(found) >= most:
            tolerance += noise
            break
        found = np.concatenate([found, estimates(range(len(found), len(found) + batch))])
    assert np.linalg.norm(tolerance) < POWER * size, ("no power", tolerance, expected)
    if not np.all(np.abs(found.mean(axis=0) - expected) < tolerance):
        raise Biased(found.mean(axis=0), expected, tolerance)


def by_seed(loss, theta, c, scale=1.0):
    """The gradient as the solver gets it."""

    def estimates(seeds):
        with precise():
            return [scale * loss.evaluate(theta, seed).gradient(np.array([c]))[0] for seed in seeds]

    return estimates


def bound(model, x, y):
    with precise():
        return make_problem(*Source(model).bind(((x, y), {})))


@cache
def tiled(name, tiles):
    family = FAMILIES[name]
    return bound(family.model, *(np.concatenate([a] * tiles) for a in (X, family.y)))


def loss_of(problem, route, kernel, widths, pairs=None):
    """A route given by its kind has the number of nodes or draws that `run` tries first."""
    if isinstance(route, str):
        route = next(r for r in routes.candidates(problem, kernel, "auto")[0] if r.kind == route)
    shape = problem.data.y[0].shape
    scale = np.resize(widths, shape[0])[:, None] * np.ones(shape)
    return Loss(
        problem=problem,
        integrand=routes.integrand_of(problem, kernel, (route,)),
        scaling=KernelScaling((np.full(shape, 0.3),), (scale,)),
        inlier_shares=np.ones(1),
        pairs=pairs,
    )


def whole(problem):
    """As for the samplers, and for a model without predictors: one program of theta."""
    return replace(problem, program=replace(problem.program, families=()))


def sharded(problem):
    """As for sharded rows: the predictors and their families in one program."""
    problem = replace(problem)
    vars(problem)["laws"] = FusedLaws(problem.program, problem.data, problem.batches)
    return problem


def linear(problem):
    with precise():
        problem = replace(problem, may_be_linear=True).linearised()
    assert problem.tangents is not None
    return problem


def matrix_free(problem):
    """As for a network."""
    return replace(problem, program=replace(problem.program, decayed=frozenset("a")))


def check_tilde(
    name, route, kernel, widths=(1.0, 1.5, 2.0), theta=(0.2, -0.1, 0.1), c=1.0, way=lambda p: p
):
    tiles = FEW_TILES if route in ("normal", "nodes", "shifted") else TILES
    loss, theta = loss_of(way(tiled(name, tiles)), route, kernel, widths), np.array(theta)
    fused = way in (whole, sharded) or name == "latent" or "simulator" in name
    assert isinstance(loss.problem.laws, FusedLaws) == fused
    expected = true_tilde_gradient(FAMILIES[name], kernel, widths, theta, c)
    assert_unbiased(by_seed(loss, theta, c, 1 / tiles), expected, random=loss.random)


def case_name(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize("name, route, kernel", CASES, ids=case_name)
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_gradient_is_unbiased(name, route, kernel, widths, theta, c):
    check_tilde(name, route, kernel, widths, theta, c)


@pytest.mark.parametrize("way", [linear, whole])
@pytest.mark.parametrize("name", ["poisson", "gamma", "negative binomial"])
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_gradient_by_the_spectrum_is_right(name, way, widths, theta, c):
    check_tilde(name, Route("nodes", 40, shortcut="spectrum"), GAUSSIAN, widths, theta, c, way)


@pytest.mark.parametrize("way", [linear, matrix_free, sharded, whole])
@pytest.mark.parametrize(
    "name, route",
    [("normal", "normal"), ("weibull", "nodes"), ("gamma", "shifted"), ("pareto", "pathwise")],
)
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_gradient_is_unbiased_however_the_model_is_cut(name, route, way, widths, theta, c):
    check_tilde(name, route, GAUSSIAN, widths, theta, c, way)


@cache
def formula_problem(family, link, y):
    frame = pd.DataFrame({"x": np.tile(X, FEW_TILES), "y": np.tile(y, FEW_TILES)})
    with warnings.catch_warnings(action="ignore"):
        found = regress("y ~ x", frame, family, link=link, adaptive=False, max_steps=1)
    return found._record.as_given()


@pytest.mark.parametrize(
    "family, link, route, law, grid, y",
    [
        ("normal", "log", "normal", lambda e, s: stats.norm(np.exp(e), s), REAL, (2.5, 3.1, 2.9)),
        ("gamma", "log", "nodes", lambda e, s: stats.gamma(s, 0, np.exp(e) / s),
         POSITIVE, (2, 3, 2.5)),
        ("beta", "logit", "nodes", lambda e, s: stats.beta(*s * special.expit([e, -e])),
         np.arange(0.0005, 1, 0.001), (0.9, 0.8, 0.95)),
    ],
)  # fmt: skip
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_gradient_of_a_formula_is_right(family, link, route, law, grid, y, widths, theta, c):
    theta = theta + [0, 0, 1.5 * (family != "normal")]
    truth = Family(None, grid, lambda y, eta, s: law(eta, s).pdf(y), y)
    loss = loss_of(formula_problem(family, link, y), route, GAUSSIAN, widths)
    expected = true_tilde_gradient(truth, GAUSSIAN, widths, theta, c)
    assert_unbiased(by_seed(loss, theta, c, 1 / FEW_TILES), expected, random=False)


def test_each_block_of_a_cut_model_has_draws_of_its_own():
    """Or their noise would not average out over the rows."""
    for name, route in (("gamma", "score"), ("pareto", "pathwise")):
        loss = loss_of(tiled(name, 4000), route, GAUSSIAN, [1.0])
        with precise():
            parts = [terms for _, terms in loss.scores(np.zeros(3), np.ones(1), np.eye(3), 0)]
        assert len(parts) > 1 and len(np.unique(np.concatenate(parts)[:, 0, 0])) == 3 * 4000


@pytest.mark.parametrize("name", ["simulator", "simulator of counts"])
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_the_bias_of_differences_is_within_the_tolerance(name, widths, theta, c):
    """These steps move a row's law as far as those that a fit chooses."""
    route = Route("difference", 8, steps=tuple(map(tuple, 0.15 * np.eye(3))))
    check_tilde(name, route, GAUSSIAN, widths, theta, c)


@pytest.mark.parametrize("tiles", [TILES, FEW_TILES])
def test_the_tiled_rows_fill_several_blocks_and_pad_the_last(tiles):
    with precise():
        loss = loss_of(whole(tiled("normal", tiles)), "score", GAUSSIAN, [1.0])
        pieces = list(loss.by_row.parts(0))
    assert len(pieces) > 2 and pieces[-1].owners.min() == -1
    assert len({tuple(piece.seed) for piece in pieces}) == len(pieces)


@partial(jax.jit, static_argnums=0)
def draws_and_gradient(integrand, theta, block, weights):
    seed = jnp.zeros(2, "uint32")
    halves = paper.embed(integrand, theta, theta, block, jax.random.wrap_key_data(seed))[0][0]
    found = paper.evaluate(integrand, theta, theta, block, paper.Terms(weights), seed)
    return jnp.concatenate([half.points[..., 0] for half in halves]).T, found


def expected_score_estimate(name, num_draws, widths, theta, c, compiled=draws_and_gradient):
    """Among many tiled rows every set of draws occurs. One of each gets its probability."""
    family, problem = FAMILIES[name], tiled(name, 4000)
    loss = loss_of(problem, Route("score", num_draws), CAUCHY, widths)
    with precise():
        block = problem.laws.block(loss.scaling)
        run = partial(compiled, loss.integrand, theta, block)
        points = (
            np.asarray(run(block.weights)[0]) * block.scaling.scale[0] + block.scaling.centre[0]
        )
        rows = np.c_[np.arange(len(points)) % len(X), np.rint(points).astype(int)]
        outcomes, first = np.unique(rows, axis=0, return_index=True)
        assert len(outcomes) == len(X) * len(family.grid) ** num_draws
        weights = np.zeros(block.weights.shape)
        weights[first, 0] = masses(family, theta, X)[outcomes[:, :1], outcomes[:, 1:]].prod(axis=1)
        return np.asarray(run(weights)[1].gradient(np.array([c]))[0])


def assert_equal(found, expected):
    assert 1e-10 < POWER * np.linalg.norm(expected)
    if not np.all(np.abs(found - expected) < 1e-10):
        raise Biased(found, expected)


@pytest.mark.parametrize(
    "name, num_draws",
    [("bernoulli", 6), ("categorical", 4), ("enumerated", 4), ("simulator with a density", 4)],
)
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_score_estimator_summed_over_all_outcomes_is_exact(name, num_draws, widths, theta, c):
    expected = true_tilde_gradient(FAMILIES[name], CAUCHY, widths, theta, c)
    assert_equal(expected_score_estimate(name, num_draws, widths, theta, c), expected)


@pytest.mark.parametrize("name", ["categorical", "enumerated"])
@few_examples
@given(bandwidths, thetas, inlier_shares)
def test_finite_sums_are_exact(name, widths, theta, c):
    loss = loss_of(tiled(name, FEW_TILES), "nodes", LAPLACE, widths)
    expected = true_tilde_gradient(FAMILIES[name], LAPLACE, widths, theta, c)
    assert_equal(by_seed(loss, theta, c, 1 / FEW_TILES)([0])[0], expected)


def test_the_check_catches_a_baseline_that_includes_its_own_draw(monkeypatch):
    widths, theta = np.ones(3), np.full(3, 0.1)
    monkeypatch.setattr(gradients, "with_baseline", partial(jax.nn.softmax, axis=0))
    afresh = jax.jit(lambda *args: draws_and_gradient.__wrapped__(*args), static_argnums=0)
    found = expected_score_estimate("bernoulli", 6, widths, theta, 1.0, afresh)
    with pytest.raises(Biased):
        assert_equal(found, true_tilde_gradient(FAMILIES["bernoulli"], CAUCHY, widths, theta, 1.0))


@pytest.mark.parametrize("factor", [0.95, 1.05])
def test_the_check_catches_a_bias_of_five_percent(factor):
    widths, theta = np.ones(3), np.zeros(3)
    loss = loss_of(tiled("normal", TILES), "score", GAUSSIAN, widths)
    expected = true_tilde_gradient(FAMILIES["normal"], GAUSSIAN, widths, theta, 1.0)
    with pytest.raises(Biased):
        assert_unbiased(by_seed(loss, theta, 1.0, factor / TILES), expected, random=True)


@pytest.mark.parametrize("name, kind", [("mixture", "pathwise"), ("uniform", "score")])
def test_the_check_catches_the_routes_that_are_refused(name, kind):
    with pytest.raises(Biased):
        check_tilde(name, Route(kind, 16), GAUSSIAN)
    with pytest.raises(ValueError, match="would be biased for site 'y'"):
        MMD(FAMILIES[name].model, gradient=kind).run(KEY, X, np.array(FAMILIES[name].y))


def pair_design(name, tied, n=32):
    rng = np.random.default_rng(0)
    x = rng.normal(0.5, 1, n)
    y = rng.uniform(1, 2, n) if name == "normal" else 1.0 * (np.arange(n) > 0)
    return np.round(x) if tied else x, y


@cache
def pair_problem(name, tied):
    return bound(FAMILIES[name].model, *pair_design(name, tied))


def true_hat_gradient(name, theta, c, x, y, width):
    between = np.exp(-np.abs(x[:, None] - x) / width)
    return true_gradient(FAMILIES[name], GAUSSIAN, 1.0, theta, c, x, y, between)


@pytest.mark.parametrize(
    "name, route, tied",
    [
        ("normal", "normal", False),
        ("normal", "normal", True),
        ("bernoulli", Route("score", 16), False),
    ],
)
@few_examples
@given(st.integers(0, 40), st.integers(70, 88), st.floats(0.5, 3), thetas, inlier_shares)
def test_pair_gradient_is_unbiased(name, route, tied, heavy, sampled, width, theta, c):
    x, y = pair_design(name, tied)
    with precise():
        pairs = Pairs(x[:, None], np.arange(len(x)), kernels.Laplace(width), heavy, sampled)
    assert pairs.random
    loss = loss_of(pair_problem(name, tied), route, GAUSSIAN, [1.0], pairs)
    expected = true_hat_gradient(name, theta, c, x, y, width)
    assert_unbiased(by_seed(loss, theta, c), expected, random=True)


@pytest.mark.parametrize("way", [linear, whole])
@few_examples
@given(st.floats(0.5, 3), thetas, inlier_shares)
def test_gradient_over_all_pairs_in_several_chunks(way, width, theta, c):
    """The kernel is wide enough for no pair to be left out as negligible."""
    x, y = pair_design("normal", tied=False)
    with precise():
        pairs = Pairs(x[:, None], np.arange(len(x)), kernels.Laplace(width))
        problem = pair_problem("normal", tied=False)
        problem = way(replace(problem, batches=replace(problem.batches, batch_size=64)))
        loss = loss_of(problem, "normal", GAUSSIAN, [1.0], pairs)
        assert not loss.random and len(list(loss.by_row.parts(0))) > 2
    found, expected = (
        by_seed(loss, theta, c)([0])[0],
        true_hat_gradient("normal", theta, c, x, y, width),
    )
    assert_equal(found / len(x), expected / len(x))


def public_objective(name, x, y, **options):
    options |= {"kernel": GAUSSIAN, "contamination": 0.0, "init_params": START}
    return MMD(FAMILIES[name].model, progress_bar=False, **options).objective(KEY, x, y)


@pytest.mark.parametrize(
    "name, gradient, heavy, tied", [("normal", "exact", 40, False), ("bernoulli", "score", 0, True)]
)
def test_public_pair_gradient_is_unbiased(name, gradient, heavy, tied):
    x, y = pair_design(name, tied)
    objective = public_objective(
        name, x, y, estimator="hat", gradient=gradient, covariate_kernel=kernels.Laplace(0.7),
        num_heavy_pairs=heavy, num_sampled_pairs=80,
    )  # fmt: skip
    estimate = jax.jit(lambda theta, seed: objective.gradient(theta, jax.random.key(seed)))

    @few_examples
    @given(thetas)
    def check(theta):
        def estimates(seeds):
            return [len(x) * np.asarray(estimate(theta, seed)) for seed in seeds]

        assert_unbiased(estimates, true_hat_gradient(name, theta, 1.0, x, y, 0.7), random=True)

    check()


def test_public_objective_has_the_closed_form_value_and_hessian():
    x, y = np.linspace(-1, 1, 9), np.sin(np.arange(9.0))
    objective = public_objective("normal", x, y)

    def closed_form(theta):
        variance, residual = jnp.exp(2 * theta[2]), y - theta[0] - theta[1] * x
        cross = jnp.exp(-(residual**2) / (2 + 2 * variance)) / jnp.sqrt(1 + variance)
        return jnp.mean(1 / jnp.sqrt(1 + 2 * variance) - 2 * cross)

    theta = objective.unconstrain({"a": 0.2, "b": -0.4, "log_s": 0.1})
    assert objective.constrain(theta)["b"] == pytest.approx(-0.4)
    for derivative in (lambda f: f, jax.hessian):
        found, expected = (jax.jit(derivative(f))(theta) for f in (objective.loss, closed_form))
        np.testing.assert_allclose(found, expected, atol=1e-5)
