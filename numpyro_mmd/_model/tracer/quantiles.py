"""Any scalar, continuous law as a function of a standard Normal: its quantile at Φ(z).

The function is read off the law's quadrature rule, so it has slopes in the law's parameters, which
few distribution functions do.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from numpyro.distributions import biject_to

from . import rules
from .laws import works
from .sites import is_users, strip

#: Nodes that place a quantile to a thousandth of the law's spread.
_NODES = 256
#: Keeps the scores increasing where a tail's mass has underflowed.
_RAMP = 1e-6
#: Beyond this Normal score the function goes straight on, at its slope over the last `_SECANT`.
#: The rule's nodes give out there, and an outlying group's effect lies much further.
_EDGE, _SECANT = 4.0, 0.01


@partial(jnp.vectorize, signature="(),(m),(m)->()")
def _curve(x: jax.Array, xs: jax.Array, ys: jax.Array) -> jax.Array:
    """Hermite's cubic, and straight beyond the points. A kink would pass for curvature."""
    slopes = jnp.asarray(jnp.gradient(ys)) / jnp.maximum(jnp.asarray(jnp.gradient(xs)), _RAMP)
    k = jnp.clip(jnp.searchsorted(xs, x, method="compare_all") - 1, 0, len(xs) - 2)
    width, within = jnp.maximum(xs[k + 1] - xs[k], _RAMP), jnp.clip(x, xs[0], xs[-1])
    t, rise = (within - xs[k]) / width, ys[k + 1] - ys[k]
    bend = (1 - t) * (slopes[k] * width - rise) - t * (slopes[k + 1] * width - rise)
    return ys[k] + t * rise + t * (1 - t) * bend + (x - within) * rise / width


def has_quantiles(law: Any) -> bool:
    law, mask = strip(law)
    if mask is not True or law.event_shape or is_users(law) or isinstance(law, rules.MIXTURES):
        return False
    return not rules.has_atoms(law) and works(rules.rule, law, law.batch_shape, rules.Grid(_NODES))


def _table(law: Any) -> tuple[jax.Array, jax.Array]:
    """(..., nodes): increasing Normal scores, and the unconstrained values that have them."""
    points, weights, *_ = rules.rule(law, law.batch_shape, rules.Grid(_NODES))
    points, weights = (jnp.reshape(a, (-1, *law.batch_shape)) for a in (points, weights))
    rising = points[-1] > points[0]
    points, weights = (jnp.where(rising, a, a[::-1]) for a in (points, weights))
    shares = weights / weights.sum(axis=0)
    below, above = (jax.lax.cumsum(shares, reverse=back) - shares / 2 for back in (False, True))
    tails = ndtri(jnp.maximum(jnp.minimum(below, above), jnp.finfo(shares.dtype).tiny ** 0.25))
    scores = jnp.moveaxis(jnp.where(below < above, tails, -tails), 0, -1)
    values = jnp.moveaxis(jnp.asarray(biject_to(law.support).inv(points)), 0, -1)
    return scores + _RAMP * (np.arange(_NODES) - _NODES / 2), values


def _edges(table: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    """The unconstrained values at the lower and the upper edge, and the slopes there."""
    scores = np.array([-_EDGE, _EDGE, _SECANT - _EDGE, _EDGE - _SECANT])
    low, high, above, below = _curve(scores.reshape(-1, *[1] * (table[0].ndim - 1)), *table)
    return low, high, (above - low) / _SECANT, (high - below) / _SECANT


def quantile(law: Any, z: jax.Array) -> jax.Array:
    table, within = _table(law), jnp.clip(z, -_EDGE, _EDGE)
    beyond = (z - within) * jnp.where(z < 0, *_edges(table)[2:])
    return jnp.asarray(biject_to(law.support)(_curve(within, *table) + beyond))


def normal_score(law: Any, value: jax.Array) -> jax.Array:
    """The inverse of `quantile`."""
    table, free = _table(law), biject_to(law.support).inv(value)
    low, high, *slopes = _edges(table)
    within = jnp.clip(free, low, high)
    return _curve(within, *table[::-1]) + (free - within) / jnp.where(free < low, *slopes)
