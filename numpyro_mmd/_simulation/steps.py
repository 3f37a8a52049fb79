"""The steps of the differences: long enough to beat the noise, and short enough to be linear."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._core.program import TINY
from .._jax.devices import fetch
from .._objective.problem import Problem
from .linear import Linear, inner

#: A first step moves a linear predictor by at most this much. Steps grow, so as never to ask a
#: sampler for something enormous.
_FIRST = 0.1
#: The most that a step may grow or shrink by in a round.
_GROWTH = 8
#: The longest step on the unconstrained scale of a constrained parameter, and the longest of any
#: other beside its own size.
_LONGEST_BOUNDED, _LONGEST = 0.8, 1e6
#: A second difference this large means that the step has left the kernel's reach.
_SATURATED = 0.3
#: Standard errors by which a measured square must exceed 0 to count.
_ERRORS = 2
_RIDGE = 1e-6
#: A move counts a step of little effect as at most this many.
_MOST_CAUTION = 4


class Aim(NamedTuple):
    #: The change in a typical row's features. 0.4 is a Normal's for one standard deviation.
    change: float
    #: The most that the second difference may be of the first. The curvature of the loss is then
    #: understated by two thirds of this squared.
    bend: float


class Steps(NamedTuple):
    matrix: np.ndarray  #: (p, p), a step in each column
    settled: bool = False  #: none had to grow or shrink much
    usable: bool = False  #: the steps before these were short enough to give slopes


def first_steps(problem: Problem) -> Steps:
    arrays = [array for arrays in problem.data.named.values() for array in arrays]
    covariates = [a for name in problem.data.covariates for a in problem.data.named[name]] or arrays
    largest = max([1.0, *(float(np.nanmax(np.abs(1.0 * fetch(a)))) for a in covariates)])
    return Steps(np.diag(np.where(problem.space.bounded, _FIRST, _FIRST / largest)))


def longest_steps(problem: Problem, theta: np.ndarray) -> np.ndarray:
    return np.where(problem.space.bounded, _LONGEST_BOUNDED, _LONGEST * (1 + np.abs(theta)))


def mean_squares(halves: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step, a typical row's squared change in features, and the margin of that."""
    squares = np.einsum("pnk,pnk->pn", *halves)
    mean = squares @ shares
    return mean, _ERRORS * np.sqrt((squares - mean[:, None]) ** 2 @ shares**2)


def _uncorrelated(slopes: np.ndarray, shares: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The blend (p, p) that takes from each step what the stronger ones can do."""
    gram = inner(slopes, slopes, shares)[order][:, order]
    factor = np.linalg.cholesky(gram + np.diag(_RIDGE * np.diag(gram) + TINY), upper=True)
    blend = np.empty_like(gram)
    blend[np.ix_(order, order)] = linalg.solve_triangular(factor, np.diag(np.diag(factor)))
    return blend


def caution(linear: Linear, problem: Problem, aim: Aim) -> np.ndarray:
    """How many steps each one counts as in a move.

    One that does little was cut short by a bend, beyond which a shape may have no effect at all.
    """
    shares = problem.data.weights[:, 0] / problem.data.weights.sum()
    effects = np.sqrt(np.maximum(*mean_squares(linear.first, shares)) + TINY)
    return np.clip(min(aim.change, effects.max()) / effects, 1, _MOST_CAUTION)


def next_steps(
    steps: Steps, linear: Linear, problem: Problem, theta: np.ndarray, aim: Aim
) -> Steps:
    shares = problem.data.weights[:, 0] / problem.data.weights.sum()
    first = np.sqrt(np.maximum(*mean_squares(linear.first, shares)) + TINY)
    second = np.sqrt(np.maximum(np.subtract(*mean_squares(linear.second, shares)), TINY**2))
    usable, matrix, left = second.max() < _SATURATED, steps.matrix, first
    if usable:
        blend = _uncorrelated(linear.first.mean(axis=0), shares, np.argsort(-first))
        blended = np.einsum("hpnk,pq->hqnk", linear.first, blend, optimize=True)
        matrix, left = matrix @ blend, np.sqrt(np.maximum(*mean_squares(blended, shares)) + TINY)
    factors = np.minimum(aim.change / left, aim.bend * first / second).clip(1 / _GROWTH, _GROWTH)
    factors[second >= _SATURATED] = 1 / _GROWTH
    longest = longest_steps(problem, theta)
    factors = np.minimum(factors, 1 / np.max(np.abs(matrix) / longest[:, None], axis=0))
    settled = usable and np.abs(np.log(factors)).max() < np.log(_GROWTH) / 2
    return Steps(matrix * factors, bool(settled), bool(usable))
