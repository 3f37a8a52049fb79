"""A fast path for the commonest families: their entropy and information, with no quadrature."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.lax import stop_gradient
from jax.scipy.special import xlogy

from ..._core.program import TINY
from .densities import gammaln

#: The entropy, and values whose Jacobian is a root of the Fisher information: a list of them, or
#: an array with them on its last axis.
Form = tuple[Any, Any]

#: A Poisson's entropy is a power series of _POISSON_TERMS terms for rate < _SMALL_RATE, and
#: otherwise its asymptotic series, whose error is below 3e-4.
_SMALL_RATE, _POISSON_TERMS = 6, 22
_NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


def _normal(law: Any) -> Form:
    log_scale = jnp.log(1.0 * law.scale)
    return _NORMAL_ENTROPY + log_scale, [law.loc / stop_gradient(law.scale), 2**0.5 * log_scale]


def _log_normal(law: Any) -> Form:
    entropy, roots = _normal(law)
    return entropy + law.loc, roots


def _poisson(law: Any) -> Form:
    rate = stop_gradient(1.0 * law.rate)
    low, high = jnp.minimum(rate, _SMALL_RATE), jnp.maximum(rate, _SMALL_RATE)
    series: Any = 0.0
    for k in reversed(range(_POISSON_TERMS)):
        series = series * low + math.lgamma(k + 1) / math.factorial(k)
    small = low - xlogy(low, low) + jnp.exp(-low) * series
    large = (
        _NORMAL_ENTROPY + jnp.log(high) / 2 - (1 / 12 + (1 / 24 + 19 / 360 / high) / high) / high
    )
    return jnp.where(rate < _SMALL_RATE, small, large), [law.rate * jax.lax.rsqrt(rate + TINY)]


def _polygammas(x: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """log Γ, ψ and ψ'."""
    x = stop_gradient(1.0 * jnp.asarray(x))

    def with_digamma(x: jax.Array) -> Any:
        return jax.jvp(gammaln, (x,), (jnp.ones_like(x),))

    (log_gamma, digamma), (_, trigamma) = jax.jvp(with_digamma, (x,), (jnp.ones_like(x),))
    return log_gamma, digamma, trigamma


def _gamma(law: Any) -> Form:
    """The log of the mean and that of the shape are orthogonal."""
    shape = stop_gradient(1.0 * jnp.asarray(law.concentration))
    log_gamma, digamma, trigamma = _polygammas(shape)
    log_shape, log_rate = jnp.log(1.0 * law.concentration), jnp.log(1.0 * law.rate)
    entropy = shape - log_rate + log_gamma + (1 - shape) * digamma
    of_shape = jnp.clip(shape * (shape * trigamma - 1), 0.5, 1)  # Its limits, despite rounding.
    return entropy, [jnp.sqrt(shape) * (log_shape - log_rate), jnp.sqrt(of_shape) * log_shape]


def _beta(law: Any) -> Form:
    """The information about (a, b) is diag(ψ'(a), ψ'(b)) - ψ'(a + b). This is its Cholesky root."""
    a, b = jnp.broadcast_arrays(1.0 * law.concentration1, 1.0 * law.concentration0)
    logs, digammas, (of_a, of_b, of_sum) = _polygammas(jnp.stack([a, b, a + b]))
    terms = logs - jnp.stack([a - 1, b - 1, a + b - 2]) * digammas
    first = jnp.maximum(of_a - of_sum, TINY)
    second = jnp.maximum(of_b - of_sum - of_sum**2 / first, 0)
    roots = [(first * a - of_sum * b) * jax.lax.rsqrt(first), jnp.sqrt(second) * b]
    return terms[0] + terms[1] - terms[2], roots


def _weibull(law: Any) -> Form:
    shape = stop_gradient(1.0 * law.concentration)
    log_shape, log_scale = jnp.log(1.0 * law.concentration), jnp.log(1.0 * law.scale)
    entropy = 1 + np.euler_gamma * (1 - 1 / shape) + log_scale - log_shape
    of_scale = shape * log_scale - (1 - np.euler_gamma) * log_shape
    return entropy, [of_scale, math.pi / math.sqrt(6) * log_shape]


def _exponential(law: Any) -> Form:
    log_rate = jnp.log(1.0 * law.rate)
    return 1 - log_rate, [log_rate]


def _bernoulli(law: Any) -> Form:
    size = jnp.abs(stop_gradient(1.0 * law.logits))
    odds = jnp.exp(-size)
    entropy = jnp.log1p(odds) + size * odds / (1 + odds)
    return entropy, [law.logits * jnp.exp(-size / 2) / (1 + odds)]


def _categorical(law: Any) -> Form:
    logs = jax.nn.log_softmax(1.0 * law.logits)
    probs = stop_gradient(jnp.exp(logs))
    logs = jnp.where(probs > 0, logs, 0)
    return -jnp.sum(probs * logs, axis=-1), jnp.sqrt(probs) * logs


_FORMS: dict[type, Callable[[Any], Form]] = {
    dist.Normal: _normal,
    dist.LogNormal: _log_normal,
    dist.Poisson: _poisson,
    dist.Gamma: _gamma,
    dist.Beta: _beta,
    dist.Weibull: _weibull,
    dist.Exponential: _exponential,
    dist.BernoulliLogits: _bernoulli,
    dist.CategoricalLogits: _categorical,
}


def information(law: Any) -> Form:
    """NotImplementedError for any other family, and for a subclass."""
    if type(law) not in _FORMS:
        raise NotImplementedError
    entropy, roots = _FORMS[type(law)](law)
    is_list = isinstance(roots, list)
    return entropy, jnp.stack(jnp.broadcast_arrays(*roots), axis=-1) if is_list else roots


def probabilities(law: Any) -> jax.Array:
    """Of each label, on the last axis. NotImplementedError as above."""
    if type(law) is dist.BernoulliLogits:
        return jax.nn.sigmoid(jnp.expand_dims(law.logits, -1) * jnp.array([-1.0, 1.0]))
    if type(law) is dist.CategoricalLogits:
        return jax.nn.softmax(1.0 * law.logits)
    raise NotImplementedError
