"""The effects under Huber's loss, which needs no decision on which rows are outliers."""

import numpy as np
from scipy import stats

from .hierarchy import Hierarchy
from .information import Information, information
from .marginal import Marginal, Reach, State, Weights

#: Huber's constant, for rows and for effects alike. His loss is convex, so the effects have one
#: minimum, and it lies with the majority of each group's rows.
_HUBER = 1.345
#: Reweighting ends after this many steps, or once nearly all effects move by less than this many of
#: their standard errors.
_MOST_STEPS, _SETTLED, _NEARLY_ALL = 25, 0.2, 0.995
#: A row this many robust deviations from the pooled fit is left out, if this share of its group
#: lies nearer.
_WILD, _OTHERS = 5, 0.25
_NORMAL_MEDIAN_SQUARE = stats.chi2.median(1)
_ONE = np.ones(1)


def _deviances(hierarchy: Hierarchy, found: Information) -> np.ndarray:
    """Squared deviance residuals of the skewed responses, and Pearson's of the others.

    Under a spike, Pearson's are tiny in most rows and huge in the few that hold the mean.
    """
    skewed = [r.one_sided and r.kind != "labels" for r in hierarchy.problem.program.responses]
    return np.where(skewed, np.maximum(2 * found.excess_nll + 1, 0), found.squares)


def typical_squares(hierarchy: Hierarchy, found: Information) -> np.ndarray:
    """(T,): the residuals' robust variance. A discrete law's own is the least there can be."""
    data, responses = hierarchy.problem.data, hierarchy.problem.program.responses
    both = np.stack([found.squares, _deviances(hierarchy, found)])
    measured = hierarchy.problem.measured
    medians = [
        np.median(both[:, rows[measured[rows, t]] if r.has_zeros else rows, t], axis=1)
        for t, (r, rows) in enumerate(zip(responses, data.typical, strict=True))
    ]
    # Deviances at a dispersion that is far off say nothing of Pearson's, beyond a Normal's median.
    medians = [
        max(pearson, min(other, _NORMAL_MEDIAN_SQUARE * (pearson > 0)))
        for pearson, other in medians
    ]
    floors = [1 if r.kind != "continuous" else np.finfo(float).eps ** 2 for r in responses]
    return np.maximum(np.array(medians) / _NORMAL_MEDIAN_SQUARE, floors)


def surprises(hierarchy: Hierarchy, found: Information) -> np.ndarray:
    """(n, T): squared residuals in robust deviations, of whichever kind is the smaller."""
    return np.fmin(found.squares, _deviances(hierarchy, found)) / typical_squares(hierarchy, found)


def _wild_beside_others(hierarchy: Hierarchy, pooled: Information) -> np.ndarray:
    """(n, T): gross errors at the given effects, in groups with enough other measured rows.

    Huber's loss does not redescend, so a group's own slope would follow a run of them.
    """
    weights = hierarchy.problem.data.weights * hierarchy.problem.measured
    # Far out along a random slope, the effects' own variance is the larger.
    ratios = pooled.by_slot.sum(axis=-1) / typical_squares(hierarchy, pooled)
    wild = surprises(hierarchy, pooled) > _WILD**2 * np.maximum(ratios, 1)
    found = wild.copy()
    for k, members in enumerate(hierarchy.incidence):
        enough = members @ (weights * ~wild).ravel() >= _OTHERS * (members @ weights.ravel())
        found &= np.append(enough, True)[hierarchy.slots[..., k]]
    return found


def huber_effects(hierarchy: Hierarchy, theta: np.ndarray) -> tuple[State, np.ndarray]:
    """Effects that no one row and no prior can drag far, and the precisions that gave them."""
    given, theta, effects = hierarchy.problem.data.weights, theta.copy(), hierarchy.effects
    labels = [response.kind == "labels" for response in hierarchy.problem.program.responses]
    found = information(hierarchy, theta[None], _ONE, given)
    if not theta[effects].any():
        given = given * (labels | ~_wild_beside_others(hierarchy, found))
    reach = Reach(hierarchy.elimination.clusters)
    for _ in range(_MOST_STEPS):
        residuals = np.sqrt(found.squares / typical_squares(hierarchy, found))
        shares = np.where(labels, 1, _HUBER / np.maximum(residuals, _HUBER))
        precisions = _HUBER / np.maximum(np.abs(theta[effects]), _HUBER)
        weights = Weights(given * shares * np.isfinite(found.excess_nll), precisions)
        marginal = Marginal(hierarchy, weights)
        root = marginal.measure(theta[None], _ONE)[1]
        step = -root.solve(np.nan_to_num(marginal.energy(theta[None], _ONE)[1][effects]))
        theta[effects] += reach.limited(step)
        found = information(hierarchy, theta[None], _ONE, weights.rows)
        spread = np.sqrt(typical_squares(hierarchy, found).min())
        if np.quantile(np.abs(step) / root.upper.diagonal(), _NEARLY_ALL) < _SETTLED * spread:
            break
    return State(theta, root, found, np.nan, np.zeros(0)), precisions
