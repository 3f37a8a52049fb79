"""How much each row counted, and which rows the fitted model would hardly ever produce."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import fetch
from .._engine.expectations import clouds, framed, inner, witness
from .._engine.fit import Solution
from .._engine.loss import Spec, embed
from .._engine.rows import Block
from .._interface import Array, Cloud

#: The share of rows drawn from the fitted model that would be flagged.
FALSE_ALARMS = 0.002
_REFERENCE_ROWS = 2000


@partial(jax.jit, static_argnums=(0, 1))
def _closeness(spec: Spec, stride: int, theta: Array, block: Block) -> Any:
    """Each observation's expected kernel over the highest that its row's law can give.

    The same is returned, with weights, for values from the law of every ``stride``-th row.
    """
    assert block.frame is not None
    weights, references = [], []
    laws = spec.program.conditionals(theta, block.inputs)
    for t, (model, seen) in enumerate(embed(spec, theta, theta, block, jax.random.key(0))):
        peak = jnp.max(witness(spec.kernel, Cloud(*model[-1][:2]), model[0]), axis=0)
        weights.append(inner(spec.kernel, model[0], seen) / peak)
        values = model[-1]
        if values.scales is not None:
            response = spec.program.responses[t]
            route = replace(spec.routes[t], kind="nodes" if response.nodes else "pathwise", size=96)
            values = clouds(
                route, replace(response, density=None), laws[t], laws[t], jax.random.key(1)
            )[0]
            values = framed(values, laws[t], block.frame.centre[t], block.frame.scale[t])
        values, law = jax.tree.map(lambda a: a[:, ::stride], (values, model[0]))
        references.append((witness(spec.kernel, values, law) / peak[::stride], values.weights))
    return weights, references


def row_weights(solution: Solution) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each response, its rows' weights between 0 and 1 and their outlier flags."""
    loss = solution.target.loss
    data = loss.source.data
    routes = tuple(r if r.exact else replace(r, size=96) for r in loss.spec.routes)
    spec = replace(loss.spec, routes=routes)
    stride, references = data.size // _REFERENCE_ROWS + 1, []

    def closeness(block: Block) -> Any:
        weights, reference = fetch(_closeness(spec, stride, solution.theta, block))
        counted = fetch(block.weights)[::stride] > 0
        references.append([(v, w * counted[: w.shape[1], t]) for t, (v, w) in enumerate(reference)])
        return weights

    weights, flags = [], []
    for t, found in enumerate(loss.source.with_cost(spec.cost).collect(closeness)):
        values, shares = (
            np.nan_to_num(np.concatenate([block[t][k].ravel() for block in references]))
            for k in (0, 1)
        )
        limit = 0.5
        if shares.any():
            rare = np.quantile(values, FALSE_ALARMS, weights=shares, method="inverted_cdf")
            limit = min(rare * (1 - 1e-6), limit)
        counted = data.weights[: len(found), t] > 0
        usable = counted if loss.source.dropped is None else counted & ~loss.source.dropped
        weight = np.clip(np.nan_to_num(found), 0, 1) * usable
        weights.append(weight)
        flags.append(counted & ((weight < limit) | ~(usable & data.inside[: len(found), t])))
    return weights, flags
