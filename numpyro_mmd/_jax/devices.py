"""Moving rows between the caller's arrays, the host and the devices.

Arrays that are sharded by rows stay where they are: only per-row vectors and bounded chunks of
rows ever leave their device.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._base.types import Array, Inputs
from .cache import compiled
from .internals import from_all_processes, is_traced
from .keys import words_of

#: A fit goes on using its data, so it keeps a copy of any array with fewer bytes than this.
COPY_LIMIT = 2**26

_Tree = TypeVar("_Tree")


def memory() -> int | None:
    """The bytes of the default device, if it has a memory apart from the host's."""
    device = jax.default_device.value or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    return (device.memory_stats() or {}).get("bytes_limit")


def require_a_cpu(what: str) -> None:
    """JAX hands a callback its arguments on a CPU device."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise ValueError(
            f'{what} runs on the host, so JAX needs its CPU backend: set JAX_PLATFORMS="cuda,cpu".'
        ) from error


def is_sharded(array: Array) -> bool:
    return (
        isinstance(array, jax.Array) and not is_traced(array) and len(array.sharding.device_set) > 1
    )


def row_sharding(inputs: Inputs) -> NamedSharding | None:
    """How the rows are spread over devices, if they are."""
    arrays: list[Any] = [a for a in inputs.rows if is_sharded(a)]
    spread = [a.sharding for a in arrays if not a.is_fully_replicated]
    return NamedSharding(spread[0].mesh, PartitionSpec(spread[0].spec[0])) if spread else None


def adopt(array: Any) -> Array:
    """The caller's array as a NumPy array or, if it is sharded, with automatic sharding."""
    if is_traced(array):
        return array
    if not is_sharded(array):
        return np.array(array) if array.nbytes < COPY_LIMIT else np.asarray(array)
    # A mesh with explicit axes would demand sharding annotations inside the user's model.
    mesh = Mesh(array.sharding.mesh.devices, array.sharding.mesh.axis_names)
    if (sharding := NamedSharding(mesh, array.sharding.spec)) == array.sharding:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def fetch(tree: Any) -> Any:
    """Results on the host, the same in every process."""

    def one(array: Array) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return from_all_processes(array)
        return np.asarray(array)

    return jax.tree.map(one, tree)


@compiled(static=0)
def _gather(array: Array, index: Array) -> Array:
    return array[index]


def take(array: Array, index: Array) -> Array:
    """Some rows of an array."""
    if is_traced(index):
        return jnp.asarray(array)[index]
    if is_sharded(array):
        return fetch(_gather(array, index))
    # `take` is the quicker, but it first copies the whole of an array that is not in C's order.
    array = np.asarray(array)
    return np.take(array, index, axis=0) if array.flags.c_contiguous else array[index]


def map_rows(function: Callable[[Array], Array], tree: _Tree) -> _Tree:
    """Apply a function to each array of a tree, except a model's shared inputs."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, Inputs):
            return leaf._replace(rows=tuple(map(function, leaf.rows)))
        return function(leaf)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Inputs))


def take_rows(tree: _Tree, index: Array) -> _Tree:
    return map_rows(lambda array: take(array, index), tree)


@compiled(static=2)
def take_local(parts: int, sharding: Any, array: Array, local: Array) -> jax.Array:
    """The same rows of each of an array's ``parts`` shards, without communication."""
    rows = array.reshape(parts, -1, *array.shape[1:])[:, local]
    return jax.lax.with_sharding_constraint(rows.reshape(-1, *array.shape[1:]), sharding)


@compiled(static=0)
def _finite_rows(array: Array) -> jax.Array:
    return jnp.isfinite(array).reshape(len(array), -1).all(axis=1)


def finite_rows(array: Array) -> np.ndarray:
    if is_sharded(array):
        return fetch(_finite_rows(array))
    return np.asarray(np.isfinite(array).reshape(len(array), -1).all(axis=1))


def seed_of(rng_key: Array) -> int:
    """A seed for the host's random numbers, from a JAX key of either kind."""
    try:
        words = np.asarray(words_of(rng_key))
    except TypeError as error:
        raise ValueError(
            f"rng_key must be a JAX key such as jax.random.key(0); got {type(rng_key).__name__}."
        ) from error
    return int(np.random.SeedSequence(words.ravel().tolist()).generate_state(1)[0])
