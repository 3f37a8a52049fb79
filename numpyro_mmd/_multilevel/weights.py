"""How much each row and each group counts in the working likelihood."""

import numpy as np
from scipy import special, stats

from .._numerics.blocks import Root
from .._objective.tuning import FEWEST_RESIDUAL_DF, GROUP_FALSE_ALARM, HALF_WEIGHT
from .hierarchy import EffectSet, Hierarchy
from .huber import huber_effects, surprises
from .marginal import Marginal, State, Weights

#: A group is saturated, as one of all successes is, if its estimate's spread is this many times
#: larger far out than it is once shrunk.
_SATURATED = 1.5
#: Such a group cannot show how far out it is. So it stays out at this rate of false discoveries,
#: after this many that chance alone can give. Or each that came back would let in the next.
_FALSE_DISCOVERIES, _BY_CHANCE = 0.2, 2
#: The chance that few clean groups have any outlying ones. Those would shrink every error.
_AMONG_FEW = 0.01
#: Before the scales are known, groups beyond this many robust deviations are set aside. Discrete
#: groups are often tied, so their deviation is at least this share of the initial scale.
_FIRST_CUT, _LEAST_DISCRETE_DEVIATION = 3, 0.5
#: Their law is at most this many times as wide as their effect under the common law. Nothing else
#: holds the effect of a group of all successes or all zeros, which would grow with its own law.
_DISCRETE_WIDTH = 2
#: Standard errors to which the effects of outlying groups are shrunk again.
_ROUGHLY = 0.3
#: Directions from which crossed effects' variances are found, to about a percent.
_DIRECTIONS = 63


def _excused(hierarchy: Hierarchy) -> np.ndarray:
    """(n, T) excess NLL: a rare event's, and all of a label's."""
    problem = hierarchy.problem
    labels = [response.kind == "labels" for response in problem.program.responses]
    return np.where(labels, np.inf, 0 if problem.rarity is None else problem.rarity)


def row_weights(hierarchy: Hierarchy, excess_nll: np.ndarray) -> np.ndarray:
    margin = np.where(
        np.isfinite(excess_nll), HALF_WEIGHT + _excused(hierarchy) - excess_nll, -np.inf
    )
    shares = special.expit(2 * margin)
    return hierarchy.problem.data.weights * shares * (margin > -HALF_WEIGHT)


