"""One fit, from top to bottom. Each stage maps a `FitState` to a `FitState`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from .. import _series as series
from .. import _variational as variational
from .._base.status import skipped
from .._flat import Flat
from .._multilevel.hierarchy import hierarchy_of
from .._multilevel.model import Multilevel
from .._objective.context import RunContext
from .._objective.labels import with_class_weights
from .._objective.order import ordered
from .._objective.problem import Problem
from .._simulation import model as emulation
from .._stages.bandwidth.stage import choose_bandwidth
from .._stages.outliers import weigh_rows
from .._stages.prior import meet_the_prior
from .._stages.screening.stage import screen
from .._stages.solve import solve
from .._stages.start.stage import find_start
from .._stages.state import FitState
from . import checks
from .estimate import Estimate, Fitted

Stage = Callable[[FitState], FitState]

#: The stages that define the objective. `solve`, `estimated` and `checks.run` follow them.
CALIBRATION: tuple[Stage, ...] = (find_start, screen, choose_bandwidth)


def _refuse_the_impossible(problem: Problem) -> None:
    data = problem.data
    values = np.count_nonzero(data.active, axis=0) @ [y.shape[1] for y in data.y]
    if not problem.program.has_prior and problem.size > values:
        raise ValueError(
            f"There are {problem.size} parameters ({problem.space.names(slice(None))}) but "
            f"only {values} observations, and no priors. Add priors or drop parameters."
        )


def first_state(problem: Problem, context: RunContext) -> FitState:
    """The one place that asks what kind of model this is."""
    _refuse_the_impossible(problem)
    problem = ordered(problem)
    hierarchy, options = hierarchy_of(problem, context.options), context.options
    softens = options.adapts and options.contamination != 0 and options.optim is None
    softens &= all(response.density == "exact" for response in problem.program.responses)
    if not isinstance(hierarchy, str | None):
        hierarchy = (
            replace(hierarchy, problem=hierarchy.problem.softened()) if softens else hierarchy
        )
        return FitState(
            context=context, model=Multilevel(problem=hierarchy.plain, hierarchy=hierarchy)
        )
    if emulation.suits(problem, context.options):
        return FitState(context=context, model=emulation.Simulated(problem=problem, plain=problem))
    if variational.suits(problem, context.options):
        return FitState(context=context, model=variational.Variational(problem=problem))
    # A joint mode's priors are its hierarchy.
    problem = problem.softened() if softens and not problem.program.hyper else problem
    recursive = options.adapts and series.feeds_back(problem)
    model = (series.Recursive if recursive else Flat)(problem=problem)
    verdicts = {"effects": skipped(f"they are at their joint mode, since {hierarchy}")}
    return FitState(context=context, model=model, verdicts=verdicts if hierarchy else {})


def run(stages: Sequence[Stage], first: FitState) -> FitState:
    """The stages in turn, and once more on another model if this one asks for that."""
    state = first
    try:
        for stage in stages:
            state = stage(state)
    except ValueError as error:
        if (other := first.model.instead(first, error)) is None:
            raise
        return run(stages, other)
    other = state.model.instead(state, None)
    return state if other is None else run(stages, other)


def as_written(state: FitState) -> FitState:
    return replace(state, written=state.model.as_written(state))


def estimated(state: FitState) -> Fitted:
    """The estimate in the user's own parameters, with its covariance and its rows' weights."""
    objective, theta, (loss, at), fields = state.written
    if any(route.power and route.kind == "nodes" for route in loss.integrand.routes):
        loss = replace(loss, scaling=with_class_weights(loss.problem, at, loss.scaling))
    weights, flags = weigh_rows(loss, at, state.leverage_weights)
    estimate = Estimate(
        theta=theta,
        values=objective.problem.space.constrained(theta),
        exact=state.scales.exact,
        sums=loss.evaluate(at, state.context.seed).sums,
        losses=np.array(state.losses),
        weights=weights,
        flags=flags,
        leverage_weights=state.leverage_weights,
        suspects=state.suspects,
        suspect_rows=state.suspect_rows,
        reasons=state.notes,
        seed=state.context.seed,
        **fields(flags),
    )
    return Fitted(objective, estimate)


def calibrate(problem: Problem, context: RunContext) -> FitState:
    return run(CALIBRATION, first_state(problem, context))


def _fitted(problem: Problem, context: RunContext) -> Fitted | None:
    """None if its predictors were taken to be linear, and are not so at the solution."""
    state = run((*CALIBRATION, solve, as_written, meet_the_prior), first_state(problem, context))
    if not state.problem.laws.hold_at(state.theta):
        return None
    objective, estimate = checks.run(state, estimated(state))
    # Later refits move to where nothing has been confirmed, so they call the model itself.
    return Fitted(
        objective.on(replace(objective.problem.under_own_prior(), tangents=None)), estimate
    )


def fit(problem: Problem, context: RunContext) -> Fitted:
    hopeful = replace(problem, may_be_linear=True).linearised()
    found = _fitted(hopeful, context) or _fitted(problem, context)
    assert found is not None
    return found
