"""From the first guess to a damped likelihood fit, which wild responses cannot drag far."""

import numpy as np

from ..._base.errors import which_rows
from ..._numerics import lbfgs
from ..._objective import likelihood
from ..._objective.problem import Problem
from .policies import Capped, damped
from .sample import Sample
from .scoring import fisher_scoring

#: Parameters that no row informs at the first guess, such as equal hidden units, move this far.
_SYMMETRY_BREAKING = 0.3
#: Where the model is undefined at the first guess, `_TRIALS` points are tried at each distance.
_TRIALS, _DISTANCES = 32, (0.01, 1, 10)
#: Enough scoring steps to cross many orders of magnitude.
MOST_STEPS = 60
#: Hyperparameters get rounds of a few long steps, since their prior is far from quadratic.
_HYPER_ROUNDS, _HYPER_STEPS, _HYPER_RADIUS, _HYPER_TOLERANCE = 20, 5, 1e3, 0.1
#: A scale that falls this far on the log scale had nothing to hold it up.
_VANISHED = 20


def valid_guess(problem: Problem, sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """The first guess, moved if the model is undefined or symmetric there."""
    algebra, guess = problem.algebra, problem.data.guess
    local = algebra.linearise(problem, guess[None], sample.rows, prior=False)
    blind = algebra.diagonal(local.information(np.ones(local.by_row.log_prob.shape))[0]) == 0
    theta = guess + _SYMMETRY_BREAKING * rng.normal(size=problem.size) * (blind & ~problem.held)

    def undefined(trials: np.ndarray) -> np.ndarray:
        entropy = likelihood.by_row(problem, "excess_nll", trials, sample.rows).entropy
        return (np.isinf(entropy) & (sample.weights > 0)).any(axis=2)

    always = undefined(theta[None])[0]
    for distance in _DISTANCES if always.any() else ():
        shifts = distance * rng.normal(size=(_TRIALS, theta.size)) * ~problem.held
        trials = theta + np.concatenate([shifts, np.abs(shifts)])
        rows = undefined(trials)
        if not rows.any(axis=1).all():
            return trials[rows.sum(axis=1).argmin()]
        always = always & rows.all(axis=0)
    if always.any():
        rows = np.isin(np.arange(problem.data.num_rows), sample.rows[always])
        raise ValueError(
            "The model's distribution is undefined at every trial value of the parameters, in "
            f"{which_rows(rows)}. Look for a log or a root of a negative number there, or give "
            "init_params."
        )
    return theta


def damped_fit(policy: Capped, sample: Sample, theta: np.ndarray, *, prior: bool) -> np.ndarray:
    return fisher_scoring(policy, theta[None], sample, damped, max_steps=MOST_STEPS, prior=prior)[0]


def best_hyperparameters(problem: Problem, start: np.ndarray) -> np.ndarray:
    """The held parameters at their prior's mode, given the others."""
    free, theta = problem.holding(~problem.held), start
    for _ in range(_HYPER_ROUNDS):
        found = lbfgs.minimise(
            lbfgs.single(problem.space.penalty),
            theta[None],
            free.algebra.preconditioner(free, theta, None, damped=True, prior=True),
            radius=_HYPER_RADIUS,
            tolerance=_HYPER_TOLERANCE,
            max_steps=_HYPER_STEPS,
        )
        theta = found.thetas[0]
        if found.moved[0] < _HYPER_TOLERANCE:
            break
    return np.where(problem.space.bounded & (theta < start - _VANISHED), start, theta)
