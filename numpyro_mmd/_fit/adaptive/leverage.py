"""Leverage weights: 0 in a region of outlying covariates whose rows contradict all the others.

Weights that depend on the covariates alone leave the estimator consistent.
"""

from typing import NamedTuple

import numpy as np

from ..._core.errors import listing
from .. import likelihood, start
from ..comparison import side_by_side
from ..job import Job
from ..problem import Problem
from ..start.policies import policy_of
from ..start.sample import draw_sample
from ..start.scoring import fisher_scoring
from ..state import Pooled
from .design import Axes, Design, columns_of
from .findings import REFIT_STEPS, Finding, examine, rank
from .regions import FEWEST_ROWS, Scan, capped, suspects
from .ties import units_of

#: Rows on which regions are tested. A material shift is then 6 standard errors.
_ROWS = 4096
#: The most regions that are set aside, one after the other.
_MOST_REGIONS = 4
#: With fewer rows than this, the rest fit so closely by chance that any region contradicts them.
_ROWS_PER_COEFFICIENT = 5
#: Rows that the start rejected cannot have spoilt its search if they are less than this share.
_HARMLESS = 0.08
#: With this entropy, a law's spread is so large or small that a power of it may overflow.
_WILD_ENTROPY = 100


class Weighted(NamedTuple):
    problem: Problem
    starts: np.ndarray
    weights: np.ndarray  #: (n, T)
    doubts: tuple[str, ...]


class _Found(NamedTuple):
    finding: Finding
    design: Design
    axes: Axes


def _find(
    problem: Problem, theta: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> _Found | None:
    """The region that departs most from the others, if any does."""
    policy, sample = policy_of(problem), draw_sample(problem, _ROWS, rng)
    view, found = likelihood.view(problem, "derivatives", theta[None], sample.rows), []
    for t, (design, columns) in enumerate(columns_of(problem, sample, rng)):
        counted = sample.weights[:, t] > 0
        if counted.sum() <= 2 * FEWEST_ROWS + _ROWS_PER_COEFFICIENT * problem.num_coefficients:
            continue
        if (axes := Axes.of(columns[counted], capped(view, t)[0, counted])) is None:
            continue
        distances = np.where(counted[:, None], axes(columns), -np.inf)
        known = () if groups is None else groups[sample.rows, t].T
        scan = Scan(policy, sample, t, distances, units_of(columns, known))
        if not suspects(scan, theta, view):
            continue
        # The start saw fewer rows, so it may have been surprised by good ones that lie far out.
        at = fisher_scoring(
            policy, theta[None], sample, policy.readmitted, max_steps=REFIT_STEPS, prior=True
        )
        seen = likelihood.view(problem, "derivatives", at, sample.rows)
        if finding := examine(scan, at[0], seen, suspects(scan, at[0], seen)):
            found.append(_Found(finding, design, axes))
    return max(found, key=lambda each: rank(each.finding), default=None)


def _rows_in(problem: Problem, found: _Found) -> np.ndarray:
    """(n, T)."""
    rows = np.zeros(problem.data.active.shape, bool)
    chunks = found.design.everywhere(problem)
    holds = [found.finding.region.holds(found.axes(columns)) for columns in chunks]
    rows[:, found.design.t] = np.concatenate(holds)
    return rows & problem.data.active


def _doubt(problem: Problem, theta: np.ndarray, found: _Found) -> str:
    rows = np.flatnonzero(_rows_in(problem, found).any(axis=1))
    both = side_by_side(problem, theta, found.finding.theta, problem.metric(theta).lengths)
    return (
        f"The data allow two fits. {len(rows)} rows with outlying covariates ({listing(rows)}) "
        "disagree with the others, but not so clearly as to be called outliers, so they are "
        f"kept. Without them, about {both}. Check those covariates, and whether the model bends "
        "as the data do."
    )


def reason(weights: np.ndarray) -> str:
    if count := np.count_nonzero((weights == 0).any(axis=1)):
        return f"{count} rows set aside, whose outlying covariates contradict the rest"
    return "no leverage weights"


def _overflowing(problem: Problem, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weight of 0 does not keep a row's infinities out of the gradient."""
    rows = weights.max(axis=1) == 0
    if rows.any():
        entropy = likelihood.view(problem, "excess_nll", theta[None], np.flatnonzero(rows)).entropy
        rows[rows] = ~(np.abs(entropy[0]) < _WILD_ENTROPY).all(axis=1)
    return rows


def _weighted(
    problem: Problem, starts: np.ndarray, weights: np.ndarray, doubted: _Found | None
) -> Weighted:
    doubts: tuple[str, ...] = ()
    if doubted and doubted.finding.alarming:
        doubts = (_doubt(problem, starts[0], doubted),)
    problem = problem.without(_overflowing(problem, starts[0], weights))
    return Weighted(problem, starts, weights, doubts)


def weigh(
    problem: Problem, starts: np.ndarray, job: Job, groups: np.ndarray | None = None
) -> Weighted:
    """Set contradicting regions aside one by one, and search for a start again without them.

    ``groups`` (n, T, sets) are labels of rows that share an effect which the problem leaves out.
    """
    given, weights = problem.data.importance, np.broadcast_to(1.0, problem.data.active.shape)
    rng = np.random.default_rng(job.seed)
    # For each region that is not beyond doubt, how things stood before it.
    on_trial: list[tuple[Problem, np.ndarray, np.ndarray, _Found]] = []
    found = _find(problem, starts[0], groups, rng)
    for _ in range(_MOST_REGIONS):
        if found is None or not found.finding.contradicts:
            break
        fewer = weights * ~_rows_in(problem, found)
        if (np.average(fewer, 0, problem.data.counts) <= 0.5).any():
            break
        if not (certain := found.finding.implausible and found.finding.rejected):
            on_trial.append((problem, starts, weights, found))
        weights, problem = fewer, problem.weighted(given * fewer)
        harmless = certain and np.mean(fewer == 0) < _HARMLESS
        searching = job.options.init_params is None and not harmless
        starts = (
            start.search(problem, job)
            if searching and not problem.program.responses[0].black_box
            else found.finding.theta[None]
        )
        found = _find(problem, starts[0], groups, rng)
    if found and not all(tried.finding.explains(found.finding) for *_, tried in on_trial):
        return _weighted(*on_trial[0])
    return _weighted(problem, starts, weights, found)


def whole_groups(pooled: Pooled | None, job: Job) -> Weighted | None:
    """Groups with a wrong covariate of their own."""
    if pooled is None:
        return None
    found = weigh(pooled.problem, pooled.theta[None], job, pooled.groups)
    counts = pooled.problem.data.counts.ravel()
    aside = counts * (found.weights == 0).ravel()
    for labels in np.moveaxis(pooled.groups, -1, 0):
        lost, sizes = np.bincount(labels.ravel(), aside), np.bincount(labels.ravel(), counts)
        if lost[lost >= 0.75 * sizes].sum() > 0.75 * aside.sum():
            return found
    return None
