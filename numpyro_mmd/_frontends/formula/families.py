"""Each family's law, its links, and how it reads a response."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import special

from ..._compute import backends
from ..._compute.backends import namespace
from ..._core.errors import listing
from ..._families import closed
from ..._families.base import ClosedForm

#: A function of the linear predictor under NumPy or JAX, with its slope: None if that is 1.
Scale = Callable[[Any], tuple[Any, Any]]


def _same(x: Any) -> Any:
    return x


def _as_it_is(eta: Any) -> tuple[Any, None]:
    return eta, None


class Link(NamedTuple):
    function: Callable[[Any], Any]
    inverse: Callable[[Any], Any]  #: in NumPy
    traced: Callable[[Any], Any]  #: the inverse in JAX
    mean: Scale | None = None
    log_mean: Scale | None = None
    #: For a probability. The log-odds stay accurate far out in a tail.
    log_odds: Scale | None = None


def _probit_odds(eta: Any) -> tuple[Any, Any]:
    xp = namespace(eta)
    below, above = (backends.special(xp).log_ndtr(sign * eta) for sign in (1, -1))
    return below - above, xp.exp(-(eta**2) / 2 - below - above) / np.sqrt(2 * np.pi)


def _cloglog_odds(eta: Any) -> tuple[Any, Any]:
    # Beyond these limits the probability is 0 or 1 to double precision.
    xp = namespace(eta)
    hazard = xp.exp(within := xp.clip(eta, -300, 6))
    chance = -xp.expm1(-hazard)
    return xp.log(chance) + hazard, hazard / chance * (within == eta)


def _log_of_power(power: int) -> Scale:
    def scale(eta: Any) -> tuple[Any, Any]:
        xp = namespace(eta)  # Where all of a row's covariates are 0, its mean is 0 at every theta.
        return xp.log(eta**power), power / xp.where(eta == 0, np.inf, eta)

    return scale


LINKS = {
    "identity": Link(_same, _same, _same, _as_it_is, _log_of_power(1)),
    "log": Link(np.log, np.exp, jnp.exp, lambda eta: (namespace(eta).exp(eta),) * 2, _as_it_is),
    "inverse": Link(
        np.reciprocal,
        np.reciprocal,
        jnp.reciprocal,
        lambda eta: (1 / eta, -1 / eta**2),
        _log_of_power(-1),
    ),
    "sqrt": Link(np.sqrt, np.square, jnp.square, log_mean=_log_of_power(2)),
    "logit": Link(special.logit, special.expit, jax.nn.sigmoid, log_odds=_as_it_is),
    "probit": Link(special.ndtri, special.ndtr, jax.scipy.special.ndtr, log_odds=_probit_odds),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        log_odds=_cloglog_odds,
    ),
}
_OF_PROBABILITIES, _OF_COUNTS = ("logit", "probit", "cloglog"), ("log", "identity", "sqrt")


class Family(NamedTuple):
    links: tuple[str, ...]  #: the default is first
    distribution: Any  #: NumPyro's class
    closed: type[ClosedForm] | None = None
    parameter: str | None = None  #: its own, beside the coefficients


FAMILIES = {
    "normal": Family(("identity", "log", "inverse"), dist.Normal, closed.Normal, "sigma"),
    "logistic": Family(_OF_PROBABILITIES, dist.BernoulliLogits, closed.Bernoulli),
    "binomial": Family(_OF_PROBABILITIES, dist.BinomialLogits, closed.Binomial),
    "poisson": Family(_OF_COUNTS, dist.Poisson, closed.Poisson),
    "negative_binomial": Family(_OF_COUNTS, dist.GammaPoisson, closed.NegativeBinomial, "theta"),
    "gamma": Family(("log", "inverse", "identity"), dist.Gamma, closed.Gamma, "shape"),
    "beta": Family(_OF_PROBABILITIES, dist.Beta, parameter="precision"),
    "ordinal": Family(_OF_PROBABILITIES, dist.CategoricalLogits, parameter="cutpoints"),
}


def class_probabilities(below: Any, library: Any = np) -> Any:
    """(n, K), from P(Y ≤ k) for all classes but the last."""
    return library.diff(below, axis=-1, prepend=0.0, append=1.0)


def law(family: str, link: Link, eta: jax.Array, own: Any, trials: Any) -> dist.Distribution:
    """``own`` is the value of the family's own parameter."""
    mean = link.traced(eta)

    def log_odds(eta: jax.Array) -> jax.Array:
        return (link.log_odds or _as_it_is)(eta)[0]

    match family:
        case "normal":
            return dist.Normal(mean, own)
        case "logistic":
            return dist.Bernoulli(logits=log_odds(eta))
        case "binomial":
            return dist.Binomial(trials, logits=log_odds(eta))
        case "poisson":
            return dist.Poisson(mean)
        case "negative_binomial":
            return dist.NegativeBinomial2(mean, own)
        case "gamma":
            return dist.Gamma(own, own / mean)
        case "beta":
            return dist.Beta(own * mean, own * jax.nn.sigmoid(-log_odds(eta)))
    # With a < b, σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which does not cancel in a tail.
    odds = log_odds(own - eta[:, None])
    gaps = jnp.log(-jnp.expm1(-jnp.maximum(jnp.diff(odds), 1e-30)))
    return dist.Categorical(
        logits=jnp.pad(jax.nn.log_sigmoid(odds), [(0, 0), (0, 1)])
        + jnp.pad(jax.nn.log_sigmoid(-odds), [(0, 0), (1, 0)])
        + jnp.pad(gaps, [(0, 0), (1, 1)])
    )


def classes_of(family: str, name: str, values: pd.Series) -> pd.Index:
    """In order. Of two, the second is the event."""
    words = isinstance(values.dtype, pd.CategoricalDtype)
    found = values.cat.categories if words else pd.Index(np.unique(values))
    if len(found) < 2:
        raise ValueError(f"'{name}' is {found[0]!r} in every row, so there is nothing to explain.")
    if family != "ordinal" and len(found) > 2:
        raise ValueError(
            f"A {family} regression needs two classes, but '{name}' has {listing(found)}. Recode "
            'it, or use family="ordinal" for ordered classes.'
        )
    if family == "ordinal" and words and not values.cat.ordered and found.dtype.kind not in "iuf":
        raise ValueError(
            f"The classes of '{name}' ({listing(found)}) have no order. Give them one, with "
            "pd.Categorical(values, categories=[...], ordered=True) or a polars Enum."
        )
    return found
