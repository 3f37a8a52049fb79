"""Screening one view of a model: from a sample of its rows, to weights on all of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._base.errors import listing
from ..._core.data import in_proportion
from ..._objective import likelihood
from ..._objective.comparison import coefficients
from ..._objective.problem import Problem
from ..._objective.tuning import ALARMING_SD, FAR, NOTABLE_SE, PLAUSIBLE, ROWS_PER_COEFFICIENT
from .axes import Axes
from .covariates import covariates_of
from .intervals import Interval, Scan, excess_of, typical_rows
from .mixture import Mixture
from .report import COMBINATION, Report, Suspect
from .rule import Finding, findings

#: The most rows on which intervals are judged. It also bounds what a slight misfit can prove.
_ROWS = 2**13
#: A combination is named after the covariates with this share of its largest coefficient.
_NAMED = 0.3

_WHY_KEPT = {
    "doubtful": "may be wrong, but not clearly, and were kept",
    "bent": "were kept, but the curve seems to bend there",
    "needed": "seem wrong, but were kept, since the others do not determine the fit",
}


class Screened(NamedTuple):
    aside: np.ndarray  #: (n, T)
    report: Report = Report()


def _sample(problem: Problem, among: np.ndarray) -> tuple[Problem, np.ndarray]:
    """A problem whose weights count evidence, and the numbers of its rows in the whole."""
    data = problem.data
    counts = data.counts * (data.weights > 0) * data.inside * among
    order, sizes = data.in_order(counts.any(axis=1)), counts.max(axis=1)
    # A weight below 1 tempers a row, and is not less than a row's evidence.
    total = max(sizes.sum(), len(order))
    if total > _ROWS and data.sliceable:
        places, times = np.unique(in_proportion(sizes[order], _ROWS), return_counts=True)
        order, sizes = order[places], np.bincount(order[places], times, len(sizes))
    else:
        sizes = sizes * min(total, _ROWS) / sizes.sum()
    rows = order if data.sliceable else np.arange(data.num_rows)
    small = problem.restricted(rows) if data.sliceable else problem
    frequency = sizes[rows, None] * (counts[rows] > 0)
    ones = np.ones(frequency.shape)
    return replace(
        small, data=replace(small.data, frequency=frequency, importance=ones, survey=None)
    ), rows


def scan_of(
    problem: Problem,
    start: np.ndarray,
    among: np.ndarray,
    groups: np.ndarray | None,
    *,
    within: bool = False,
) -> Scan | str | None:
    """None if no covariate has a tail, and the reason if they cannot be screened.

    With ``groups`` (n,), only the groups' own covariates are, and each group counts as one row;
    or, ``within`` them, only the other covariates.
    """
    small, rows = _sample(problem, among)
    if (covariates := covariates_of(problem, rows, int(among.argmax()))) is None:
        return (
            "the model takes no covariates as arguments, and has too many parameters to show them"
        )
    own = np.ones(len(covariates.names), bool)
    if groups is not None:
        _, firsts, labels = np.unique(groups[rows], return_index=True, return_inverse=True)
        own = np.all(covariates.values == covariates.values[firsts[labels]], axis=0)
        own ^= within
    if groups is not None and not within:
        sizes = np.bincount(labels, small.data.counts.max(axis=1))[labels, None]
        small = replace(
            small, data=replace(small.data, frequency=small.data.counts / np.maximum(sizes, 1))
        )
    if not own.any():
        return None
    typical = typical_rows(small.data.weights.max(axis=1))
    by_row = likelihood.by_row(small, "excess_nll", start[None], np.arange(len(rows)))
    axes = Axes.of(covariates.values[typical], excess_of(small, by_row)[typical])
    if not len(usable := np.flatnonzero(~axes.moves[~own].any(axis=0))):
        return None
    if small.data.weights.sum() < ROWS_PER_COEFFICIENT * (problem.num_coefficients + 1):
        return f"there are under {ROWS_PER_COEFFICIENT} rows for each coefficient"
    return Scan(small, covariates, axes, usable)


def _name(scan: Scan, axis: int) -> str:
    names, single = np.array(scan.covariates.names), scan.axes.single
    if axis < len(single):
        return str(names[single[axis]])
    sizes = np.abs(scan.axes.combinations[:, axis - len(single)])
    return f"{COMBINATION} {listing(sorted(names[sizes > _NAMED * sizes.max()]))}"


def _everywhere(scan: Scan, intervals: list[Interval]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which rows each interval holds, and their values: for a combination, its deviations."""
    single, held, values = scan.axes.single, [], list[list]([] for _ in intervals)
    for chunk in scan.covariates.everywhere():
        z = scan.axes(chunk)
        held.append(np.array([interval.holds(z) for interval in intervals]))
        for own, rows, ((axis, _), *_) in zip(values, held[-1], intervals, strict=True):
            own.append(chunk[rows, single[axis]] if axis < len(single) else z[rows, axis])
    return np.hstack(held), [np.concatenate(own) for own in values]


