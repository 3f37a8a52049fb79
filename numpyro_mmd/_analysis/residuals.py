"""Where each observation lies in its own law: the basis of quantile residuals."""

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy import special

from .._base.types import Array, Params
from .._core.data import Block
from .._core.program import Conditional, Laws, Response
from .._fit.estimate import Estimate
from .._jax.keys import seeded_key
from .._objective.problem import Problem
from .._rows.laws import Task

#: Quadrature nodes, which give a distribution function to 1e-4.
_NODES = 256
#: Draws among which an observation is ranked, for a law without a quadrature rule.
DRAWS = 1024
#: Tail probabilities are clipped at Φ(-8), below which 1 - F(y) is lost to rounding.
_MIN_TAIL = float(special.ndtr(-8))
#: A smaller interval of probability is taken for a point.
_MIN_ATOM = 1e3 * _MIN_TAIL
#: The probability assigned to each tail beyond the outermost quadrature node.
_OUTER_MASS = 1e-6
#: A value this near an atom, relatively, differs from it by rounding.
_SAME_ATOM = 1e-9


class Span(NamedTuple):
    """An observation's log tail probabilities, (n, d). P(Y = y) is 1 less their sum."""

    below: Array  #: log P(Y < y)
    above: Array  #: log P(Y > y)

    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(self.below), -np.expm1(self.above)

    def residuals(self, uniform: np.ndarray) -> np.ndarray:
        """Dunn and Smyth's: Φ⁻¹(u), with u uniform between P(Y < y) and P(Y ≤ y)."""
        low, high = self.levels()
        atom = np.log(np.where(high - low > _MIN_ATOM, high - low, 0))
        below = np.logaddexp(self.below, atom + np.log(uniform))
        above = np.logaddexp(self.above, atom + np.log1p(-uniform))
        return np.where(below < above, special.ndtri_exp(below), -special.ndtri_exp(above))


def is_simulated(response: Response) -> bool:
    return not (response.normal or (response.nodes and len(response.sites) == 1))


def _logs(below: Array, above: Array) -> Span:
    return Span(*(jnp.log(jnp.clip(p, _MIN_TAIL, 1)) for p in (below, above)))


def _by_rule(law: Conditional, y: Array) -> Span:
    points, weights, gaps, centre, _ = law.rule(_NODES)
    if law.features(y).shape != y.shape:  # An angle.
        y = centre + (y - centre + np.pi) % (2 * np.pi) - np.pi
    weights = (1 - 2 * _OUTER_MASS) * (weights / weights.sum(axis=0))[..., None]
    passed = jnp.clip((y - points) / jnp.where(gaps > 0, gaps, 1) + 0.5, 0, 1)
    points = jnp.where(jnp.isclose(points, y, _SAME_ATOM, 0), y, points)
    below = jnp.sum(weights * jnp.where(gaps > 0, passed, points < y), axis=0)
    above = jnp.sum(weights * jnp.where(gaps > 0, 1 - passed, points > y), axis=0)
    return _logs(below + _OUTER_MASS, above + _OUTER_MASS)


def _by_draws(law: Conditional, y: Array) -> Span:
    """From the observation's rank among draws, which is uniform for any number of draws."""

    def count(total: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        draw = law.sample(key)
        return total + jnp.stack([draw < y, draw > y, ~jnp.isnan(draw)]), None

    keys = jax.random.split(seeded_key(0), DRAWS)
    below, above, valid = jax.lax.scan(count, jnp.zeros((3, *y.shape)), keys)[0]
    return _logs(below / (valid + 1), above / (valid + 1))


def _uncensored(response: Response, law: Conditional, y: Array) -> Span:
    if response.normal:
        locs, weights, scales = law.normals()
        assert scales is not None
        z, shares = (y - locs) / scales, jnp.log(weights)[..., None]
        return Span(*(jax.nn.logsumexp(shares + log_ndtr(s * z), axis=0) for s in (1, -1)))
    if is_simulated(response):
        return _by_draws(law, y)
    if response.kind in ("continuous", "counts") and law.features(y).shape == y.shape:
        with suppress(NotImplementedError, ImportError):
            before = jnp.nan_to_num(law.cdf(y - (response.kind == "counts")))
            return _logs(before, 1 - law.cdf(y))
    return _by_rule(law, y)


def _span(program: Laws, t: int, theta: Array, block: Block) -> Span:
    """A censored row's interval of probability is its whole tail."""
    response, y = program.responses[t], block.y[t]
    law = program.conditionals(theta, block.inputs)[t]
    below, above = _uncensored(response, law, y)
    if response.censored:
        log_prob, censored = law.log_likelihood(y)
        censored = (censored & (log_prob > np.log(2 * _MIN_ATOM)))[:, None]
        upper = law.observation(y, 2).points.mean(axis=0) > y
        below, above = (
            jnp.where(censored & ~upper, -jnp.inf, below),
            jnp.where(censored & upper, -jnp.inf, above),
        )
    return Span(below, above)


def spans(problem: Problem, t: int, theta: np.ndarray, rows: np.ndarray) -> Span:
    return problem.laws.collect(Task(_span, (t,), _NODES, on_host=False), theta, rows)


def residuals(problem: Problem, estimate: Estimate) -> Params:
    """By site; NaN where a row is masked, or lies outside the support."""
    data, rng, found = problem.data, np.random.default_rng(estimate.seed), {}
    scalars = all(y.shape[1] == 1 for y in data.y)
    observed = {} if scalars else problem.program.observations(estimate.theta, data)[0]
    for t, (response, y) in enumerate(zip(problem.program.responses, data.y, strict=True)):
        values = spans(problem, t, estimate.theta, np.arange(len(y))).residuals(rng.random(y.shape))
        values[~(data.active & data.inside & ~data.dropped[:, None])[: len(y), t]] = np.nan
        for site in response.sites:
            shape = data.shapes[t] if y.shape[1] == 1 else np.shape(observed[site])
            own, values = np.split(values, [np.prod(shape) // len(y)], axis=1)
            found[site] = own.reshape(shape)
    return found
