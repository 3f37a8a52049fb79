"""Whether the objective is about quadratic as far out as the Normal approximation's draws go."""

import numpy as np

from .._covariance.sandwich import Sandwich
from .._fit.estimate import Fitted

_DRAWS = 5
#: The draws hold if the objective typically rises by less than this times what its curvature says.
_STEEPEST = 3
#: They are drawn in by this factor at a time, and at most this often.
_SHRINK, _MOST_SHRINKS = 0.7, 30

OVERREACH = (
    "The Normal approximation fails here: the objective is far from quadratic over its draws, as "
    "with a neural network. They were drawn in to {:.2g} of their spread, where the fit is as good "
    'as it should be, so they are only a rough guide. Use method="nuts" or "bootstrap", and give '
    "the draws to predict as posterior_samples."
)


def trusted_share(fitted: Fitted, shape: Sandwich, root: np.ndarray) -> float:
    """The factor on the draws' spread at which the objective rises as it is meant to. Mostly 1."""
    objective, (theta, seed) = fitted.objective, (fitted.estimate.theta, fitted.estimate.seed)
    if not (objective.loss.has_value and shape.bread is not None):
        return 1.0
    steps = np.random.default_rng(0).normal(size=(_DRAWS, root.shape[1])) @ root.T
    meant = np.sum(np.linalg.lstsq(shape.preconditioner.matrix(), steps.T)[0] ** 2, axis=0) / 2
    least = objective(theta, seed)[0]

    def ratios(share: float, meant: np.ndarray) -> np.ndarray:
        rises = np.array([objective(theta + share * step, seed)[0] for step in steps]) - least
        return np.nan_to_num(rises, nan=np.inf) / np.maximum(meant, 1)

    if np.median(ratios(1, meant)) < _STEEPEST:
        return 1.0
    # The curvature cannot be trusted then, but a posterior's draws rise by 1/2 per direction.
    meant, shares = np.minimum(meant, root.shape[1] / 2), _SHRINK ** np.arange(1, _MOST_SHRINKS)
    return next((share for share in shares if ratios(share, meant).max() < 1), shares[-1])
