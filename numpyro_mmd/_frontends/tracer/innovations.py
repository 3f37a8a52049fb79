"""A Normal site, or a transform of one, as a function of standard Normal innovations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from .sites import is_users, strip


def has_innovations(law: Any) -> bool:
    law, mask = strip(law)
    if mask is not True or is_users(law):
        return False
    if isinstance(law, dist.TransformedDistribution) and type(law) is not dist.FoldedDistribution:
        return law.shape() == law.base_dist.shape() and has_innovations(law.base_dist)
    return type(law) in (dist.Normal, dist.MultivariateNormal)


def from_innovations(law: Any, z: jax.Array) -> jax.Array:
    """The value that these innovations stand for."""
    law = strip(law)[0]
    if type(law) is dist.Normal:
        return law.loc + law.scale * z
    if type(law) is dist.MultivariateNormal:
        return law.loc + jnp.sum(law.scale_tril * z[..., None, :], axis=-1)
    return dist.transforms.ComposeTransform(law.transforms)(from_innovations(law.base_dist, z))


def to_innovations(law: Any, value: jax.Array) -> jax.Array:
    """The inverse of `from_innovations`."""
    law = strip(law)[0]
    if type(law) is dist.Normal:
        return (value - law.loc) / law.scale
    if type(law) is dist.MultivariateNormal:
        return jnp.sum(jnp.linalg.inv(law.scale_tril) * (value - law.loc)[..., None, :], axis=-1)
    return to_innovations(
        law.base_dist, dist.transforms.ComposeTransform(law.transforms).inv(value)
    )
