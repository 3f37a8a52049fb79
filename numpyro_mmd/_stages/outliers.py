"""How much each row counted, and which rows the fitted model would hardly ever produce."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._base.types import Kernel
from .._core.data import Block
from .._core.program import Conditional, Laws, Measure, Response
from .._families.base import ClosedForm
from .._jax.backends import namespace
from .._jax.cache import Keyed
from .._kernels import fisher, slopes
from .._kernels.expectations import classes_of, inner, of_classes, scaled, witness
from .._kernels.gradients import Route, measures
from .._kernels.loss import TAIL_NODES
from .._kernels.series import fixed_witness
from .._kernels.shortcuts import witness_by_spectrum
from .._objective.loss import Loss
from .._objective.tuning import FLAG_RATE
from .._rows.laws import Task

#: A row that counted for more than this is never flagged, however rare its like.
_HIGHEST_FLAGGED = 0.5
#: The rows, and the values of each, that locate the `FLAG_RATE` quantile of the model's weights.
_REFERENCE_ROWS, _REFERENCE_VALUES = 2000, 96
#: Fewer rows serve where the values are nodes, since those reach into the tails of every row.
_REFERENCE_RULES = 700
#: A discrete row on the quantile itself must not be flagged by rounding.
_MARGIN = 1 - 1e-6


class _Reference(NamedTuple):
    """Values from each row's own law, (n, m)."""

    closeness: Any
    shares: Any
    classes: Any  #: 0 unless the response has weights for them


def _measures(route: Route, response: Response, law: Conditional, seed: int) -> list[Measure]:
    if isinstance(law, ClosedForm) and route.kind != "normal":
        return [each.measure for each in slopes.weighted(route, law, law, law.key(seed))]
    return measures(route, response, law, law, law.key(seed))


def _by_spectrum(law: Any, response: Response, y: Any, scale: Any) -> tuple[Any, Any]:
    """An observation's expected kernel, and the highest: that of the values next to the median."""
    centre = law.spread(None)[0][:, 0]
    nearest = [np.floor(centre), np.ceil(centre)] if response.kind == "counts" else [centre]
    seen, *heights = witness_by_spectrum(law, [y[:, 0], *nearest], scale[:, 0])
    return seen, np.max(heights, axis=0)


def _by_fisher(route: Route, law: Conditional, y: Any) -> tuple[Any, _Reference]:
    """A row's weight is exp(-α excess NLL), and the excess has at most an exponential tail."""
    closed = isinstance(law, ClosedForm)
    weights = (fisher.by_hand(route, law, y[:, 0]) if closed else fisher.traced(route, law, y)).b  # type: ignore[arg-type]
    ones = np.ones((len(y), 1))
    return weights, _Reference(
        ones * (math.e * FLAG_RATE) ** route.power, ones, 0 * ones.astype(int)
    )


def _closeness(
    program: Laws,
    keyed: Keyed[Kernel],
    routes: tuple[Route, ...],
    refers: bool,
    theta: Any,
    block: Block,
) -> list[tuple[Any, _Reference | None]]:
    """Each observation's expected kernel over the highest that its row's law can give."""
    kernel, scaling, found = keyed.value, block.scaling, list[tuple[Any, Any]]()
    for t, law in enumerate(program.conditionals(theta, block.inputs)):
        response = program.responses[t]
        if routes[t].kind == "fisher":
            weights, rare = _by_fisher(routes[t], law, block.y[t])
            found.append((weights, rare if refers else None))
            continue
        class_weights = scaling.class_weights[t] if scaling.class_weights else None
        spectral = routes[t].shortcut == "spectrum" and isinstance(law, ClosedForm)
        if spectral:
            closeness, peak = _by_spectrum(law, response, block.y[t], scaling.scale[t])
            if not refers:
                return [(closeness / peak, None)]
        raw = _measures(routes[t], response, law, t)
        model, values = (scaled(measure, law, scaling, t) for measure in (raw[0], raw[-1]))
        seen = scaled(law.observation(block.y[t], TAIL_NODES), law, scaling, t)
        own = 1.0 if class_weights is None else of_classes(class_weights, raw[-1].points)
        # The series is accurate near the peak, but not where the rarest values lie.
        heights = own * (witness if refers else fixed_witness)(kernel, Measure(*values[:2]), model)
        peak, reference = peak if spectral else heights.max(axis=0), None
        if refers and values.scales is not None:
            route = Route("nodes" if response.nodes else "pathwise", _REFERENCE_VALUES)
            raw = _measures(route, replace(response, density=None), law, 1)[:1]
            heights = witness(kernel, scaled(raw[0], law, scaling, t), model)
        if refers:
            points, shares, _ = raw[-1]
            shares = namespace(heights).broadcast_to(shares, heights.shape)
            classes = classes_of(points, 1 if class_weights is None else class_weights.shape[1])
            reference = _Reference((heights / peak).T, shares.T, classes.T)
        found.append((inner(kernel, model, seen) / peak, reference))
    return found


def _limits(references: list[_Reference]) -> np.ndarray:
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
    weights = [np.zeros(data.num_rows) for _ in data.y]
    references: list[list] = [[] for _ in data.y]
    on_host = slopes.is_by_hand(integrand)
    # The reference rows get a pass of their own on the host. Elsewhere that would compile again,
    # which repays only Normal laws, since they need nodes for nothing else.
    free = on_host and problem.laws.on_host
    apart = stride > 1 and data.sliceable and (free or all(r.kind == "normal" for r in routes))

    def refer(t: int, index: np.ndarray, reference: _Reference) -> None:
        chosen = np.flatnonzero((index < len(data.y[t])) & (index % stride == 0))
        values, shares, classes = (part[chosen] for part in reference)
        references[t].append((values, shares * data.weights[index[chosen], t, None], classes))

    def task(refers: bool) -> Task:
        static = integrand.keyed_kernel, integrand.routes, refers
        cost = max(integrand.cost, _REFERENCE_VALUES)
        cost = slopes.own_cost(integrand) if free and not refers else cost
        return Task(_closeness, static, cost, loss.scaling, on_host)

    for index, found in problem.laws.each(task(not apart), theta):
        for t, (closeness, reference) in enumerate(found):
            weights[t][index[: len(closeness)]] = closeness
            if reference is not None:
                refer(t, index[: len(closeness)], reference)
    if apart:
        some = np.arange(0, data.num_rows, stride)
        for t, (_, reference) in enumerate(problem.laws.collect(task(True), theta, some)):
            refer(t, some, reference)
    flags = []
    for t, y in enumerate(data.y):
        active, kept = data.active[: len(y), t], leverage_weights[: len(y), t]
        usable = active & ~data.dropped[: len(y)] & data.inside[: len(y), t]
        usable &= kept * data.importance[: len(y), t] > 0
        closeness = np.clip(np.nan_to_num(weights[t][: len(y)]), 0, 1)
        limits = _limits(references[t])
        limit = limits[np.clip(y[:, -1], 0, len(limits) - 1).astype(int)]
        weights[t] = closeness * usable * kept
        flags.append(active & ~(usable & (closeness >= limit)))
    return weights, flags
