"""A row's own term under the Fisher kernel, for laws on which a Gaussian kernel is inefficient.

A spike, a long skewed tail or censoring puts the information where no one bandwidth reaches it. So
the kernel's features are the score s itself, under the weight that a Gaussian kernel gives a Normal
row of the same surprise:

    w = p(y)^α / E p(Y)^α,      φ(y) = w (s(y) - E w s).

The density p is that of the law's natural scale. The kernel follows the fit, so E φ = 0 and the
gradient of the loss is -2c Σ φ(yᵢ), to which a gross outlier adds nothing. That is the equation of
Fujisawa and Eguchi's (2008) γ-divergence. Here a = 1, and b is w with the slope φ.

At α = 0 every weight is 1, and the equation is the likelihood's.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from .._base.types import Array
from .._core.program import Conditional
from .._families.base import ClosedForm
from .._families.compiled import Compiled
from .gradients import Route
from .kernels import Gaussian
from .shortcuts import OwnTerms


def power_of(factor: float) -> float:
    """α. A Gaussian kernel of h spreads gives a Normal row the weight exp(-z² / 2(1 + h²))."""
    return 1 / (1 + (Gaussian.width * factor) ** 2)


def _moving(weights: Array, log_probs: Array) -> jax.Array:
    """The weights, with the slopes of the log-densities times them."""
    change = jnp.where(weights != 0, log_probs - stop_gradient(log_probs), 0)
    return jnp.asarray(weights) * (1 + change)


def traced(route: Route, law: Conditional, y: Array) -> OwnTerms:
    """A censored row has the mean of w and φ over its tail."""
    ones, power = jnp.ones(len(y)), route.power
    if isinstance(law, Compiled):
        own = by_hand(route, law.form, y[:, 0]).linearised(law.form.eta)
        return own._replace(a=ones, constant=ones)
    if not power:
        return OwnTerms(ones, _moving(ones, law.log_likelihood(y)[0]), ones)
    tilted, mass = law.log_moment(power, route.size), law.log_moment(0.0, route.size)
    centre = tilted / (1 + power) - mass  # Its slope is E w s.

    def features(values: Array) -> jax.Array:
        log_probs = law.log_prob(values)
        logs = stop_gradient(power * (log_probs + law.log_jacobian(values)) - tilted + mass)
        return _moving(jnp.where(jnp.isfinite(logs), jnp.exp(logs), 0), log_probs - centre)

    (points, shares, _), of_the_mean = law.completion(y)
    return OwnTerms(ones, of_the_mean + jnp.sum(shares * jax.vmap(features)(points), axis=0), ones)


def by_hand(route: Route, law: ClosedForm, y: Array) -> OwnTerms:
    weights, slopes = law.weighted_scores(y, route.power, route.size)
    return OwnTerms(1.0, weights, 1.0, [(0.0, slope) for slope in slopes])
