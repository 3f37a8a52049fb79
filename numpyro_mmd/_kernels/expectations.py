"""Kernel expectations between two laws, each given as a `Measure`."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, erfcx

from .._base.types import Array, Kernel
from .._core.data import KernelScaling
from .._core.program import TINY, Conditional, Measure
from .._jax.backends import namespace
from .kernels import Gaussian, broadcasting, is_exponential


def has_closed_form(kernel: Kernel, dim: int) -> bool:
    """Whether `gram` takes Normal components."""
    return type(kernel) is Gaussian or (dim == 1 and is_exponential(kernel))


def _exponential_tail(mean: Array, sd: jax.Array) -> jax.Array:
    """``E[exp(-D); D > 0]`` for Normal ``D``, in whichever form cannot overflow."""
    z = (sd - mean / sd) / jnp.sqrt(2.0)
    scaled = jnp.exp(-0.5 * (mean / sd) ** 2) * erfcx(jnp.maximum(z, 0))
    direct = jnp.exp(jnp.where(z > 0, 0, 0.5 * sd**2 - mean)) * erfc(z)
    return 0.5 * jnp.where(z > 0, scaled, direct)


def gram(kernel: Kernel, left: Measure, right: Measure) -> Array:
    """The expected kernel between each component of one measure and each of another, (m, m', n).

    Between Normals it is the closed form of Appendix B.8, with the square root that is missing
    there, or its counterpart for the exponential kernel. Under NumPy the kernel is the Gaussian.
    """
    xp = namespace(*left, *right)
    if xp is jnp and left.scales is None and right.scales is None:
        return broadcasting(kernel)(left.points[:, None], right.points[None])
    factors = []
    for k in range(left.points.shape[-1]):
        mean = left.points[:, None, :, k] - right.points[None, ..., k]
        variance = 0 if left.scales is None else left.scales[:, None, :, k] ** 2
        variance = variance + (0 if right.scales is None else right.scales[None, ..., k] ** 2)
        if type(kernel) is Gaussian:
            factors.append(xp.exp(mean * mean * (-0.5 / (1 + variance))) / xp.sqrt(1 + variance))
        else:
            sd = jnp.sqrt(variance + TINY)
            factors.append(_exponential_tail(mean, sd) + _exponential_tail(-mean, sd))
    return functools.reduce(xp.multiply, factors)


def witness(kernel: Kernel, at: Measure, of: Measure) -> Array:
    """``E k(z, Y)`` for ``Y`` from one measure, at each component ``z`` of another, (m, n)."""
    return (gram(kernel, at, of) * of.weights).sum(axis=1)


def inner(kernel: Kernel, left: Measure, right: Measure) -> Array:
    """``E k(Y, Y')`` by row, for independent ``Y`` and ``Y'``: each term of ℓ in eq. (2)."""
    return (left.weights * witness(kernel, left, right)).sum(axis=0)


def classes_of(points: Array, count: int) -> Array:
    return namespace(points).clip(points[..., -1].astype(int), 0, count - 1)


def of_classes(table: Array, points: Array) -> Array:
    """From a value for each row and class, (n, K), to that of each point, (m, n)."""
    xp = namespace(table, points)
    return xp.take_along_axis(xp.asarray(table).T, classes_of(points, table.shape[1]), axis=0)


def scaled(measure: Measure, law: Conditional, scaling: KernelScaling, t: int) -> Measure:
    """Response ``t``'s measure in the units that the kernel sees."""
    centre, scale, weights = scaling.centre[t], scaling.scale[t], measure.weights
    if scaling.class_weights and (class_weights := scaling.class_weights[t]) is not None:
        weights = weights * of_classes(class_weights, measure.points)
    xp = namespace(measure.points, centre, scale)
    limit = xp.finfo(measure.points.dtype).max ** 0.25  # Squares of it stay finite.
    points = xp.clip((law.features(measure.points) - centre) / scale, -limit, limit)
    return Measure(points, weights, None if measure.scales is None else measure.scales / scale)
