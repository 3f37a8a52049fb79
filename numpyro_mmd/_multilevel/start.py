"""A high-breakdown start for a multilevel model."""

import numpy as np

from .._numerics.preconditioner import unit_vectors
from .._objective.context import RunContext
from .._stages import start
from .conditional import held_at, places_of
from .hierarchy import Hierarchy
from .huber import typical_squares
from .information import information
from .marginal import Degenerate, parts_of

#: The scales are moved until a row's information is right to within this much on the log scale,
#: in steps that start at this length and double. A scale with less slope is near a bound.
_LOG_SCALE_TOL, _FIRST_STEP, _SCALE_STEPS, _LEAST_SLOPE = 0.7, 2.0, 6, 0.4
#: A scale this far below its initial value, on the log scale, is as good as 0. The second number
#: is a correlation of 0.9 on its unconstrained scale.
_FALLEN, _STRONG = 3.5, 1.5
_ONE = np.ones(1)


def pooled(hierarchy: Hierarchy, context: RunContext) -> np.ndarray:
    """The flat model's start, with every innovation at 0."""
    theta = hierarchy.problem.data.guess.copy()
    if context.options.init_params is not None:
        return hierarchy.problem.space.unconstrain(dict(context.options.init_params), theta)
    theta[places_of(hierarchy)] = start.search(held_at(hierarchy, theta), context)
    return theta


def with_initial_scales(hierarchy: Hierarchy, theta: np.ndarray) -> np.ndarray:
    """Scales at which each kind of effect alone could explain all of the pooled fit's residuals."""
    weights, theta = hierarchy.problem.data.weights, theta.copy()
    sizes = sum(
        (members @ weights.ravel() for members in hierarchy.incidence), 0.0 * hierarchy.effects
    )
    sizes[hierarchy.dense] = weights.sum() / max(len(hierarchy.dense), 1)

    def shortfall(theta: np.ndarray) -> np.ndarray:
        found = information(hierarchy, theta[None], _ONE, weights)
        per_row = found.effects.diagonal() / sizes
        typical = [np.median(per_row[part][per_row[part] > 0]) for part in parts_of(hierarchy)]
        wanted = max(typical_squares(hierarchy, found).max(), 1)
        return np.nan_to_num(np.log(wanted / np.array(typical)), posinf=0, neginf=0)

    if not information(hierarchy, theta[None], _ONE, weights).effects.diagonal().any():
        raise Degenerate("No row feels the effects at the start, so no gradient leads away.")
    for count in range(_SCALE_STEPS if hierarchy.num_scales else 0):
        if np.abs(gaps := shortfall(theta)).max() < _LOG_SCALE_TOL:
            break
        nudges = _LOG_SCALE_TOL / 10 * (np.arange(theta.size) == hierarchy.scales[:, None])
        slopes = np.transpose([gaps - shortfall(theta + nudge) for nudge in nudges]) / nudges.max()
        left, values, right = np.linalg.svd(slopes, full_matrices=False)
        step = (gaps @ left / np.where(values > _LEAST_SLOPE, values, np.inf)) @ right
        if np.abs(step).max() < _LOG_SCALE_TOL / 2:
            break
        theta[hierarchy.scales] += np.clip(step, *(_FIRST_STEP * 2**count * np.array([-1, 1])))
    return theta


def mirrored(hierarchy: Hierarchy, initial: np.ndarray, theta: np.ndarray) -> np.ndarray | None:
    """A second start, if a scale of correlated effects has fallen to 0 at ``theta``.

    Its correlations then have no gradient, and the scale may be held there only by their sign.
    """
    space, scales = hierarchy.problem.space, hierarchy.scales
    if len(scales) < 3 or not (theta < initial - _FALLEN)[scales].any():
        return None
    nudges = unit_vectors(scales, theta.size)
    ends = ([space.constrained(initial * (1 - n) + side * n) for side in (-1, 1)] for n in nudges)
    signed = scales[[bool((low * high < 0).any()) for low, high in ends]]
    other = initial.copy()
    other[signed] = -_STRONG * np.sign(theta[signed])
    return other if len(signed) else None
