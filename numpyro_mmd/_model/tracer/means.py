"""A response's mean: by its formula, by quadrature, or failing those by one draw."""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.types import Params
from . import rules, sites
from .laws import CENSORED, Group
from .sites import Site, Trace

#: Nodes for a response's own law, and for the latent of a row.
_NODES, _LATENT_NODES = 256, 64


@sites.unvalidated
def _mean(site: Site, key: jax.Array, *, has_rule: bool) -> jax.Array:
    law = rules.bare(sites.strip(site["fn"])[0])
    law = rules.bare(law.base_dist) if isinstance(law, CENSORED) else law
    full = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(site["value"]))
    shape = full[: len(full) - law.event_dim]
    if rules.is_plain(law) and not isinstance(law, rules.LABELS):
        with suppress(NotImplementedError):
            return jnp.broadcast_to(1.0 * law.mean, full)
    if has_rule:
        with suppress(NotImplementedError):
            points, weights, *_ = rules.rule(law, shape, rules.Grid(_NODES))
            terms = jnp.where(weights[..., None] > 0, weights[..., None] * points, 0)
            return (terms.sum(axis=0) / weights.sum(axis=0)[:, None]).reshape(full)
    return 1.0 * law.expand(shape).sample(key)


def over_noise(
    run: Callable[[Params], Trace], pick: Callable[[Trace], Site], group: Group, key: jax.Array
) -> jax.Array:
    """A single latent in each row is summed over. Any other noise is drawn."""
    trace = run({})
    plain = _mean(pick(trace), key, has_rule=group.has_rule)
    if not (group.integration or group.num_values):
        return plain
    latent = trace[group.noise[0]]
    law, shape = sites.strip(latent["fn"])[0], np.shape(latent["value"])
    if shape != plain.shape[: len(shape)] or not shape:
        return plain
    points, weights, *_ = rules.rule(law, shape, rules.Grid(_LATENT_NODES))

    def given(z: jax.Array) -> jax.Array:
        value = z.reshape(shape).astype(latent["value"].dtype)
        return _mean(pick(run({group.noise[0]: value})), key, has_rule=group.has_rule)

    shares = (weights / weights.sum(axis=0)).reshape(-1, *shape, *[1] * (plain.ndim - len(shape)))
    return jnp.sum(jnp.where(shares > 0, shares * jax.lax.map(given, points), 0), axis=0)
