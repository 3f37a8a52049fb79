"""The loss of labels whose kernel follows the fit: a proper scoring rule.

Under the kernel g(y)² 1{y = y'}, the gradient of a row's loss is 2c Σ g(k)² (c pₖ - 1{y = k}) ∇pₖ.
With g(k)² = (pₖ + fₖ)^-α at the current theta, that is the gradient of c² a - 2c b for

    a = 2 Σ A(pₖ),  A' = p (p + f)^-α,      b = B(p_y),  B' = (p + f)^-α.

At f = 0 this is the density power divergence of Basu et al. (1998).
"""

import jax
import jax.numpy as jnp

from .._compute.sums import total
from .._core.program import Cloud
from .._core.types import Array
from .expectations import classes_of


def label_terms(cloud: Cloud, y: Array, floors: Array, power: float) -> jax.Array:
    """(n, 3): ``a``, ``b``, and the constant that makes a sure and right forecast's loss 0.

    The cloud holds each row's classes with their probabilities, and ``floors`` is (n, classes).
    """
    f = jnp.take_along_axis(jnp.asarray(floors).T, classes_of(cloud.points, floors.shape[1]), 0)
    seen = cloud.points[..., -1] == y[:, -1]
    own = jnp.take_along_axis(jnp.asarray(floors), classes_of(y, floors.shape[1])[:, None], 1)[:, 0]

    def integrals(p: Array | float, f: jax.Array) -> tuple[jax.Array, jax.Array]:
        raised, origin = (jnp.exp((1 - power) * jnp.log(v)) for v in (p + f, f))  # Quicker than **.
        b = (raised - origin) / (1 - power)
        return ((p + f) * raised - f * origin) / (2 - power) - f * b, b

    a = 2 * total(integrals(cloud.weights, f)[0])
    b = integrals(total(cloud.weights * seen), own)[1]
    return jnp.stack([a, b, -2 * jnp.subtract(*integrals(1.0, own))], axis=-1)
