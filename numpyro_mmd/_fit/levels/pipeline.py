"""One multilevel fit, from top to bottom."""

import numpy as np

from ..adaptive import leverage
from ..adaptive.choice import Choice
from ..estimate import Estimate, Fitted
from ..finish import DEFAULT_STEPS, classify
from ..job import Job
from ..outliers import weigh_rows
from ..review import minorities, separation
from . import errors, refine, start, weights
from .conditional import given_effects
from .errors import FixedEffectCovariance, Levels
from .hierarchy import Hierarchy
from .marginal import Marginal, Maximum, State, maximise

#: Standard errors to which the likelihood is maximised: while the weights change, and at the end.
_ROUGHLY, _TOLERANCE = 0.3, 0.02
#: Rounds of reweighting. After the first few no group is taken back, so that they come to an end.
_MOST_ROUNDS, _READMITTING_ROUNDS = 12, 4
#: The weights have settled once they change by this many rows for each root of a row, which moves
#: the response's scale by about a tenth of a standard error.
_SETTLED = 0.02
#: A scale of 0 is raised again to this far below the generous first one, on the log scale.
_BELOW_GENEROUS = 1.5
#: Survey weights with less variance than this move a scale by a fraction of its standard error.
_EVEN_WEIGHTS = 0.1
#: Rows are whole groups if this share of them lies in groups that lose this share of their rows.
_MOSTLY = 0.75

DEGENERATE = (
    "The group effects could not be integrated out, since their information is singular or "
    "infinite, as when the model fits the rows exactly. This fit is their joint mode, whose "
    "group scales are not to be trusted."
)


def _unequal(survey: np.ndarray | None) -> tuple[str, ...]:
    if survey is None or np.var(survey) < _EVEN_WEIGHTS:
        return ()
    return (
        "Survey weights apply to the rows alone, and not to the groups' law. Unequal ones make "
        "small groups look better measured than they are, so the group scales come out too large "
        "and the response's too small. For coefficients of the population, fit a model without "
        "the effects, and use fit.clustered(groups).",
    )


def _revived(marginal: Marginal, state: State, generous: np.ndarray) -> State:
    """The first weights are rough, and no gradient leads back from a scale that they sent to 0."""
    hierarchy = marginal.hierarchy
    theta, scales = state.theta.copy(), hierarchy.scales
    theta[scales] = np.maximum(theta[scales], generous[scales] - _BELOW_GENEROUS)
    if (marginal.weights.precisions == 1).all() or np.array_equal(theta, state.theta):
        return state
    return marginal.at(state, marginal.slopes(state), theta[hierarchy.fixed], _ROUGHLY)


def _reweighted(
    hierarchy: Hierarchy, theta: np.ndarray, max_steps: int, job: Job
) -> tuple[Marginal, Maximum]:
    """The maximum likelihood of the rows and groups that are plausible under it."""
    state, precisions = start.huber_effects(hierarchy, theta)
    current = weights.first_weights(hierarchy, state, precisions)
    everything, steps = np.ones(len(hierarchy.fixed), bool), 0
    for count in range(_MOST_ROUNDS):
        marginal = Marginal(hierarchy, current)
        state, _, used = maximise(marginal, state, everything, _ROUGHLY, max_steps - steps, job)
        steps, before = steps + used, current
        state = state if count else _revived(marginal, state, theta)
        current = weights.next_weights(
            hierarchy, state, before, readmit=count < _READMITTING_ROUNDS
        )
        change = np.abs(current.rows - before.rows).sum() / np.sqrt(before.rows.sum())
        if change < _SETTLED and np.allclose(current.precisions, before.precisions, _ROUGHLY, 0):
            break
    marginal = Marginal(hierarchy, current)
    found = maximise(marginal, state, everything, _TOLERANCE, max_steps - steps, job)
    return marginal, found._replace(steps=steps + found.steps)


def _best(
    hierarchy: Hierarchy, generous: np.ndarray, max_steps: int, job: Job
) -> tuple[Marginal, Maximum]:
    """`_reweighted`, from a second start if that does better under the first one's weights."""
    marginal, found = _reweighted(hierarchy, generous, max_steps, job)
    if (other := start.mirrored(hierarchy, generous, found.state.theta)) is not None:
        everything, state = np.ones(len(hierarchy.fixed), bool), found.state._replace(theta=other)
        rival = maximise(marginal, state, everything, _ROUGHLY, max_steps, job).state
        if rival.value < found.state.value - _ROUGHLY:
            return _reweighted(hierarchy, other, max_steps, job)
    return marginal, found


def _whole_groups(hierarchy: Hierarchy, pooled: np.ndarray, job: Job) -> leverage.Weighted | None:
    """Groups with a wrong covariate of their own. Their effects would hide it, so these are 0."""
    if not hierarchy.incidence:
        return None
    flat, places = given_effects(hierarchy, pooled)
    found = leverage.weigh(flat, pooled[None, places], job, hierarchy.slots)
    aside = (flat.data.counts * (found.weights == 0)).ravel()
    for members in hierarchy.incidence:
        lost, sizes = members @ aside, members @ flat.data.counts.ravel()
        if lost[lost >= _MOSTLY * sizes].sum() > _MOSTLY * aside.sum():
            return found
    return None


