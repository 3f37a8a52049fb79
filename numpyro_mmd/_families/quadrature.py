"""Where a rule's nodes lie, and the quantiles that follow from their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.types import Array, Shape
from .._core.program import ONE_SIGMA, TINY, Rule
from .._jax.backends import namespace

#: Up to this many nodes are Gauss-Hermite. More are evenly spaced, which suits a narrow kernel.
_MOST_HERMITE = 8
#: m even nodes cover ± min(4.75, 0.9 √m) standard deviations. The cap leaves out a mass of 2e-6,
#: and the root balances truncation against spacing.
_MAX_HALF_WIDTH_SD, _HALF_WIDTH_PER_ROOT = 4.75, 0.9
#: Counts are summed from mean - 6 sd to mean + 5 sd + 8 variance / mean, for a geometric tail.
_SD_BELOW, _SD_ABOVE, _TAIL_PER_DISPERSION = 6, 5, 8
#: From 0, the spacing of nodes grows with this power, so that the first ones are integers.
_THINNING = 4
#: Nodes further apart than this stand for cells, and not for single integers.
_UNIT_STRIDE = 1.01
#: m nodes on the unconstrained scale cover ± 2 sinh(r / 2) scales, for r = 1.1 log2(m) + 0.5.
_RANGE_PER_DOUBLING = 1.1


class Nodes(NamedTuple):
    """The first three fields of a `Rule`, for a scalar law: (m, ...)."""

    points: Array
    weights: Array
    gaps: Array


def column(values: np.ndarray, shape: Shape) -> np.ndarray:
    return values.reshape(-1, *[1] * len(shape))


class Grid(NamedTuple):
    """How many nodes to use. With a key, each row's continuous nodes are shifted at random."""

    size: int
    key: Any = None  #: JAX's, or a NumPy generator

    def unit(self, shape: Shape) -> tuple[Array, float]:
        """Even nodes from -1 to 1, and their spacing."""
        nodes, step = np.linspace(-1, 1, self.size, retstep=True)
        if self.key is None:
            return column(nodes, shape), float(step)
        on_host = isinstance(self.key, np.random.Generator)
        shift = self.key.random(shape) if on_host else jax.random.uniform(self.key, shape)
        return column(nodes, shape) + step * (shift - 0.5), float(step)

    def normal(self, shape: Shape) -> tuple[Array, Array]:
        """Standard normal nodes and weights: Gauss-Hermite if few, else evenly spaced."""
        if self.size <= _MOST_HERMITE:
            nodes, masses = np.polynomial.hermite_e.hermegauss(self.size)
            return column(nodes, shape), column(masses / masses.sum(), shape)
        t = self.unit(shape)[0] * min(_MAX_HALF_WIDTH_SD, _HALF_WIDTH_PER_ROOT * np.sqrt(self.size))
        w = namespace(t).exp(-(t**2) / 2)
        return t, w / w.sum(axis=0)

    def thinning(self, shape: Shape) -> tuple[Array, Array]:
        """Nodes that thin out in the tails, and the widths of their cells, in scales."""
        (u, step), reach = self.unit(shape), _RANGE_PER_DOUBLING * np.log2(self.size) + 0.5
        xp = namespace(u)
        return 2 * xp.sinh(reach * u / 2), xp.cosh(reach * u / 2) * reach * step


def with_quantiles(nodes: Nodes, shape: Shape, floor: float = 0.0) -> Rule:
    """A rule on monotone nodes, with its centre and spread from interpolated quantiles."""
    xp = namespace(*nodes)
    points, weights, gaps = (xp.broadcast_to(a, (len(nodes.points), *shape)) for a in nodes)
    share = weights / weights.sum(0)
    # A product with a triangle takes a quarter of the time of a cumulative sum.
    below = xp.tensordot(np.tri(len(share)) - np.eye(len(share)) / 2, share, 1)
    steps, masses = xp.diff(points, axis=0), xp.maximum(xp.diff(below, axis=0), TINY)

    def quantile(level: float) -> Array:
        passed = xp.clip((level - below[:-1]) / masses, 0, 1)
        return points[0] + xp.sum(xp.where(passed > 0, steps * passed, 0), axis=0)

    spread = xp.abs(quantile(ONE_SIGMA) - quantile(1 - ONE_SIGMA)) / 2
    return Rule(points, weights, gaps, quantile(0.5), xp.maximum(spread, floor))


def lattice(
    log_probs: Callable[[Array], Array], mean: Array, variance: Array, low: Any, high: Any, m: int
) -> Nodes:
    """Counts: every integer of a window that is short enough, else a smooth thinning of it.

    Nodes between integers use the log-density's continuous extension. The spacing starts at 1, so
    the sum keeps the same boundary terms as the sum over all integers.
    """
    xp = namespace(mean, variance, low, high)
    flip = mean - low > high - mean  # Count from the nearer end.
    mean, sd = xp.where(flip, high - mean, mean - low), xp.sqrt(variance)
    first = xp.floor(xp.maximum(mean - _SD_BELOW * sd, 0))
    last = mean + _SD_ABOVE * sd + _TAIL_PER_DISPERSION * variance / xp.maximum(mean, TINY)
    excess = xp.maximum(xp.minimum(last, high - low) - first - (m - 1), 0) / (m - 1)
    index = column(np.arange(m, dtype=float), mean.shape)
    u = index / (m - 1)
    offsets = first + index + excess * (m - 1) * xp.where(first > 0, u, u**_THINNING)
    strides = 1 + excess * xp.where(first > 0, 1, _THINNING * u ** (_THINNING - 1))
    valid = offsets <= high - low + (_UNIT_STRIDE - 1)
    offsets = xp.minimum(offsets, high - low)
    points = xp.where(flip, high - offsets, low + offsets)
    masses = xp.exp(log_probs(points))
    weights = xp.where(valid & ~xp.isnan(masses), masses * strides, 0)
    return Nodes(points, weights, xp.where(strides > _UNIT_STRIDE, strides, 0))
