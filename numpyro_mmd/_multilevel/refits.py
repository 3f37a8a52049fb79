"""A multilevel fit without some of its rows."""

import numpy as np

from .._kernels.gradients import Route
from .._objective.context import RunContext
from .._objective.problem import Problem
from .._solvers.descent import DEFAULT_STEPS
from .._stages.bandwidth.stage import choose_bandwidth
from .._stages.solve import solve
from .._stages.state import FitState
from .errors import RandomEffects
from .hierarchy import Hierarchy, hierarchy_of
from .marginal import Marginal, Weights, maximise
from .model import Multilevel

#: In standard errors: the distance from the maximum that a refit aims for, and where it has failed.
_TOLERANCE, _FAILED = 0.2, 1.0


def refits(
    plain: Problem,
    fitted: Problem,
    random_effects: RandomEffects,
    held_out: np.ndarray,
    routes: tuple[Route, ...],
    context: RunContext,
) -> tuple[np.ndarray, np.ndarray]:
    """The user's own thetas without each set of rows (n, T), and which of them converged.

    Each repeats both stages from the fit, and keeps the weights of its rows and groups.
    """
    whole, thetas, good = hierarchy_of(plain, context.options), [], []
    assert isinstance(whole, Hierarchy)
    fisher = tuple(route if route.kind == "fisher" else None for route in routes)
    for out in held_out:
        hierarchy = whole.weighted(fitted.data.importance * ~out, fitted.data.dropped)
        marginal = Marginal(
            hierarchy, Weights(random_effects.rows * ~out, random_effects.precisions)
        )
        state = marginal.settle(random_effects.theta, random_effects.root, _TOLERANCE)
        free = ~random_effects.at_bound[hierarchy.fixed]
        state, remaining, _ = maximise(marginal, state, free, _TOLERANCE, DEFAULT_STEPS, context)
        model = Multilevel(problem=plain, hierarchy=hierarchy, weights=marginal.weights, law=state)
        model, theta = model.at_a_draw()
        first = FitState(context=context, model=model, theta=theta, fisher=fisher)
        found = solve(choose_bandwidth(first))
        thetas.append(hierarchy.as_written(model.mode(model.law_at(found.theta))))
        good.append(remaining < _FAILED and found.outcome.converged)
    return np.array(thetas), np.array(good)
