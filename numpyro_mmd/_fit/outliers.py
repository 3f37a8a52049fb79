"""How much each row counted, and which rows the fitted model would hardly ever produce."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compute.cache import compiled
from .._compute.devices import fetch
from .._core.data import Block
from .._core.program import Cloud
from .._core.types import Array
from .._paper.expectations import classes_of, inner, scaled, witness
from .._paper.gradients import Route, clouds
from .._paper.loss import Integrand, embed
from .._paper.series import fixed_witness
from .loss import Loss
from .tuning import FLAG_RATE

#: A row that counted for more than this is never flagged, however rare its like.
_HIGHEST_FLAGGED = 0.5
#: The rows, and the values of each, that locate the `FLAG_RATE` quantile of the model's weights.
_REFERENCE_ROWS, _REFERENCE_VALUES = 2000, 96
#: Fewer rows serve where the values are nodes, since those reach into the tails of every row.
_REFERENCE_RULES = 700
#: A discrete row on the quantile itself must not be flagged by rounding.
_MARGIN = 1 - 1e-6


@compiled(static=2)
def _closeness(integrand: Integrand, stride: int, theta: Array, block: Block) -> Any:
    """Each observation's expected kernel over the highest that its row's law can give.

    The same is returned, with weights, for values from the law of every ``stride``-th row, and
    with their classes if the response has gains for them.
    """
    kernel, found = integrand.kernel, []
    laws = integrand.program.conditionals(theta, block.inputs)
    for t, (model, seen) in enumerate(embed(integrand, theta, theta, block, jax.random.key(0))):
        law, response, values = laws[t], integrand.program.responses[t], model[-1]
        gains = block.scaling.gains[t] if block.scaling.gains else None
        if values.scales is not None:
            route = Route("nodes" if response.nodes else "pathwise", _REFERENCE_VALUES)
            values = clouds(route, replace(response, density=None), law, law, jax.random.key(1))[0]
            values = scaled(values, law, block.scaling, t)
        own, classes = jnp.ones(model[-1].weights.shape), jnp.zeros(values.weights.shape, int)
        if gains is not None:
            last = values.points * block.scaling.scale[t] + block.scaling.centre[t]
            classes = classes_of(jnp.round(last), gains.shape[1])
            own = jnp.take_along_axis(jnp.asarray(gains).T, classes, axis=0)
            values = values._replace(weights=values.weights / own)
        peak = jnp.max(own * fixed_witness(kernel, Cloud(*model[-1][:2]), model[0]), axis=0)
        gain = 1 if gains is None else own[:, ::stride]
        values, cloud, classes = jax.tree.map(lambda a: a[:, ::stride], (values, model[0], classes))
        reference = gain * witness(kernel, values, cloud) / peak[::stride]
        found.append((inner(kernel, model[0], seen) / peak, (reference, values.weights, classes)))
    return found


def _limits(references: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """For each class, the weight below which a row is flagged.

    Against all rows together, a fifth of the events would be flagged if they were rare.
    """
    values, shares, classes = (
        np.nan_to_num(np.concatenate([a.ravel() for a in parts]))
        for parts in zip(*references, strict=True)
    )
    limits = np.full(classes.max() + 1, _HIGHEST_FLAGGED)
    for k in np.unique(classes[shares > 0]):
        weights = np.maximum(shares[classes == k], 0)
        rare = np.quantile(values[classes == k], FLAG_RATE, weights=weights, method="inverted_cdf")
        limits[k] = np.clip(rare * _MARGIN, np.finfo(float).tiny, _HIGHEST_FLAGGED)
    return limits


def weigh_rows(
    loss: Loss, theta: np.ndarray, leverage_weights: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each response, its rows' weights between 0 and 1 and their outlier flags."""
    problem, data = loss.problem, loss.problem.data
    routes = [r if r.exact else replace(r, size=_REFERENCE_VALUES) for r in loss.integrand.routes]
    # A table's weights have signs, so they are no law to compare the rows with.
    routes = [Route("pathwise", _REFERENCE_VALUES) if r.tabulated or r.steps else r for r in routes]
    integrand = replace(loss.integrand, routes=tuple(routes))
    wanted = _REFERENCE_RULES if integrand.exact else _REFERENCE_ROWS
    stride = 2 ** max(math.ceil(math.log2(data.num_rows / wanted)), 0)
    weights = [np.zeros(len(y) + 1) for y in data.y]  # The padding goes to the extra row.
    references: list[list] = [[] for _ in data.y]
    for index, block in problem.blocks(integrand.cost, loss.scaling):
        found = fetch(_closeness(integrand, stride, theta, block))
        for t, (closeness, (values, shares, classes)) in enumerate(found):
            weights[t][index[: len(closeness)]] = closeness
            shares = shares * block.weights[::stride][: shares.shape[1], t]
            references[t].append((values, shares, classes))
    flags = []
    for t, y in enumerate(data.y):
        active, kept = data.active[: len(y), t], leverage_weights[: len(y), t]
        usable = active & ~data.dropped[: len(y)] & data.inside[: len(y), t]
        usable &= kept * data.importance[: len(y), t] > 0
        closeness, limits = np.clip(np.nan_to_num(weights[t][:-1]), 0, 1), _limits(references[t])
        limit = limits[np.clip(y[:, -1], 0, len(limits) - 1).astype(int)]
        weights[t] = closeness * usable * kept
        flags.append(active & ~(usable & (closeness >= limit)))
    return weights, flags
