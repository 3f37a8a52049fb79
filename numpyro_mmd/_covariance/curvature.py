"""The loss's curvature, and the variance of its gradient."""

from typing import NamedTuple

import numpy as np

from .._objective.loss import PenalisedObjective, mean_of
from .scores import Variance, gradient_variance

#: A simulated Hessian is averaged over seeds until its relative error is about this small.
_HESSIAN_NOISE, _MOST_REPEATS = 0.05, 32
#: The step of a difference, in standard errors, where only the weights of the nodes change.
#: A forward difference errs in every entry, and the errors add up, so it shrinks with their number.
_SMALL_STEP, _FEW_DIRECTIONS = 0.01, 16
#: The same for a difference in a row's predictors, whose errors do not add up.
_ROW_STEP = 1e-3
#: Seeds for a first Hessian, and for the scores: on a steady route, and on a noisy one.
_STEADY_SEEDS, _NOISY_HESSIAN_SEEDS, _NOISY_SCORE_SEEDS = 2, 4, 8
#: With fewer rows than this, their scores' noise does not average out on any route.
_STEADY_ROWS = 500
#: Heavy censoring leaves the share almost free to trade against the tail, and only its bound holds
#: it. So it counts as fixed within this many standard errors of 1.
_NEARLY_ALL = 0.5


class Scoring(NamedTuple):
    """How the rows' scores were found, so that they can be found again."""

    theta: np.ndarray
    c: np.ndarray
    directions: np.ndarray
    seeds: np.ndarray


class Curvature(NamedTuple):
    """Along k directions, with each estimated share profiled out."""

    hessians: np.ndarray  #: (T, k, k), of each response's loss
    variance: Variance  #: under the target's rates
    slopes: (
        np.ndarray
    )  #: (T, k): a row's scores, less these times its score for ``c``, are profiled
    scoring: Scoring
    objective: PenalisedObjective

    @property
    def profile(self) -> np.ndarray:
        """(T, k, k + 1): the same, as a matrix on a row's scores."""
        identity = np.broadcast_to(np.eye(self.slopes.shape[1]), self.hessians.shape)
        return np.append(identity, -self.slopes[:, :, None], axis=2)

    def hessian(self, rates: np.ndarray) -> np.ndarray:
        return np.einsum("t,tij->ij", rates, self.hessians)

    def meat(self, rates: np.ndarray) -> np.ndarray:
        """The variance of the gradient under other rates."""
        ratios, (theta, c, directions, seeds) = rates / self.objective.rates, self.scoring
        if np.allclose(ratios, ratios[0]):
            return ratios[0] ** 2 * self.variance.total
        given = (theta, c, directions, seeds.tolist(), rates, self.slopes)
        return gradient_variance(self.objective.loss, *given).total


def _is_steady(estimates: list[np.ndarray]) -> bool:
    diagonals = np.einsum("rtii->ri", np.array(estimates))
    noise = diagonals.std(axis=0, ddof=1) / np.sqrt(len(estimates))
    size = np.abs(diagonals.mean(axis=0))
    return bool(np.all(noise < _HESSIAN_NOISE * np.maximum(size, np.median(size) / 2)))


def curvature(
    objective: PenalisedObjective, theta: np.ndarray, directions: np.ndarray, seed: int
) -> Curvature:
    """``directions`` (p, k) should each be about one standard error long.

    The Hessian is a difference of gradients with the nodes and draws held still, so that only
    their weights change and a kink in the kernel is not missed. Where the points themselves
    move, a step of a whole standard error averages over the kinks instead. Linear predictors
    need a difference for each of them, and any others one for each direction, which then holds
    the term Σ g ∂²η/∂θ² too.
    """
    loss = objective.loss.alone
    problem, routes = loss.problem, loss.integrand.routes
    moving = any(
        route.kind == "pathwise"
        or (route.kind != "normal" and response.density != "exact")
        or (response.integrated and not route.exact)
        for route, response in zip(routes, problem.program.responses, strict=True)
    )
    noisy = any(route.kind == "score" for route in routes)
    step = 1.0 if moving else _SMALL_STEP * min(_FEW_DIRECTIONS / directions.shape[1], 1)
    # On a log scale, a whole standard error can reach where the curvature is quite another.
    reach = np.abs(directions[problem.space.bounded]).max(axis=0, initial=0)
    steps = step / np.maximum(2 * step * reach, 1)
    at_fit = [loss.evaluate(theta, seed + r) for r in range(_STEADY_SEEDS if loss.random else 1)]
    mean = mean_of(at_fit)
    c = mean.sums.inlier_share(loss.inlier_shares)

    def differences(r: int) -> np.ndarray:
        whole = None if moving else loss.by_row.hessians(theta, c, directions, _ROW_STEP, seed + r)
        if whole is not None:
            return whole

        def gradients(thetas: np.ndarray) -> np.ndarray:
            return np.stack([loss.evaluate(at, seed + r, theta).gradient(c) for at in thetas])

        after = gradients(theta + (moves := (directions * steps).T))
        if moving:
            change = (after - gradients(theta - moves)) / 2
        else:
            centre = at_fit[r] if r < len(at_fit) else loss.evaluate(theta, seed + r)
            change = after - centre.gradient(c)
        return np.moveaxis(change @ directions, 0, -1) / steps

    estimates = [differences(r) for r in range(_NOISY_HESSIAN_SEEDS if noisy else len(at_fit))]
    while loss.random and len(estimates) < _MOST_REPEATS and not _is_steady(estimates):
        estimates.append(differences(len(estimates)))
    hessians = np.mean(estimates, axis=0)
    if loss.has_value:
        hessians = (hessians + hessians.swapaxes(1, 2)) / 2

    steady = problem.data.num_rows >= _STEADY_ROWS and not (noisy or moving)
    num_seeds = len(at_fit) if steady or not loss.random else _NOISY_SCORE_SEEDS
    scoring = Scoring(theta, c, directions, seed + np.arange(num_seeds))
    # An estimated share moves with theta. At its bound of 1 it is as good as fixed.
    cross = 2 * (c[:, None] * mean.grad_a - mean.grad_b) @ directions
    by_theta, bound = cross, 1.0
    if not loss.has_value:  # A censored row's completion moves with theta too, and so does ``b``.
        ends = [loss.evaluate(theta + move, seed, theta).sums for move in (directions * steps).T]
        gaps = [2 * (c * found.a - found.b) for found in (at_fit[0].sums, *ends)]
        by_theta = (np.array(gaps[1:]) - gaps[0]).T / steps
        bound -= _NEARLY_ALL / np.sqrt(problem.data.num_observations)
    freedom = ((np.isnan(loss.inlier_shares) & (c < bound)) / (2 * mean.sums.a))[:, None]
    slope = cross * freedom
    hessians -= slope[:, :, None] * by_theta[:, None, :]
    variance = gradient_variance(
        loss, theta, c, directions, scoring.seeds.tolist(), objective.rates, slope
    )
    return Curvature(hessians, variance, slope, scoring, objective)
