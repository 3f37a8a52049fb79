"""The sandwich covariance H⁻¹VH⁻¹, and the learning rates that make a posterior match it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from .._numerics.preconditioner import Preconditioner
from .._objective.loss import PenalisedObjective
from .._objective.problem import InformationFactors
from .curvature import Curvature, Scoring, curvature

#: A constrained parameter this uncertain on the unconstrained scale has run into its bound.
AT_BOUND = 10.0
#: A constrained parameter that moves this far on its unconstrained scale is heading for a bound.
TOWARDS_A_BOUND = 4
#: The covariance of more parameters than this is not formed: it would take 200 MB and more.
COVARIANCE_LIMIT = 5000
#: A rate may change by this factor at once. More would mean that the curvature is mostly noise.
_LARGEST_RERATING = 10
#: Beside the largest curvature, less than this is rounding error.
_NO_CURVATURE = 1e-7
#: Beside the mean curvature, more than this downwards is no accident of the differences.
_DOWNWARDS = 0.02
#: A parameter takes part in some directions if they hold this share of its variance.
_INVOLVED = 1e-3
#: The least share of the rows that is left to measure the gradient's variance.
_LEAST_FREEDOM = 0.1

#: Whether each response gets a learning rate of its own.
Sharing = Literal["separate", "pooled"]


class Bread(NamedTuple):
    """All of the covariance but V, the variance of the rows' scores, which can be chosen later."""

    gain: np.ndarray  #: (p, k): the change in theta for a change in the gradient
    freedom: float  #: the share of the rows' degrees of freedom that the fit has left
    prior: np.ndarray  #: (k, k), added to V
    profile: np.ndarray  #: (T, k, k + 1): from a row's scores to its term of the gradient
    scoring: Scoring

    def root(self, variance: np.ndarray) -> np.ndarray:
        """(p, k); the covariance is ``root @ root.T``."""
        values, axes = np.linalg.eigh(np.nan_to_num(variance + self.prior))
        return self.gain @ axes * np.sqrt(np.maximum(values, 0))


class Sandwich(NamedTuple):
    """The objective's shape at the fit. Directions without curvature are left out."""

    rates: np.ndarray
    preconditioner: Preconditioner  #: in which the Hessian's symmetric part is the identity
    inverse: np.ndarray  #: of the Hessian, in that preconditioner
    root: np.ndarray  #: of the covariance, for independent rows
    at_bound: np.ndarray  #: parameters at a bound
    unidentified: np.ndarray  #: parameters that the data and priors do not determine
    saddle: np.ndarray  #: parameters along which the objective curves downwards
    escape: np.ndarray | None = None  #: a step along which it does
    bread: Bread | None = None  #: None if no direction has curvature

    @property
    def unknown(self) -> np.ndarray:
        return self.at_bound | self.unidentified | self.saddle

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return -self.preconditioner.push(self.inverse @ self.preconditioner.pull(gradient))

    def distance(self, step: np.ndarray) -> float:
        """The root mean square of a step's entries, in their standard errors."""
        errors = np.linalg.norm(self.root, axis=1)
        known = ~self.unknown & (errors > 0)
        if not known.any():
            return 0.0
        return float(np.sqrt(np.mean((step[..., known] / errors[known]) ** 2)))


