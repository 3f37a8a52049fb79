"""A sampler in NumPy or SciPy, which JAX never sees: its checks, and the way to it from JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Params
from .._core.program import Layout, ravel
from .._jax.devices import require_a_cpu
from .frames import PANDAS

#: Compiled code finds a sampler here by its handle, so that it holds neither it nor its data.
_LIVE: "WeakValueDictionary[int, Host]" = WeakValueDictionary()
#: A sampler is deterministic if this number of seeds all give the same draws.
_SEEDS = 3


def _words(values: Array) -> jax.Array:
    """A callback runs outside our scope of double precision, so numbers cross it as bits."""
    return jax.lax.bitcast_convert_type(values, jnp.uint32).ravel()


@dataclass(frozen=True, eq=False)
class Host:
    """A sampler with its rows."""

    sample: Callable[..., Any]
    X: Any
    shape: tuple[int, ...]  #: of its result

    @classmethod
    def checked(
        cls, sample: Callable[..., Any], X: Any, params: Params, shape: tuple[int, ...] | None
    ) -> "Host":
        """Without a ``shape``, it is whatever the sampler returns."""
        rngs = [np.random.default_rng(seed) for seed in (0, *range(_SEEDS))]
        try:
            first, again, *others = (
                np.asarray(sample(rng, _copied(params), _fresh(X)), float) for rng in rngs
            )
        except Exception as error:
            raise ValueError(
                f"sample(rng, params, X) failed at the first values of the parameters, with "
                f"{type(error).__name__}: {error}"
            ) from error
        if shape is not None and first.shape != shape:
            raise ValueError(f"sample returns shape {first.shape}, but y has {shape}.")
        advice = "Draw from it, as in rng.normal(...) or scipy's rvs(..., random_state=rng)."
        if not np.array_equal(first, again, equal_nan=True):
            raise ValueError(
                "sample ignores the generator that it is given: two calls with equal "
                f"generators gave different draws. {advice}"
            )
        untouched = rngs[0].random() == np.random.default_rng(0).random()
        constant = all(np.array_equal(first, other) for other in others)
        if untouched and constant:
            raise ValueError(
                f"sample ignores the generator that it is given: its draws never change. {advice}"
            )
        return cls(sample, X, first.shape)

    @property
    def handle(self) -> np.ndarray:
        _LIVE[id(self)] = self
        return np.array([id(self)], np.uint64).view(np.uint32)

    def __call__(self, params: Params, seed: Sequence[int]) -> np.ndarray:
        """NumPy and SciPy refuse parameters out of range by raising. That counts as NaN."""
        try:
            with np.errstate(all="ignore"):
                draw = self.sample(np.random.default_rng(seed), _copied(params), _fresh(self.X))
        except (ValueError, ArithmeticError):
            return np.full(self.shape, np.nan)
        except Exception as error:
            raise ValueError(
                f"sample failed at {_copied(params)}, with {type(error).__name__}: {error}"
            ) from error
        if np.shape(draw) != self.shape:
            raise ValueError(
                f"sample returns shape {np.shape(draw)} at {_copied(params)}, and {self.shape} "
                "at the first values of the parameters."
            )
        return np.asarray(draw, float)


def _copied(params: Params) -> Params:
    """Scalars as NumPy's floats, and arrays that the sampler is free to change."""
    return jax.tree.map(lambda value: np.array(value, float)[()], params)


def _fresh(X: Any) -> Any:
    """What one call does to its rows must not reach the next."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, (np.ndarray, *PANDAS)) else a, X)


def call_back(handle: Array, params: Params, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One draw from the `Host` with this handle, inside JAX code. It has no derivative."""
    require_a_cpu("A NumPy sampler")
    layout, flat = Layout.of(params), jax.lax.stop_gradient(ravel(params))
    dtype, size = np.dtype(flat.dtype), int(np.prod(shape))

    def draw(handle: Array, words: Array, seed: Array) -> np.ndarray:
        host = _LIVE[int(np.array(handle, np.uint32).view(np.uint64)[0])]
        values = host(layout.unravel(np.array(words).view(dtype)), np.asarray(seed).tolist())
        return values.astype(dtype).ravel().view(np.uint32)

    result = jax.ShapeDtypeStruct((size * dtype.itemsize // 4,), np.uint32)
    given = (jnp.asarray(handle).astype(jnp.uint32), _words(flat), jax.random.key_data(key))
    words = jax.pure_callback(draw, result, *given, vmap_method="sequential")
    words = words.reshape(size, 2) if dtype.itemsize == 8 else words
    return jax.lax.bitcast_convert_type(words, dtype).reshape(shape)
