"""A row's working likelihood under any law, in compiled code.

Where a response has no usable density, it is that of a Normal with the simulator's own mean and
variance.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from .._base.types import Array, Inputs
from .._core.jacobians import Factors
from .._core.program import DENSITY_DRAWS, Conditional, Laws, Response, pad_rows, usable_draws
from .._jax.backends import namespace
from .._jax.sums import total
from .._kernels.gradients import weighted_nodes

#: Nodes for a row's information. Three are exact for a Normal, and five serve a mixture of them.
_NORMAL_NODES, _MIXTURE_NODES, _NODES = 3, 5, 16
#: Draws for a row's mean and variance, or its information from an exact or an approximate density.
#: The rows' errors average out, and an approximate density is itself an average.
_MOMENT_DRAWS, _EXACT_DRAWS, _APPROXIMATE_DRAWS = 16, 8, 4

#: A smaller chance than this is lost to rounding beside 1.
_LEAST_CHANCE = 1e-16

#: What is wanted: the log-likelihood alone, with the entropy, with the scores, or all of `InEta`.
Detail = Literal["value", "excess_nll", "scores", "derivatives"]


class InEta(NamedTuple):
    """One response's working likelihood by row, with its derivatives in the predictors."""

    log_prob: Any
    entropy: Any = None
    scores: Factors = {}
    roots: Sequence[Factors] = ()  #: R, where RᵀR is the Fisher information


def _num_nodes(response: Response) -> int:
    if response.informative:
        return _NORMAL_NODES
    if response.density is None:
        return _NORMAL_NODES if response.nodes else _MOMENT_DRAWS
    if response.nodes and response.normal:
        return _NORMAL_NODES if response.kind == "continuous" else _MIXTURE_NODES
    if response.nodes:
        return _NODES
    return _EXACT_DRAWS if response.density == "exact" else _APPROXIMATE_DRAWS


def _draws(law: Conditional, count: int) -> tuple[Array, Array]:
    # An approximate density averages over the noise of key 0 too. So it cannot miss these draws,
    # which would give them enormous scores.
    return usable_draws(law.samples(law.key(0), count))


def _normal_terms(points: Array, weights: Array, y: Array) -> tuple[Array, Array, Array]:
    """`terms` of a Normal with the points' mean and variance."""
    share = (weights / weights.sum(axis=0))[..., None]
    mean = jnp.sum(share * points, axis=0)
    variance = jnp.sum(share * (points - mean) ** 2, axis=0)
    sd = jnp.sqrt(jnp.where(variance == 0, 1, variance))
    squares = ((y - mean) / sd) ** 2
    roots = jnp.moveaxis(points * stop_gradient(jnp.sqrt(share) / sd), 1, 0).reshape(len(y), -1)
    return -jnp.sum(squares / 2 + jnp.log(sd), axis=1), jnp.sum(0.5 + jnp.log(sd), axis=1), roots


def censored_factor(log_prob: Array) -> Array:
    """From a censored row's score to the root of its information.

    It says only on which side of its limit it lies. Under a chance S of that, the information is
    S / (1 - S) times the square of the score.
    """
    xp = namespace(log_prob)
    return 1 / xp.sqrt(xp.maximum(xp.expm1(-log_prob), _LEAST_CHANCE))


def terms(response: Response, law: Conditional, y: Array) -> tuple[Array, Array, Array]:
    """Log-likelihood, entropy, and values (n, k) whose Jacobian is a root of the information."""
    if not (response.density or response.informative):
        m = _num_nodes(response)
        points, weights = law.rule(m)[:2] if response.nodes else _draws(law, m)
        return _normal_terms(points, weights, y)
    log_prob, censored = law.log_likelihood(y)
    entropy, roots = law.information() if response.informative else _by_nodes(response, law, y)
    if response.censored:
        side = stop_gradient(censored_factor(log_prob)) * log_prob
        side = jnp.pad(side[:, None], [(0, 0), (0, roots.shape[1] - 1)])
        roots = jnp.where(censored[:, None], side, roots)
    return log_prob, jnp.where(censored, 1, entropy + law.log_jacobian(y)), roots


def _by_nodes(response: Response, law: Conditional, y: Array) -> tuple[Array, Array]:
    """`Conditional.information`, of a law that has no closed form for it."""
    m = _num_nodes(response)
    if response.nodes and not response.integrated:  # Few nodes cannot follow a wide latent.
        (points, weights, _), at_nodes = weighted_nodes(law, law, m)
    else:
        points, weights = _draws(law, m)
        at_nodes = jax.vmap(law.log_prob)(stop_gradient(points))
    at_nodes += jax.vmap(lambda z: jnp.zeros(len(z)) + law.log_jacobian(z))(stop_gradient(points))
    expected = total(weights * at_nodes)
    roots: Array = (jnp.sqrt(weights) * (at_nodes - expected)).T
    if response.density == "approximate" and response.pathwise:
        # Such a density grows spikes, and so infinite information, as the leaf's noise shrinks.
        roots = _normal_terms(*_draws(law, _MOMENT_DRAWS), y)[2]
    return -expected, roots


def row_terms(program: Laws, theta: Array, inputs: Inputs, y: Any) -> tuple[Array, Array, Array]:
    laws = program.conditionals(theta, inputs)
    log_probs, entropies, roots = zip(*map(terms, program.responses, laws, y), strict=True)
    k = max(root.shape[1] for root in roots)
    padded = [jnp.pad(root, [(0, 0), (0, k - root.shape[1])]) for root in roots]
    return pad_rows(list(log_probs)), pad_rows(list(entropies)), pad_rows(padded)


def cost(response: Response, dimension: int) -> int:
    """How many numbers one row's `terms` take."""
    each = {None: dimension, "exact": 1, "approximate": DENSITY_DRAWS}[response.density]
    return _num_nodes(response) * (DENSITY_DRAWS if response.integrated else 1) * each