def of_coefficients(directions: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """One rate cannot suit every parameter, so it is matched along these directions, if any."""
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    squares = (directions / np.where(lengths > 0, lengths, 1)) ** 2
    use = squares[~bounded].sum(axis=0) >= squares.sum(axis=0) / 2
    return use if use.any() else ~use


def matched_rates(
    found: Curvature, use: np.ndarray | slice, sharing: Sharing, shrink: float
) -> np.ndarray:
    """Curvature over gradient variance, along the directions ``use``."""
    top = np.einsum("tii->ti", found.hessians)[:, use].sum(axis=1)
    bottom, rates = found.variance.by_response[:, use].sum(axis=1), found.objective.rates
    if sharing == "pooled":
        top, bottom = top.sum(keepdims=True), bottom.sum(keepdims=True)
    valid = (top > 0) & (bottom > 0)
    matched = np.where(valid, shrink * top / np.where(valid, bottom, 1), rates)
    matched = np.clip(matched, rates / _LARGEST_RERATING, rates * _LARGEST_RERATING)
    return found.objective.loss.unless_known(matched)


def leverage_correction(
    by_row: Iterable[InformationFactors], basis: np.ndarray, importance: np.ndarray
) -> np.ndarray:
    """The covariance that is missed because the fit has moved towards the rows (as in HC2).

    A parameter that one row determines would otherwise get a standard error of 0.
    """
    total = np.zeros((basis.shape[1],) * 2)
    for rows, weights, roots in by_row:
        whitened = roots.reshape(-1, len(basis)) @ basis
        grouped = whitened.reshape(*weights.shape, -1)
        leverage = np.minimum(np.einsum("...i,...i", grouped, grouped) * importance[rows], 1)
        whitened = (grouped * np.sqrt(weights * importance[rows] * leverage)[..., None]).reshape(
            whitened.shape
        )
        total += whitened.T @ whitened
    return total


def _at_least(variance: np.ndarray, least: np.ndarray) -> np.ndarray:
    """A skewed law's scores have their variance in rare rows, so most samples show too little.

    But no estimator is more precise than the likelihood says.
    """
    values, vectors = np.linalg.eigh(np.nan_to_num(least - variance))
    return variance + vectors * np.maximum(values, 0) @ vectors.T


def sandwich(
    objective: PenalisedObjective, theta: np.ndarray, seed: int, *, rerate: Sharing | None = None
) -> Sandwich:
    """With ``rerate``, the learning rates are first matched to the curvature."""
    problem, space = objective.problem, objective.problem.space
    information = problem.information(theta)
    preconditioner = problem.preconditioner(theta, information.values, damped=False)
    lengths = preconditioner.lengths
    at_bound = space.bounded & (lengths > AT_BOUND)
    if at_bound.any():
        held = problem.holding(problem.held | at_bound)
        preconditioner = held.preconditioner(theta, information.values, damped=False)
    basis, rates = preconditioner.matrix(), objective.rates
    if not basis.shape[1]:
        unidentified, nothing = preconditioner.undetermined, np.zeros_like(at_bound)
        return Sandwich(
            rates,
            Preconditioner(basis, unidentified),
            np.eye(0),
            basis,
            at_bound,
            unidentified,
            nothing,
        )

    found = curvature(objective, theta, basis, seed)
    prior = basis.T @ space.hessian(theta) @ basis
    values, vectors = np.linalg.eigh(np.nan_to_num(prior))
    prior_variance = vectors * np.maximum(values, 0) @ vectors.T
    used = max(len(prior) - np.trace(prior_variance), 0)  # The effective number of parameters.
    shrink = max(1 - used / problem.data.num_observations, _LEAST_FREEDOM)
    if rerate:
        rates = matched_rates(found, of_coefficients(basis, space.bounded), rerate, shrink)
    hessian = np.nan_to_num(found.hessian(rates) + prior)

    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    if (
        values[0] <= 0
        and not objective.loss.has_value
        and np.linalg.eigvals(hessian).real.min() > 0
    ):
        # An estimating equation's Jacobian is not symmetric, and only its eigenvalues show a root.
        _, values, vectors = np.linalg.svd(hessian)
        vectors = vectors.T
    curved = values > _NO_CURVATURE * np.abs(values).max()
    downwards = values < -_DOWNWARDS * np.abs(values).mean()

    def involved(directions: np.ndarray) -> np.ndarray:
        along = np.sum((basis @ vectors[:, directions]) ** 2, axis=1)
        return along > _INVOLVED * np.sum(basis**2, axis=1)

    kept = vectors[:, curved] / np.sqrt(values[curved])
    inverse = np.linalg.inv(kept.T @ hessian @ kept)
    saddle = involved(downwards)
    unidentified = (preconditioner.undetermined | involved(~curved & ~downwards)) & ~saddle
    # One parameter cannot be collinear. If it has run far, its effect was lost in rounding there.
    ran_off = unidentified & space.bounded & (np.abs(theta - problem.data.guess) > TOWARDS_A_BOUND)
    if np.count_nonzero(unidentified & space.bounded) == 1:
        at_bound, unidentified = at_bound | ran_off, unidentified & ~ran_off
    correction = leverage_correction(information.by_row, basis, problem.data.importance)
    variance = found.meat(rates) + hessian @ correction @ hessian.T
    # A sandwich from ν residuals has about ν / 2 degrees of freedom, and a Student t with so few
    # has about the variance 1 + 4 / ν. Without the rows' leverages, each is given the mean one.
    freedom = max(problem.data.num_observations - used, 1)
    variance *= 1 + 4 / freedom if information.by_row else 1 / shrink
    if objective.loss.is_likelihood:  # Its scores would show the prior's pull, and not the noise.
        variance = (hessian + hessian.T) / 2 - prior_variance
    elif any(route.kind == "fisher" for route in objective.loss.integrand.routes):
        variance = _at_least(variance, hessian @ hessian.T - prior_variance)
    bread = Bread(
        gain=basis @ kept @ inverse @ kept.T,
        freedom=shrink,
        prior=prior_variance,
        profile=rates[:, None, None] * found.profile,
        scoring=found.scoring,
    )
    return Sandwich(
        rates,
        preconditioner=Preconditioner(basis @ kept, unidentified | ran_off),
        inverse=inverse,
        root=bread.root(variance),
        at_bound=at_bound,
        unidentified=unidentified,
        saddle=saddle,
        escape=basis @ vectors[:, 0] if downwards.any() else None,
        bread=bread,
    )
