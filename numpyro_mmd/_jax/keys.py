"""Keys of one generator, whatever JAX's default: some of its samplers accept no other."""

from typing import Any

import jax
import jax.numpy as jnp

from .._base.types import Array

THREEFRY = "threefry2x32"


def seeded_key(seed: Any) -> jax.Array:
    return jax.random.key(seed, impl=THREEFRY)


def words_of(key: Array) -> Array:
    """A raw key is its own words."""
    raw = getattr(key, "dtype", None) == jnp.uint32 and key.shape in ((2,), (4,))
    return key if raw else jax.random.key_data(key)


def as_key(key: Array) -> jax.Array:
    """From two words, or from a key of any generator, raw or typed."""
    if (words := words_of(key)).shape != (2,):
        words = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(jnp.asarray(words), impl=THREEFRY)
