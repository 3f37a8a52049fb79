"""Stage 1: an estimate that half of the rows cannot move."""

from dataclasses import replace

from ..state import FitState


def find_start(state: FitState) -> FitState:
    state.context.announce("start")
    model, theta = state.model.started(state.context)
    return replace(state, model=model, theta=theta)
