"""Stage 3: the bandwidth, which completes the objective."""

from dataclasses import replace

import numpy as np

from ..._core.status import skipped
from ..._numerics.trimming import chance_gain
from ..adaptive import efficiency, ladder
from ..bandwidth import Factor
from ..descent import descend
from ..pairs import pairs_of
from ..pilot import first_loss, pilot_fit, widened, with_routes_checked
from ..rating import rated
from ..state import FitState

#: Rival starts are followed only far enough to compare their losses.
_RIVAL_TOL_SE, _RIVAL_STEPS = 0.3, 30


def _best_start(state: FitState) -> FitState:
    """The first start, unless a rival leads to a loss that is lower by more than chance."""
    target, problem, job = state.target, state.problem, state.job

    def depth(theta: np.ndarray) -> float:
        metric = problem.metric(theta)
        end = descend(target, theta, metric, job, tolerance=_RIVAL_TOL_SE, max_steps=_RIVAL_STEPS)
        return target(end.theta, job.seed)[0]

    for rival in state.rivals:
        if depth(rival) < depth(state.theta) - chance_gain(problem.size):
            state = replace(state, theta=rival, metric=problem.metric(rival))
    return state


def choose_bandwidth(state: FitState) -> FitState:
    job = state.job
    job.announce("bandwidth")
    state = pilot_fit(first_loss(state))
    factor: Factor = 1.0
    if job.options.adapts:
        factor = efficiency.widening(state)
        state, narrower = ladder.choose(widened(state, factor))
        factor = narrower or factor
    else:
        state = widened(state, factor).noting(
            near_outliers=skipped("the options fix the objective")
        )
        narrower = None
    if narrower or job.widen != 1:
        state = widened(with_routes_checked(state, factor * job.widen), factor * job.widen)
    if (pairs := pairs_of(state.problem, job.options)) is not None:
        state = rated(replace(state, loss=replace(state.loss, pairs=pairs)))
    return state.model.prepared(_best_start(state))
