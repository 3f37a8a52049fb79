"""The calibrated objective, its curvature, and the variance of its gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .loss import Loss, Moments
from .space import Space

#: A simulated Hessian is averaged over seeds until its relative error is about this small.
_HESSIAN_NOISE = 0.05
_MOST_REPEATS = 32


@dataclass(frozen=True, eq=False)
class Target:
    """Each response's loss times its learning rate, plus the prior's penalty.

    At the right rates this behaves like a negative log-posterior.
    """

    loss: Loss
    space: Space
    rates: np.ndarray

    def combine(self, moments: Moments, theta: np.ndarray) -> tuple[float, np.ndarray]:
        c = moments.share(self.loss.shares)
        penalty, pull = self.space.penalty(theta)
        return self.rates @ moments.value(c) + penalty, self.rates @ moments.gradient(c) + pull

    def __call__(self, theta: np.ndarray, seed: int) -> tuple[float, np.ndarray]:
        return self.combine(self.loss.moments(theta, seed), theta)


class Curvature(NamedTuple):
    """Along k directions, with each estimated share profiled out."""

    hessians: np.ndarray  #: (T, k, k), of each response's loss
    variance: np.ndarray  #: (T, k, T, k), of the responses' gradients

    def hessian(self, rates: np.ndarray) -> np.ndarray:
        return np.einsum("t,tij->ij", rates, self.hessians)

    def meat(self, rates: np.ndarray) -> np.ndarray:
        return np.einsum("s,t,sitj->ij", rates, rates, self.variance)


def gradient_variance(
    loss: Loss, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seeds: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of outer products of the rows' `Loss.influences`, and the rows that overflow.

    With several seeds, products are taken between independent halves of them, so that Monte
    Carlo noise does not inflate the variance.
    """
    data, size = loss.source.data, len(c) * (directions.shape[1] + 1)
    variance, undefined = np.zeros((size, size)), np.zeros(data.size, bool)
    for parts in zip(*(loss.influences(theta, c, directions, seed) for seed in seeds), strict=True):
        index, terms = parts[0][0], [values for _, values in parts]
        halves = [terms[0]] * 2 if len(terms) == 1 else [np.mean(terms[k::2], 0) for k in (0, 1)]
        # A row of weight w stands for w rows, each with a w-th of its gradient.
        weights = data.weights[index]
        root = np.where(weights > 0, weights, np.inf)[..., None] ** -0.5
        first, second = ((half * root).reshape(len(index), size) for half in halves)
        bad = ~np.isfinite(np.einsum("ij,ij->i", first, second))
        first[bad] = second[bad] = 0
        undefined[index[bad]] = True
        variance += first.T @ second
    return ((variance + variance.T) / 2).reshape((len(c), size // len(c)) * 2), undefined


def curvature(loss: Loss, theta: np.ndarray, directions: np.ndarray, seed: int) -> Curvature:
    """``directions`` (p, k) should each be about one standard error long.

    The Hessian is a difference of gradients with the nodes and draws held still, so that only
    their weights change and a kink in the kernel is not missed. Where the points themselves
    move, a step of a whole standard error averages over the kinks instead.
    """
    responses, routes = loss.spec.program.responses, loss.spec.routes
    moving = any(
        route.kind == "pathwise" or (route.kind != "normal" and response.density != "exact")
        for route, response in zip(routes, responses, strict=True)
    )
    step, central = (1.0, True) if moving else (0.01, directions.shape[1] > 64)
    # On a log scale, a whole standard error can reach where the curvature is quite another.
    bounded = loss.spec.program.among(loss.spec.program.bounded)
    steps = step / np.maximum(2 * step * np.abs(directions[bounded]).max(axis=0, initial=0), 1)
    at_fit = [loss.moments(theta, seed + r) for r in range(2 if loss.random else 1)]
    mean = Moments.mean(at_fit)
    c = mean.share(loss.shares)

    def differences(r: int) -> np.ndarray:
        centre = at_fit[r] if r < len(at_fit) else loss.moments(theta, seed + r)
        columns = []
        for direction in (directions * steps).T:
            after = loss.moments(theta + direction, seed + r, theta)
            before = loss.moments(theta - direction, seed + r, theta) if central else centre
            columns.append((after.gradient(c) - before.gradient(c)) @ directions)
        return np.stack(columns, axis=-1) / (steps * (1 + central))

    noisy = any(route.kind == "score" for route in routes)
    estimates = [differences(r) for r in range(4 if noisy else 2 if loss.random else 1)]
    while loss.random and len(estimates) < _MOST_REPEATS:
        diagonals = np.einsum("rtii->ri", np.array(estimates))
        noise = diagonals.std(axis=0, ddof=1) / np.sqrt(len(estimates))
        size = np.abs(diagonals.mean(axis=0))
        if np.all(noise < _HESSIAN_NOISE * np.maximum(size, np.median(size) / 2)):
            break
        estimates.append(differences(len(estimates)))
    hessians = np.mean(estimates, axis=0)
    if loss.has_value:
        hessians = (hessians + hessians.swapaxes(1, 2)) / 2

    steady = loss.source.data.size >= 500 and not (noisy or moving)
    seeds = list(range(seed, seed + (1 if not loss.random else 2 if steady else 8)))
    variance, _ = gradient_variance(loss, theta, c, directions, seeds)
    # An estimated share moves with theta. At its bound of 1 it is as good as fixed.
    cross = 2 * (c[:, None] * mean.grad_a - mean.grad_b) @ directions
    slope = cross * ((np.isnan(loss.shares) & (c < 1)) / (2 * mean.a))[:, None]
    hessians -= cross[:, :, None] * slope[:, None, :]
    identity = np.broadcast_to(np.eye(slope.shape[1]), hessians.shape)
    profile = np.append(identity, -slope[:, :, None], axis=2)
    variance = np.einsum("sia,satb,tjb->sitj", profile, variance, profile, optimize=True)
    return Curvature(hessians, variance)
