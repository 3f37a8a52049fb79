"""Looking a finished fit over for the ways in which it could mislead."""

from dataclasses import replace

import numpy as np

from .._core.status import Outcome, Status
from .._numerics.metric import leverages
from . import joint_mode, likelihood
from .adaptive.labels import class_probabilities
from .descent import descend, seed_noise
from .estimate import Fitted
from .finish import Solution
from .job import Job
from .levels.errors import Levels
from .problem import Problem
from .sandwich import Sandwich

#: A discrete row with less entropy than this is predicted with near certainty.
_CERTAIN = 1e-2
#: A row's leverage over its entropy is about the variance of its linear predictor. Above this, the
#: predictor could be off by several units on the logit or log scale.
_LOOSE = 20
#: A parameter is named if such rows hold this share of the most that they hold of any.
_NAMED = 0.25
#: A parameter has run away if its error is this many times what it is at the first guess.
_LOST = 10
#: Overstating the share of outliers by this much shrinks a Normal's scale by about a sixth.
_HARMLESS_SHARE = 0.05
#: Standard errors within which a fit places the share of outliers well enough for that.
_ROUGHLY = 0.3


def curvature_problems(problem: Problem, shape: Sandwich | Levels, outcome: Outcome) -> list[str]:
    """What the curvature shows, beyond what the outcome has said."""
    names, problems = problem.space.names, []
    if shape.saddle.any() and outcome.status is not Status.SADDLE:
        problems.append("T" + Status.SADDLE.value.format(names(shape.saddle))[1:])
    if shape.flat.any():
        problems.append(
            f"The data do not determine {names(shape.flat)}: the curvature is singular, as with "
            "collinear or constant columns. Their estimates are arbitrary and they have no "
            "standard errors. Drop redundant parameters, or give them priors."
        )
    if shape.edge.any():
        problems.append(
            f"The estimate of {names(shape.edge)} lies at the boundary of its range, so it has no "
            "standard error. The others' errors take it as fixed."
        )
    return problems


def separation(problem: Problem, theta: np.ndarray) -> Outcome | None:
    """Whether a discrete response is predicted so perfectly that coefficients run to infinity."""
    kinds = np.array([response.kind for response in problem.program.responses])
    discrete, data = np.isin(kinds, ("labels", "counts")), problem.data
    if not discrete.any():
        return None
    view = likelihood.view(problem, "excess_nll", theta[None], np.arange(data.num_rows))
    counted = data.active & data.inside
    entropy = view.entropy[0] - (0 if problem.rarity is None else problem.rarity)
    entropy = np.where(counted & discrete, entropy, np.inf)
    perfect = (kinds == "labels") & np.all((view.log_prob[0] > np.log(0.5)) | ~counted, axis=0)
    if not perfect.any() and entropy.min() > _CERTAIN:
        return None
    # Separation leaves a parameter informed only by rows that are nearly certain, yet loose.
    information = problem.information(theta)
    basis = problem.metric(theta, information.values, damped=False).basis
    pull, variances = np.zeros(theta.size), np.sum(basis**2, axis=1)
    for index, weights, roots in information.by_row:
        loose = (leverages(roots[None], basis)[0] > _LOOSE * entropy[index]) | perfect
        along = roots[loose & (weights > 0)].reshape(-1, theta.size) @ basis @ basis.T
        pull += np.sum(along**2, axis=0) / np.where(variances > 0, variances, 1)
    if not perfect.any() and pull.max() < 0.5:
        return None
    return Outcome(Status.SEPARATED, problem.space.names(pull >= _NAMED * pull.max()))


def _has_a_perfect_part(problem: Problem, theta: np.ndarray) -> bool:
    """Whether the yes-or-no part of some response, such as a selection, is never mispredicted."""
    for t, (response, y) in enumerate(zip(problem.program.responses, problem.data.y, strict=True)):
        if response.has_classes and response.kind != "labels":
            right = class_probabilities(problem, t, theta).argmax(axis=1) == y[:, -1]
            if right[problem.data.weights[: len(y), t] > 0].all():
                return True
    return False


