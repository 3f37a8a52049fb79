"""A high-breakdown start.

The MMD loss is flat far from the data, and its lowest minimum is not always the robust one. So,
as in MM-regression, the fit starts from an estimate that half of the rows cannot move:

1. Fit the working likelihood from the first guess, damping the surprising rows.
2. Refit on many small random subsets, some of which are free of outliers.
3. Improve the best of these by reweighting. For a Normal response this is an S-estimator.
4. Take back every row that the fit could have predicted, and refit until that set is stable.
"""

from dataclasses import replace

import numpy as np

from ..._numerics.trimming import chance_gain, mean, quantile
from ..._objective import likelihood
from ..._objective.context import RunContext
from ..._objective.problem import Problem
from ..._objective.tuning import ROWS_PER_COEFFICIENT
from . import base
from .gap import without_a_cluster
from .policies import Capped, as_given, damped, policy_of
from .referee import is_by_chance
from .sample import Sample, draw_sample, with_rare_rows, with_reference
from .scoring import fisher_scoring
from .subsets import SUBSET_LIMIT, trimmed_fit

#: Scoring steps for a fit that starts near its end.
_REFIT_STEPS = 30
#: In standard deviations of a row. The last step ends this near its own fixed point.
_TOLERANCE = 0.005
#: Labels are refitted to the rows with less than this many times the median leverage.
_BULK_LEVERAGE = 3
#: Effects can be estimated without their prior if there are this many rows for each.
_ROWS_PER_EFFECT = 1.5


def _for_labels(policy: Capped, plain: np.ndarray, sample: Sample) -> np.ndarray:
    """The damped fit, unless rows of high leverage have clearly spoilt it for all the others.

    A wrong label is never a gross error in itself, so trimming would only sharpen the fit.
    """
    problem = policy.problem
    local = problem.algebra.linearise(problem, plain[None], sample.rows, prior=False)
    h = local.leverages(np.broadcast_to(sample.weights, local.by_row.log_prob.shape))
    low = h < _BULK_LEVERAGE * quantile(h, sample.weights, 0.5)
    bulk = Sample(sample.rows, sample.weights * low[0])
    central = fisher_scoring(
        policy, plain[None], bulk, as_given, max_steps=_REFIT_STEPS, prior=True
    )
    central = fisher_scoring(
        policy, central, sample, policy.readmitted, max_steps=_REFIT_STEPS, prior=True
    )
    by_row = likelihood.by_row(problem, "excess_nll", np.stack([plain, central[0]]), sample.rows)
    spoilt, rescued = mean(-by_row.log_prob, bulk.weights) * np.count_nonzero(bulk.weights)
    by_chance = chance_gain(2 * np.count_nonzero(~problem.held))
    return central[0] if rescued < spoilt - by_chance else plain


def finalists(
    policy: Capped, sample: Sample, plain: np.ndarray, rng: np.random.Generator, *, subsets: bool
) -> np.ndarray:
    """Steps 2 to 4, from the damped fit ``plain``."""
    problem, starts = policy.problem, plain[None]
    labels = all(response.kind == "labels" for response in problem.program.responses)
    sample = with_reference(problem, sample, plain)
    # A few rows cannot fit a hierarchy.
    subsets &= not (labels or problem.held.any())
    if subsets and problem.size <= SUBSET_LIMIT and len(sample.rows) > problem.size + 1:
        starts = np.concatenate([trimmed_fit(policy, sample, plain, rng), starts])
    if (larger := with_rare_rows(problem, sample, starts[0], rng)) is not None:
        starts[-1:] = fisher_scoring(
            policy, starts[-1:], larger, damped, max_steps=_REFIT_STEPS, prior=True
        )
        sample = with_reference(problem, larger, starts[-1])
    if labels:
        return _for_labels(policy, starts[0], sample)
    starts = fisher_scoring(
        policy,
        starts,
        sample,
        policy.readmitted,
        max_steps=base.MOST_STEPS,
        prior=True,
        tolerance=_TOLERANCE,
    )
    best = starts[
        policy.winner(likelihood.by_row(problem, "excess_nll", starts, sample.rows), sample)
    ]
    best = starts[-1] if is_by_chance(problem, best, starts[-1]) else best
    return without_a_cluster(policy, sample, best)


def _ended_early(problem: Problem) -> Problem:
    """As if the study had ended before its latest times, for which a wrong shape would make room.

    A censored row is censored then. An event cannot be made censored, and is left out.
    """
    data, late = problem.data, problem.data.beyond_follow_up(ROWS_PER_COEFFICIENT * problem.size)
    if data.censored is None or not late.any():
        return problem
    ends = [(y[~late[: len(y), t]], late[: len(y), t, None]) for t, y in enumerate(data.y)]
    y = tuple(
        np.where(rows, values.clip(early.min(axis=0), early.max(axis=0)), values)
        for values, (early, rows) in zip(data.y, ends, strict=True)
    )
    importance = data.importance * ~(late & (data.censored == 0))
    return replace(problem, data=replace(data, y=y, importance=importance))


def search(problem: Problem, context: RunContext) -> np.ndarray:
    """The problem holds any hyperparameters still; they are set here from unpooled estimates.

    A start that the user gives takes the place of steps 1 to 3 or, for a fixed objective, of all.
    """
    problem = _ended_early(problem)
    rng, policy, given = np.random.default_rng(0), policy_of(problem), context.options.init_params
    if given is not None:
        theta = problem.space.unconstrain(dict(given), problem.data.guess)
        if not context.options.adapts:
            return theta
    sample = draw_sample(problem, policy.sample_size, balanced=True)
    if given is not None:
        labels = all(response.kind == "labels" for response in problem.program.responses)
        theta = base.damped_fit(policy, sample, theta, prior=True) if labels else theta
        return finalists(policy, sample, theta, rng, subsets=False)
    theta = base.valid_guess(problem, sample, rng)
    num_effects = np.count_nonzero(~problem.held)
    if problem.held.any() and problem.data.num_rows > _ROWS_PER_EFFECT * num_effects:
        unpooled = base.damped_fit(policy, sample, theta, prior=False)
        theta = base.best_hyperparameters(problem, unpooled)
    plain = base.damped_fit(policy, sample, theta, prior=True)
    return finalists(policy, sample, plain, rng, subsets=True)
