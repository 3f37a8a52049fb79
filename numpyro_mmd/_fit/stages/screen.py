"""Stage 2: setting aside the rows that no kernel on the response could discount."""

from dataclasses import replace

import numpy as np

from ..._core.status import skipped
from .. import likelihood
from ..screening import responses
from ..screening.report import Report
from ..screening.sweep import Screened, scan_of, screened
from ..state import FitState, Flattened
from ..tuning import NEARLY_ALL, PLAUSIBLE
from .start import find_start

#: With this entropy, a law's spread is so large or small that a power of it may overflow.
_WILD_ENTROPY = 100


def _without(state: FitState, view: Flattened, aside: np.ndarray) -> FitState:
    """A weight of 0 does not keep a row's infinities out of the gradient: such rows are dropped."""
    data, rows = state.problem.data, np.flatnonzero(aside.any(axis=1))

    def seen_from(theta: np.ndarray) -> likelihood.View:
        return likelihood.view(view.problem, "excess_nll", theta[None], rows)

    state = replace(
        state,
        model=state.model.weighted(data.importance * ~aside, data.dropped),
        leverage_weights=state.leverage_weights * ~aside,
    )
    if np.mean(np.any(seen_from(view.theta).excess_nll[0] > PLAUSIBLE, axis=1)) < NEARLY_ALL:
        state = find_start(state)
    data, dropped = state.problem.data, state.problem.data.dropped.copy()
    wild = ~(np.abs(seen_from(state.theta).entropy[0]) < _WILD_ENTROPY).all(axis=1)
    dropped[rows] |= wild & ~data.weights[rows].any(axis=1)
    return replace(state, model=state.model.weighted(data.importance, dropped))


def _screened(view: Flattened, among: np.ndarray, *, eager: bool) -> Screened | str | None:
    scan = scan_of(view.problem, view.theta, among, view.groups)
    if scan is None or isinstance(scan, str):
        return scan
    total = view.problem.data.counts[:, among].max(axis=1).sum()
    return screened(
        view.problem,
        scan,
        view.theta,
        total if view.groups is None else scan.weights.sum(),
        eager=eager,
    )


def _without_wrong_covariates(state: FitState) -> FitState:
    """Responses with the same number of rows share their covariates."""
    lengths, report, reasons = np.array([len(y) for y in state.problem.data.y]), Report(), []
    for k in range(state.model.num_views):
        for length in np.unique(lengths):
            view = state.model.view(k, state.theta)
            found = _screened(view, lengths == length, eager=state.job.options.screening == "eager")
            if isinstance(found, Screened):
                report += found.report
                state = _without(state, view, found.aside) if found.aside.any() else state
            elif found and view.groups is None:
                reasons.append(found)
    verdict = report.verdict(state.leverage_weights, state.problem.data.counts)
    count = np.count_nonzero((state.leverage_weights == 0).any(axis=1))
    return replace(state, suspects=report.suspects).noting(
        f"{count or 'no'} rows set aside for their covariates"
        if count != 1
        else "1 row set aside for its covariates",
        covariates=skipped(reasons[0]) if reasons and not verdict.detail else verdict,
    )


def _without_impossible_responses(state: FitState) -> FitState:
    data, rows = state.problem.data, responses.rows(state.problem, state.theta)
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
    if options.screening == "off":
        return _without_impossible_responses(state.noting(covariates=skipped("screening is off")))
    return _without_impossible_responses(_without_wrong_covariates(state))
