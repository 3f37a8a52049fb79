"""Which NumPyro distributions have closed forms: in full, or for their information alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.lax import stop_gradient

from ..._core.program import TINY
from ..._families import closed
from ..._families.base import FAMILIES, ClosedForm
from ..._jax.backends import special

#: The entropy on the natural scale, and values whose Jacobian is a root of the Fisher information:
#: a list of them, or an array with them on its last axis.
Form = tuple[Any, Any]


def closed_form(law: Any) -> ClosedForm | None:
    """In the distribution's own shapes. None for any other family, and for a subclass."""
    return FAMILIES[type(law)].of(law) if type(law) in FAMILIES else None


def _log_normal(law: Any) -> Form:
    return closed.Normal.of(law).information()


def _beta(law: Any) -> Form:
    """The information about (a, b) is diag(ψ'(a), ψ'(b)) - ψ'(a + b). This is its Cholesky root."""
    a, b = jnp.broadcast_arrays(1.0 * law.concentration1, 1.0 * law.concentration0)
    f, x = special(jnp), stop_gradient(jnp.stack([a, b, a + b]))
    terms = f.gammaln(x) - x * f.digamma(x)
    of_a, of_b, of_sum = f.trigamma(x)
    first = jnp.maximum(of_a - of_sum, TINY)
    second = jnp.maximum(of_b - of_sum - of_sum**2 / first, 0)
    roots = [(first * a - of_sum * b) * jax.lax.rsqrt(first), jnp.sqrt(second) * b]
    return terms[0] + terms[1] - terms[2], roots


def _weibull(law: Any) -> Form:
    shape = stop_gradient(1.0 * law.concentration)
    log_shape, log_scale = jnp.log(1.0 * law.concentration), jnp.log(1.0 * law.scale)
    entropy = 1 + np.euler_gamma - log_shape
    of_scale = shape * log_scale - (1 - np.euler_gamma) * log_shape
    return entropy, [of_scale, math.pi / math.sqrt(6) * log_shape]


def _categorical(law: Any) -> Form:
    logs = jax.nn.log_softmax(1.0 * law.logits)
    probs = stop_gradient(jnp.exp(logs))
    logs = jnp.where(probs > 0, logs, 0)
    return -jnp.sum(probs * logs, axis=-1), jnp.sqrt(probs) * logs


_FORMS: dict[type, Callable[[Any], Form]] = {
    dist.LogNormal: _log_normal,
    dist.Beta: _beta,
    dist.BetaProportion: _beta,
    dist.Weibull: _weibull,
    dist.CategoricalLogits: _categorical,
}


def information(law: Any) -> Form:
    """NotImplementedError for any other family, and for a subclass."""
    if type(law) not in _FORMS:
        raise NotImplementedError
    entropy, roots = _FORMS[type(law)](law)
    is_list = isinstance(roots, list)
    return entropy, jnp.stack(jnp.broadcast_arrays(*roots), axis=-1) if is_list else roots


def log_moment(law: Any, power: float) -> Any:
    """`Conditional.log_moment` of the laws whose spikes no nodes can follow, or else None."""
    if type(law) is dist.Gamma:
        return closed.Gamma.of(law).log_moment(power, 0)
    if type(law) not in (dist.Beta, dist.BetaProportion):
        return None
    a, b = jnp.broadcast_arrays(1.0 * law.concentration1, 1.0 * law.concentration0)
    f, x = special(jnp), jnp.stack([a, b, a + b])
    terms = f.gammaln((1 + power) * x) - (1 + power) * f.gammaln(x)
    return terms[0] + terms[1] - terms[2]


def probabilities(law: Any) -> jax.Array:
    """Of each label, on the last axis. NotImplementedError as above."""
    if type(law) is dist.CategoricalLogits:
        return jax.nn.softmax(1.0 * law.logits)
    raise NotImplementedError
