"""From thetas to draws of the parameters, and from those to draws of the data."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._base.types import Arguments, Array, Inputs, Params
from .._core.program import Program
from .._jax.cache import compiled
from .._jax.devices import fetch, seed_of
from .._jax.keys import as_key

#: The most values in a set of draws: 8 GB.
_MOST_VALUES = 10**9
#: Draws that are made at once, which bounds the memory of the model's intermediate arrays.
_AT_ONCE = 50
#: Draws behind a simulated mean, which then errs by 2% of the response's spread.
_MEAN_DRAWS = 2500


def _parameters(program: Program, inputs: Inputs, theta: Array) -> Params:
    return program.constrain(theta, inputs)


def _with_deterministic(program: Program, inputs: Inputs, theta: Array) -> Params:
    return program.constrain(theta, inputs) | program.deterministic(theta, inputs)


def _simulated(program: Program, inputs: Inputs, draw: tuple[jax.Array, Params]) -> Params:
    return program.simulate(draw[1], inputs, as_key(draw[0]))


def _with_recorded(program: Program, inputs: Inputs, draw: tuple[jax.Array, Params]) -> Params:
    recorded = program.recorded(draw[1], inputs, as_key(draw[0]))
    return recorded | _simulated(program, inputs, draw)


def _means(program: Program, inputs: Inputs, draw: tuple[jax.Array, Params]) -> Params:
    return program.means(draw[1], inputs, as_key(draw[0]))


@compiled(static=2)
def _mapped(function: Callable[..., Params], program: Program, inputs: Inputs, draws: Any) -> Any:
    return jax.vmap(lambda draw: function(program, inputs, draw))(draws)


def _over(function: Callable[..., Params], program: Program, inputs: Inputs, draws: Any) -> Params:
    """In chunks of one size, so that any number of draws shares the compiled code."""
    count = len(jax.tree.leaves(draws)[0])
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), draws)
    shapes = jax.eval_shape(lambda draw, inputs: function(program, inputs, draw), one, inputs)
    if (size := count * sum(leaf.size for leaf in jax.tree.leaves(shapes))) > _MOST_VALUES:
        raise ValueError(
            f"These draws would hold {size:,} values; the limit is {_MOST_VALUES:,}. Lower "
            "num_samples, or predict some of the rows at a time."
        )
    result = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape), leaf.dtype), shapes)
    width = min(_AT_ONCE, 2 ** math.ceil(math.log2(count)))
    for first in range(0, count, width):
        index = np.minimum(np.arange(first, first + width), count - 1)
        chunk = jax.tree.map(lambda a, index=index: a[index], draws)
        found = fetch(_mapped(function, program, inputs, chunk))
        for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(found), strict=True):
            whole[index] = part
    return result


def parameters(program: Program, inputs: Inputs, thetas: np.ndarray) -> Params:
    return _over(_parameters, program, inputs, thetas)


def sites(program: Program, inputs: Inputs, thetas: np.ndarray) -> Params:
    """The parameters and the deterministic sites, with the leading axes of ``thetas``."""
    flat = _over(_with_deterministic, program, inputs, thetas.reshape(-1, thetas.shape[-1]))
    return jax.tree.map(lambda a: a.reshape(thetas.shape[:-1] + a.shape[1:]), flat)


def predictions(
    program: Program,
    arguments: Arguments,
    draws: Params,
    key: jax.Array,
    count: int,
    *,
    deterministic: bool = False,
) -> Params:
    """One simulated data set for each draw of the parameters."""
    draws = jax.tree.map(lambda a: np.asarray(a, float), draws)  # NUTS's are in single precision.
    # Splitting the key in JAX would compile again for each number of draws.
    keys = np.random.default_rng(seed_of(key)).integers(2**32, size=(count, 2), dtype=np.uint32)
    one = jax.tree.map(lambda a: a[0], draws)
    function = _with_recorded if deterministic else _simulated
    return _over(function, *program.with_arguments(arguments, one), (keys, draws))


def means(program: Program, arguments: Arguments, params: Params) -> Params:
    """Each observed site's mean. It is averaged over fixed keys, unless two of them agree."""
    program, inputs = program.with_arguments(arguments, params)
    keys = np.random.default_rng(0).integers(2**32, size=(_MEAN_DRAWS, 2), dtype=np.uint32)

    def under(keys: np.ndarray) -> Params:
        copies = jax.tree.map(lambda a: np.broadcast_to(a, (len(keys), *a.shape)), params)
        return _over(_means, program, inputs, (keys, copies))

    pair, drawn = under(keys[:2]), any(r.opaque or r.black_box for r in program.responses)
    if not drawn and all(np.array_equal(a, b, equal_nan=True) for a, b in pair.values()):
        return {name: both[0] for name, both in pair.items()}
    parts = [
        {name: np.nanmean(values, axis=0) for name, values in under(some).items()}
        for some in np.split(keys, _MEAN_DRAWS // _AT_ONCE)
    ]
    return {name: np.nanmean([part[name] for part in parts], axis=0) for name in pair}