class _Gap(NamedTuple):
    """Between two fits."""

    largest: float  #: in the standard errors of the first, on all rows
    laws: float  #: the root mean square, in the rows' standard deviations


def _gap(scan: Scan, kept: np.ndarray, first: np.ndarray, second: np.ndarray, total: float) -> _Gap:
    problem = scan.problem.weighted(
        np.broadcast_to(1.0 * kept[:, None], scan.problem.data.active.shape)
    )
    information, size = problem.information(first).values, problem.data.weights.sum()
    errors = problem.preconditioner(first, information).lengths * np.sqrt(
        scan.weights.sum() / total
    )
    step = (second - first) * coefficients(problem)
    laws = np.sqrt(problem.algebra.along(information, step[:, None]) / size)
    return _Gap(float(np.max(np.abs(second - first) / np.where(errors > 0, errors, np.inf))), laws)


def _is_alarming(
    scan: Scan, mixture: Mixture, found: list[Finding], start: np.ndarray, total: float
) -> bool:
    """Whether the intervals that stay in, with no bend to explain them, together move the fit."""
    doubted = [f for f in found if f.ruling in ("doubtful", "needed")]
    if not doubted:
        return False
    aside = [f.interval for f in found if f.ruling == "wrong"]
    bulk = scan.outside(aside + [f.interval for f in doubted])
    without = mixture.fitted(doubted[0].without, bulk)
    gap = _gap(scan, bulk, without, mixture.fitted(start, scan.outside(aside)), total)
    return gap.laws > ALARMING_SD and gap.largest > NOTABLE_SE


def _rejected(problem: Problem, start: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of an interval of wild responses. If the start rejects most, the others are good leverage."""
    excess = likelihood.by_row(problem, "excess_nll", start[None], rows).excess_nll[0]
    rejected = np.any((excess > PLAUSIBLE) & problem.data.active[rows], axis=1)
    return rejected | (rejected.mean() <= 0.5)


def _is_a_code(scan: Scan, finding: Finding, num_groups: int) -> bool:
    """Without the groups' slopes every far row is badly predicted, so more is asked of an interval.

    A real value there has a wild response, and a design gives one to most groups.
    """
    few = 2 * scan.weights @ finding.interval.holds(scan.z) < num_groups
    clear = finding.ruling == "wrong" and finding.far and finding.interval.apart
    return bool(clear and (few or not finding.wild))


def screened(
    problem: Problem,
    scan: Scan,
    start: np.ndarray,
    total: float,
    *,
    eager: bool,
    num_pooled: int = 0,
) -> Screened:
    """``total`` is the number of rows that the scan stands for. See `Flattened` for the last."""
    nothing = Screened(np.zeros(problem.data.active.shape, bool))
    if num_pooled and not any(v.first < scan.far(t).max() > FAR for t, v in scan.valleys.items()):
        return nothing
    found, mixture = findings(scan, start, eager=eager)
    found = [f for f in found if not num_pooled or _is_a_code(scan, f, num_pooled)]
    among = scan.problem.data.weights.any(axis=0)
    counted = np.any(problem.data.active & (problem.data.importance > 0), axis=1)
    if not found:
        return nothing
    held, values = _everywhere(scan, [finding.interval for finding in found])
    aside = [f.interval for f in found if f.ruling == "wrong"]
    suspects, remarks, places = [], [], []
    for k, (interval, ruling, without, within, wild, _) in enumerate(found):
        rows, own = held[k], values[k]
        if wild and ruling == "wrong":
            rows[rows] = rejected = _rejected(problem, start, np.flatnonzero(rows))
            own = own[rejected]
        same = [j for j in range(k) if found[j].ruling == ruling and np.array_equal(held[j], rows)]
        if same and interval.tail.axis >= len(scan.axes.single):
            continue  # Two combinations have found the same rows.
        own = own[counted[rows]]
        name, ends = _name(scan, interval.tail.axis), (float(own.min()), float(own.max()))
        suspects.append(Suspect(name, *ends, len(own), ruling == "wrong"))
        places.append(np.flatnonzero(rows[:, None] & among & problem.data.active))
        if ruling == "wrong":
            continue
        if _gap(scan, scan.outside(aside), within, without, total).largest > NOTABLE_SE:
            remarks.append(f"{suspects[-1]} {_WHY_KEPT[ruling]}.")
    alarming = _is_alarming(scan, mixture, found, start, total)
    if alarming:
        kept = listing(sorted({s.covariate for s in suspects if not s.set_aside}))
        remarks.append(
            f"The data allow two fits, with and without the tails of {kept}. Check those values, "
            'or pass screening="eager" to set them aside.'
        )
    rows = np.asarray(held[[f.ruling == "wrong" for f in found]].any(axis=0))
    return Screened(
        rows[:, None] & among & problem.data.active,
        Report(tuple(suspects), tuple(remarks), alarming, tuple(places)),
    )
