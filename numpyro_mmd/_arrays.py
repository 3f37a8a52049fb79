"""Moving rows between the caller's arrays, the host and the devices.

Arrays that are sharded by rows stay where they are: only per-row vectors and bounded chunks of
rows ever leave their device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ._interface import Array, Inputs


@contextmanager
def precise() -> Iterator[None]:
    """Double precision, for this scope alone. Trial steps overflow, and are checked for that."""
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def is_sharded(array: Array) -> bool:
    return (
        isinstance(array, jax.Array)
        and not isinstance(array, jax.core.Tracer)
        and len(array.sharding.device_set) > 1
    )


def row_sharding(inputs: Inputs) -> NamedSharding | None:
    """How the rows are spread over devices, if they are."""
    spread = [a.sharding for a in inputs.rows if is_sharded(a) and not a.is_fully_replicated]
    return NamedSharding(spread[0].mesh, PartitionSpec(spread[0].spec[0])) if spread else None


def adopt(array: Array) -> Array:
    """The caller's array as a NumPy array or, if it is sharded, with automatic sharding."""
    if not is_sharded(array):
        if isinstance(array, jax.core.Tracer):
            return array
        # A fit goes on using its data, so it keeps a copy unless that would cost much memory.
        return np.array(array) if array.nbytes < 2**26 else np.asarray(array)
    # A mesh with explicit axes would demand sharding annotations inside the user's model.
    mesh = Mesh(array.sharding.mesh.devices, array.sharding.mesh.axis_names)
    shards = [shard.data for shard in array.addressable_shards]
    sharding = NamedSharding(mesh, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def fetch(tree: Any) -> Any:
    """Results on the host, the same in every process."""

    def one(array: Array) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(one, tree)


_gather = jax.jit(lambda array, index: array[index])


def take(array: Array, index: Array) -> Array:
    """Some rows of an array."""
    if isinstance(index, jax.core.Tracer):
        return jnp.asarray(array)[index]
    if is_sharded(array):
        return fetch(_gather(array, index))
    return np.take(array, index, axis=0)


def take_inputs(inputs: Inputs, index: Array) -> Inputs:
    return inputs._replace(rows=tuple(take(array, index) for array in inputs.rows))


@partial(jax.jit, static_argnums=(2, 3))
def take_local(array: Array, local: Array, parts: int, sharding: NamedSharding) -> jax.Array:
    """The same rows of each of an array's ``parts`` shards, without communication."""
    rows = array.reshape(parts, -1, *array.shape[1:])[:, local]
    return jax.lax.with_sharding_constraint(rows.reshape(-1, *array.shape[1:]), sharding)


@jax.jit
def _finite_rows(array: Array) -> jax.Array:
    return jnp.isfinite(array).reshape(len(array), -1).all(axis=1)


def finite_rows(array: Array) -> np.ndarray:
    if is_sharded(array):
        return fetch(_finite_rows(array))
    return np.isfinite(array).reshape(len(array), -1).all(axis=1)


def seed_of(rng_key: Array) -> int:
    """A seed for the host's random numbers, from a JAX key of either kind."""
    try:
        words = np.asarray(jax.random.key_data(rng_key))
    except TypeError as error:
        raise ValueError(
            f"rng_key must be a JAX key such as jax.random.key(0); got {type(rng_key).__name__}."
        ) from error
    return int(np.random.SeedSequence(words.ravel().tolist()).generate_state(1)[0])


def frozen(array: Array) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


class _Estimate(np.ndarray):
    """A NumPy array that a model can treat as a JAX one.

    Estimates stay in NumPy because JAX mishandles double precision once x64 is off again.
    """

    def __getitem__(self, index: Any) -> Any:
        traced = any(isinstance(i, jax.core.Tracer) for i in jax.tree.leaves(index))
        return (jnp.asarray(np.asarray(self)) if traced else np.asarray(self))[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    @property
    def at(self) -> Any:
        return jnp.asarray(np.asarray(self)).at


def estimate(array: np.ndarray) -> np.ndarray:
    return frozen(array).view(_Estimate) if array.ndim else frozen(array)
