"""Stage 4: minimising the objective, down to the last Newton step, and the sandwich there."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._base.status import CONVERGED, Outcome, Status
from .._covariance.curvature import curvature
from .._covariance.sandwich import Sandwich, Sharing, matched_rates, sandwich
from .._kernels.kernels import is_automatic
from .._numerics.preconditioner import Preconditioner
from .._objective.algebra import MATRIX_LIMIT, with_matrices
from .._objective.context import RunContext
from .._objective.loss import PenalisedObjective, mean_of
from .._solvers import optim
from .._solvers.descent import DEFAULT_STEPS, classify, collapsing, descend, seed_noise
from .state import FitState

#: The solver stops this close to the minimum, in standard errors: first, and after Newton steps.
_FIRST_TOLERANCE, _TOLERANCE = 0.02, 0.002
#: Random gradients are averaged until their error in the estimate is this small. The aim loosens
#: after the first `_PATIENCE` sets of draws, as far as an error that adds 3% to a standard error.
_NOISE_AIM, _NOISE_LIMIT = 0.05, 0.25
_PATIENCE, _MOST_DRAWS = 200, 5000
#: The sets of draws in a Newton step. They double while its noise exceeds `_NOISY_STEP` standard
#: errors, which could carry it out of the region where the curvature holds.
_FEWEST_DRAWS, _MOST_DRAWS_IN_A_STEP, _NOISY_STEP = 3, 256, 0.7
#: The curvature is trusted for a Newton step of this many standard errors.
_LONGEST_NEWTON_STEP = 4
#: The first 1 / _BURN_IN of the Newton ends are left out of their mean: they came from furthest.
_BURN_IN = 8
#: Averaging starts this many seeds after the fit's own, beyond those that the curvature used.
_FRESH_SEEDS = 100
#: The curvature is measured again if the fit then moves by more standard errors than `_STALE_EXACT`
#: or, under a random loss, `_STALE_RANDOM`.
_STALE_EXACT, _STALE_RANDOM, _MOST_MEASUREMENTS = 0.3, 1.0, 4


class Path(NamedTuple):
    """Where the solver has got to."""

    theta: np.ndarray
    steps_left: int
    outcome: Outcome = CONVERGED
    losses: tuple[float, ...] = ()
    draws: int = 0  #: sets of draws that Newton steps have used


class Solution(NamedTuple):
    objective: PenalisedObjective
    path: Path
    collapsed: np.ndarray  #: hyperparameters that ran off, and are held at their start
    sandwich: Sandwich | None = None  #: None if there are many parameters, or the fit is exact


def _descended(
    objective: PenalisedObjective,
    path: Path,
    preconditioner: Preconditioner,
    tolerance: float,
    context: RunContext,
) -> Path:
    found = descend(
        objective,
        path.theta,
        preconditioner,
        context,
        tolerance=tolerance,
        max_steps=path.steps_left,
    )
    left = path.steps_left - found.steps
    outcome = classify(found.remaining, tolerance, left)
    return Path(found.theta, left, outcome, path.losses + found.losses, path.draws)


def _averaged(
    objective: PenalisedObjective, path: Path, shape: Sandwich, context: RunContext
) -> Path:
    """Average the ends of Newton steps with fresh draws, until the noise is gone from them."""
    theta, steps_left, _, losses, draws = path
    ends: list[np.ndarray] = []
    count, error = _FEWEST_DRAWS, np.inf
    while steps_left > 0 and draws <= _MOST_DRAWS:
        first = context.seed + _FRESH_SEEDS + draws
        found = [objective.loss.evaluate(theta, seed) for seed in range(first, first + count)]
        steps_left, draws = steps_left - 1, draws + count
        losses += (objective.loss.per_row(mean_of(found).sums),)
        context.bar.update()
        steps = np.array([shape.newton_step(objective.combine(one, theta)[1]) for one in found])
        steps = steps[np.isfinite(steps).all(axis=1)]
        if len(steps) < 2:
            continue
        step = steps.mean(axis=0)
        noise = shape.distance(steps - step) / np.sqrt(len(steps) - 1)
        if not ends and noise > _NOISY_STEP and count < _MOST_DRAWS_IN_A_STEP:
            count *= 2
            continue
        ends.append(theta + step / max(shape.distance(step) / _LONGEST_NEWTON_STEP, 1))
        recent = np.array(ends[-(-(len(ends) - 2) // _BURN_IN) :] if len(ends) > 2 else ends)
        theta = recent.mean(axis=0)
        if len(recent) > 1:
            scatter = shape.distance(recent - theta) / np.sqrt(len(recent) - 1)
            error = max(scatter, noise / np.sqrt(len(recent)))
        if error < _NOISE_AIM * np.sqrt(max((draws - path.draws) / _PATIENCE, 1)):
            break
    outcome = classify(error, _NOISE_LIMIT, steps_left)
    if error > _NOISE_LIMIT and draws > _MOST_DRAWS:
        outcome = Outcome(Status.NOISY, f"{error:.2g}")
    return Path(theta, steps_left, outcome, losses, draws)


def _approach(
    objective: PenalisedObjective,
    start: np.ndarray,
    preconditioner: Preconditioner,
    context: RunContext,
) -> Solution:
    """Descend with the hyperparameters free, and hold those that collapse."""
    problem, options, collapsed = objective.problem, context.options, np.zeros(start.size, bool)
    noise = seed_noise(objective.loss) / np.sqrt(problem.algebra.num_seeds)
    default = optim.DEFAULT_STEPS if options.optim or problem.program.decayed else DEFAULT_STEPS
    path = Path(start, options.max_steps or default)
    while True:
        if problem.program.hyper:
            objective = objective.on(problem.holding(collapsed))
            preconditioner = objective.problem.preconditioner(start)
        if options.optim:
            theta, outcome, losses = optim.run(
                objective, start, preconditioner, path.steps_left, context
            )
            path = Path(theta, path.steps_left, outcome, path.losses + losses)
        else:
            tolerance = max(noise, _FIRST_TOLERANCE)
            path = _descended(
                objective, path._replace(theta=start), preconditioner, tolerance, context
            )
        if not (falling := collapsing(problem, path.theta, start)).any():
            return Solution(objective, path, collapsed)
        sites = problem.program.layout.sites()
        collapsed = collapsed | np.isin(sites, sites[falling])


def _polish(solution: Solution, context: RunContext) -> Solution:
    """Measure the curvature, match the learning rates to it, and use it for the last steps."""
    objective, path = solution.objective, solution.path
    for attempts_left in reversed(range(_MOST_MEASUREMENTS)):
        before = path.theta
        shape = sandwich(
            objective.on(with_matrices(objective.problem)),
            before,
            context.seed,
            rerate=_rate_sharing(context),
        )
        objective = replace(objective, rates=shape.rates)
        if context.options.optim or path.steps_left <= 0 or not shape.inverse.size:
            break
        if objective.loss.random:
            path = _averaged(objective, path, shape, context)
        elif shape.escape is not None and attempts_left:
            # Equal hidden units, or equal components of a mixture, make a saddle.
            sides = before + shape.escape, before - shape.escape
            path = path._replace(theta=min(sides, key=lambda t, f=objective: f(t, 0)[0]))  # type: ignore[misc]
            path = _descended(
                objective, path, objective.problem.preconditioner(path.theta), _TOLERANCE, context
            )
            continue
        else:
            path = _descended(objective, path, shape.preconditioner, _TOLERANCE, context)
        stale = _STALE_RANDOM if objective.loss.random else _STALE_EXACT
        if path.draws > _MOST_DRAWS or shape.distance(path.theta - before) < stale:
            break
    return Solution(objective, path, solution.collapsed, shape)


def _rate_sharing(context: RunContext) -> Sharing:
    """A kernel given in full defines one objective, so the responses share a learning rate."""
    return "separate" if is_automatic(context.options.kernel) else "pooled"


def _minimised(state: FitState) -> Solution:
    objective, theta, problem, context = state.objective, state.theta, state.problem, state.context
    nothing = np.zeros(theta.size, bool)
    if state.scales.exact or not state.model.descends:
        return Solution(objective, Path(theta, 0), nothing, state.sandwich)
    if not state.outcome.converged:  # The objective holds only where it stands.
        shape = sandwich(objective.on(with_matrices(problem)), theta, context.seed)
        return Solution(objective, Path(theta, 0, state.outcome), nothing, shape)
    if problem.size <= MATRIX_LIMIT:
        solution = _approach(objective, theta, state.preconditioner, context)
        context.announce("errors")
        return _polish(solution, context)
    # With no Hessian to come, the rates are matched now, along a few directions.
    directions = problem.algebra.directions(problem, state.preconditioner)
    found = curvature(objective, theta, directions, context.seed)
    shrink = max(1 - theta.size / problem.data.num_observations, 0.5)
    rates = matched_rates(found, slice(None), _rate_sharing(context), shrink)
    return _approach(replace(objective, rates=rates), theta, state.preconditioner, context)


def solve(state: FitState) -> FitState:
    state.context.announce("fit")
    while True:
        objective, path, collapsed, shape = _minimised(state)
        state = replace(
            state,
            theta=path.theta,
            loss=objective.loss,
            rates=objective.rates,
            outcome=path.outcome,
            losses=(
                *path.losses,
                objective.loss.per_row(
                    objective.loss.evaluate(path.theta, state.context.seed).sums
                ),
            ),
            collapsed=collapsed,
            sandwich=shape,
        )
        if (again := state.model.refreshed(state)) is None:
            return state
        state = again
