"""Log-densities that equal NumPyro's, but that are quicker or differentiate better.

`jax.scipy.special.betaln` takes seconds to compile each time that it is differentiated, and in
double precision three log-gammas are accurate enough. NumPyro's densities in logits have the wrong
derivative at a logit of exactly 0, which is where most fits start.
"""

import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import xlog1py, xlogy

from ..._jax.backends import gammaln


def _log_beta(a: Any, b: Any) -> jax.Array:
    return gammaln(1.0 * a) + gammaln(1.0 * b) - gammaln(1.0 * a + b)


def _beta(law: Any, y: jax.Array) -> jax.Array:
    a, b = law.concentration1, law.concentration0
    return xlogy(a - 1.0, y) + xlog1py(b - 1.0, -y) - _log_beta(a, b)


def _gamma_poisson(law: Any, y: jax.Array) -> jax.Array:
    a, rate = law.concentration, law.rate
    return -_log_beta(a, y + 1) - jnp.log(a + y) - a * jnp.log1p(1 / rate) - y * jnp.log1p(rate)


def _beta_binomial(law: Any, y: jax.Array) -> jax.Array:
    a, b, n = law.concentration1, law.concentration0, law.total_count
    choose = -jnp.log1p(n) - _log_beta(n - y + 1, y + 1)
    return choose + _log_beta(a + y, b + n - y) - _log_beta(a, b)


def _beta_negative_binomial(law: Any, y: jax.Array) -> jax.Array:
    a, b, n = law.concentration1, law.concentration0, law.n
    return -jnp.log(n + y) - _log_beta(n, y + 1) + _log_beta(a + y, b + n) - _log_beta(a, b)


def _bernoulli(law: Any, y: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(jnp.where(y == 0, -1.0, 1.0) * law.logits)


def _binomial(law: Any, y: jax.Array) -> jax.Array:
    n = law.total_count
    choose = gammaln(n + 1.0) - gammaln(y + 1.0) - gammaln(n - y + 1.0)
    return choose + y * law.logits - n * jax.nn.softplus(1.0 * law.logits)


def _poisson(law: Any, y: jax.Array) -> jax.Array:
    return xlogy(1.0 * y, 1.0 * law.rate) - law.rate - gammaln(y + 1.0)


_REPLACEMENTS = {
    dist.Poisson.log_prob: _poisson,
    dist.BernoulliLogits.log_prob: _bernoulli,
    dist.BinomialLogits.log_prob: _binomial,
    dist.Beta.log_prob: _beta,
    dist.GammaPoisson.log_prob: _gamma_poisson,
    dist.BetaBinomial.log_prob: _beta_binomial,
    dist.BetaNegativeBinomial.log_prob: _beta_negative_binomial,
}


def quickened(law: Any) -> Any:
    """A copy of a distribution that uses these densities, also in the distributions it wraps."""
    if isinstance(law, list):
        return [quickened(part) for part in law]
    if not isinstance(law, dist.Distribution):
        return law
    if type(law) is dist.MultivariateStudentT:
        # Rows that share a df would also share one chi-square draw, and not be independent.
        return type(law)(jnp.broadcast_to(law.df, law.batch_shape), law.loc, law.scale_tril)
    law = copy.copy(law)
    vars(law).update({name: quickened(value) for name, value in vars(law).items()})
    if replacement := _REPLACEMENTS.get(type(law).log_prob):
        law.log_prob = partial(replacement, law)
    return law
