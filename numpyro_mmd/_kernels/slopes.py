"""A row's own term of the loss with its slopes in η, for a closed form on the host.

These are the routes of `gradients` under the Gaussian kernel. Wherever weights carry the
derivative, that of a weight is the weight times its point's score, so nothing is differentiated
automatically.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._base.types import Array
from .._core.data import KernelScaling
from .._core.program import Measure, Response
from .._families.base import ClosedForm
from .._families.closed import Normal
from .._families.quadrature import Grid
from . import fisher
from .expectations import scaled, witness
from .gradients import LARGEST_LOG_RATIO, Route, with_baseline
from .kernels import Gaussian
from .loss import LEAST_COST, Integrand
from .scoring import label_terms
from .series import fixed_witness
from .shortcuts import OwnTerms, by_normal, by_spectrum

#: A count that is treated as a label has at most two trials.
_MOST_LABELS = 3


class Weighted(NamedTuple):
    measure: Measure
    #: From a function's values at the points, to the factors on their scores in its mean's slope.
    centred: Callable[[Any], Any]


def is_by_hand(integrand: Integrand) -> bool:
    """Whether `own_terms` serves every response."""
    kinds = ("normal", "nodes", "shifted", "score") if type(integrand.kernel) is Gaussian else ()
    return all(
        route.kind == "fisher" or (route.kind in kinds and not response.censored)
        for route, response in zip(integrand.routes, integrand.program.responses, strict=True)
    )


def own_cost(integrand: Integrand) -> int:
    """Under the Fisher kernel, the rows of a closed form share their nodes, if they need any."""
    shared = all(route.kind == "fisher" for route in integrand.routes)
    return LEAST_COST if shared else integrand.own_cost


def _log_ratios(law: ClosedForm, anchor: ClosedForm, points: Array) -> Any:
    if law is anchor:
        return np.zeros(points.shape)
    found = law.density(points) - anchor.density(points)
    return np.where(np.isfinite(found), np.minimum(found, LARGEST_LOG_RATIO), 0)


def on_nodes(law: ClosedForm, anchor: ClosedForm, grid: Grid) -> Weighted:
    points, weights, _ = anchor.nodes(grid)
    if law is not anchor:
        weights = weights * np.exp(_log_ratios(law, anchor, points))
    weights = np.broadcast_to(weights / weights.sum(axis=0), points.shape)
    measure = Measure(points[..., None], weights)
    return Weighted(measure, lambda values: weights * (values - np.sum(weights * values, axis=0)))


def _on_draws(law: ClosedForm, anchor: ClosedForm, count: int, rng: Any) -> Weighted:
    points = anchor.samples(rng, count)
    logs = _log_ratios(law, anchor, points[..., 0])
    return Weighted(
        Measure(points, with_baseline(logs)),
        lambda values: np.exp(logs) * (values - values.mean(axis=0)) / (count - 1),
    )


def weighted(route: Route, law: ClosedForm, anchor: ClosedForm, rng: Any) -> list[Weighted]:
    """`gradients.measures`, where the weights carry the derivative."""
    if route.kind == "nodes":
        return [on_nodes(law, anchor, Grid(route.size))]
    if route.kind == "shifted":
        return [on_nodes(law, anchor, Grid(route.size // 2, rng)) for _ in range(2)]
    return [_on_draws(law, anchor, route.size // 2, rng) for _ in range(2)]


def _slopes(law: ClosedForm, found: Weighted, of_a: Array, of_b: Array) -> np.ndarray:
    """(k, 2, n), from the slopes of ``a`` and ``b`` in the points' weights."""
    points, weights, _ = found.measure
    factors = found.centred(of_a), found.centred(of_b)
    # A node of weight 0 may have an infinite score.
    scores = [np.where(weights != 0, score, 0) for score in law.scores(points[..., 0])]
    return np.array([[np.einsum("mn,mn->n", score, f) for f in factors] for score in scores])


def _by_weights(
    halves: list[Weighted], law: ClosedForm, y: Array, scaling: KernelScaling, t: int
) -> OwnTerms:
    kernel, seen = Gaussian(1.0), scaled(law.observation(y, 1), law, scaling, t)
    # Under weights of 1, what is left is each point's class weight.
    plain = [h.measure._replace(weights=np.ones(h.measure.weights.shape)) for h in halves]
    gained = [scaled(measure, law, scaling, t) for measure in plain]
    model = [
        g._replace(weights=g.weights * h.measure.weights)
        for g, h in zip(gained, halves, strict=True)
    ]
    parts: list[Any] = []
    for half, own, other, class_weights in zip(halves, model, model[::-1], gained, strict=True):
        of_a = class_weights.weights * fixed_witness(kernel, own, other)
        of_b = class_weights.weights * witness(kernel, own, seen)
        a, b = (np.sum(half.measure.weights * values, axis=0) for values in (of_a, of_b))
        parts.append((a, b, _slopes(law, half, 2 * of_a, of_b)))
    a, b, slopes = (np.mean(part, axis=0) for part in zip(*parts, strict=True))
    return OwnTerms(a, b, seen.weights[0] ** 2, slopes)


def own_terms(
    route: Route,
    response: Response,
    laws: tuple[Any, Any],
    y: Array,
    scaling: KernelScaling,
    t: int,
    seed: Any,
) -> OwnTerms:
    """``laws`` are response ``t``'s law and its anchor. The slopes are those after any link."""
    (law, anchor), scale = laws, scaling.scale[t][:, 0]
    if route.kind == "fisher":
        return fisher.by_hand(route, law, y[:, 0])
    if isinstance(law, Normal) and route.kind == "normal":
        return by_normal(law, y[:, 0], scale)
    if route.shortcut == "spectrum":
        return by_spectrum(law, anchor, y[:, 0], scale)
    if response.kind == "labels" and route.exact:
        route, anchor = replace(route, size=_MOST_LABELS), law
    halves = weighted(route, law, anchor, None if route.exact else law.key(seed))
    if not route.power:
        return _by_weights(halves, law, y, scaling, t)
    found = label_terms(halves[0].measure, y, scaling.class_offsets[t], route.power)
    return found._replace(slopes=list(_slopes(law, halves[0], *found.slopes[0])))
