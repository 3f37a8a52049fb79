"""A model's families alone: under NumPy if they have closed forms, and else compiled.

Their code is compiled once, for all models and all numbers of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs
from .._core.predictors import Eta
from .._core.program import Conditional, Family, Program, Response
from .._jax.backends import namespace
from .._jax.cache import compiled
from . import working
from .working import Detail, InEta

#: The most intermediate values of a family's call, which then stay in the processor's cache.
_BUDGET = 2**18
#: The fewest and the most rows of a compiled call. Small data are padded to that size.
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
#: With fewer rows than this, a NumPy call is mostly overhead.
_FEWEST_HOST_ROWS = 256
#: A family's derivatives take about this many values for each node and predictor.
_ETA_COST = 16


@lru_cache(maxsize=64)
def _unnamed(responses: tuple[Response, ...]) -> tuple[Response, ...]:
    return tuple(replace(response, sites=("",) * len(response.sites)) for response in responses)


@dataclass(frozen=True)
class Families:
    """The `Laws` of a model that is cut. Theta is each response's predictors."""

    responses: tuple[Response, ...]
    families: tuple[Family, ...]

    @staticmethod
    def of(program: Program) -> "Families":
        """Without the sites' names, so that models share compiled code."""
        return Families(_unnamed(program.responses), program.families)

    @property
    def are_closed(self) -> bool:
        return all(family.is_closed for family in self.families)

    def conditionals(self, theta: Any, inputs: Inputs) -> list[Conditional]:
        on_host = namespace(*theta[0]) is np
        etas = map(Eta, theta, cast(Any, inputs.rows))
        pairs = zip(self.families, etas, strict=True)
        return [family.on_host(eta) if on_host else family.law(eta) for family, eta in pairs]

    def apply(
        self, function: Callable[..., Any], static: tuple, arrays: tuple, cost: int, on_host: bool
    ) -> Any:
        """``function(self, *static, *arrays)``, whose arguments and results lead with the rows."""
        leaves, tree = jax.tree.flatten(arrays)
        n, size = max(map(len, leaves)), 2 ** int(np.log2(max(_BUDGET // cost, 1)))
        if on_host:
            size = max(size, _FEWEST_HOST_ROWS)
            if n <= size:
                return function(self, *static, *arrays)
        else:
            size = int(np.clip(size, _FEWEST_ROWS, _MOST_ROWS))
            function, rows = compiled(1 + len(static))(function), np.arange(n + -n % size) % n
            leaves = [np.take(a, rows, axis=0, mode="clip") for a in leaves]

        def call(first: int) -> Any:
            part = (a if len(a) == 1 else a[first : first + size] for a in leaves)
            return function(self, *static, *jax.tree.unflatten(tree, part))

        parts = [call(first) for first in range(0, n, size)]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:n], *parts)

    def likelihood(self, t: int, detail: Detail, eta: Eta, y: np.ndarray) -> InEta:
        """Response ``t``'s. ``y`` is (..., d), and broadcasts against the predictors."""
        if (family := self.families[t]).is_closed:
            return _by_hand(family.on_host(eta), detail, y[..., 0])
        shape = np.broadcast_shapes(eta.values[0].shape, y.shape[:-1])
        flat = Eta(*([np.broadcast_to(a, shape).ravel() for a in part] for part in eta))
        y = np.broadcast_to(y, (*shape, y.shape[-1])).reshape(-1, y.shape[-1])
        cost = working.cost(self.responses[t], y.shape[1]) * _ETA_COST * len(eta.values)
        # The information of a law without a closed form takes many nodes, so a score avoids it.
        brief = detail == "scores" and not self.responses[t].informative
        found = self.apply(_by_autodiff, (t, brief), (flat, y), cost, on_host=False)
        log_prob, entropy, scores, roots = (
            np.moveaxis(a, 0, -1).reshape(*a.shape[1:], *shape) for a in found
        )
        return InEta(
            log_prob, entropy, dict(enumerate(scores)), [dict(enumerate(r)) for r in roots]
        )


def _by_hand(law: Any, detail: Detail, y: np.ndarray) -> InEta:
    """`working.terms`, with their slopes."""
    (log_prob, censored), entropy = law.log_likelihood(y[..., None]), None
    scores = law.observed_scores(y) if detail in ("scores", "derivatives") else []
    roots = law.observed_roots(y) if detail == "derivatives" else []
    if detail in ("excess_nll", "derivatives"):
        entropy = law.entropy() + law.log_jacobian(y[..., None])
        entropy = entropy if censored is False else np.where(censored, 1, entropy)
    if roots and censored is not False:
        factor, (first, *others) = working.censored_factor(log_prob), roots
        roots = [{j: np.where(censored, factor * s, first[j]) for j, s in enumerate(scores)}]
        roots += [{j: g * ~censored for j, g in root.items()} for root in others]
    return InEta(log_prob, entropy, law.linked(dict(enumerate(scores))), [*map(law.linked, roots)])


def _by_autodiff(families: Families, t: int, brief: bool, eta: Eta, y: Array) -> tuple[Array, ...]:
    """Each row's terms depend on its own η alone, so one shift of all rows gives their slopes."""

    def terms(shift: jax.Array) -> tuple[Any, Any]:
        law = families.families[t].law(Eta([v + shift[j] for j, v in enumerate(eta[0])], eta[1]))
        log_prob, entropy, roots = working.terms(families.responses[t], law, y)
        entropy, roots = (0 * y[:, 0], y[:, :0]) if brief else (entropy, roots)
        return (log_prob, roots), (log_prob, jnp.broadcast_to(entropy, len(y)))

    slopes, values = jax.jacfwd(terms, has_aux=True)(jnp.zeros(len(eta.values)))
    return *values, *slopes
