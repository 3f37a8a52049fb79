"""The routes to an unbiased gradient of the loss (Proposition 1).

Every route turns a row's law into a `Measure`, so that one formula serves them all:
``E k(Y, Y') = Σ w w' k(z, z')``. The routes differ in what carries the derivative. For a closed
form it is the components' parameters; for sums, quadrature and the score estimator, the weights;
for the pathwise estimator, the points. A sampler that cannot be differentiated gets signed weights
on draws from either side, which is the one route with a bias: that of a central difference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._base.types import Array
from .._core.program import Conditional, Measure, Response, usable_draws
from .._jax.backends import namespace
from .shortcuts import Shortcut

#: Caps the log of an importance ratio, so that a trial step far from the anchor stays finite.
LARGEST_LOG_RATIO = 50


@dataclass(frozen=True)
class Route:
    #: ``shifted`` is the score estimator with stratified draws: nodes under a random shift.
    #: ``fisher`` has a kernel of its own.
    kind: Literal["normal", "nodes", "pathwise", "shifted", "score", "difference", "fisher"]
    size: int = 1  #: the number of nodes or draws per row
    steps: tuple[tuple[float, ...], ...] = ()  #: of the differences: p changes of theta
    tabulated: bool = False  #: its draws were made once, and `Conditional.tabulated` holds them
    shortcut: Shortcut | None = None  #: stands in for the nodes in each row's own term
    power: float = 0.0  #: α of a kernel that follows the fit: on labels, or the Fisher kernel

    @property
    def exact(self) -> bool:
        """Whether it gives the same loss for every seed."""
        return self.kind in ("normal", "nodes", "fisher") or self.tabulated

    @property
    def name(self) -> str:
        exact = dict.fromkeys(("normal", "nodes", "fisher"), "exact")
        return (exact | {"shifted": "score"}).get(self.kind, self.kind)

    @property
    def is_likelihood(self) -> bool:
        return self.kind == "fisher" and not self.power


def _usable_nodes(
    anchor: Conditional, size: int, key: jax.Array | None
) -> tuple[Measure, jax.Array]:
    """The anchor's rule, with normalised weights, and its log-density where those are not 0."""
    points, weights, *_ = stop_gradient(anchor.rule(size, key))
    log_probs = stop_gradient(jax.vmap(anchor.log_prob)(points))
    usable = (weights > 0) & jnp.isfinite(log_probs)
    # A node of weight 0 may have an infinite score, so move it onto the heaviest one.
    weights = jnp.where(usable, weights, 0)
    heaviest = jnp.take_along_axis(points, jnp.argmax(weights, axis=0)[None, :, None], axis=0)
    points = jnp.where(usable[..., None], points, heaviest)
    return Measure(points, weights / weights.sum(axis=0)), jnp.where(usable, log_probs, 0)


def weighted_nodes(law: Conditional, anchor: Conditional, size: int) -> tuple[Measure, jax.Array]:
    """The anchor's rule, and ``law``'s log-density at its nodes."""
    measure = _usable_nodes(anchor, size, None)[0]
    return measure, jax.vmap(law.log_prob)(measure.points)


def _reweighted_nodes(
    law: Conditional, anchor: Conditional, size: int, key: jax.Array | None = None
) -> Measure:
    """Proposition 1's expectation of kernel times score, by quadrature in place of draws."""
    measure, before = _usable_nodes(anchor, size, key)
    if law is anchor:
        return measure
    log_ratios = jax.vmap(law.log_prob)(measure.points) - before
    weights = measure.weights * jnp.exp(jnp.minimum(log_ratios, LARGEST_LOG_RATIO))
    return Measure(measure.points, weights / weights.sum(axis=0))


def with_baseline(log_ratios: Array) -> Array:
    """The score estimator of Proposition 1, with a leave-one-out baseline.

    At the anchor each ratio is 1 and its gradient is the draw's score. Written as importance
    weights, the estimator is unbiased with all its derivatives.
    """
    m = len(log_ratios)
    excess = namespace(log_ratios).expm1(log_ratios)
    return (1 + excess - (excess.sum(axis=0) - excess) / (m - 1)) / m


def differences(
    route: Route,
    law_at: Callable[[Array], Conditional],
    theta: Array,
    anchor: Array,
    key: jax.Array,
) -> list[Measure]:
    """Two independent measures, each linear in theta. A draw's ends share their random numbers."""
    steps, keys = np.array(route.steps), jax.random.split(key, route.size)
    ends = stop_gradient(anchor) + np.concatenate([0 * steps[:1], steps, -steps])
    points = jax.lax.map(lambda end: jax.vmap(law_at(end).sample)(keys), ends)
    u = (theta - stop_gradient(anchor)) @ np.linalg.inv(steps)
    shares = jnp.repeat(jnp.concatenate([jnp.ones(1), u / 2, -u / 2]), route.size // 2)
    halves = [z.reshape(-1, *z.shape[2:]) for z in jnp.split(points, 2, axis=1)]
    return [
        Measure(jnp.nan_to_num(z), shares[:, None] * jnp.isfinite(z).all(-1) * 2 / route.size)
        for z in halves
    ]


def measures(
    route: Route, response: Response, law: Conditional, anchor: Conditional, key: jax.Array
) -> list[Measure]:
    """The law as one exact measure, or as two independent random ones.

    Nodes and the score route's draws are placed by ``anchor``, which takes no gradient.
    """
    if route.tabulated:
        return law.tabulated()
    if route.kind == "normal":
        return [law.normals()]
    if route.kind == "nodes" and response.density is None:
        points, weights, *_ = law.rule(route.size)
        return [Measure(points, weights / weights.sum(axis=0))]
    if route.kind == "nodes":
        return [_reweighted_nodes(law, anchor, route.size)]
    if route.kind == "shifted":
        return [_reweighted_nodes(law, anchor, route.size // 2, k) for k in jax.random.split(key)]
    keys = jax.random.split(key, route.size)
    if route.kind == "pathwise":
        points = jax.vmap(law.sample)(keys)
        return [Measure(*usable_draws(z)) for z in jnp.split(points, 2)]
    points, log_ratios = jax.vmap(lambda key: law.reweighted(key, anchor))(keys)
    log_ratios = jnp.where(jnp.isfinite(log_ratios), log_ratios, 0)
    halves = zip(jnp.split(points, 2), jnp.split(log_ratios, 2), strict=True)
    return [Measure(z, with_baseline(r)) for z, r in halves]