def _outlying(marginal: Marginal, flags: list[np.ndarray]) -> dict[str, np.ndarray]:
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


def _levels(
    marginal: Marginal,
    state: State,
    spread: FixedEffectCovariance,
    posterior_sd_ratio: np.ndarray,
    generous: np.ndarray,
    flags: list[np.ndarray],
) -> Levels:
    hierarchy = marginal.hierarchy
    edge, undetermined = np.zeros((2, len(state.theta)), bool)
    edge[hierarchy.fixed], undetermined[hierarchy.fixed] = spread.edge, spread.flat
    raised = edge & np.isin(np.arange(len(edge)), hierarchy.scales)
    return Levels(
        theta=state.theta,
        effects=hierarchy.effects,
        fixed=hierarchy.fixed,
        num_scales=hierarchy.num_scales,
        spread=spread.root,
        gain=spread.gain,
        posterior_sd_ratio=np.nan_to_num(posterior_sd_ratio),
        rows=marginal.weights.rows,
        clusters=hierarchy.row_clusters,
        slopes=marginal.slopes(state),
        root=state.root,
        precisions=marginal.weights.precisions,
        outlying=_outlying(marginal, flags),
        edge=edge,
        flat=undetermined,
        saddle=np.zeros_like(edge),
        interior=hierarchy.as_written(np.where(raised, generous - _BELOW_GENEROUS, state.theta)),
    )


def fit(hierarchy: Hierarchy, job: Job, widen: float) -> Fitted:
    max_steps, data = job.options.max_steps or DEFAULT_STEPS, hierarchy.problem.data
    job.announce("start")
    pooled = start.pooled(hierarchy, job)
    leverage_weights, choices = np.broadcast_to(1.0, data.active.shape), list[Choice]()
    if job.options.adapts and (aside := _whole_groups(hierarchy, pooled, job)):
        leverage_weights = aside.weights
        hierarchy = hierarchy.weighted(aside.problem.data.importance, aside.problem.data.dropped)
        pooled = start.pooled(hierarchy, job)
    generous = start.with_generous_scales(hierarchy, pooled)
    marginal, found = _best(hierarchy, generous, max_steps, job)
    if job.options.adapts:
        job.announce("leverage")
        flat, places = given_effects(hierarchy, found.state.theta)
        more = leverage.weigh(flat, found.state.theta[None, places], job)
        leverage_weights = leverage_weights * more.weights
        choices = [more.choice._replace(reason=leverage.reason(leverage_weights))]
        if not more.weights.all():
            hierarchy = hierarchy.weighted(more.problem.data.importance, more.problem.data.dropped)
            generous = start.with_generous_scales(hierarchy, start.pooled(hierarchy, job))
            marginal, found = _best(hierarchy, generous, max_steps, job)
    outcome, state = classify(found.remaining, _TOLERANCE, max_steps - found.steps), found.state

    job.announce("fit")
    basis = errors.basis_of(marginal.curvature(state), hierarchy.num_coefficients)
    refined = refine.refine(marginal, state, basis, widen, job)
    job.announce("errors")
    curvature = errors.marginal_curvature(marginal, state, basis)
    spread = errors.spread_of(curvature, basis, refined.inefficiency)
    state = marginal.at(state, marginal.slopes(state), refined.values, _TOLERANCE)
    scales = np.isin(hierarchy.fixed, hierarchy.scales) & ~spread.edge
    state = maximise(marginal, state, scales, _TOLERANCE, max_steps, job).state
    theta = hierarchy.as_written(
        marginal.settle(state.theta, state.root, _TOLERANCE, mode=True).theta
    )
    if outcome.converged:
        outcome = classify(refined.remaining, refine.TOLERANCE, 1)
    flat, places = given_effects(
        hierarchy, state.theta * ~hierarchy.plain.program.among(hierarchy.plain.program.effects)
    )
    outcome = separation(flat, state.theta[places]) or outcome

    target = refined.target
    row_weights, flags = weigh_rows(target.loss, theta, leverage_weights)
    shares = 1 - target.loss.inlier_shares * hierarchy.plain.data.kept_shares
    estimated = isinstance(job.options.contamination, str)
    estimate = Estimate(
        theta=theta,
        values=target.problem.space.constrained(theta),
        outcome=outcome,
        exact=False,
        collapsed=np.zeros(theta.size, bool),
        sandwich=None,
        levels=_levels(marginal, state, spread, refined.posterior_sd_ratio, generous, flags),
        sums=target.loss.evaluate(theta, job.seed).sums,
        losses=np.array(refined.losses),
        weights=row_weights,
        flags=flags,
        leverage_weights=leverage_weights,
        reasons=tuple(choice.reason for choice in choices),
        seed=job.seed,
        doubts=(
            *(d for c in choices for d in c.doubts),
            *_unequal(data.survey),
            *minorities(target.problem, shares * estimated),
        ),
    )
    return Fitted(target, estimate)
