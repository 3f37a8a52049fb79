"""Each family's law, its links, and how it reads a response."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import special

from ..._core.errors import listing


class Link(NamedTuple):
    function: Callable[[Any], Any]
    inverse: Callable[[Any], Any]  #: in NumPy
    traced: Callable[[Any], Any]  #: the inverse in JAX
    #: For a probability: its log-odds, which stay accurate far out in a tail.
    log_odds: Callable[[Any], Any] | None = None


def _same(x: Any) -> Any:
    return x


def _probit_odds(eta: jax.Array) -> jax.Array:
    return jax.scipy.special.log_ndtr(eta) - jax.scipy.special.log_ndtr(-eta)


def _cloglog_odds(eta: jax.Array) -> jax.Array:
    # Beyond these limits the probability is 0 or 1 to double precision.
    hazard = jnp.exp(jnp.clip(eta, -300, 6))
    return jnp.log(-jnp.expm1(-hazard)) + hazard


LINKS = {
    "identity": Link(_same, _same, _same),
    "log": Link(np.log, np.exp, jnp.exp),
    "inverse": Link(np.reciprocal, np.reciprocal, jnp.reciprocal),
    "sqrt": Link(np.sqrt, np.square, jnp.square),
    "logit": Link(special.logit, special.expit, jax.nn.sigmoid, _same),
    "probit": Link(special.ndtri, special.ndtr, jax.scipy.special.ndtr, _probit_odds),
    "cloglog": Link(
        lambda p: np.log(-np.log1p(-p)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        _cloglog_odds,
    ),
}
_OF_PROBABILITIES, _OF_COUNTS = ("logit", "probit", "cloglog"), ("log", "identity", "sqrt")


class Family(NamedTuple):
    links: tuple[str, ...]  #: the default is first
    parameter: str | None = None  #: its own, beside the coefficients


FAMILIES = {
    "normal": Family(("identity", "log", "inverse"), "sigma"),
    "logistic": Family(_OF_PROBABILITIES),
    "binomial": Family(_OF_PROBABILITIES),
    "poisson": Family(_OF_COUNTS),
    "negative_binomial": Family(_OF_COUNTS, "theta"),
    "gamma": Family(("log", "inverse", "identity"), "shape"),
    "beta": Family(_OF_PROBABILITIES, "precision"),
    "ordinal": Family(_OF_PROBABILITIES, "cutpoints"),
}


def class_probabilities(below: Any, library: Any = np) -> Any:
    """(n, K), from P(Y ≤ k) for all classes but the last."""
    return library.diff(below, axis=-1, prepend=0.0, append=1.0)


def law(family: str, link: Link, eta: jax.Array, own: Any, trials: Any) -> dist.Distribution:
    """``own`` is the value of the family's own parameter."""
    mean, log_odds = link.traced(eta), link.log_odds or _same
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