def deviations(z: np.ndarray, root: Root, precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each effect's unshrunk estimate, and that over its standard deviation under the model."""
    variances = np.sum(root.directions(_DIRECTIONS) ** 2, axis=1)
    measured = np.maximum(1 / variances - precisions, np.finfo(float).eps)
    unshrunk = z * (1 + precisions / measured)
    return unshrunk, unshrunk / np.sqrt(1 + 1 / measured)


def _limits(
    effects: EffectSet, flagged: np.ndarray, saturated: np.ndarray, leverages: np.ndarray
) -> np.ndarray:
    """For each group's sum of squared deviations, allowing for a scale fitted to few groups.

    The chance of a false alarm grows with the number of groups that are out, as in Benjamini and
    Hochberg's rule. Or the mildest would come back, widen the scale and hide the rest. An effect's
    leverage is its variance due to the coefficients, which the groups that are in must determine.
    """
    (count, k), outside = effects.groups.shape, flagged[effects.groups[:, :1]]
    allowed = _FALSE_DISCOVERIES * (outside.sum() - _BY_CHANCE) * saturated[effects.groups[:, :1]]
    chances = np.maximum(GROUP_FALSE_ALARM * max(outside.sum(), 1), allowed) / count
    own = leverages[effects.groups].mean(axis=1, keepdims=True)
    freedom = max(count - outside.sum() - own[~outside].sum() - (k - 1), 1)
    limits = k * stats.f.isf(chances, k, freedom)
    if freedom < FEWEST_RESIDUAL_DF:
        # Some few lie close together by chance, so each choice of the others is a test of its own.
        out = max(outside.sum(), 1)
        together = k * stats.f.isf(_AMONG_FEW / special.binom(count, out), k * out, freedom)
        limits = np.maximum(limits, together)
    return limits * (1 + own * outside)


def _alone(hierarchy: Hierarchy, excess: np.ndarray) -> np.ndarray:
    """(q,): the effects that are not mostly within some more deviant group of another set."""
    by_slot = np.append(excess, 0)[hierarchy.slots]
    worst, alone = by_slot.max(axis=-1, initial=0).ravel(), np.ones(len(excess), bool)
    for k, members in enumerate(hierarchy.incidence):
        beaten = members @ (worst > np.maximum(by_slot[..., k].ravel(), 1))
        alone &= 2 * beaten <= members.sum(axis=1)
    return alone


def _widened(hierarchy: Hierarchy, z: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """An outlying group's law is as wide as its effect, which then pulls on nothing."""
    outlying = (excess > 1) & _alone(hierarchy, excess)
    return np.where(outlying, 1 / np.maximum(z**2, 1 + GROUP_FALSE_ALARM), 1)


def _is_discrete(hierarchy: Hierarchy) -> bool:
    return any(r.kind != "continuous" for r in hierarchy.problem.program.responses)


def first_weights(hierarchy: Hierarchy, state: State, precisions: np.ndarray) -> Weights:
    """By robust deviations, since outliers would hide under the scales that they had inflated."""
    excess_nll = (surprises(hierarchy, state.information) - 1) / 2
    excess_nll = np.where(np.isfinite(state.information.excess_nll), excess_nll, np.inf)
    unshrunk, sizes = deviations(state.theta[hierarchy.effects], state.root, precisions)
    discrete, excess = _is_discrete(hierarchy), np.zeros(len(sizes))
    for effects in (s for s in hierarchy.sets if s.groups.size):
        seen = state.information.effects.diagonal()[effects.groups].any(axis=1)
        values = sizes[effects.groups]
        values = (values - np.median(values[seen], axis=0)) * seen[:, None]
        scale = stats.median_abs_deviation(values[seen], axis=0, scale="normal")
        scale = np.maximum(scale, _LEAST_DISCRETE_DEVIATION if discrete else np.finfo(float).eps)
        excess[effects.groups] = np.abs(values / scale).max(axis=1, keepdims=True) / _FIRST_CUT
    # The first scale is generous, so these groups get no prior to speak of.
    wide = _widened(
        hierarchy, unshrunk * (_DISCRETE_WIDTH if discrete else 1 / GROUP_FALSE_ALARM), excess
    )
    return Weights(row_weights(hierarchy, excess_nll), wide)


def _predictive_excess_nll(hierarchy: Hierarchy, state: State, before: Weights) -> np.ndarray:
    """A row that was left out is predicted worse by its effects' variance, and is excused that.

    Or a good row of a small group, once left out, would stay out. It is judged by the least of
    excess(z + δ) + δ² / 2 var(z) over δ, which has a closed form where the excess is quadratic.
    Across a wide law it may be exponential instead, so the δ of Huber's effects is tried too.
    """
    variances = np.append(np.sum(state.root.directions(_DIRECTIONS) ** 2, axis=1), 0)
    given, found = hierarchy.problem.data.weights, state.information
    left_out = 1 - before.rows / np.where(given > 0, given, 1)
    leverage = left_out * np.sum(found.by_slot * variances[hierarchy.slots], axis=-1)
    excess_nll = (found.excess_nll - leverage) / (1 + leverage)
    if (doubtful := (leverage > 1) & (excess_nll > HALF_WEIGHT)).any():
        trial = huber_effects(hierarchy, state.theta)[0]
        costs = np.append((trial.theta - state.theta)[hierarchy.effects] ** 2 / variances[:-1], 0)
        tried = trial.information.excess_nll + costs[hierarchy.slots].sum(axis=-1) / 2
        excess_nll = np.where(doubtful, np.fmin(excess_nll, tried), excess_nll)
    return excess_nll


def _next_rows(hierarchy: Hierarchy, state: State, before: Weights) -> tuple[np.ndarray, State]:
    """The rows' weights, and the effects' law once it has followed any rows that come back.

    One effect's variance excuses each of its rows alone, though they may be far from one another,
    or from the other groups. So they and their group are judged again before they move a scale.
    """
    rows = row_weights(hierarchy, _predictive_excess_nll(hierarchy, state, before))
    if not (returning := rows > 2 * before.rows).any():
        return rows, state
    marginal = Marginal(hierarchy, before._replace(rows=rows))
    # From the mode, since the information of a group without rows is no guide to where they lead.
    mode = marginal.settle(state.theta, state.root, _ROUGHLY, mode=True)
    followed = marginal.settle(mode.theta, mode.root, _ROUGHLY)
    again = row_weights(hierarchy, followed.information.excess_nll)
    return np.where(returning, np.minimum(rows, again), rows), followed


def _deviations_if_readmitted(
    hierarchy: Hierarchy, state: State, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A group of all successes has no curvature far out, and there it would seem unremarkable."""
    ones = np.ones(len(hierarchy.effects))
    shrunk = Marginal(hierarchy, Weights(rows, ones)).settle(state.theta, state.root, _ROUGHLY)
    return deviations(shrunk.theta[hierarchy.effects], shrunk.root, ones)


def next_weights(
    hierarchy: Hierarchy, state: State, before: Weights, readmit: np.ndarray
) -> tuple[Weights, State]:
    """By the fitted model's own scales, with the state from which to go on.

    Only the effects in ``readmit`` (q,) can come back.
    """
    # A group with no row left has no estimate to test, so it is no discovery.
    seen = state.information.effects.diagonal() > 0
    rows, state = _next_rows(hierarchy, state, before)
    z, flagged = state.theta[hierarchy.effects], before.precisions < 1
    unshrunk, sizes = deviations(z, state.root, before.precisions)
    saturated = np.zeros(len(z), bool)
    if flagged.any() and _is_discrete(hierarchy):
        nearer, again = _deviations_if_readmitted(hierarchy, state, rows)
        saturated = flagged & (np.abs(unshrunk * again) > _SATURATED * np.abs(nearer * sizes))
        sizes = np.where(flagged, again, sizes)
        z = np.minimum(np.abs(z), _DISCRETE_WIDTH * np.abs(nearer))
    steps = Marginal(hierarchy, before).coefficient_steps(state)[0][:, hierarchy.effects]
    excess, leverages = np.zeros(len(z)), np.sum(steps**2, axis=0)
    for effects in (s for s in hierarchy.sets if s.groups.size):
        squares = np.sum(sizes[effects.groups] ** 2, axis=1, keepdims=True)
        excess[effects.groups] = squares / _limits(effects, flagged & seen, saturated, leverages)
    precisions = _widened(hierarchy, np.where(flagged, z, unshrunk), excess)
    return Weights(rows, np.where(readmit | (precisions < 1), precisions, before.precisions)), state
