"""Patterns among the outliers which say that the model is at fault, and not the rows."""

from dataclasses import replace

import numpy as np

from ..._base.errors import listing
from ..._base.status import Verdict, failed_if, passed, skipped
from ..._objective import likelihood
from ..._objective.algebra import MATRIX_LIMIT
from ..._objective.tuning import IMPOSSIBLE
from ..._series import feeds_back, source_of
from ..._solvers.descent import descend, seed_noise
from ..._stages.design import columns_of, rounded
from ..._stages.start.sample import draw_sample
from ..._stages.state import FitState
from ..estimate import Fitted

#: Rows on which the patterns are looked for, and on which dummies are.
_ROWS, _FEW_ROWS = 2**14, 2**8
#: A level needs this many flagged rows before their share says anything.
_FEWEST_FLAGGED = 3
#: Ordinary data are a little heavy-tailed, which passes for up to this share of outliers.
_ORDINARY_SHARE = 0.1
#: Bands of standard deviations, or of the excess NLL that they stand for, with a Normal's share of
#: rows beyond the first.
_BANDS, _NORMAL_TAIL = (2, 3, 4, 5, np.inf), 0.0455
#: A tail thins out by at least this factor from band to band, where a cluster of outliers does not.
_THINNING = 1.25
#: Overstating the share of outliers by this much shrinks a Normal's scale by about a sixth.
_HARMLESS_SHARE = 0.05
#: A refit places the share of outliers well enough for that within this many standard errors.
_REFIT_TOL_SE = 0.3

_UNPROTECTED = (
    "The model has a loop, and the data have outliers. If past responses feed its state, they "
    "spoil the rows after them, and this fit is not robust. They are kept out of a state only for "
    "one scalar series that is passed as an argument and observed as it is, with no group effects."
)


def majority(state: FitState, fitted: Fitted) -> Verdict:
    shares = np.where(np.isnan(state.loss.inlier_shares), fitted.outlier_shares, 0)
    return failed_if([
        f"The fit treats {share:.0%} of the rows of '{response.name}' as outliers, so it "
        "describes a minority. The model or its priors do not suit these data."
        + state.problem.data.remedy("tails", None)
        for response, share in zip(state.problem.program.responses, shares, strict=True)
        if share >= 0.5
    ])  # fmt: skip


def contamination(state: FitState, fitted: Fitted) -> Verdict:
    """A fixed share of outliers that is too high makes the law shrink onto part of the data."""
    objective, problem, context = state.objective, state.problem, state.context
    fixed, responses = objective.loss.inlier_shares, problem.program.responses
    allowance = _HARMLESS_SHARE + problem.data.num_observations**-0.5
    doubted = (1 - fixed > allowance) & [response.kind != "labels" for response in responses]
    if state.scales.exact or not doubted.any():
        return passed()
    loss = replace(objective.loss, inlier_shares=np.where(doubted, np.nan, fixed))
    theta = descend(
        replace(objective, loss=loss),
        state.theta,
        problem.preconditioner(state.theta),
        context,
        tolerance=max(seed_noise(loss), _REFIT_TOL_SE),
        max_steps=problem.algebra.refit_steps,
    ).theta
    found = 1 - loss.evaluate(theta, context.seed).sums.inlier_share(loss.inlier_shares)
    return failed_if([
        f"contamination={1 - c:.2g} is more than the data show: about {share:.2g} of the rows of "
        f"'{response.name}' are outliers. The fit then describes only part of the good rows, and "
        'its scale and errors are too small. Use contamination="auto".'
        for response, c, share in zip(responses, fixed, found, strict=True)
        if 1 - c - share > allowance
    ])  # fmt: skip


