"""The effects' law and their scales, from the rows and groups that are plausible under them."""

import numpy as np
from scipy import special

from .._objective.context import RunContext
from .._solvers.descent import DEFAULT_STEPS
from . import start, weights
from .hierarchy import Hierarchy
from .huber import huber_effects
from .marginal import Marginal, Maximum, State, Weights, maximise

#: In standard errors, for the likelihood: while the weights change, and at the end.
_ROUGH_TOL_SE, TOL_SE = 0.3, 0.02
#: Rounds of reweighting. So that they come to an end, no group is taken back more than twice.
_MOST_ROUNDS, _MOST_RETURNS = 12, 2
#: The weights have settled once they change by `_SETTLED` × √n rows in all, which moves the
#: response's scale by about a tenth of a standard error.
_SETTLED = 0.02
#: A scale of 0 is raised again to this far below the initial one, on the log scale.
BELOW_INITIAL = 1.5


def _revived(marginal: Marginal, state: State, initial: np.ndarray) -> State:
    """The first weights are rough, and no gradient leads back from a scale that they sent to 0."""
    hierarchy = marginal.hierarchy
    theta, scales = state.theta.copy(), hierarchy.scales
    theta[scales] = np.maximum(theta[scales], initial[scales] - BELOW_INITIAL)
    if (marginal.weights.precisions == 1).all() or np.array_equal(theta, state.theta):
        return state
    return marginal.at(state, marginal.slopes(state), theta[hierarchy.fixed], _ROUGH_TOL_SE)


def _reweighted(
    hierarchy: Hierarchy,
    theta: np.ndarray,
    max_steps: int,
    context: RunContext,
    first: Weights | None = None,
) -> tuple[Marginal, Maximum]:
    """The maximum likelihood of the rows and groups that are plausible under it."""
    state, precisions = huber_effects(hierarchy, theta)
    current = first or weights.first_weights(hierarchy, state, precisions)
    everything, steps = np.ones(len(hierarchy.fixed), bool), 0
    returns = np.zeros(len(precisions), int)
    for count in range(_MOST_ROUNDS):
        marginal = Marginal(hierarchy, current)
        state, _, used = maximise(
            marginal, state, everything, _ROUGH_TOL_SE, max_steps - steps, context
        )
        steps, before = steps + used, current
        state = state if count else _revived(marginal, state, theta)
        current, state = weights.next_weights(hierarchy, state, before, returns < _MOST_RETURNS)
        returns += (before.precisions < 1) & (current.precisions == 1)
        change = np.abs(current.rows - before.rows).sum() / np.sqrt(before.rows.sum())
        if change < _SETTLED and np.allclose(
            current.precisions, before.precisions, _ROUGH_TOL_SE, 0
        ):
            break
    marginal = Marginal(hierarchy, current)
    found = maximise(marginal, state, everything, TOL_SE, max_steps - steps, context)
    return marginal, found._replace(steps=steps + found.steps)


def _price_of_outlying(precisions: np.ndarray) -> float:
    """In log-likelihood: the wide laws' constants, one for each width, and the choice of them."""
    out = precisions < 1
    shares = np.array([out.mean(), 1 - out.mean()])
    return out.sum() - np.log(precisions).sum() / 2 + len(out) * special.entr(shares).sum()


def fit_effects(
    hierarchy: Hierarchy, initial: np.ndarray, context: RunContext
) -> tuple[Marginal, Maximum]:
    """`_reweighted`, from a second start if that does better under the first one's rows."""
    max_steps = context.options.max_steps or DEFAULT_STEPS
    marginal, found = _reweighted(hierarchy, initial, max_steps, context)
    everything, precisions = np.ones(len(hierarchy.fixed), bool), marginal.weights.precisions
    if hierarchy.num_shapes and (precisions < 1).any():
        # A skewed law's long tail looks outlying at first, and the shape without it keeps it out.
        whole = Marginal(hierarchy, marginal.weights._replace(precisions=np.ones(len(precisions))))
        state = huber_effects(hierarchy, initial)[0]
        rival = maximise(whole, state, everything, _ROUGH_TOL_SE, max_steps, context).state
        if rival.value < found.state.value + _price_of_outlying(precisions):
            return _reweighted(hierarchy, rival.theta, max_steps, context, whole.weights)
    if (other := start.mirrored(hierarchy, initial, found.state.theta)) is not None:
        state = found.state._replace(theta=other)
        rival = maximise(marginal, state, everything, _ROUGH_TOL_SE, max_steps, context).state
        if rival.value < found.state.value - _ROUGH_TOL_SE:
            return _reweighted(hierarchy, other, max_steps, context)
    return marginal, found


def outlying_groups(marginal: Marginal, flags: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Groups whose effect is implausible, or all of whose several rows are."""
    hierarchy, found, colour = marginal.hierarchy, {}, 0
    counts = hierarchy.plain.data.counts
    flagged = np.column_stack([np.pad(f, (0, len(counts) - len(f))) for f in flags]) * counts
    for site, groups, _, shape in (s for s in hierarchy.sets if s.groups.size):
        members = hierarchy.incidence[colour][groups[:, 0]]
        wild, rows = members @ flagged.ravel(), members @ counts.ravel()
        widened = (marginal.weights.precisions[groups] < 1).any(axis=1)
        found[site] = (widened | ((wild >= 2) & (wild == rows))).reshape(shape)
        colour += groups.shape[1]
    return found
