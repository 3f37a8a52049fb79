"""Discrete responses that are predicted so well that coefficients run to infinity."""

import numpy as np
from scipy import special

from .._base.status import Outcome, Status
from . import likelihood
from .problem import Problem

#: A discrete row with less entropy than this is predicted with near certainty.
_CERTAIN = 1e-2
#: A row's leverage over its entropy is about the variance of its linear predictor. Above this, the
#: predictor could be off by several units on the logit or log scale.
_LOOSE = 20
#: A parameter is named if such rows hold this share of the most that they hold of any.
_NAMED = 0.25


def separated(problem: Problem, theta: np.ndarray) -> Outcome | None:
    """Whether a discrete response or censoring is so predictable that no estimate is finite."""
    kinds = np.array([response.kind for response in problem.program.responses])
    discrete, data = np.isin(kinds, ("labels", "counts")), problem.data
    if not discrete.any() and data.censored is None:
        return None
    by_row = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(data.num_rows))
    counted = (data.weights > 0) & data.inside
    entropy = by_row.entropy[0] - (0 if problem.rarity is None else problem.rarity)
    entropy = np.where(counted & discrete, entropy, np.inf)
    if data.censored is not None:  # Whether a row is censored is a label.
        chances = -np.expm1(by_row.log_prob[0])
        own = np.where(chances < 0.5, special.entr(chances) + special.entr(1 - chances), np.inf)
        entropy = np.where(counted & (data.censored != 0), own, entropy)
    perfect = (kinds == "labels") & np.all((by_row.log_prob[0] > np.log(0.5)) | ~counted, axis=0)
    if not perfect.any() and entropy.min() > _CERTAIN:
        return None
    # Separation leaves a parameter informed only by rows that are nearly certain, yet loose.
    preconditioner = problem.preconditioner(theta, damped=False)
    known = preconditioner._replace(undetermined=np.zeros(theta.size, bool))
    loose = (problem.algebra.leverages(problem, theta, known) > _LOOSE * entropy) | perfect
    if not loose.any():
        return None
    shares = problem.algebra.variance_shares(problem, theta, preconditioner, loose)
    if not perfect.any() and shares.max() < 0.5:
        return None
    return Outcome(Status.SEPARATED, problem.space.names(shares >= _NAMED * shares.max()))


def is_perfect(problem: Problem, theta: np.ndarray) -> bool:
    """Whether every response is of labels, and all are predicted with near certainty."""
    if any(response.kind != "labels" for response in problem.program.responses):
        return False
    by_row = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(problem.data.num_rows))
    log_probs = by_row.log_prob[0][problem.data.weights > 0]
    return bool(log_probs.min() > np.log(0.5) and np.median(log_probs) > -(_CERTAIN**2))
