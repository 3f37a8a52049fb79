"""Finite sums and quadrature rules for NumPyro distributions.

Each function takes a distribution and the batch shape to broadcast it to. For a scalar family the
arrays of the `Rule` have no coordinate axis yet.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import ComposeTransform

from ..._base.types import Array, Shape
from ..._core.program import COUNT_SPREAD, LABEL_SPREAD, TINY, Measure, Rule
from ..._families.quadrature import Grid, Nodes, column, lattice, with_quantiles
from ..._jax.backends import namespace, special
from ...distributions import Heckman, selection_given
from .sites import is_users

LABELS = (dist.BernoulliLogits, dist.BernoulliProbs, dist.CategoricalLogits, dist.CategoricalProbs)
MIXTURES = (dist.MixtureSameFamily, dist.MixtureGeneral)
INFLATED = (dist.discrete.ZeroInflatedProbs, dist.discrete.HurdleProbs)
#: Their quantile functions are slow, and need TensorFlow Probability.
_NO_QUANTILES = (dist.Gamma, dist.Beta, dist.StudentT)

#: A von Mises law is truncated at ± 6 / √concentration.
_CIRCULAR_HALF_WIDTH_SD = 6
#: A tail's nodes are centred 0.6 spreads beyond its limit, but at most 0.9 of the way to a bound.
_TAIL_MEAN, _SHORT_OF_A_BOUND = 0.6, 0.9
#: The nodes of a decaying tail reach from 1e-5 to 30 of its lengths. Below the last number, a
#: distribution function has lost its mass to rounding, and the limit stands for the tail.
_DECAY_NODES, _DECAY_RANGE, _RESOLVED_MASS = 32, (-2.2, 3.4), 1e-13


def bare(law: Any) -> Any:
    """The distribution inside any expansion."""
    return bare(law.base_dist) if isinstance(law, dist.ExpandedDistribution) else law


def _log_probs(law: Any, points: Array) -> jax.Array:
    values = jax.vmap(law.log_prob)(points)
    return jnp.where(jnp.isnan(values), -jnp.inf, values)


def _smooth(points: Array, weights: Array, shape: Shape) -> Rule:
    gaps = jnp.abs(jnp.asarray(jnp.gradient(points, axis=0)))
    return with_quantiles(Nodes(points, weights, gaps), shape)


def combine(parts: list[Rule], shares: Sequence[Array]) -> Rule:
    """A mixture's rule. Its spread is that within a component, not that between them."""
    pairs: list[tuple[Rule, Any]] = list(zip(parts, shares, strict=True))
    extra = (1,) * (parts[0].points.ndim - parts[0].weights.ndim)
    return Rule(
        jnp.concatenate([part.points for part in parts]),
        jnp.concatenate([part.weights * share for part, share in pairs]),
        jnp.concatenate([part.gaps for part in parts]),
        jnp.asarray(sum(p.centre * share.reshape(share.shape + extra) for p, share in pairs)),
        jnp.asarray(sum(p.spread * share.reshape(share.shape + extra) for p, share in pairs)),
    )


def _labels(law: Any, shape: Shape) -> Rule:
    size = law.enumerate_support(expand=False).shape[0]
    points = jnp.broadcast_to(column(np.arange(size), shape), (size, *shape))
    weights = jnp.exp(_log_probs(law, points))
    zeros = jnp.zeros(shape)
    return Rule(points.astype(float), weights, jnp.zeros(points.shape), zeros, zeros + LABEL_SPREAD)


def _lattice(law: Any, shape: Shape, m: int) -> Rule:
    mean, variance = (jnp.broadcast_to(v, shape) for v in (law.mean, law.variance))
    low = getattr(law.support, "lower_bound", 0)
    high = getattr(law.support, "upper_bound", jnp.inf)
    nodes = lattice(partial(_log_probs, law), mean, variance, low, high, m)
    return with_quantiles(nodes, shape, COUNT_SPREAD)


