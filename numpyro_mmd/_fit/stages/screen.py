"""Stage 2: setting aside the rows that no kernel on the response could discount."""

from dataclasses import replace

import numpy as np

from ..._core.status import failed_if, skipped
from ..adaptive import hidden, leverage
from ..algebra import DENSE_LIMIT
from ..state import FitState
from .start import find_start


def _without_wrong_covariates(state: FitState) -> FitState:
    job, weights = state.job, state.leverage_weights
    if state.problem.size > DENSE_LIMIT:
        return state.noting(covariates=skipped("there are too many parameters"))
    for pooled in (True, False):
        found = (
            leverage.whole_groups(state.model.pooled(), job)
            if pooled
            else leverage.weigh(state.model.held(), state.theta[None], job)
        )
        if found is None:
            continue
        if not found.weights.all():
            data, weights = found.problem.data, weights * found.weights
            state = find_start(
                replace(state, model=state.model.weighted(data.importance, data.dropped))
            )
    assert found is not None
    state = replace(state, leverage_weights=weights)
    return state.noting(leverage.reason(weights), covariates=failed_if(list(found.doubts)))


def _without_impossible_responses(state: FitState) -> FitState:
    data, rows = state.problem.data, hidden.rows(state.problem, state.theta)
    if not rows.any():
        return state
    state = replace(state, model=state.model.weighted(data.importance * ~rows, data.dropped))
    return state.noting(f"{rows.any(axis=1).sum()} impossible responses near the bulk set aside")


def screen(state: FitState) -> FitState:
    options = state.job.options
    state = replace(state, leverage_weights=np.broadcast_to(1.0, state.problem.data.active.shape))
    if not options.adapts:
        return state.noting(covariates=skipped("the options fix the objective"))
    if options.contamination == 0:
        return state.noting(covariates=skipped("contamination=0 keeps every row"))
    state.job.announce("screening")
    return _without_impossible_responses(_without_wrong_covariates(state))
