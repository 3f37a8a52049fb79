"""A prior that the data contradict.

A bounded loss cannot outweigh a light-tailed prior: it would call the rows outliers instead. So the
stages see each prior with a heavy tail, and the model's own is put back here. Where the loss would
give way to it much further than a likelihood does, the fit becomes the ordinary one without the
outliers.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from .._base.errors import listing
from .._base.status import Verdict, failed_if
from .._kernels.gradients import Route
from .._objective.bandwidth import row_scales
from .._objective.comparison import side_by_side
from .._objective.tuning import ALARMING_SD, CONFLICT, GIVING_WAY_SE, SINKING_SE
from .bandwidth.pilot import at_factors, first_loss
from .bandwidth.rating import rated
from .outliers import weigh_rows
from .screening.responses import in_the_tails
from .solve import solve
from .start.base import MOST_STEPS
from .start.policies import as_given, policy_of
from .start.sample import draw_sample
from .start.scoring import fisher_scoring
from .state import FitState


def _extra(state: FitState) -> np.ndarray:
    """The gradient that softening took from the prior."""
    space = state.problem.space
    return space.as_given.penalty(state.theta)[1] - space.penalty(state.theta)[1]


def _gives_way(state: FitState) -> bool:
    """Whether the loss and the likelihood would answer the softened priors' full pull unlike."""
    problem, theta, shape = state.problem, state.theta, state.sandwich
    own, extra = problem.space.as_given.penalty(theta)[1], _extra(state)
    if not state.outcome.converged:
        return True
    if shape is None:
        return False
    pull, efficient = own * ~np.isclose(own, own - extra, atol=0), problem.preconditioner(theta)
    gap = shape.newton_step(pull) + efficient.push(efficient.pull(pull))
    # The loss is quadratic only while the rows' laws move by a fraction of their spread.
    far = np.linalg.norm(efficient.pull(extra)) > ALARMING_SD * np.sqrt(problem.data.total)
    return bool(far or np.any(np.abs(gap) > GIVING_WAY_SE * efficient.lengths))


def _sank(state: FitState) -> bool:
    """Whether a scale has followed its prior from the start, by over a standard error.

    The loss levels off as a scale falls, so with few rows even a heavy tail can take it to 0.
    """
    problem, start = state.problem, state.start
    if not (pull := problem.space.penalty(start)[1] * problem.space.bounded).any():
        return False
    errors = problem.preconditioner(start).lengths
    followed = (start - state.theta) * np.sign(pull) > errors
    return bool(np.any(followed & (np.abs(pull) * errors > SINKING_SE)))


def _without_outliers(state: FitState) -> FitState:
    """A likelihood needs the few clean rows that are flagged, so a row must fail a test too."""
    data, (loss, at) = state.problem.data, state.written.local
    kept, every = data.importance.copy(), list(range(len(data.y)))
    wrong = in_the_tails(loss.problem, row_scales(loss.problem, at), every) | ~data.inside
    for t, flags in enumerate(weigh_rows(loss, at, state.leverage_weights)[1]):
        kept[: len(flags), t] *= ~(flags & wrong[: len(flags), t])
    routes = (Route("fisher"),) * len(data.y)
    state = replace(state, model=state.model.weighted(kept, data.dropped), fisher=routes)
    return state.noting("the ordinary fit without the outliers, since the prior pulls hard")


def _verdict(before: FitState, after: FitState) -> Verdict:
    """Box's check: under a right prior, the two squared distances to the fit add up to a χ².

    A conflict matters if it moves the site's entries by a standard error, as a root mean square.
    """
    (space, first), last = before.model.whole(before.theta), after.model.whole(after.theta)[1]
    names, efficient = space.softened_at(first), before.problem.preconditioner(before.theta)
    problem, step = before.problem, after.theta - before.theta
    of_data = problem.algebra.along(problem.information(before.theta).values, step[:, None])
    of_data += step @ problem.space.hessian(before.theta) @ step  # Any effects' law is in this.
    distance = of_data + 2 * sum(space.rises(last)[name] for name in names)
    freedom = np.count_nonzero(space.program.among(names))
    # The square of the prior's move, in standard errors. That of a group scale is known only after.
    moved = (space.as_given.penalty(first)[1] - space.penalty(first)[1]) @ (first - last)
    moved = max(moved, np.sum(efficient.pull(_extra(before)) ** 2))
    if not names or distance < stats.chi2.isf(CONFLICT, freedom) or moved < freedom:
        return failed_if([])
    shown = 1.0 * space.program.among(names)
    return failed_if([
        f"The data contradict the prior of {listing(names)}, and this fit is a compromise. Under "
        f"a prior with heavy tails, about {side_by_side(space, last, first, shown)}. Check that "
        "prior's units, or widen it."
    ])  # fmt: skip


def meet_the_prior(first: FitState) -> FitState:
    space, at = first.model.whole(first.theta)
    if sank := bool(space.bases) and _sank(first):
        first = rated(first_loss(replace(first, theta=first.start)))
        first = replace(first, written=first.model.as_written(first))
    elif first.scales.exact or not space.softened_at(at):
        return first
    state = _without_outliers(first) if (ordinary := sank or _gives_way(first)) else first
    model, theta = state.model.under_own_prior(first.theta, first.context)
    if ordinary:
        policy = policy_of(model.problem)
        sample = draw_sample(model.problem, policy.sample_size)
        theta = fisher_scoring(
            policy, theta[None], sample, as_given, max_steps=MOST_STEPS, prior=True
        )[0]
    unsolved = FitState(context=state.context, model=model)
    state = replace(state, model=model, theta=theta, loss=unsolved.loss, outcome=unsolved.outcome)
    state = at_factors(first_loss(state), first.factors)
    state = replace(state, loss=replace(state.loss, pairs=None if ordinary else first.loss.pairs))
    state = solve(rated(state))
    return replace(state, written=state.model.as_written(state)).noting(
        prior=_verdict(first, state)
    )
