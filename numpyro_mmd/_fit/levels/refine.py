"""The MMD stage: minimising the loss, averaged over the effects' law."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._numerics import lbfgs
from ..._numerics.metric import Metric, absolute_root
from ..._paper.loss import Evaluation
from .. import bandwidth, calibration, routes
from ..adaptive import labels
from ..calibration import Pilot
from ..curvature import curvature
from ..job import Job
from ..loss import Loss, Target, added
from .errors import Basis
from .marginal import FEW_DIRECTIONS, Marginal, State

#: The stage ends this many standard errors from its minimum, within so many steps.
TOLERANCE, _MOST_STEPS = 0.02, 50
#: A simulated loss is averaged over so many seeds.
_SEEDS = 8
#: The loss is taken to have at least this share of the likelihood's curvature.
_LEAST_CURVATURE = 0.1
#: A step along which the user's own theta is as good as linear.
_STEP = 1e-3


class Refined(NamedTuple):
    values: np.ndarray  #: of the fixed parameters
    remaining: float
    target: Target  #: of the model as it was written
    inefficiency: np.ndarray
    #: (f,): how many times wider the loss alone makes a posterior than the sandwich is.
    posterior_sd_ratio: np.ndarray
    losses: tuple[float, ...]


def _loss_at(like: Loss, theta: np.ndarray, widen: float, job: Job) -> Loss:
    """Each point has its own bandwidths. Those at the effects' mean would depend on the rows."""
    spread = bandwidth.row_scales(like.problem, theta)
    if job.options.adapts:
        spread = labels.with_gains(Pilot(like, theta, spread, np.zeros(0))).spread
    return replace(
        like, scaling=bandwidth.final_scaling(like.problem, job.options.kernel, spread, widen)
    )


def _inlier_shares(marginal: Marginal, job: Job) -> np.ndarray:
    """That of the plausible rows. Small groups could not tell it from a narrower law."""
    problem = marginal.hierarchy.plain
    given = calibration.inlier_shares(problem, job.options)
    plausible = marginal.weights.rows.sum(axis=0) / problem.data.weights.sum(axis=0)
    return np.where(np.isnan(given), plausible, given)


def refine(marginal: Marginal, state: State, basis: Basis, widen: float, job: Job) -> Refined:
    hierarchy, options, precisions = marginal.hierarchy, job.options, marginal.weights.precisions
    problem, fixed, effects = hierarchy.plain, hierarchy.fixed, hierarchy.effects
    columns = basis.columns[:, basis.owners < len(hierarchy.direct)]
    known = np.linalg.cholesky(
        columns.T @ marginal.curvature(state) @ columns + _STEP**2 * np.eye(columns.shape[1])
    )
    columns = columns @ np.linalg.inv(known).T
    moves = np.zeros((problem.size, columns.shape[1]))
    moves[fixed], moves[effects] = columns, marginal.slopes(state).linear @ columns
    centre = hierarchy.as_written(state.theta)
    ends = [hierarchy.as_written(state.theta + _STEP * move) for move in moves.T]
    directions = (np.array(ends) - centre).T / _STEP

    if (spread := bandwidth.row_scales(problem, centre)).exact:
        raise np.linalg.LinAlgError("The rows lie on the fit, so their information is infinite.")
    scaling = bandwidth.final_scaling(problem, options.kernel, spread, widen)
    first = Loss(
        problem=problem,
        integrand=routes.choose(problem, options.kernel, options.gradient, centre, scaling),
        scaling=scaling,
        inlier_shares=_inlier_shares(marginal, job),
        pairs=calibration.pairs_of(problem, options),
    )
    thetas, shares = marginal.points(state.theta, state.root, FEW_DIRECTIONS)
    points = [hierarchy.as_written(theta) for theta in thetas]
    losses = [_loss_at(first, point, widen, job) for point in points]

    # With a draw of the effects the rows follow the model, as they would if the effects were known.
    drawn = state.theta.copy()
    drawn[effects] += state.root.push(np.random.default_rng(0).normal(size=len(effects)))
    drawn = hierarchy.as_written(drawn)
    shape = curvature(_loss_at(first, drawn, widen, job), drawn, directions, job.seed)
    use = slice(np.count_nonzero(basis.owners < 0) or None)
    top, bottom = (
        np.einsum(*a)[:, use].sum(1)
        for a in [("tii->ti", shape.hessians), ("titi->ti", shape.variance)]
    )
    rates = np.where((top > 0) & (bottom > 0), top / bottom, 1)
    prior = absolute_root(marginal.prior_hessian(state.theta)) @ columns
    prior = prior.T @ prior + moves[effects].T * precisions @ moves[effects]
    values, vectors = np.linalg.eigh(np.nan_to_num(shape.hessian(rates) + prior))
    metric = vectors / np.sqrt(np.maximum(values, _LEAST_CURVATURE))
    inefficiency = metric @ metric.T @ (shape.meat(rates) + prior) @ metric @ metric.T

    seen: dict[bytes, Evaluation] = {}
    trace: list[float] = []

    def function(t: np.ndarray) -> tuple[float, np.ndarray]:
        found = seen[t.tobytes()] = added(
            loss.averaged(point + directions @ t, job.seed, _SEEDS).times(share)
            for loss, point, share in zip(losses, points, shares, strict=True)
        )
        c, theta = first.inlier_shares, state.theta + moves @ t
        penalty, pull = hierarchy.problem.space.penalty(theta)
        value = rates @ found.sums.value(c) + penalty + precisions @ theta[effects] ** 2 / 2
        pull = pull @ moves + precisions * theta[effects] @ moves[effects]
        return value, rates @ found.gradient(c) @ directions + pull

    def on_step(t: np.ndarray) -> None:
        trace.append(first.per_row(seen[t[0].tobytes()].sums))
        job.bar.update()

    found = lbfgs.minimise(
        lbfgs.single(function),
        np.zeros((1, len(metric))),
        Metric(metric, np.zeros(len(metric), bool)),
        radius=problem.radius,
        tolerance=TOLERANCE,
        max_steps=_MOST_STEPS,
        trust_values=first.has_value,
        on_step=on_step,
    )
    sums = seen[found.thetas[0].tobytes()].sums
    return Refined(
        values=state.theta[fixed] + columns @ found.thetas[0],
        remaining=found.remaining[0],
        target=Target(losses[0], rates),
        inefficiency=inefficiency,
        posterior_sd_ratio=np.sqrt(
            np.sum((columns @ metric) ** 2, 1) / np.sum(columns @ inefficiency * columns, 1)
        ),
        losses=(*trace, first.per_row(sums)),
    )
