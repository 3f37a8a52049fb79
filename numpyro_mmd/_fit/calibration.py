"""Defining the objective: its gradient routes, bandwidths and learning rates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._compute.devices import fetch
from .._core.data import Data
from .._core.errors import listing
from .._core.status import CONVERGED, Outcome
from .._numerics.metric import Metric
from .._numerics.trimming import chance_gain
from .._paper.kernels import is_automatic
from .._paper.pairs import Pairs, check_counts
from . import bandwidth, routes
from .adaptive.choice import Choice
from .bandwidth import Factor, RowScales
from .descent import descend, seed_noise
from .emulation.emulator import Table
from .job import Job
from .loss import Loss, Target
from .options import Options
from .problem import Problem
from .sandwich import EDGE
from .scores import gradient_variance

#: A rate is first guessed as if the loss were this efficient. The sandwich corrects it.
_TYPICAL_EFFICIENCY = 0.9
#: A route is checked over steps that move a typical row by this share of its spread.
_PROBING_STEP = 0.2
#: The pilot need only place each row to the first share of its spread, or the fit to the second
#: of a standard error.
_PILOT_ROW_TOLERANCE, _PILOT_TOLERANCE = 0.0025, 0.1
_MOST_PILOTS, _PILOT_STEPS = 25, 100
#: Changes in the log of the spread: below the first the pilot stops, since the efficiency hardly
#: depends on it, and above the second its metric is out of date.
_STABLE_SPREAD, _STALE_SPREAD = 0.03, 0.25
#: A constrained parameter that moves this far on its unconstrained scale is heading for a bound.
_TOWARDS_A_BOUND = 4
#: Rival starts are followed only far enough to compare their losses.
_RIVAL_TOLERANCE, _RIVAL_STEPS = 0.3, 30


class Calibration(NamedTuple):
    target: Target
    theta: np.ndarray  #: the point to descend from
    metric: Metric
    exact: bool  #: most rows lie on the fit


class Calibrated(NamedTuple):
    calibration: Calibration
    leverage_weights: np.ndarray
    choices: tuple[Choice, ...]
    table: Table | None = None  #: if the model is emulated
    outcome: Outcome = CONVERGED
    doubts: tuple[str, ...] = ()


class Pilot(NamedTuple):
    """A fit that sets the bandwidths."""

    loss: Loss
    theta: np.ndarray
    spread: RowScales
    information: np.ndarray


def _covariate_matrix(data: Data, options: Options) -> np.ndarray:
    """The arguments that form X side by side, one row per observation."""
    usable = [name for name, arrays in data.named.items() if arrays]
    if unknown := [name for name in options.covariates or () if name not in usable]:
        raise ValueError(
            f"covariates names {listing(unknown)}, but the numeric arguments with one entry per "
            f"row are {listing(usable) or 'none'}."
        )
    names = data.covariates if options.covariates is None else options.covariates
    columns = [fetch(a).reshape(data.num_rows, -1) for name in names for a in data.named[name]]
    return np.nan_to_num(np.hstack(columns or [np.zeros((data.num_rows, 1))]).astype(float))


def pairs_of(problem: Problem, options: Options) -> Pairs | None:
    """θ̂'s pairs of rows, or None for θ̃."""
    data, counts = problem.data, (options.num_heavy_pairs, options.num_sampled_pairs)
    if options.estimator != "hat":
        return None
    if len({len(y) for y in data.y}) > 1:
        raise ValueError('estimator="hat" needs the same rows at every observed site.')
    check_counts(data.num_rows, *counts)
    x = _covariate_matrix(data, options)
    return Pairs(x, data.typical[0], options.covariate_kernel, *counts)


def refuse_the_impossible(problem: Problem, options: Options) -> None:
    """Before any long work."""
    data = problem.data
    values = np.count_nonzero(data.active, axis=0) @ [y.shape[1] for y in data.y]
    if not problem.program.has_prior and problem.size > values:
        raise ValueError(
            f"There are {problem.size} parameters ({problem.space.names(slice(None))}) but "
            f"only {values} observations, and no priors. Add priors or drop parameters."
        )


def inlier_shares(problem: Problem, options: Options) -> np.ndarray:
    if not isinstance(options.contamination, str):
        # Rows that were set aside for their covariates are among those outliers.
        return np.minimum((1 - float(options.contamination)) / problem.data.kept_shares, 1)
    # A few labels cannot tell a share of outliers from a flatter law.
    return np.array([1 if r.kind == "labels" else np.nan for r in problem.program.responses])


def _probing_steps(problem: Problem, information: np.ndarray) -> np.ndarray:
    typical = np.sqrt(problem.geometry.diagonal(information) / problem.data.total)
    steps = _PROBING_STEP / np.where(typical > 0, np.maximum(typical, problem.space.bounded), 1)
    return steps * ~problem.held