def _runaway(problem: Problem, theta: np.ndarray, shape: Sandwich) -> Outcome | None:
    """Whether parameters that the data inform at the first guess have left for where they don't."""
    suspect = shape.flat | _has_a_perfect_part(problem, theta)
    if not (loose := suspect & ~problem.space.bounded).any():
        return None
    here = problem.metric(theta)
    back = problem.metric(np.where(suspect | shape.unknown, problem.data.guess, theta))
    lost = loose & ~back.undetermined & (here.undetermined | (here.lengths > _LOST * back.lengths))
    return Outcome(Status.RUNAWAY, problem.space.names(lost)) if lost.any() else None


def diagnose(solution: Solution) -> Outcome:
    """The solver's outcome, unless the fit has a fault that the solver cannot see."""
    problem, path, shape = solution.target.problem, solution.path, solution.sandwich
    if shape is None:
        return path.outcome
    if found := separation(problem, path.theta) or _runaway(problem, path.theta, shape):
        return found
    if path.outcome.converged and shape.saddle.any():
        return Outcome(Status.SADDLE, problem.space.names(shape.saddle))
    return path.outcome


def overstated_share(fitted: Fitted, job: Job) -> list[str]:
    """A fixed share of outliers that is too high makes the law shrink onto part of the data."""
    (target, estimate), problem = fitted, fitted.problem
    fixed, responses = target.loss.inlier_shares, problem.program.responses
    allowance = _HARMLESS_SHARE + problem.data.num_observations**-0.5
    doubted = (1 - fixed > allowance) & [response.kind != "labels" for response in responses]
    if estimate.exact or not doubted.any():
        return []
    loss = replace(target.loss, inlier_shares=np.where(doubted, np.nan, fixed))
    theta = descend(
        replace(target, loss=loss),
        estimate.theta,
        problem.metric(estimate.theta),
        job,
        tolerance=max(seed_noise(loss), _ROUGHLY),
        max_steps=problem.geometry.refit_steps,
    ).theta
    found = 1 - loss.evaluate(theta, job.seed).sums.inlier_share(loss.inlier_shares)
    return [
        f"contamination={1 - c:.2g} is more than the data show: about {share:.2g} of the rows of "
        f"'{response.name}' are outliers. The fit then describes only part of the good rows, and "
        'its scale and errors are too small. Use contamination="auto".'
        for response, c, share in zip(responses, fixed, found, strict=True)
        if 1 - c - share > allowance
    ]


def minorities(problem: Problem, outlier_shares: np.ndarray) -> list[str]:
    return [
        f"The fit treats {share:.0%} of the rows of '{response.name}' as outliers, so it "
        "describes a minority. The model or its priors do not suit these data."
        for response, share in zip(problem.program.responses, outlier_shares, strict=True)
        if share >= 0.5
    ]


def outcome_of(fitted: Fitted) -> Outcome:
    """The outcome of a fit whose joint mode is itself the answer."""
    if (collapsed := fitted.estimate.collapsed).any():
        return Outcome(Status.COLLAPSED, fitted.problem.space.names(collapsed))
    return fitted.estimate.outcome


def warnings_of(fitted: Fitted, *, for_sampling: bool) -> list[str]:
    """A fit that only calibrates a sampler is not troubled by the faults of a joint mode."""
    problem, estimate = fitted.problem, fitted.estimate
    outcome = estimate.outcome if for_sampling else outcome_of(fitted)
    harmless = outcome.converged or (for_sampling and outcome.status is Status.SADDLE)
    problems = [*([] if harmless else [outcome.advice]), *estimate.doubts]
    if (shape := estimate.sandwich or estimate.levels) and not for_sampling:
        problems += curvature_problems(problem, shape, outcome)
    if estimate.exact:
        problems.append(
            "Most rows lie exactly on the fit, so the scale has fallen to 0, and with it the "
            "standard errors. Every other row counts as an outlier."
        )
    elif not (for_sampling or estimate.levels):
        problems += joint_mode.doubts(fitted)
    estimated = np.isnan(fitted.target.loss.inlier_shares)
    return problems + minorities(problem, np.where(estimated, fitted.outlier_shares, 0))
