"""A high-breakdown start.

The MMD loss is flat far from the data, and its lowest minimum is not always the robust one. So,
as in MM-regression, the fit starts from an estimate that half of the rows cannot move:

1. Fit the working likelihood from the first guess, damping the surprising rows.
2. Refit on many small random subsets, some of which are free of outliers.
3. Improve the best of these by reweighting. For a Normal response this is an S-estimator.
4. Take back every row that the fit could have predicted, and refit until that set is stable.
"""

import numpy as np

from ..._numerics.trimming import chance_gain, mean, quantile
from .. import likelihood
from ..job import Job
from ..problem import Problem
from . import base
from .policies import Capped, as_given, damped, policy_of
from .sample import Sample, draw_sample, with_rare_rows, with_reference
from .scoring import fisher_scoring
from .subsets import SUBSET_LIMIT, trimmed_fit

#: Scoring steps for a fit that starts near its end.
_REFIT_STEPS = 30
#: Labels are refitted to the rows with less than this many times the median leverage.
_BULK_LEVERAGE = 3
#: Effects can be estimated without their prior if there are this many rows for each.
_ROWS_PER_EFFECT = 1.5


def _for_labels(policy: Capped, starts: np.ndarray, sample: Sample) -> np.ndarray:
    """The starts, unless rows of high leverage have clearly spoilt them for all the others.

    A wrong label is never a gross error in itself, so a few of them at high leverage can hold
    the lowest minimum of the loss.
    """
    problem = policy.problem
    local = problem.algebra.linearise(problem, starts[:1], sample.rows, prior=False)
    h = local.leverages(np.ones(local.view.log_prob.shape))
    low = h < _BULK_LEVERAGE * quantile(h, sample.weights, 0.5)
    bulk = Sample(sample.rows, sample.weights * low[0])
    central = fisher_scoring(policy, starts[:1], bulk, as_given, max_steps=_REFIT_STEPS, prior=True)
    central = fisher_scoring(
        policy, central, sample, policy.readmitted, max_steps=_REFIT_STEPS, prior=True
    )
    view = likelihood.view(
        problem, "excess_nll", np.concatenate([starts[:1], central]), sample.rows
    )
    spoilt, rescued = mean(-view.log_prob, bulk.weights) * np.count_nonzero(bulk.weights)
    by_chance = chance_gain(2 * np.count_nonzero(~problem.held))
    return central if rescued < spoilt - by_chance else starts


def finalists(
    policy: Capped, sample: Sample, plain: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Steps 2 to 4, from the damped fit ``plain``."""
    problem, starts = policy.problem, plain[None]
    sample = with_reference(problem, sample, plain)
    if problem.size <= SUBSET_LIMIT and len(sample.rows) > problem.size + 1:
        if not problem.held.any():  # A few rows cannot fit a hierarchy.
            starts = np.concatenate([trimmed_fit(policy, sample, plain, rng), starts])
    if (larger := with_rare_rows(problem, sample, starts[0], rng)) is not None:
        starts[-1:] = fisher_scoring(
            policy, starts[-1:], larger, damped, max_steps=_REFIT_STEPS, prior=True
        )
        sample = with_reference(problem, larger, starts[-1])
    starts = fisher_scoring(
        policy, starts, sample, policy.readmitted, max_steps=base.MOST_STEPS, prior=True
    )
    if all(response.kind == "labels" for response in problem.program.responses):
        return _for_labels(policy, starts[::-1], sample)
    view = likelihood.view(problem, "excess_nll", starts, sample.rows)
    return starts[[policy.winner(view, sample)]]


def search(problem: Problem, job: Job) -> np.ndarray:
    """Starts (B, p). There are several only where the loss itself must choose among them.

    The problem holds any hyperparameters still; they are set here from unpooled estimates.
    """
    if job.options.init_params is not None:
        return problem.space.unconstrain(dict(job.options.init_params), problem.data.guess)[None]
    rng, policy = np.random.default_rng(job.seed), policy_of(problem)
    sample = draw_sample(problem, policy.sample_size, rng)
    theta = base.valid_guess(problem, sample, rng)
    num_effects = np.count_nonzero(~problem.held)
    if problem.held.any() and problem.data.num_rows > _ROWS_PER_EFFECT * num_effects:
        unpooled = base.damped_fit(policy, sample, theta, prior=False)
        theta = base.best_hyperparameters(problem, unpooled)
    return finalists(policy, sample, base.damped_fit(policy, sample, theta, prior=True), rng)
