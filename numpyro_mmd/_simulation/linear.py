"""Each row's expected features near one theta, and the Gauss-Newton step that they give.

Slopes are per step. The steps are the columns of a matrix, so that they can follow the directions
in which the parameters are correlated.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._core.program import TINY
from .._objective.linearisation import prior_root
from .._objective.problem import Problem
from .features import Window, features, kernel_sums, quantiles
from .sampler import BATCH, Sampler

#: At about this learning rate the loss curves as a log-likelihood does.
RATE = 3.0
#: On the way to the fit, a law may not give up more than the rest of the rows.
_LEAST_SHARE = 0.55
#: Noise is taken to be at most this share of a curvature, and any curvature to be this large.
_MOST_NOISE, _LEAST_CURVATURE = 0.7, 1e-3
#: The rows' moves only serve a working likelihood, so this many batches are enough for them.
_MOVE_BATCHES = 4
#: The third and the sixth of eight Normal draws lie this many standard deviations apart.
_INNER_RANGE = 0.946


class Linear(NamedTuple):
    """The leading axis holds two independent estimates, whose product has no bias from noise."""

    seen: np.ndarray  #: (n, K), the observations' features
    mean: np.ndarray  #: (2, n, K)
    first: np.ndarray  #: (2, p, n, K): half the difference between the two ends of each step
    second: np.ndarray  #: (2, p, n, K): their mean, less `mean`


class Moves(NamedTuple):
    """What each step does to the rows' centres, in spreads, and to their log spreads: (p, n, d)."""

    location: np.ndarray
    log_scale: np.ndarray


def _summary(batch: np.ndarray, spread: Window) -> np.ndarray:
    """A centre and a spread of eight draws that exist however heavy the tails are."""
    inner = quantiles(spread.without_atom(batch), [2 / 7, 3 / 7, 4 / 7, 5 / 7])
    return np.stack([inner.mean(axis=0), (inner[-1] - inner[0]) / _INNER_RANGE])


def mean_features(draws: np.ndarray, window: Window) -> np.ndarray:
    batches = np.split(draws, len(draws) // BATCH)
    sums = np.sum([kernel_sums(batch, window) for batch in batches], axis=0, dtype=float)
    return features(sums * (2 / len(draws)), draws.shape[-1])


def linearise(
    sampler: Sampler,
    theta: np.ndarray,
    steps: np.ndarray,
    seeds: list[int],
    spread: Window,
    windows: list[Window],
    *,
    pathwise: bool = False,
) -> tuple[list[Linear], Moves]:
    """One `Linear` for each window, all from the same draws."""
    y, p = sampler.problem.data.y[0], len(theta)
    seen = [kernel_sums(y[None], window)[0].astype(float) for window in windows]
    at = np.zeros((len(windows), 2, *seen[0].shape))
    first, second = np.zeros((2, len(windows), 2, p, *seen[0].shape))
    moves = np.zeros((2, p, *y.shape))
    for seed in seeds:
        batch = sampler.batch(theta, seed)
        centres = [kernel_sums(batch, window) for window in windows]
        at += centres
        for j, step in enumerate(steps.T):
            ahead, behind, share = sampler.ends(theta, step, seed, pathwise=pathwise)
            if seed in seeds[:_MOVE_BATCHES]:
                change = (_summary(ahead, spread) - _summary(behind, spread)) / (2 * share)
                moves[:, j] += np.where(np.isfinite(change), change, 0)
            for k, window in enumerate(windows):
                up, down = kernel_sums(ahead, window), kernel_sums(behind, window)
                first[k, :, j] += (up - down) / (2 * share)
                second[k, :, j] += (up + down) / 2 - centres[k]
    each, d = 2 / (BATCH * len(seeds)), y.shape[1]
    found = [
        Linear(features(own, d), *(features(each * sums, d) for sums in rest))
        for own, *rest in zip(seen, at, first, second, strict=True)
    ]
    return found, Moves(*(moves / (len(seeds[:_MOVE_BATCHES]) * spread.scale)))


def inner(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(p, p): the weighted sum over rows of the dot products of slopes (p, n, K)."""
    product = (left * weights[:, None]).reshape(len(left), -1) @ right.reshape(len(right), -1).T
    return (product + product.T) / 2


def row_losses(
    mean: np.ndarray, seen: np.ndarray, weights: np.ndarray, fixed: float
) -> tuple[np.ndarray, float]:
    """Each row's weighted term of the loss, and the share ``c``: ``fixed``, or else the best."""
    a, b = np.sum(mean[0] * mean[1], axis=1), np.sum(mean.mean(axis=0) * seen, axis=1)
    best = np.clip(weights @ b / (weights @ a + TINY), _LEAST_SHARE, 1)
    c = float(best if np.isnan(fixed) else fixed)
    return RATE * weights * (c**2 * a - 2 * c * b), c


class Newton(NamedTuple):
    """Of the rated loss and the prior, per step."""

    scores: np.ndarray  #: (n, p)
    gradient: np.ndarray
    hessian: np.ndarray
    noisy: np.ndarray  #: the Hessian with the slopes' noise in it, which makes it positive

    @classmethod
    def of(
        cls, linear: Linear, problem: Problem, theta: np.ndarray, steps: np.ndarray, fixed: float
    ) -> "Newton":
        weights, (seen, mean, first, _) = problem.data.weights[:, 0], linear
        c, slopes, centre = row_losses(mean, seen, weights, fixed)[1], first.mean(0), mean.mean(0)
        scores = (
            RATE * c * weights[:, None] * np.einsum("hpnk,hnk->np", first, c * mean[::-1] - seen)
        )
        prior = prior_root(problem, theta) @ steps
        common = prior.T @ prior
        if np.isnan(fixed) and _LEAST_SHARE < c < 1:
            cross = np.einsum("pnk,nk,n->p", slopes, centre, weights) / (
                weights @ (centre**2).sum(1)
            )
            size = weights @ (centre**2).sum(axis=1)
            common -= 2 * RATE * c**2 * size * np.outer(cross, cross)
            by_share = weights * np.sum(centre * (c * centre - seen), axis=1)
            scores -= 2 * RATE * c * np.outer(by_share, cross)
        return cls(
            scores,
            scores.sum(axis=0) + problem.space.penalty(theta)[1] @ steps,
            2 * RATE * c**2 * inner(first[0], first[1], weights) + common,
            2 * RATE * c**2 * inner(slopes, slopes, weights) + common,
        )

    def _signal(self) -> tuple[np.ndarray, np.ndarray]:
        """The share that is not noise in each of some directions, of unit noisy curvature."""
        ridge = _LEAST_CURVATURE * np.eye(len(self.noisy))
        (values, vectors) = linalg.eigh(self.noisy)
        return linalg.eigh(self.hessian + ridge, vectors * values.clip(0) @ vectors.T + ridge)

    @property
    def least_signal(self) -> float:
        return float(self._signal()[0].min())

    @property
    def denoised(self) -> np.ndarray:
        """The Hessian, kept positive."""
        shares, directions = self._signal()
        inverse = np.linalg.inv(directions)
        return inverse.T * np.clip(shares, 1 - _MOST_NOISE, 1) @ inverse
