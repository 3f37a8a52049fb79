"""The loss as a pure JAX function, for optimisers and samplers other than the built-in one."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import seed_of
from .._interface import Array
from .loss import Loss, Moments, sums
from .pairs import PairList


def _sampled_pairs(loss: Loss, key: jax.Array) -> PairList:
    """The pairs for this key. They are drawn on the host, where the neighbour search lives."""
    pairs = loss.pairs
    assert pairs is not None
    if not pairs.random:
        return pairs.heavy
    dtypes = (np.int32, np.int32, np.float32)
    shapes = PairList(*(jax.ShapeDtypeStruct((pairs.num_sampled,), dtype) for dtype in dtypes))

    def sample(words: np.ndarray) -> PairList:
        drawn = pairs.sample(seed_of(words))
        return PairList(*(a.astype(dtype) for a, dtype in zip(drawn, dtypes, strict=True)))

    drawn = jax.pure_callback(sample, shapes, jax.random.key_data(key), vmap_method="sequential")
    return PairList(*(jnp.concatenate(both) for both in zip(pairs.heavy, drawn, strict=True)))


def moments(
    loss: Loss,
    theta: Array,
    key: jax.Array | None,
    batch_size: int | None = None,
    one_sided: bool = True,
) -> Moments:
    """Unbiased estimates of the loss's sums. Without a key, sampled pairs are fixed once."""
    rows, n = loss.source, loss.source.data.size
    keys = jax.random.split(jax.random.key(0) if key is None else key, 4)
    summed: Any = partial(sums, loss.spec, theta, theta, one_sided=one_sided)
    if batch_size and batch_size < n and rows.data.sliceable:
        block, scale = rows.take(jax.random.randint(keys[0], (batch_size,), 0, n)), n / batch_size
    else:
        block, scale = rows.whole(), 1.0
    result = jax.tree.map(lambda v: scale * v, summed(block, loss.diagonal(block), keys[1]))
    if loss.pairs is not None:
        pairs = loss.pairs.draw(0) if key is None else _sampled_pairs(loss, keys[2])
        if len(pairs.first):
            result = jax.tree.map(jnp.add, result, summed(*loss.off_diagonal(pairs), keys[3]))
    return result


def value(loss: Loss, found: Moments, rates: Array) -> jax.Array:
    return jnp.sum(rates * found.value(found.share(loss.shares)))
