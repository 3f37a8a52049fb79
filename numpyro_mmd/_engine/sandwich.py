"""The sandwich covariance, and the learning rates that make a posterior match it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .curvature import Curvature, Target, curvature
from .likelihood import Likelihood
from .metric import Metric

#: A constrained parameter this uncertain on the unconstrained scale has run into its bound.
EDGE = 10.0
#: The covariance of more parameters than this is not formed.
COVARIANCE_LIMIT = 5000


class Sandwich(NamedTuple):
    """The objective's shape at the fit. Directions without curvature are left out."""

    rates: np.ndarray
    metric: Metric  #: in which the Hessian's symmetric part is the identity
    inverse: np.ndarray  #: of the Hessian, in that metric
    root: np.ndarray  #: (p, k); the covariance is ``root @ root.T``
    edge: np.ndarray  #: parameters at a bound
    flat: np.ndarray  #: parameters that the data and priors do not determine
    saddle: np.ndarray  #: parameters along which the objective curves downwards
    escape: np.ndarray | None = None  #: a step along which it does

    @property
    def unknown(self) -> np.ndarray:
        return self.edge | self.flat | self.saddle

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return -self.metric.push(self.inverse @ self.metric.pull(gradient))

    def distance(self, step: np.ndarray) -> float:
        """The root mean square of a step's entries, in their standard errors."""
        errors = np.linalg.norm(self.root, axis=1)
        known = ~self.unknown & (errors > 0)
        return (
            float(np.sqrt(np.mean((step[..., known] / errors[known]) ** 2))) if known.any() else 0
        )


def matched_rates(
    found: Curvature, rates: np.ndarray, use: np.ndarray | slice, pooled: bool, shrink: float
) -> np.ndarray:
    """Curvature over gradient variance, along the directions ``use``."""
    top = np.einsum("tii->ti", found.hessians)[:, use].sum(axis=1)
    bottom = np.einsum("titi->ti", found.variance)[:, use].sum(axis=1)
    if pooled:
        top, bottom = top.sum(keepdims=True), bottom.sum(keepdims=True)
    valid = (top > 0) & (bottom > 0)
    matched = np.where(valid, shrink * top / np.where(valid, bottom, 1), rates)
    return np.clip(matched, rates / 10, rates * 10)


def _leverage_correction(
    likelihood: Likelihood, theta: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """The covariance that is missed because the fit has moved towards the rows (as in HC2).

    A parameter that one row determines would otherwise get a standard error of 0.
    """
    total = np.zeros((basis.shape[1],) * 2)
    for _, weights, roots in likelihood.roots(theta):
        whitened = roots.reshape(-1, theta.size) @ basis
        by_row = whitened.reshape(*weights.shape, -1)
        leverage = np.minimum(np.einsum("...i,...i", by_row, by_row), 1)
        whitened = (by_row * np.sqrt(weights * leverage)[..., None]).reshape(whitened.shape)
        total += whitened.T @ whitened
    return total


def sandwich(
    target: Target,
    likelihood: Likelihood,
    theta: np.ndarray,
    seed: int,
    rerate: bool = False,
    pooled: bool = False,
) -> Sandwich:
    space, n = target.space, np.count_nonzero(likelihood.rows.data.weights)
    information = likelihood.information(theta)
    metric = likelihood.metric(theta, information, damped=False)
    lengths = metric.lengths
    edge = space.bounded & (lengths > EDGE)
    if edge.any():
        held = replace(likelihood, space=replace(space, held=space.held | edge))
        metric = held.metric(theta, information, damped=False)
    basis = metric.matrix()
    k = basis.shape[1]
    if not k:
        flat = metric.undetermined
        return Sandwich(
            target.rates, Metric(basis, flat), np.eye(0), basis, edge, flat, edge & False
        )

    found = curvature(target.loss, theta, basis, seed)
    prior = basis.T @ space.hessian(theta) @ basis
    values, vectors = np.linalg.eigh(np.nan_to_num(prior))
    prior_variance = vectors * np.maximum(values, 0) @ vectors.T
    rates, correction = target.rates, np.zeros((k, k))
    used = max(k - np.trace(prior_variance), 0)  # The effective number of parameters.
    shrink = max(1 - used / n, 0.1)
    if space.dense:
        correction = _leverage_correction(likelihood, theta, basis)
    if rerate:
        # One rate cannot match every parameter, so it is matched to the coefficients.
        squares = (basis / np.maximum(lengths, 1e-300)[:, None]) ** 2
        use = squares[~space.bounded].sum(axis=0) >= squares.sum(axis=0) / 2
        rates = matched_rates(found, rates, use if use.any() else ~use, pooled, shrink)
    hessian = np.nan_to_num(found.hessian(rates) + prior)
    meat = found.meat(rates) / (1 if space.dense else shrink) + prior_variance
    meat += hessian @ correction @ hessian.T

    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    curved = values > 1e-7 * np.abs(values).max()
    downwards = values < -0.02 * np.abs(values).mean()

    def involved(directions: np.ndarray) -> np.ndarray:
        along = np.sum((basis @ vectors[:, directions]) ** 2, axis=1)
        return along > 1e-3 * np.sum(basis**2, axis=1)

    kept = vectors[:, curved] / np.sqrt(values[curved])
    inverse = np.linalg.inv(kept.T @ hessian @ kept)
    spread, axes = np.linalg.eigh(np.nan_to_num(meat))
    saddle = involved(downwards)
    flat = (metric.undetermined | involved(~curved & ~downwards)) & ~saddle
    return Sandwich(
        rates,
        metric=Metric(basis @ kept, flat),
        inverse=inverse,
        root=basis @ kept @ inverse @ kept.T @ axes * np.sqrt(np.maximum(spread, 0)),
        edge=edge,
        flat=flat,
        saddle=saddle,
        escape=basis @ vectors[:, 0] if downwards.any() else None,
    )
