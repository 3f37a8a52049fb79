"""Descending a target by L-BFGS, measuring the preconditioner again as the fit moves."""

from typing import NamedTuple

import numpy as np

from .._base.status import CONVERGED, Outcome, Status
from .._numerics import lbfgs
from .._numerics.preconditioner import Preconditioner
from .._objective.context import RunContext
from .._objective.loss import Loss, PenalisedObjective
from .._objective.problem import Problem

#: A hierarchical scale that falls this far on the log scale, to 2% of its start, is collapsing.
_COLLAPSE = 4
#: One seed's minimum lies about this many standard errors from the true one, in each parameter.
_SEED_NOISE = 0.3
#: A prior has a corner if its slope jumps by `_CORNER_JUMP` within `_CORNER_WIDTH` standard errors.
_CORNER_WIDTH, _CORNER_JUMP = 0.02, 0.1
#: A corner in a prior can stall the solver. This far beyond its tolerance adds 0.1% to an error.
_HARMLESS_STALL = 0.05
DEFAULT_STEPS = 1000


class Descent(NamedTuple):
    theta: np.ndarray
    remaining: float  #: how far the minimum may still be, in standard errors
    steps: int
    losses: tuple[float, ...]  #: per row, after each step


def classify(remaining: float, tolerance: float, steps_left: int) -> Outcome:
    """How a descent ended, from its distance to the minimum in standard errors."""
    if remaining <= tolerance:
        return CONVERGED
    if steps_left <= 0:
        return Outcome(Status.MAX_STEPS)
    if not np.isfinite(remaining):
        return Outcome(Status.NOT_FINITE)
    if remaining <= tolerance + _HARMLESS_STALL:
        return CONVERGED
    return Outcome(Status.STALLED, f"{remaining:.2g}")


def seed_noise(loss: Loss) -> float:
    """About how far from the minimum a single seed's loss can lead, in standard errors."""
    return _SEED_NOISE * np.sqrt(loss.problem.size) if loss.random else 0.0


def collapsing(problem: Problem, theta: np.ndarray, origin: np.ndarray) -> np.ndarray:
    hyper = problem.program.among(problem.program.hyper)
    return hyper & problem.space.bounded & (theta < origin - _COLLAPSE)


def _at_corners(
    objective: PenalisedObjective, theta: np.ndarray, preconditioner: Preconditioner, seed: int
) -> np.ndarray:
    """The parameters that a corner of their prior holds in place, as a lasso's does at 0."""
    if not objective.problem.program.has_prior:
        return np.zeros(theta.size, bool)
    shift = _CORNER_WIDTH * preconditioner.lengths
    below, at, above = (objective.problem.space.penalty(theta + k * shift)[1] for k in (-1, 0, 1))
    pull = objective(theta, seed)[1] - at
    corner = (above - below) * preconditioner.lengths > _CORNER_JUMP
    return corner & (pull + below < 0) & (pull + above > 0)


def descend(
    objective: PenalisedObjective,
    start: np.ndarray,
    preconditioner: Preconditioner,
    context: RunContext,
    *,
    tolerance: float,
    max_steps: int,
) -> Descent:
    """Move to the minimum of the start's own basin."""
    problem, loss = objective.problem, objective.loss
    theta, steps, pinned = start, 0, np.zeros(start.size, bool)
    seen: dict[bytes, float] = {}
    losses: list[float] = []

    def function(theta: np.ndarray) -> tuple[float, np.ndarray]:
        found = loss.averaged(theta, context.seed, problem.algebra.num_seeds)
        seen[theta.tobytes()] = loss.per_row(found.sums)
        return objective.combine(found, theta)

    def on_step(thetas: np.ndarray) -> bool:
        key = thetas[0].tobytes()
        losses.append(seen[key] if key in seen else losses[-1])
        seen.clear()
        context.bar.update()
        return bool(collapsing(problem, thetas[0], start).any())

    while True:
        found = lbfgs.minimise(
            lbfgs.single(function),
            theta[None],
            preconditioner,
            radius=problem.radius,
            tolerance=tolerance,
            max_steps=min(problem.algebra.restart_steps, max_steps - steps),
            trust_values=loss.has_value,
            on_step=on_step,
        )
        theta, remaining, steps = found.thetas[0], found.remaining[0], steps + found.steps
        settled = remaining <= tolerance and found.moved[0] < problem.radius
        stuck = found.moved[0] < tolerance or collapsing(problem, theta, start).any()
        if (settled and not pinned.any()) or steps >= max_steps:
            break
        preconditioner, before = (
            problem.preconditioner(theta),
            pinned,
        )  # The old one is of a point now far away.
        pinned = _at_corners(objective, theta, preconditioner, context.seed)
        if (settled or stuck) and np.array_equal(pinned, before):
            break
        if pinned.any():
            preconditioner = problem.holding(problem.held | pinned).preconditioner(theta)
    return Descent(theta, remaining, steps, tuple(losses))
