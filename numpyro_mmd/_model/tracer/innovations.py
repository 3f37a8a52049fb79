"""A site of group effects as a smooth function of standard Normal innovations, whatever its law."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, ndtri

from .quantiles import normal_score, quantile
from .sites import is_users, strip

#: From a law and an array to an array.
Map = Callable[[Any, jax.Array], jax.Array]


def _over_x(function: Callable[[jax.Array], jax.Array], x: jax.Array, slope: float) -> jax.Array:
    """f(x) / x, for an f that is x + slope x² near 0."""
    small = x < 1e-8
    return jnp.where(
        small, 1 + slope * x, function(jnp.where(small, 1, x)) / jnp.where(small, 1, x)
    )


def _student(law: Any, z: jax.Array) -> jax.Array:
    """Wallace's (1959) z = (8ν + 1) / (8ν + 3) √(ν log(1 + t² / ν)), inverted.

    It has a derivative in ν. From ν = 3 on, its 97.5% quantile errs by at most 1%.
    """
    df = getattr(law, "df", 1.0)
    u = z * (8 * df + 3) / (8 * df + 1)
    return u * jnp.sqrt(_over_x(jnp.expm1, u**2 / df, 0.5))


def _of_student(law: Any, t: jax.Array) -> jax.Array:
    df = getattr(law, "df", 1.0)
    return t * jnp.sqrt(_over_x(jnp.log1p, t**2 / df, -0.5)) * (8 * df + 1) / (8 * df + 3)


def _symmetric(of_the_size: Callable[[jax.Array], jax.Array]) -> Map:
    def odd(law: Any, x: jax.Array) -> jax.Array:
        sign = jnp.where(x < 0, -1, 1)
        return sign * of_the_size(sign * x)

    return odd


def _located(there: Map, back: Map) -> tuple[Map, Map]:
    return (
        lambda law, z: law.loc + law.scale * there(law, z),
        lambda law, value: back(law, (value - law.loc) / law.scale),
    )


def _coloured(root_of: Callable[[Any], jax.Array]) -> tuple[Map, Map]:
    def times(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
        return jnp.sum(matrix * vectors[..., None, :], axis=-1)

    return (
        lambda law, z: law.loc + times(root_of(law), z),
        lambda law, value: times(jnp.linalg.inv(root_of(law)), value - law.loc),
    )


def _root_of_car(law: Any) -> jax.Array:
    """The precision is τ (D - αW), so the eigenvectors of D^-½ W D^-½ serve every τ and α."""
    neighbours = 1.0 * (law.adj_matrix.toarray() if law.is_sparse else law.adj_matrix)
    scales = neighbours.sum(axis=-1) ** -0.5
    values, vectors = jnp.linalg.eigh(scales[..., None] * neighbours * scales[..., None, :])
    tau, alpha = (jnp.expand_dims(a, -1) for a in (law.conditional_precision, law.correlation))
    return scales[..., None] * vectors * ((tau * (1 - alpha * values)) ** -0.5)[..., None, :]


def _step(law: Any) -> jax.Array:
    return jnp.expand_dims(law.scale, tuple(range(-law.event_dim, 0)))


#: For each law, from the innovations to its value and back.
_MAPS: dict[type, tuple[Map, Map]] = {
    dist.Normal: _located(lambda law, z: z, lambda law, z: z),
    dist.StudentT: _located(_student, _of_student),
    dist.Cauchy: _located(_student, _of_student),
    dist.Laplace: _located(
        _symmetric(lambda z: -log_ndtr(-z) - jnp.log(2)),
        _symmetric(lambda x: -ndtri(jnp.exp(-x) / 2)),
    ),
    dist.Logistic: _located(
        lambda law, z: log_ndtr(z) - log_ndtr(-z), _symmetric(lambda x: -ndtri(jax.nn.sigmoid(-x)))
    ),
    dist.MultivariateNormal: _coloured(lambda law: law.scale_tril),
    dist.LowRankMultivariateNormal: _coloured(lambda law: law.scale_tril),
    dist.CAR: _coloured(_root_of_car),
    dist.GaussianRandomWalk: (
        lambda law, z: law.mean + _step(law) * jnp.cumsum(z, axis=-1),
        lambda law, value: jnp.diff(value - law.mean, axis=-1, prepend=0.0) / _step(law),
    ),
    # Its unconstrained coordinates are orthonormal.
    dist.ZeroSumNormal: (
        lambda law, z: _step(law) * dist.biject_to(law.support)(z),
        lambda law, value: dist.biject_to(law.support).inv(value / _step(law)),
    ),
}


def has_innovations(law: Any) -> bool:
    """In closed form. Any other law goes by its `quantile`."""
    law, mask = strip(law)
    if mask is not True or is_users(law) or type(law) in _MAPS:
        return mask is True and type(law) in _MAPS
    if isinstance(law, dist.TransformedDistribution) and type(law) is not dist.FoldedDistribution:
        return law.shape() == law.base_dist.shape() and has_innovations(law.base_dist)
    return False


def is_normal(law: Any) -> bool:
    """Whether a law with innovations is a Normal, or a transform of one."""
    law = strip(law)[0]
    if type(law) in _MAPS:
        return type(law) in (dist.Normal, dist.MultivariateNormal)
    return is_normal(law.base_dist)


def from_innovations(law: Any, z: jax.Array) -> jax.Array:
    """The value that these innovations stand for."""
    if type(law := strip(law)[0]) in _MAPS:
        return _MAPS[type(law)][0](law, z)
    if not has_innovations(law):
        return quantile(law, z)
    return dist.transforms.ComposeTransform(law.transforms)(from_innovations(law.base_dist, z))


def to_innovations(law: Any, value: jax.Array) -> jax.Array:
    """The inverse of `from_innovations`."""
    if type(law := strip(law)[0]) in _MAPS:
        return _MAPS[type(law)][1](law, value)
    if not has_innovations(law):
        return normal_score(law, value)
    return to_innovations(
        law.base_dist, dist.transforms.ComposeTransform(law.transforms).inv(value)
    )
