"""Stage 2: setting aside the rows that no kernel on the response could discount."""

from dataclasses import replace

import numpy as np

from ..._base.status import skipped
from ..._objective import bandwidth, likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import NEARLY_ALL, PLAUSIBLE
from ..bandwidth.efficiency import fisher_routes, is_skewed
from ..start.stage import find_start
from ..state import FitState, Flattened
from . import responses
from .report import Report, Suspect
from .sweep import Screened, scan_of, screened

#: A power of a number beyond this, or of its reciprocal, may overflow in single precision.
_EXTREME = 1e10


def _may_overflow(problem: Problem, theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which of these rows have an extreme spread, or a law that rules their response in or out."""
    view = likelihood.by_row(problem, "excess_nll", theta[None], rows)
    sizes = [np.exp(view.entropy[0]), np.abs(view.entropy[0]), np.abs(view.log_prob[0])]
    if any(response.censored for response in problem.program.responses):
        # Such a row has no entropy, and NumPyro clips its log-likelihood.
        found = bandwidth.row_scales(problem, theta)
        for scale, typical in zip(found.scaling.scale, found.typical, strict=True):
            ratios = scale[np.minimum(rows, len(scale) - 1)] / np.median(typical)
            sizes.append(np.where(found.undefined[rows, None], 0, ratios))
    return np.asarray(~np.all(np.abs(np.log(np.hstack(sizes))) < np.log(_EXTREME), axis=1))


def _without(state: FitState, view: Flattened, aside: np.ndarray) -> FitState:
    """A weight of 0 does not keep a row's infinities out of the gradient: such rows are dropped."""
    data, rows = state.problem.data, np.flatnonzero(aside.any(axis=1))
    excess = likelihood.by_row(view.problem, "excess_nll", view.theta[None], rows).excess_nll[0]
    state = replace(
        state,
        model=state.model.weighted(data.importance * ~aside, data.dropped),
        leverage_weights=state.leverage_weights * ~aside,
    )
    if view.num_pooled or np.mean(np.any(excess > PLAUSIBLE, axis=1)) < NEARLY_ALL:
        state = find_start(state)
    data, dropped = state.problem.data, state.problem.data.dropped.copy()
    dropped[rows] |= _may_overflow(view.problem, state.theta, rows) & ~data.weights[rows].any(
        axis=1
    )
    return replace(state, model=state.model.weighted(data.importance, dropped))


def _screened(view: Flattened, among: np.ndarray, *, eager: bool) -> Screened | str | None:
    scan = scan_of(view.problem, view.theta, among, view.groups, within=bool(view.num_pooled))
    if scan is None or isinstance(scan, str):
        return scan
    total = view.problem.data.counts[:, among].max(axis=1).sum()
    return screened(
        view.problem,
        scan,
        view.theta,
        total if view.groups is None or view.num_pooled else scan.weights.sum(),
        eager=eager,
        num_pooled=view.num_pooled,
    )


def _without_strays(state: FitState) -> tuple[FitState, Report]:
    """Keeping them would give a term other constants, so no shift in a coefficient is defined."""
    data, suspects = state.problem.data, []
    aside = np.zeros(data.active.shape, bool)
    for name, rows, lower, upper in data.strays:
        aside[rows] = data.active[rows]
        suspects.append(Suspect(name, lower, upper, len(rows), True))
    state = _without(state, state.model.view(0, state.theta), aside) if suspects else state
    return state, Report(tuple(suspects), rows=(np.zeros(0, int),) * len(suspects))


def _without_wrong_covariates(state: FitState) -> FitState:
    """Responses with the same number of rows share their covariates."""
    (state, report), reasons = _without_strays(state), []
    lengths = np.array([len(y) for y in state.problem.data.y])
    for k in range(state.model.num_views):
        for length in np.unique(lengths):
            view = state.model.view(k, state.theta)
            found = _screened(
                view, lengths == length, eager=state.context.options.screening == "eager"
            )
            if isinstance(found, Screened):
                report += found.report
                state = _without(state, view, found.aside) if found.aside.any() else state
            elif found and view.groups is None:
                reasons.append(found)
    verdict = report.verdict(state.leverage_weights, state.problem.data.counts)
    count = np.count_nonzero((state.leverage_weights == 0).any(axis=1))
    return replace(state, suspects=report.suspects, suspect_rows=report.rows).noting(
        f"{count or 'no'} rows set aside for their covariates"
        if count != 1
        else "1 row set aside for its covariates",
        covariates=skipped(reasons[0]) if reasons and not verdict.detail else verdict,
    )


def _without_impossible_responses(state: FitState) -> FitState:
    """Which those are depends on the kernel, so that is chosen here."""
    problem, data = state.problem, state.problem.data
    skewed = [
        t
        for t, r in enumerate(problem.program.responses)
        if r.density == "exact"
        and not r.integrated
        and (r.censored or r.by_scores or is_skewed(r) or (r.kind == "continuous" and not r.normal))
    ]
    if not skewed or (scales := bandwidth.row_scales(problem, state.theta)).exact:
        return state
    state = replace(state, fisher=fisher_routes(state, scales))
    if state.context.options.contamination == 0:
        return state
    tails = [t for t, route in enumerate(state.fisher) if route]
    bulk = [t for t in skewed if problem.program.responses[t].kind == "continuous"]
    rows = np.zeros(data.active.shape, bool)
    for rule, among in ((responses.in_the_tails, tails), (responses.near_the_bulk, bulk)):
        rows |= rule(problem, scales, among) if among else False
    if not rows.any():
        return state
    state = replace(state, model=state.model.weighted(data.importance * ~rows, data.dropped))
    return state.noting(f"{rows.any(axis=1).sum()} impossible responses set aside")


def screen(state: FitState) -> FitState:
    options = state.context.options
    state = replace(state, leverage_weights=np.broadcast_to(1.0, state.problem.data.active.shape))
    if not options.adapts:
        return state.noting(covariates=skipped("the options fix the objective"))
    if options.contamination == 0:
        kept = state.noting(covariates=skipped("contamination=0 keeps every row"))
        return _without_impossible_responses(kept)
    state.context.announce("screening")
    if options.screening == "off":
        return _without_impossible_responses(state.noting(covariates=skipped("screening is off")))
    return _without_impossible_responses(_without_wrong_covariates(state))
