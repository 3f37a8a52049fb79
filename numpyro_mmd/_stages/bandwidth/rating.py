"""What turns a loss into an objective: each response's inlier share, and a first learning rate."""

from dataclasses import replace

import numpy as np

from ..._covariance.sandwich import of_coefficients
from ..._covariance.scores import gradient_variance
from ..._objective.options import Options
from ..._objective.problem import Problem
from ..state import FitState

#: A rate is first guessed as if the loss were this efficient. The sandwich corrects it.
_TYPICAL_EFFICIENCY = 0.9


def inlier_shares(problem: Problem, options: Options) -> np.ndarray:
    """Each response's fixed ``c``, or NaN where it is estimated."""
    if not isinstance(options.contamination, str):
        # Rows that were set aside are among those outliers.
        return np.minimum((1 - float(options.contamination)) / problem.data.kept_shares, 1)
    # A few labels cannot tell a share of outliers from a flatter law.
    return np.array([1.0 if r.kind == "labels" else np.nan for r in problem.program.responses])


def rated(state: FitState) -> FitState:
    """With the rate at which the loss's gradient varies about as much as a likelihood's does."""
    loss, theta, problem = state.loss, state.theta, state.problem
    preconditioner = problem.preconditioner(theta, state.information)
    directions = problem.algebra.directions(problem, preconditioner)
    use = of_coefficients(directions, problem.space.bounded)
    expected = problem.algebra.along(state.information, directions[:, use])
    c = np.where(np.isnan(loss.inlier_shares), 1, loss.inlier_shares)
    variance = gradient_variance(loss, theta, c, directions, [state.context.seed])
    found = variance.by_response[:, use].sum()
    rate = np.sqrt(_TYPICAL_EFFICIENCY * expected / found) if found > 0 and expected > 0 else 1.0
    if variance.undefined.any():
        loss = replace(loss, problem=problem.without(variance.undefined))
    rates = loss.unless_known(np.full(len(c), rate))
    return replace(state, loss=loss, rates=rates, preconditioner=preconditioner)
