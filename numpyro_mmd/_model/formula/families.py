"""Each family's law, its links, and how it reads a response."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ExpTransform
from scipy import special

from ..._base.errors import listing
from ..._families import closed, location_scale
from ..._families.base import ClosedForm
from ..._jax import backends
from ..._jax.backends import namespace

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

    def logits(self, eta: Any) -> Any:
        return (self.log_odds or _as_it_is)(eta)[0]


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


def _ordinal(link: Link, eta: jax.Array, cutpoints: Any) -> dist.Distribution:
    """With a < b, σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which does not cancel in a tail."""
    odds = link.logits(cutpoints - eta[:, None])
    gaps = jnp.log(-jnp.expm1(-jnp.maximum(jnp.diff(odds), 1e-30)))
    return dist.Categorical(
        logits=jnp.pad(jax.nn.log_sigmoid(odds), [(0, 0), (0, 1)])
        + jnp.pad(jax.nn.log_sigmoid(-odds), [(0, 0), (1, 0)])
        + jnp.pad(gaps, [(0, 0), (1, 1)])
    )


def _beta(link: Link, eta: jax.Array, precision: Any) -> dist.Distribution:
    return dist.Beta(precision * link.traced(eta), precision * jax.nn.sigmoid(-link.logits(eta)))


class Family(NamedTuple):
    """All that `regress` knows of one."""

    links: tuple[str, ...]  #: the default is first
    kind: Literal["continuous", "counts", "labels"]
    support: constraints.Constraint
    #: NumPyro's, from the link, the linear predictor, and its own parameters or numbers of trials.
    law: Callable[..., dist.Distribution]
    closed: type[ClosedForm] | None = None
    parameters: tuple[str, ...] = ()  #: its own. A dispersion formula is for the first
    censored: type[ClosedForm] | None = None
    #: For a time, whose link gives its scale: from σ to its mean over that scale.
    mean_ratio: Callable[[Any], Any] | None = None

    @property
    def allows_zeros(self) -> bool:
        return self.support in (constraints.positive, constraints.nonnegative_integer)

    @property
    def allows_dispersion(self) -> bool:
        return bool(self.parameters) and self.kind != "labels"


def _time(law: Callable[[Any, Any], Any], form: type[ClosedForm], mean_ratio: Any) -> Family:
    """An accelerated failure time: log Y = η + σZ."""
    return Family(
        ("log",), "continuous", constraints.positive, lambda _, eta, sigma: law(eta, sigma),
        form, ("sigma",), form, mean_ratio,
    )  # fmt: skip


_OF_MEANS = ("identity", "log", "inverse")
FAMILIES = {
    "normal": Family(
        _OF_MEANS, "continuous", constraints.real,
        lambda link, eta, sigma: dist.Normal(link.traced(eta), sigma),
        closed.Normal, ("sigma",), location_scale.Tobit,
    ),
    "student_t": Family(
        _OF_MEANS, "continuous", constraints.real,
        lambda link, eta, sigma, df: dist.StudentT(df, link.traced(eta), sigma),
        location_scale.StudentT, ("sigma", "df"),
    ),
    "logistic": Family(
        _OF_PROBABILITIES, "labels", constraints.real,
        lambda link, eta: dist.Bernoulli(logits=link.logits(eta)), closed.Bernoulli,
    ),
    "binomial": Family(
        _OF_PROBABILITIES, "counts", constraints.dependent,
        lambda link, eta, trials: dist.Binomial(trials, logits=link.logits(eta)), closed.Binomial,
    ),
    "poisson": Family(
        _OF_COUNTS, "counts", constraints.nonnegative_integer,
        lambda link, eta: dist.Poisson(link.traced(eta)), closed.Poisson,
    ),
    "negative_binomial": Family(
        _OF_COUNTS, "counts", constraints.nonnegative_integer,
        lambda link, eta, theta: dist.NegativeBinomial2(link.traced(eta), theta),
        closed.NegativeBinomial, ("theta",),
    ),
    "gamma": Family(
        ("log", "inverse", "identity"), "continuous", constraints.positive,
        lambda link, eta, shape: dist.Gamma(shape, shape / link.traced(eta)),
        closed.Gamma, ("shape",),
    ),
    "weibull": _time(
        lambda eta, sigma: dist.Weibull(jnp.exp(eta), 1 / sigma),
        location_scale.Weibull, lambda sigma: special.gamma(1 + sigma),
    ),
    "lognormal": _time(dist.LogNormal, location_scale.LogNormal, lambda s: np.exp(s**2 / 2)),
    "loglogistic": _time(
        lambda eta, sigma: dist.TransformedDistribution(dist.Logistic(eta, sigma), ExpTransform()),
        location_scale.LogLogistic, lambda sigma: np.where(sigma < 1, 1 / np.sinc(sigma), np.inf),
    ),
    "beta": Family(
        _OF_PROBABILITIES, "continuous", dist.Beta.support, _beta, None, ("precision",)
    ),
    "ordinal": Family(
        _OF_PROBABILITIES, "labels", constraints.real, _ordinal, None, ("cutpoints",)
    ),
}  # fmt: skip


def law_of(family: str, link: str, linear: Any, own: Sequence[Any], zeros: Any = None) -> Any:
    """NumPyro's, before any censoring. ``zeros`` is the log-odds of an extra one."""
    law = FAMILIES[family].law(LINKS[link], linear, *own)
    if zeros is None:
        return law
    mixed = dist.ZeroInflatedDistribution if law.is_discrete else dist.HurdleDistribution
    return mixed(law, gate_logits=zeros)


def check_parts(family: str, parts: Collection[str]) -> None:
    """Of ``dispersion``, ``zeros`` and ``censored``."""
    for part, test, reason in (
        ("dispersion", "allows_dispersion", "has no parameter for its spread"),
        ("zeros", "allows_zeros", "is neither an unbounded count nor a positive amount"),
        ("censored", "censored", "cannot be censored"),
    ):
        if part in parts and not getattr(FAMILIES[family], test):
            able = ", ".join(repr(name) for name, own in FAMILIES.items() if getattr(own, test))
            raise ValueError(f"The family {family!r} {reason}. {part}= is for {able}.")
    if {"zeros", "censored"} <= set(parts):
        raise ValueError(
            "zeros= and censored= cannot be combined. A hurdle's two parts are independent, so fit "
            'whether the response is 0 with family="logistic", and the other rows with censored=.'
        )


def class_probabilities(below: Any, library: Any = np) -> Any:
    """(n, K), from P(Y ≤ k) for all classes but the last."""
    return library.diff(below, axis=-1, prepend=0.0, append=1.0)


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
