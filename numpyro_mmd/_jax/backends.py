"""NumPy or JAX, for code that is written once against the namespace ``xp`` of its arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

_Tree = TypeVar("_Tree")

#: Stirling's series, in powers of 1 / x². Its error is below 1e-13 for x >= _SHIFT.
_STIRLING, _SHIFT = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360), 6
#: Terms of the sine's Taylor series. The error is below 2e-13 for abs(x) <= π.
_TERMS = 12


def namespace(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def constant(tree: _Tree) -> _Tree:
    """The same values, through which no derivative passes."""
    return tree if namespace(*jax.tree.leaves(tree)) is np else jax.lax.stop_gradient(tree)


def _shifted(x: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """Where x is small, an argument that is large enough, and the numbers that lead up to it."""
    small = x < _SHIFT + 1
    low = jnp.where(small, x, 1)
    return small, jnp.where(small, x + _SHIFT, x), [low + k for k in range(_SHIFT)]


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    return reduce(lambda series, c: series * x + c, reversed(coefficients), jnp.zeros(()))


@jax.custom_jvp
@jax.jit
def gammaln(x: jax.Array) -> jax.Array:
    """For positive x alone, which takes a third of the time of JAX's own."""
    small, z, steps = _shifted(x)
    series = _polynomial(_STIRLING, 1 / z**2) / z
    stirling = (z - 0.5) * jnp.log(z) - z + math.log(2 * math.pi) / 2 + series
    return stirling - jnp.log(jnp.where(small, math.prod(steps), 1))


@jax.jit
def _digamma(x: jax.Array) -> jax.Array:
    small, z, steps = _shifted(x)
    series = _polynomial([(2 * k + 1) * c for k, c in enumerate(_STIRLING)], 1 / z**2) / z**2
    return jnp.log(z) - 0.5 / z - series - jnp.where(small, sum(1 / step for step in steps), 0)


gammaln.defjvp(lambda x, change: (gammaln(*x), _digamma(*x) * change[0]))


def _trigamma(x: Any) -> jax.Array:
    x = 1.0 * jnp.asarray(x)
    return jax.jvp(_digamma, (x,), (jnp.ones_like(x),))[1]


@jax.custom_jvp
@jax.jit
def _sin(x: jax.Array) -> jax.Array:
    """A polynomial, which XLA vectorises. Its own sine takes eight times as long."""
    x = x - 2 * math.pi * jnp.floor(x / (2 * math.pi) + 0.5)
    return _polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(_TERMS)], x * x) * x


_sin.defjvp(lambda x, change: (_sin(*x), _sin(x[0] + math.pi / 2) * change[0]))


def _by_half_angle(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tangent = np.tan(x / 2)
    sine = 2 * tangent / (1 + tangent * tangent)
    return sine, sine * tangent


class Special(NamedTuple):
    """The special functions that the families need."""

    gammaln: Callable[[Any], Any]
    digamma: Callable[[Any], Any]
    trigamma: Callable[[Any], Any]
    expit: Callable[[Any], Any]
    softplus: Callable[[Any], Any]  #: log(1 + eˣ)
    ndtr: Callable[[Any], Any]
    log_ndtr: Callable[[Any], Any]
    ndtri: Callable[[Any], Any]
    gammainc: Callable[[Any, Any], Any]
    betainc: Callable[[Any, Any, Any], Any]
    sine_and_versine: Callable[[Any], Any]  #: sin x and 1 - cos x, which does not cancel near 0


_OF_NUMPY = Special(
    scipy.special.gammaln,
    scipy.special.digamma,
    partial(scipy.special.zeta, 2),
    scipy.special.expit,
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    scipy.special.ndtr,
    scipy.special.log_ndtr,
    scipy.special.ndtri,
    scipy.special.gammainc,
    scipy.special.betainc,
    _by_half_angle,
)
_OF_JAX = Special(
    gammaln,
    _digamma,
    _trigamma,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.scipy.special.ndtr,
    jax.scipy.special.log_ndtr,
    jax.scipy.special.ndtri,
    jax.scipy.special.gammainc,
    jax.scipy.special.betainc,
    lambda x: (_sin(x), 2 * _sin(x / 2) ** 2),
)


def special(xp: Any) -> Special:
    return _OF_NUMPY if xp is np else _OF_JAX