def _by_density(law: Any, support: Any, mean: Array, sd: Array, shape: Shape, grid: Grid) -> Rule:
    """The trapezoid rule on the unconstrained scale, with nodes that thin out in the tails."""
    transform = biject_to(support)
    centre = jnp.asarray(transform.inv(jnp.broadcast_to(mean, shape)))
    scale = sd / jnp.exp(transform.log_abs_det_jacobian(centre, transform(centre)))
    if support is not constraints.real:
        scale = jnp.sqrt(jnp.log1p(scale**2))
    steps, cells = grid.thinning(shape)
    t = centre + scale * steps
    points = transform(t)
    gaps = scale * cells * jnp.exp(transform.log_abs_det_jacobian(t, points))
    density = jnp.exp(_log_probs(law, points))
    weights = jnp.where(jnp.isfinite(density), density * gaps, 0)
    return with_quantiles(Nodes(points, weights, gaps), shape)


def _has_quantiles(law: Any) -> bool:
    while hasattr(law, "base_dist") and not isinstance(law, _NO_QUANTILES):
        law = law.base_dist
    return not isinstance(law, _NO_QUANTILES) and type(law).icdf is not dist.Distribution.icdf


def _is_redefined(law: Any) -> bool:
    """Then what it inherits, such as its quantiles or its components, is of another law."""
    return is_users(law, "sample", "log_prob")


def is_plain(law: Any) -> bool:
    """Whether its moments and its distribution function are those of its draws."""
    parts = [getattr(law, name, None) for name in ("base_dist", "component_distribution")]
    parts += law.component_distributions if isinstance(law, dist.MixtureGeneral) else []
    return not _is_redefined(law) and all(is_plain(part) for part in parts if part is not None)


def has_atoms(law: Any) -> bool:
    """NumPyro calls a shifted or scaled count continuous."""
    if isinstance(law := bare(law), dist.TransformedDistribution):
        return has_atoms(law.base_dist)
    return law.is_discrete or isinstance(law, INFLATED)


def _by_quantiles(law: Any, shape: Shape, grid: Grid) -> Rule:
    t, weights = grid.normal(shape)
    levels = jnp.broadcast_to(special(namespace(t)).ndtr(t), (grid.size, *shape))
    return _smooth(jax.vmap(law.icdf)(levels), weights, shape)


def _general(law: Any, shape: Shape, grid: Grid) -> Rule:
    """A rule that assumes nothing of the family. Moments only place its nodes."""
    if isinstance(law, LABELS):
        return _labels(law, shape)
    if law.is_discrete:
        return _lattice(law, shape, grid.size)
    if is_users(law, "icdf") if _is_redefined(law) else _has_quantiles(law):
        return _by_quantiles(law, shape, grid)
    return _by_density(law, law.support, law.mean, jnp.sqrt(law.variance), shape, grid)


def _continuous(law: Any, shape: Shape, grid: Grid) -> Rule:
    t, weights = grid.normal(shape)
    if type(law) is dist.Normal:
        centre, spread = (jnp.broadcast_to(v, shape) for v in (law.loc, abs(law.scale)))
        return _smooth(centre + spread * t, weights, shape)._replace(centre=centre, spread=spread)
    if isinstance(law, dist.FoldedDistribution):
        base = _scalar(law.base_dist, shape, grid)
        typical = jnp.hypot(base.centre, base.spread)
        return _by_density(law, constraints.positive, typical, base.spread, shape, grid)
    if isinstance(law, dist.TransformedDistribution):
        base, move = _scalar(law.base_dist, shape, grid), ComposeTransform(law.transforms)
        points = jnp.asarray(move(base.points))
        if not has_atoms(law):
            return _smooth(points, base.weights, shape)
        gaps, spread = (
            jnp.abs(move(at + width) - move(at))
            for at, width in ((base.points, base.gaps), (base.centre, base.spread))
        )
        return Rule(points, base.weights, gaps, jnp.asarray(move(base.centre)), spread)
    if isinstance(law, dist.Weibull):
        exponential = -special(namespace(t)).log_ndtr(-t)
        return _smooth(law.scale * exponential ** (1 / law.concentration), weights, shape)
    if isinstance(law, dist.Kumaraswamy):
        power = -jnp.expm1(special(namespace(t)).log_ndtr(-t) / law.concentration0)
        return _smooth(power ** (1 / law.concentration1), weights, shape)
    if isinstance(law, dist.StudentT):
        return _by_density(law, law.support, law.loc, law.scale * (1 + 0.5 / law.df), shape, grid)
    if isinstance(law, dist.VonMises):
        reach = jnp.minimum(jnp.pi, _CIRCULAR_HALF_WIDTH_SD / jnp.sqrt(law.concentration))
        points = law.loc + reach * grid.unit(shape)[0] * (1 - 1 / grid.size)
        points = jnp.broadcast_to(points, (grid.size, *shape))
        return _smooth(points, jnp.exp(_log_probs(law, points)) * 2 * reach / grid.size, shape)
    return _general(law, shape, grid)


