"""Stage 3: the bandwidth, which completes the objective."""

from dataclasses import replace

from ..._base.status import skipped
from ..._objective.bandwidth import Factor
from ..._objective.pairs import pairs_of
from ..state import FitState
from . import efficiency, path
from .pilot import first_loss, pilot_fit, widened, with_routes_checked
from .rating import rated


def choose_bandwidth(state: FitState) -> FitState:
    context = state.context
    context.announce("bandwidth")
    state = pilot_fit(first_loss(replace(state, start=state.theta)))
    factor: Factor = 1.0
    if context.options.adapts and state.model.descends:
        factor = efficiency.widening(state)
        state, narrower = path.choose(widened(state, factor))
        factor = narrower or factor
    else:
        state = widened(state, factor).noting(
            near_outliers=skipped(
                "the start is the estimate"
                if context.options.adapts
                else "the options fix the objective"
            )
        )
        narrower = None
    if narrower or context.widen != 1:
        state = widened(with_routes_checked(state, factor * context.widen), factor * context.widen)
    if (pairs := pairs_of(state.problem, context.options)) is not None:
        state = rated(replace(state, loss=replace(state.loss, pairs=pairs)))
    return state.model.prepared(state)
