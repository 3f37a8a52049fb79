"""A fast path for the Gaussian kernel between two rules, in time linear in their nodes.

About any centre, ``exp(-(x - y)² / 2) = exp(-x² / 2) exp(-y² / 2) Σ (xy)ᵏ / k!``. So a few moments
of one rule give its expected kernel at every node of another.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Kernel
from .._core.program import Measure
from .._jax.backends import constant, namespace
from .expectations import witness
from .kernels import Gaussian

#: With _TERMS terms the error is below 1e-3 for abs(x), abs(y) <= _RADIUS bandwidths from the
#: centre, and below 1e-9 if either is within half of that.
_TERMS, _RADIUS = 18, 2.9
#: The series is used if the rows' mean P(abs(x) > _RADIUS) P(abs(y) > _RADIUS) is below this.
_TOLERANCE = 2e-4
#: A node with less weight than this adds no more than the series' own error.
_NO_WEIGHT = 1e-9
#: With fewer nodes, all pairs are as quick.
_FEWEST_NODES = 24


def _by_series(x: Array, y: Array, weights: Array) -> Array:
    xp = namespace(x, y, weights)
    terms = [weights * xp.exp(-(y**2) / 2)]
    for _ in range(1, _TERMS):
        terms.append(terms[-1] * y)
    if xp is np:
        moments = [term.sum(axis=0) for term in terms]
    else:  # One reduction of them all.
        moments = jax.lax.reduce(terms, [0.0] * _TERMS, lambda a, b: list(map(jnp.add, a, b)), [0])
    total = xp.zeros(x.shape)
    for k in reversed(range(_TERMS)):
        total = total * x + moments[k] / float(math.factorial(k))
    return total * xp.exp(-(x**2) / 2)


def fixed_witness(kernel: Kernel, at: Measure, of: Measure) -> Array:
    """`witness`, where no derivative is wanted."""
    (at, of), xp = constant((at, of)), namespace(*at, *of)
    points = at.scales is None and of.scales is None and at.points.shape[-1] == 1
    if not (type(kernel) is Gaussian and points and len(of.points) >= _FEWEST_NODES):
        return witness(kernel, at, of)
    centre = xp.sum(of.weights * of.points[..., 0], axis=0)
    # Powers of anything further out would overflow, and its kernel is 0 already.
    x, y = (xp.clip(measure.points[..., 0] - centre, -_TERMS, _TERMS) for measure in (at, of))
    tails = [xp.sum(c.weights * (abs(z) > _RADIUS), axis=0) for c, z in ((at, x), (of, y))]
    narrow = xp.mean(xp.nan_to_num(abs(tails[0] * tails[1]))) < _TOLERANCE
    series = partial(_by_series, x, y)
    if xp is not np:
        return jax.lax.cond(narrow, lambda: series(of.weights), lambda: witness(kernel, at, of))
    if narrow:
        return series(of.weights)
    # NumPy's exponential is slow, so all pairs are summed only for the nodes in the tails.
    near = abs(y) <= _RADIUS / 2
    outer = of.weights * ~near
    some = (abs(outer) > _NO_WEIGHT).any(axis=1)
    return series(of.weights * near) + witness(kernel, at, Measure(of.points[some], outer[some]))