def _with_atom(base: Rule, weights: Array, at_zero: Array) -> Rule:
    zero = jnp.zeros_like(base.points[:1])
    return base._replace(
        points=jnp.concatenate([zero, base.points]),
        weights=jnp.concatenate([jnp.broadcast_to(at_zero, weights.shape[1:])[None], weights]),
        gaps=jnp.concatenate([zero, base.gaps]),
    )


def _shares(law: Any, shape: Shape) -> list[jax.Array]:
    probs = jnp.broadcast_to(law.mixing_distribution.probs, (*shape, law.mixture_size))
    return list(jnp.moveaxis(probs, -1, 0))


def _components(law: Any, shape: Shape, build: Any) -> list[Any]:
    if isinstance(law, dist.MixtureGeneral):
        return [build(component, shape) for component in law.component_distributions]
    stacked = build(law.component_distribution, (*shape, law.mixture_size))
    return [jax.tree.map(lambda a, k=k: a[..., k], stacked) for k in range(law.mixture_size)]


def _scalar(law: Any, shape: Shape, grid: Grid) -> Rule:
    law = bare(law)
    if law.event_shape:
        raise NotImplementedError
    if _is_redefined(law):
        return _general(law, shape, grid)
    if isinstance(law, MIXTURES):
        parts = _components(law, shape, lambda part, shape: _scalar(part, shape, grid))
        return combine(parts, _shares(law, shape))
    if isinstance(law, INFLATED):
        base = _scalar(law.base_dist, shape, grid)
        weights = base.weights
        if isinstance(law, dist.discrete.HurdleProbs) and law.base_dist.is_discrete:
            nonzero = -jnp.expm1(law.base_dist.log_prob(jnp.zeros(shape)))
            weights = jnp.where(base.points == 0, 0, weights / nonzero)
        return _with_atom(base, (1 - law.gate) * weights, law.gate)
    return (_general if law.is_discrete else _continuous)(law, shape, grid)


def _heckman(law: Heckman, shape: Shape, grid: Grid) -> Rule:
    t, weights = grid.normal(shape)
    outcome = _continuous(dist.Normal(law.loc, law.scale), shape, grid)
    selected = jnp.broadcast_to(
        weights * jax.scipy.special.ndtr(selection_given(law, t)), (grid.size, *shape)
    )

    def pair(first: Array, second: float) -> jax.Array:
        return jnp.stack([first, jnp.full(first.shape, second)], axis=-1)

    # Being selected is a label, like those of `_labels`.
    base = Rule(
        pair(outcome.points, 1), selected, pair(outcome.gaps, 0),
        pair(outcome.centre, 0), pair(outcome.spread, LABEL_SPREAD),
    )  # fmt: skip
    return _with_atom(base, selected, jax.scipy.special.ndtr(-1.0 * law.selection_loc))


def _flat(rule: Rule, shape: Shape) -> Rule:
    m, n = len(rule.points), int(np.prod(shape))
    return Rule(
        rule.points.reshape(m, n, -1),
        rule.weights.reshape(m, n),
        rule.gaps.reshape(m, n, -1),
        rule.centre.reshape(n, -1),
        rule.spread.reshape(n, -1),
    )