def rated(loss: Loss, theta: np.ndarray, information: np.ndarray, job: Job) -> Calibration:
    """Rate the loss so that its gradient varies about as much as a likelihood's does."""
    problem = loss.problem
    metric = problem.metric(theta, information)
    directions = problem.geometry.directions(problem, metric)
    expected = problem.geometry.along(information, directions)
    c = np.where(np.isnan(loss.inlier_shares), 1, loss.inlier_shares)
    variance, undefined = gradient_variance(loss, theta, c, directions, [job.seed])
    found = np.einsum("titi->ti", variance)[:, :-1].sum()
    rate = np.sqrt(_TYPICAL_EFFICIENCY * expected / found) if found > 0 and expected > 0 else 1.0
    if undefined.any():
        loss = replace(loss, problem=problem.without(undefined))
    return Calibration(Target(loss, np.full(len(c), rate)), theta, metric, exact=False)


def first_loss(problem: Problem, theta: np.ndarray, job: Job) -> Pilot:
    """The loss with the start's own bandwidths, on the best routes that are right there."""
    options, spread = job.options, bandwidth.row_scales(problem, theta)
    problem = problem.without(spread.undefined)
    information = problem.information(theta).values
    scaling = bandwidth.final_scaling(problem, options.kernel, spread)
    steps = None if spread.exact else _probing_steps(problem, information)
    integrand = routes.choose(problem, options.kernel, options.gradient, theta, scaling, steps)
    shares = inlier_shares(problem, options)
    loss = Loss(problem=problem, integrand=integrand, scaling=scaling, inlier_shares=shares)
    return Pilot(loss, theta, spread, information)


def pilot_fit(first: Pilot, job: Job, narrow: float = 1.0) -> Pilot:
    """Refit under a narrow kernel until the spread that sets its bandwidth is stable."""
    loss, theta, spread, information = first
    problem, kernel = loss.problem, job.options.kernel
    labels = all(response.kind == "labels" for response in problem.program.responses)
    if spread.exact or labels or not is_automatic(kernel):
        return first
    row_tolerance = _PILOT_ROW_TOLERANCE * np.sqrt(problem.data.total)
    tolerance, change = max(row_tolerance, _PILOT_TOLERANCE, seed_noise(loss)), np.inf
    for _ in range(_MOST_PILOTS):
        loss = replace(loss, scaling=bandwidth.pilot_scaling(problem, kernel, spread, narrow))
        if change > _STALE_SPREAD:
            target, _, metric, _ = rated(loss, theta, information, job)
            loss, problem = target.loss, target.problem
        target = replace(target, loss=loss)
        theta = descend(target, theta, metric, job, tolerance=tolerance, max_steps=_PILOT_STEPS)[0]
        before, spread = spread, bandwidth.row_scales(problem, theta, spread.scaling.gains)
        change = spread.change_from(before)
        if change < _STABLE_SPREAD or spread.exact:
            break
        if change > _STALE_SPREAD:
            information = problem.information(theta).values
    # No gradient leads back from a bound, so only the final kernel may send a parameter there.
    far = problem.space.bounded & (np.abs(theta - first.theta) > _TOWARDS_A_BOUND)
    if not spread.exact and far.any():
        far &= problem.metric(theta, damped=False).lengths > EDGE
        theta = np.where(far, first.theta, theta)
        information = problem.information(theta).values
    return Pilot(loss, theta, spread, information)


def final_target(pilot: Pilot, pairs: Pairs | None, widen: Factor, job: Job) -> Calibration:
    """The objective that defines the estimate. ``widen`` is a factor on its bandwidth."""
    scaling = bandwidth.final_scaling(pilot.loss.problem, job.options.kernel, pilot.spread, widen)
    loss = replace(pilot.loss, scaling=scaling, pairs=pairs)
    return rated(loss, pilot.theta, pilot.information, job)._replace(exact=pilot.spread.exact)


def with_routes_checked(pilot: Pilot, widen: Factor, job: Job) -> Pilot:
    """Another bandwidth may need more nodes than the efficient one, or rule a shortcut out."""
    problem, options = pilot.loss.problem, job.options
    scaling = bandwidth.final_scaling(problem, options.kernel, pilot.spread, widen)
    steps = _probing_steps(problem, pilot.information)
    integrand = routes.choose(
        problem, options.kernel, options.gradient, pilot.theta, scaling, steps
    )
    return pilot._replace(loss=replace(pilot.loss, integrand=integrand))


def best_start(calibration: Calibration, rivals: np.ndarray, job: Job) -> Calibration:
    """The first start, unless a rival leads to a loss that is lower by more than chance."""
    target, problem = calibration.target, calibration.target.problem

    def depth(theta: np.ndarray) -> float:
        metric = problem.metric(theta)
        end = descend(
            target, theta, metric, job, tolerance=_RIVAL_TOLERANCE, max_steps=_RIVAL_STEPS
        )
        return target(end.theta, job.seed)[0]

    for rival in rivals:
        if depth(rival) < depth(calibration.theta) - chance_gain(problem.size):
            calibration = calibration._replace(theta=rival, metric=problem.metric(rival))
    return calibration
