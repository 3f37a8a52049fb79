"""The loss at a given bandwidth, and the pilot fit whose spreads set the bandwidths."""

from dataclasses import replace

import numpy as np

from ..._core.data import KernelScaling
from ..._covariance.sandwich import AT_BOUND, TOWARDS_A_BOUND
from ..._kernels.kernels import is_automatic
from ..._objective import bandwidth
from ..._objective.bandwidth import Factor, RowScales
from ..._objective.labels import with_class_weights
from ..._objective.loss import Loss
from ..._objective.options import Options
from ..._objective.problem import Problem
from ..._objective.tuning import PILOT_WIDTH
from ..._solvers.descent import descend, seed_noise
from ..start.referee import is_by_chance
from ..state import FitState
from .rating import inlier_shares, rated

#: The pilot need only place each row to this share of its spread, or theta to this share of a
#: standard error.
_TOL_SPREADS, _TOL_SE = 0.0025, 0.1
_MOST_PILOTS, _STEPS = 25, 100
#: The pilot stops once the log of a typical bandwidth changes by less than this over √n,
#: and at most by `_STABLE`. The fit then depends on where it began by a hundredth of an error.
_STABLE_ROOT_N, _STABLE = 0.5, 0.02
#: After a larger change in the log spread, the preconditioner and the rate are measured again.
_STALE_SPREAD = 0.25


def scales_at(problem: Problem, theta: np.ndarray, options: Options) -> RowScales:
    scales = bandwidth.row_scales(problem, theta)
    if not options.adapts:
        return scales
    return replace(scales, scaling=with_class_weights(problem, theta, scales.scaling))


def _scales_at(state: FitState, theta: np.ndarray) -> RowScales:
    """With the start's class weights."""
    scales = bandwidth.row_scales(state.problem, theta)
    (_, _, *class_weights) = state.scales.scaling
    return replace(scales, scaling=KernelScaling(*scales.scaling[:2], *class_weights))


def moved(state: FitState, theta: np.ndarray) -> FitState:
    """With the spreads and the information of another theta."""
    information = state.problem.information(theta).values
    return replace(state, theta=theta, scales=_scales_at(state, theta), information=information)


def at_factors(state: FitState, factors: np.ndarray) -> FitState:
    return replace(state, factors=factors, loss=state.model.loss_at(state, factors))


def widened(state: FitState, widen: Factor) -> FitState:
    """The objective under ``widen`` times the default bandwidth."""
    factors = bandwidth.final_factors(state.problem, state.context.options.kernel, widen)
    return rated(at_factors(state, factors))


def with_routes_checked(state: FitState, widen: Factor) -> FitState:
    """Another bandwidth may need more nodes than the default one, or rule a shortcut out."""
    factors = bandwidth.final_factors(state.problem, state.context.options.kernel, widen)
    integrand = state.model.integrand(state, state.problem, factors)
    return replace(state, loss=replace(state.loss, integrand=integrand))


def first_loss(state: FitState) -> FitState:
    """The loss with the start's own bandwidths, on the best routes that are right there."""
    options, problem = state.context.options, state.problem
    scales = scales_at(problem, state.theta, options)
    problem = problem.without(scales.undefined)
    state = replace(state, scales=scales, information=problem.information(state.theta).values)
    factors = bandwidth.final_factors(problem, options.kernel)
    integrand = state.model.integrand(state, problem, factors)
    whole = [
        route.is_likelihood for route in integrand.routes
    ]  # It explains every row that counts.
    loss = Loss(
        problem=problem,
        integrand=integrand,
        scaling=bandwidth.scaling_at(options.kernel, scales, factors),
        inlier_shares=np.where(whole, 1, inlier_shares(problem, options)),
    )
    return replace(state, loss=loss, factors=factors)


def pilot_fit(first: FitState, width: float = PILOT_WIDTH) -> FitState:
    """Refit under a kernel of ``width`` spreads, until the spread that sets it is stable."""
    state, problem, context = first, first.problem, first.context
    if (
        state.scales.exact
        or not state.loss.integrand.has_bandwidth
        or not state.model.descends
        or not is_automatic(context.options.kernel)
    ):
        return first
    tolerance = max(_TOL_SPREADS * np.sqrt(problem.data.total), _TOL_SE, seed_noise(state.loss))
    change, stable = np.inf, min(_STABLE, _STABLE_ROOT_N / np.sqrt(problem.data.total))
    stable = max(stable, _STABLE * state.loss.random, 2 * _TOL_SPREADS)
    for _ in range(_MOST_PILOTS):
        state = at_factors(state, bandwidth.pilot_factors(problem, state.scales, width))
        state = rated(state) if change > _STALE_SPREAD else state
        theta = descend(
            state.objective,
            state.theta,
            state.preconditioner,
            context,
            tolerance=tolerance,
            max_steps=_STEPS,
        ).theta
        problem = state.problem
        scales = _scales_at(state, theta)
        change, state = scales.change_from(state.scales), replace(state, theta=theta, scales=scales)
        if change < stable or scales.exact:
            break
        if change > _STALE_SPREAD:
            state = replace(state, information=problem.information(theta).values)
    if not scales.exact and is_by_chance(problem, theta, first.theta):
        return replace(first, loss=replace(first.loss, problem=problem))
    # No gradient leads back from a bound, so only the final kernel may send a parameter there.
    far = problem.space.bounded & (np.abs(theta - first.theta) > TOWARDS_A_BOUND)
    if not scales.exact and far.any():
        far &= problem.preconditioner(theta, damped=False).lengths > AT_BOUND
        theta = np.where(far, first.theta, theta)
        state = replace(state, theta=theta, information=problem.information(theta).values)
    return state