def rule(law: Any, shape: Shape, grid: Grid) -> Rule:
    """A rule on this grid for each component, or NotImplementedError."""
    law = bare(law)
    selects = isinstance(law, Heckman) and not _is_redefined(law)
    return _flat((_heckman if selects else _scalar)(law, shape, grid), shape)


def tail(law: Any, limit: Array, shape: Shape, grid: Grid, *, upper: bool) -> Measure:
    """The law given that it lies above, or below, a limit."""
    whole = _scalar(law, shape, grid)
    sign = 1 if upper else -1
    reach = jnp.maximum(sign * (whole.centre - limit), 0) + _TAIL_MEAN * whole.spread
    support = constraints.greater_than(limit) if upper else constraints.less_than(limit)
    bound = getattr(law.support, "upper_bound" if upper else "lower_bound", None)
    if bound is not None:
        support = constraints.interval(*((limit, bound) if upper else (bound, limit)))
        reach = jnp.minimum(reach, _SHORT_OF_A_BOUND * jnp.abs(bound - limit))
    points, _, gaps, *_ = _by_density(
        law, support, limit + sign * reach, jnp.minimum(reach, whole.spread), shape, grid
    )
    logits = jnp.nan_to_num(
        _log_probs(law, points) + jnp.log(gaps), nan=-1 / TINY, neginf=-1 / TINY
    )
    return Measure(
        points.reshape(grid.size, -1, 1), jax.nn.softmax(logits, axis=0).reshape(grid.size, -1)
    )


def beyond(law: Any, limit: Array, mass: Array, upper: Array) -> Measure:
    """The law given that it lies above, or below, a limit, where it has a mass of at most a half.

    On the unconstrained scale its density then decays over about mass / density. Nodes at
    exp(t - exp(-t)) times that length integrate such a decay to about 1e-5.
    """
    transform, t = biject_to(law.support), np.linspace(*_DECAY_RANGE, _DECAY_NODES)

    def log_density(u: Array) -> jax.Array:
        return law.log_prob(transform(u)) + transform.log_abs_det_jacobian(u, transform(u))

    start = jnp.asarray(transform.inv(limit))
    length = jnp.where(mass > _RESOLVED_MASS, mass * jnp.exp(-log_density(start)), 0)
    steps, cells = (column(a, start.shape) for a in (np.exp(t - np.exp(-t)), 1 + np.exp(-t)))
    places = start + jnp.where(upper, length, -length) * steps
    logits = jax.vmap(log_density)(places) + np.log(steps * cells)
    usable = jnp.isfinite(logits) & (length > 0)
    points = jnp.where(usable, transform(places), limit)
    weights = jax.nn.softmax(jnp.where(usable, logits, -1 / TINY), axis=0)
    return Measure(points.reshape(len(t), -1, 1), weights.reshape(len(t), -1))


def _normal_parts(law: Any, shape: Shape) -> Measure:
    law = bare(law)
    if isinstance(law, MIXTURES) and not law.event_shape and not _is_redefined(law):
        return mix(_components(law, shape, _normal_parts), _shares(law, shape))
    full = shape + law.event_shape
    while isinstance(law, dist.Independent):
        law = bare(law.base_dist)
    if type(law) is not dist.Normal:
        raise NotImplementedError
    loc, scale = (jnp.broadcast_to(1.0 * v, full)[None] for v in (law.loc, law.scale))
    return Measure(loc, jnp.ones((1, *shape)), scale)


def mix(parts: list[Measure], shares: Sequence[Array]) -> Measure:
    parts = [p._replace(weights=p.weights * share) for p, share in zip(parts, shares, strict=True)]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def normals(law: Any, shape: Shape) -> Measure:
    """The law as a mixture of Normals with independent coordinates, or NotImplementedError."""
    points, weights, scales = _normal_parts(law, shape)
    assert scales is not None
    flat = (len(points), int(np.prod(shape)))
    return Measure(points.reshape(*flat, -1), weights.reshape(flat), scales.reshape(*flat, -1))
