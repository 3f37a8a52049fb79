"""Kernel expectations by each gradient route.

Every route turns a row's law into a `Cloud`, so that one formula serves them all:
``E k(Y, Y') = Σ w w' k(z, z')``. The routes differ in what carries the derivative. For a closed
form it is the components' parameters; for sums, quadrature and the score estimator, the weights;
for the pathwise estimator, the points.
"""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import erfc, erfcx

from .. import kernels
from .._interface import Array, Cloud, Conditional, Response
from ..kernels import _Kernel


@dataclass(frozen=True)
class Route:
    #: ``shifted`` is the score estimator with stratified draws: nodes under a random shift.
    kind: Literal["normal", "nodes", "pathwise", "shifted", "score"]
    size: int = 1  #: the number of nodes or draws per row

    @property
    def exact(self) -> bool:
        return self.kind in ("normal", "nodes")

    @property
    def name(self) -> str:
        return "exact" if self.exact else "pathwise" if self.kind == "pathwise" else "score"


def has_closed_form(kernel: _Kernel, dim: int) -> bool:
    return type(kernel) is kernels.Gaussian or (dim == 1 and is_exponential(kernel))


def is_exponential(kernel: _Kernel) -> bool:
    return type(kernel) is kernels.Laplace or (type(kernel) is kernels.Matern and kernel.nu == 0.5)


def _exponential_tail(mean: jax.Array, sd: jax.Array) -> jax.Array:
    """``E[exp(-D); D > 0]`` for Normal ``D``, in whichever form cannot overflow."""
    z = (sd - mean / sd) / jnp.sqrt(2.0)
    scaled = jnp.exp(-0.5 * (mean / sd) ** 2) * erfcx(jnp.maximum(z, 0))
    direct = jnp.exp(jnp.where(z > 0, 0, 0.5 * sd**2 - mean)) * erfc(z)
    return 0.5 * jnp.where(z > 0, scaled, direct)


def gram(kernel: _Kernel, left: Cloud, right: Cloud) -> jax.Array:
    """The expected kernel between each component of one cloud and each of another, (m, m', n)."""
    if left.scales is None and right.scales is None:
        return kernels._broadcasting(kernel)(left.points[:, None], right.points[None])
    factors = []
    for k in range(left.points.shape[-1]):
        mean = left.points[:, None, :, k] - right.points[None, ..., k]
        variance = 0 if left.scales is None else left.scales[:, None, :, k] ** 2
        variance = variance + (0 if right.scales is None else right.scales[None, ..., k] ** 2)
        if type(kernel) is kernels.Gaussian:
            factors.append(jnp.exp(-0.5 * mean**2 / (1 + variance)) * jax.lax.rsqrt(1 + variance))
        else:
            sd = jnp.sqrt(variance + 1e-30)
            factors.append(_exponential_tail(mean, sd) + _exponential_tail(-mean, sd))
    return functools.reduce(jnp.multiply, factors)


def witness(kernel: _Kernel, at: Cloud, of: Cloud) -> jax.Array:
    """``E k(z, Y)`` for ``Y`` from one cloud, at each component ``z`` of another, (m, n)."""
    return jnp.sum(gram(kernel, at, of) * of.weights, axis=1)


def inner(kernel: _Kernel, left: Cloud, right: Cloud) -> jax.Array:
    """``E k(Y, Y')`` by row, for independent ``Y`` and ``Y'``."""
    return jnp.sum(left.weights * witness(kernel, left, right), axis=0)


def framed(cloud: Cloud, law: Conditional, centre: Array, scale: Array) -> Cloud:
    """The cloud in the units that the kernel sees."""
    limit = jnp.finfo(cloud.points.dtype).max ** 0.25  # Squares of it stay finite.
    points = jnp.clip((law.features(cloud.points) - centre) / scale, -limit, limit)
    return Cloud(points, cloud.weights, None if cloud.scales is None else cloud.scales / scale)


def weighted_nodes(
    law: Conditional, anchor: Conditional, size: int, key: jax.Array | None = None
) -> tuple[Cloud, jax.Array]:
    """The anchor's rule, with normalised weights, and ``law``'s log-density at its nodes."""
    points, weights, *_ = stop_gradient(anchor.rule(size, key))
    usable = (weights > 0) & jnp.isfinite(stop_gradient(jax.vmap(anchor.log_prob)(points)))
    # A node of weight 0 may have an infinite score, so move it onto the heaviest one.
    weights = jnp.where(usable, weights, 0)
    heaviest = jnp.take_along_axis(points, jnp.argmax(weights, axis=0)[None, :, None], axis=0)
    points = jnp.where(usable[..., None], points, heaviest)
    return Cloud(points, weights / weights.sum(axis=0)), jax.vmap(law.log_prob)(points)


def _reweighted_nodes(
    law: Conditional, anchor: Conditional, size: int, key: jax.Array | None = None
) -> Cloud:
    cloud, log_probs = weighted_nodes(law, anchor, size, key)
    before = stop_gradient(jax.vmap(anchor.log_prob)(cloud.points))
    weights = cloud.weights * jnp.exp(jnp.minimum(log_probs - before, 50))
    return Cloud(cloud.points, weights / weights.sum(axis=0))


def _with_baseline(log_ratios: jax.Array) -> jax.Array:
    """Importance weights with a leave-one-out baseline: unbiased, with all their derivatives."""
    m = len(log_ratios)
    excess = jnp.expm1(log_ratios)
    return (1 + excess - (excess.sum(axis=0) - excess) / (m - 1)) / m


def clouds(
    route: Route, response: Response, law: Conditional, anchor: Conditional, key: jax.Array
) -> list[Cloud]:
    """The law as one exact cloud, or as two independent random ones.

    Nodes and the score route's draws are placed by ``anchor``, which takes no gradient.
    """
    if route.kind == "normal":
        return [law.normals()]
    if route.kind == "nodes" and response.density is None:
        points, weights, *_ = law.rule(route.size)
        return [Cloud(points, weights / weights.sum(axis=0))]
    if route.kind == "nodes":
        return [_reweighted_nodes(law, anchor, route.size)]
    if route.kind == "shifted":
        return [_reweighted_nodes(law, anchor, route.size // 2, k) for k in jax.random.split(key)]
    keys = jax.random.split(key, route.size)
    if route.kind == "pathwise":
        points = jax.vmap(law.sample)(keys)
        return [Cloud(z, jnp.full(z.shape[:2], 1 / len(z))) for z in jnp.split(points, 2)]
    points, log_ratios = jax.vmap(lambda key: law.reweighted(key, anchor))(keys)
    log_ratios = jnp.where(jnp.isfinite(log_ratios), log_ratios, 0)
    halves = zip(jnp.split(points, 2), jnp.split(log_ratios, 2), strict=True)
    return [Cloud(z, _with_baseline(r)) for z, r in halves]
