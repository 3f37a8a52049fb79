"""The Bayesian bootstrap: refits under Dirichlet weights, many at a time."""

import numpy as np
from tqdm import tqdm

from .._base.errors import warn
from .._base.types import Array
from .._core.data import Data
from .._fit.estimate import Fitted
from .._numerics import lbfgs
from .._numerics.preconditioner import Preconditioner

#: In standard errors from its minimum: where a refit stops, which adds a negligible variance, and
#: where it has failed.
_TOLERANCE, _FAILED = 0.05, 0.5
#: A constrained parameter that moves this far on its unconstrained scale has run to its bound.
_RUNAWAY = 15
#: With this many rows for each parameter, replicates stay near enough to share the fit's nodes.
_ROWS_TO_SHARE_NODES = 50
#: The most replicates on a device at once, and the most numbers in their weights.
_MOST_REPLICATES, _MOST_WEIGHTS = 25, 2**24
#: Stands in for the count of a masked row, since a Gamma's shape must be positive.
_LEAST_COUNT = 1e-3


def _objective(fitted: Fitted, factors: np.ndarray, tilts: np.ndarray) -> lbfgs.Function:
    """The replicates' objectives: each observation's terms times its factor, plus a tilt."""
    (objective, estimate), problem = fitted, fitted.problem
    loss, theta = objective.loss, estimate.theta
    near = problem.data.num_rows > _ROWS_TO_SHARE_NODES * theta.size or not loss.integrand.exact
    anchor = theta if near else None

    def function(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = loss.by_row.reweighted(thetas, anchor, factors, estimate.seed)
        c = found.sums.inlier_share(loss.inlier_shares)
        values = found.sums.value(c) @ objective.rates - np.sum(tilts * (thetas - theta), axis=1)
        gradients = objective.rates @ found.gradient(c) - tilts
        penalties, pulls = zip(*map(problem.space.penalty, thetas), strict=True)
        return values + penalties, gradients + pulls

    return function


def batch_size(fitted: Fitted, most: int = _MOST_REPLICATES) -> int:
    """How many replicates to refit at once."""
    affordable = max(_MOST_WEIGHTS // fitted.problem.data.num_rows, 1)
    return fitted.objective.loss.by_row.batch_of_refits(min(most, affordable))


def refit(
    fitted: Fitted,
    factors: np.ndarray,
    starts: np.ndarray,
    preconditioner: Preconditioner,
    noise: Array | float,
) -> tuple[np.ndarray, np.ndarray]:
    """Thetas under factors (B, n, T or 1) on the rows, and which of them converged."""
    (objective, estimate), problem = fitted, fitted.problem
    # One seed's draws have their own minimum; tilting by their gradient moves it back to the fit.
    # So it does for a multilevel fit, which is no joint mode.
    tilted = (
        objective.loss.random or estimate.random_effects is not None
    ) and estimate.outcome.converged
    offset = np.zeros(problem.size)
    if tilted:
        plain = _objective(fitted, np.ones(factors.shape), offset)
        offset = plain(np.broadcast_to(estimate.theta, starts.shape).copy())[1]
    found = lbfgs.minimise(
        _objective(fitted, factors, offset + noise),
        starts,
        preconditioner,
        radius=problem.radius,
        tolerance=_TOLERANCE,
        max_steps=problem.algebra.refit_steps,
        trust_values=objective.loss.has_value and objective.loss.pairs is None,
    )
    runaway = np.any((np.abs(found.thetas - starts) > _RUNAWAY) & problem.space.bounded, axis=1)
    return found.thetas, (found.remaining < _FAILED) & ~runaway


def _factors(
    data: Data, clusters: np.ndarray | None, rng: np.random.Generator, count: int
) -> np.ndarray:
    if clusters is None:
        counts = np.maximum(data.counts.max(axis=1), _LEAST_COUNT)
        factors = rng.standard_gamma(counts, (count, len(counts)))
        return (factors * counts.sum() / factors.sum(axis=1, keepdims=True) / counts)[..., None]
    # At this concentration the draws' variance has the factor G / (G - 1), as the sandwich has.
    size = clusters.max() + 1
    return size * rng.dirichlet(np.full(size, 1 - 2 / size), count)[:, clusters]


def bootstrap(
    fitted: Fitted, clusters: np.ndarray | None, rng: np.random.Generator, count: int, bar: tqdm
) -> np.ndarray:
    """Thetas (count, p), less the replicates that fail, which are reported."""
    problem, estimate, theta = fitted.problem, fitted.estimate, fitted.estimate.theta
    if estimate.exact:
        return np.tile(theta, (count, 1))
    preconditioner = (
        problem.preconditioner(theta)
        if estimate.sandwich is None
        else estimate.sandwich.preconditioner
    )
    batch, draws = batch_size(fitted), []
    for first in range(0, count, batch):
        factors = _factors(problem.data, clusters, rng, batch)
        # The prior is resampled too, as a sandwich that counts its information would have it.
        noise = problem.algebra.prior_noise(problem, theta, rng.normal(size=(batch, theta.size)))
        found, good = refit(fitted, factors, np.tile(theta, (batch, 1)), preconditioner, noise)
        draws.append(found[: count - first][good[: count - first]])
        bar.update(min(batch, count - first))
    thetas = np.concatenate(draws)
    if not len(thetas):
        raise ValueError(f'All {count} bootstrap refits failed. Try method="nuts".')
    if len(thetas) < count:
        warn(
            f"{count - len(thetas)} of {count} bootstrap refits did not converge and are left "
            "out, so the draws may understate the uncertainty."
        )
    return thetas