def factor_levels(state: FitState, fitted: Fitted) -> Verdict:
    """Factor levels, known by their dummies, most of whose rows are outliers."""
    problem, flags, rng = state.problem, fitted.estimate.flags, np.random.default_rng(0)
    if sum(map(np.sum, flags)) < _FEWEST_FLAGGED:
        return passed()
    if problem.size > MATRIX_LIMIT:
        return skipped(f"it needs the design matrix, which has more than {MATRIX_LIMIT} columns")
    everyone = problem.weighted(np.broadcast_to(1.0, problem.data.active.shape))
    few = columns_of(everyone, draw_sample(everyone, _FEW_ROWS), rng)
    if not any((columns == 0).any() for _, columns in few):  # Every dummy has its zeros.
        return passed("the model has no factor")
    sample = draw_sample(everyone, _ROWS)
    designs = columns_of(everyone, sample, rng)
    labels, found = np.array(problem.space.labels(problem.program.layout)), []
    for t, response in enumerate(problem.program.responses):
        # A row whose likelihood overflows has no columns, and would pass for a level of its own.
        counted = (sample.weights[:, t] > 0) & designs[t][1].any(axis=1)
        if not counted.any():
            continue
        columns = rounded(designs[t][1][counted])
        on = columns != 0
        dummies = np.all((columns == columns.max(0)) | (columns == columns.min(0)), axis=0)
        dummies &= on.any(axis=0) & ~on.all(axis=0)
        levels = np.column_stack([on[:, dummies], ~on[:, dummies].any(axis=1)])
        names = np.array([*labels[dummies], "the baseline"])
        flagged = flags[t][sample.rows[counted]] @ (1 * levels)
        lost = (flagged >= _FEWEST_FLAGGED) & (2 * flagged >= levels.sum(axis=0)) & dummies.any()
        if lost.any():
            found.append(
                f"Half or more of the rows of '{response.name}' are outliers in the level of "
                f"{listing(names[lost])}, so its estimate rests on a minority. That level may need "
                "a slope or a scale of its own."
            )
    return failed_if(found)


def dispersion(state: FitState, fitted: Fitted) -> Verdict:
    """Responses whose many outliers are just the data's tails."""
    problem, loss, found = state.problem, state.loss, []
    shares = 1 - loss.evaluate(state.theta, state.context.seed).sums.inlier_share(
        loss.inlier_shares
    )
    shares -= np.average(~problem.data.inside, axis=0, weights=problem.data.counts)
    shares = np.where(np.isnan(loss.inlier_shares), shares, 0)
    # A share estimated from n rows errs by about one over their root.
    doubted = shares > _ORDINARY_SHARE + problem.data.num_observations**-0.5
    if not doubted.any() or fitted.estimate.exact:
        return passed()
    sample = draw_sample(problem, _ROWS)
    excess_nll = likelihood.by_row(problem, "excess_nll", state.theta[None], sample.rows).excess_nll
    for t in np.flatnonzero(doubted):
        counted = excess_nll[0, sample.weights[:, t] > 0, t]
        deviations = np.sqrt(
            np.clip(2 * counted / problem.data.y[t].shape[1] + 1, 0, _BANDS[-2] ** 2)
        )
        bands = np.histogram(deviations, _BANDS)[0] / len(counted)
        # The outer bands hold few rows, so the last is allowed its Poisson error.
        last = bands[2] - np.sqrt(bands[2] / len(counted))
        thins = bands[0] > _THINNING * bands[1] > _THINNING**2 * last
        if thins and bands[:-1].sum() - _NORMAL_TAIL > max(bands[-1], shares[t] / 3):
            name = problem.program.responses[t].name
            found.append(
                f"The fit calls {shares[t]:.0%} of the rows of '{name}' "
                "outliers, but they lie mostly in the tails, with no gap between them and the "
                "rest. The family is too narrow for these data: try a wider one, such as a "
                "negative binomial for a Poisson or a Student t for a Normal."
                + problem.data.remedy("tails", None)
            )
    return failed_if(found)


def recursion(state: FitState, fitted: Fitted) -> Verdict:
    """Outliers in a model with a loop, whose state could not be protected from them."""
    problem = state.problem
    if found := state.verdicts.get("recursion"):
        return found
    if problem.data.sliceable or not problem.program.has_a_loop:
        return passed("no response feeds a state")
    if source_of(problem) is not None and not feeds_back(problem):
        return passed("no response feeds a state")
    if not state.context.options.adapts:
        return skipped("the options fix the objective")
    rows = np.arange(problem.data.num_rows)
    excess = likelihood.by_row(problem, "excess_nll", state.theta[None], rows).excess_nll[0]
    return failed_if([_UNPROTECTED] * bool(np.any((excess > IMPOSSIBLE) & problem.data.active)))
