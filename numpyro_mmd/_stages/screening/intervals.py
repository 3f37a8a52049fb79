"""Finding the intervals, in the tails of the axes, whose rows are better explained as missing."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..._core.data import in_proportion
from ..._objective import likelihood
from ..._objective.likelihood import RowLikelihood
from ..._objective.problem import Problem
from ..._objective.tuning import (
    FAR,
    LABEL_ROW_PENALTY,
    NEAREST,
    PLAUSIBLE,
    ROW_PENALTY,
    SCREENING_FALSE_ALARM,
    WILD,
)
from .axes import Axes, Valleys, valleys
from .covariates import Covariates
from .missing import Missing
from .mixture import Mixture

#: The first fit leaves out the tails that would hold this share of the rows, were they Normal.
_FIRST_SHARE = 0.1
#: A tail is examined if its rows' excess NLL differs from the others' by this many standard errors.
_SUSPICIOUS = 3
#: The most tails that are added in a sweep, and the most sweeps.
_MOST_TAILS, _SWEEPS = 16, 3
#: Two cuts agree if the rows beyond one are this share of those beyond the other.
_SAME_CUT = 2 / 3


class Tail(NamedTuple):
    axis: int
    side: int


class Interval(NamedTuple):
    """The rows with low < side × z ≤ high."""

    tail: Tail
    low: float
    high: float
    apart: bool  #: a valley parts it from the bulk
    gain: float = 0.0  #: in log-likelihood, from being missing, if that chose its cut

    def holds(self, z: np.ndarray) -> np.ndarray:
        far = self.tail.side * z[:, self.tail.axis]
        return (far > self.low) & (far <= self.high)


def excess_of(problem: Problem, by_row: RowLikelihood) -> np.ndarray:
    """(n,), with a mean of 0 under the model, and capped so that no one row speaks for many."""
    excess = by_row.excess_nll + (0 if problem.rarity is None else problem.rarity)
    return np.sum(
        np.clip(excess, -PLAUSIBLE, PLAUSIBLE) * (problem.data.weights > 0), axis=-1
    ).ravel()


def typical_rows(weights: np.ndarray) -> np.ndarray:
    """Row numbers, each as often as its weight says."""
    return in_proportion(weights, max(round(weights.sum()), 1))


@dataclass(frozen=True, eq=False)
class Scan:
    """The rows that are screened, each with a weight that counts its evidence."""

    problem: Problem
    covariates: Covariates
    axes: Axes
    usable: np.ndarray  #: the axes that are searched

    @cached_property
    def z(self) -> np.ndarray:
        return self.axes(self.covariates.values)

    @cached_property
    def weights(self) -> np.ndarray:
        return self.problem.data.weights.max(axis=1)

    @cached_property
    def threshold(self) -> float:
        """What an explanation must gain: Bonferroni's allowance for both tails of every axis."""
        return float(np.log(2 * len(self.usable) / SCREENING_FALSE_ALARM))

    @cached_property
    def row_penalty(self) -> float:
        labels = all(response.kind == "labels" for response in self.problem.program.responses)
        return LABEL_ROW_PENALTY if labels else ROW_PENALTY

    def far(self, tail: Tail) -> np.ndarray:
        return tail.side * self.z[:, tail.axis]

    @cached_property
    def valleys(self) -> dict[Tail, Valleys]:
        typical = typical_rows(self.weights)
        tails = [Tail(a, s) for a in self.usable for s in (1, -1)]
        return {tail: valleys(self.far(tail)[typical]) for tail in tails}

    def cells(self, intervals: list[Interval]) -> np.ndarray:
        """(n, axes): where each row is missing."""
        cells = np.zeros(self.z.shape, bool)
        for interval in intervals:
            cells[:, interval.tail.axis] |= interval.holds(self.z)
        return cells

    def outside(self, intervals: list[Interval]) -> np.ndarray:
        return np.asarray(~self.cells(intervals).any(axis=1))

    def missing(self, intervals: list[Interval]) -> Missing:
        return Missing(
            self.problem, self.covariates, self.axes, self.weights * self.outside(intervals)
        )


def _first_intervals(scan: Scan) -> list[Interval]:
    """Whatever lies behind a valley or far out, as long as half of the rows remain."""
    depth = max(stats.norm.isf(_FIRST_SHARE / len(scan.valleys)), 2 * NEAREST)
    lows = np.array([min(depth, found.first) for found in scan.valleys.values()])
    ratios = np.max(
        [scan.far(tail) / low for tail, low in zip(scan.valleys, lows, strict=True)], axis=0
    )
    factor = max(np.median(ratios[typical_rows(scan.weights)]), 1)
    return [
        Interval(tail, factor * low, np.inf, False)
        for tail, low in zip(scan.valleys, lows, strict=True)
    ]


def _suspicion(scan: Scan, tail: Tail, excess: np.ndarray, weights: np.ndarray) -> float:
    """Being missing can gain only where the model predicts unusually well or badly."""
    if not weights.any():
        return 0.0
    far, mean = scan.far(tail), np.average(excess, weights=weights)
    rows = np.flatnonzero((far > NEAREST) & (weights > 0))
    rows = rows[np.argsort(-far[rows], kind="stable")]
    totals = np.abs(np.cumsum((weights * (excess - mean))[rows]))
    variance = np.average((excess - mean) ** 2, weights=weights)
    errors = (
        totals / np.sqrt(np.cumsum(weights[rows]) * variance + 1e-12) * (totals > scan.threshold)
    )
    return errors.max(initial=0)


def _suspicious(scan: Scan, by_row: RowLikelihood, known: list[Interval]) -> dict[Tail, bool]:
    """Tails, and whether each is to be cut. One with a gap is examined beyond it in any case."""
    cells, excess = scan.cells(known), excess_of(scan.problem, by_row)
    others = (cells.sum(axis=1)[:, None] > 0) & ~cells
    levels = {
        t: _suspicion(scan, t, excess, scan.weights * ~others[:, t.axis]) for t in scan.valleys
    }
    found = [t for t, level in levels.items() if level > _SUSPICIOUS or scan.valleys[t].gaps]
    return {
        t: levels[t] > _SUSPICIOUS for t in sorted(found, key=lambda t: -levels[t])[:_MOST_TAILS]
    }


def log_probs(
    missing: Missing, theta: np.ndarray, by_row: RowLikelihood, rows: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    """Of these rows, under their own covariates but for their ``cells`` (rows, axes)."""
    found, some = by_row.log_prob[rows], cells.any(axis=1)
    if some.any():
        found[some] = missing.log_probs(theta, rows[some], cells[some])
    return found


def _cut(
    scan: Scan,
    mixture: Mixture,
    missing: Missing,
    theta: np.ndarray,
    by_row: RowLikelihood,
    tail: Tail,
    others: list[Interval],
) -> list[Interval]:
    """Short of any gap, the far end that gains most. It lies apart if a dip cuts there too."""
    far, (dip, gaps) = scan.far(tail), scan.valleys[tail]
    high = min([*gaps, np.inf])
    rows = np.flatnonzero((far > NEAREST) & (far <= high) & (scan.weights > 0))
    if not len(rows):
        return []
    rows = rows[np.argsort(-far[rows], kind="stable")]
    cells = scan.cells(others)[rows]
    own = mixture.scores(log_probs(missing, theta, by_row, rows, cells), rows)
    cells[:, tail.axis] = True
    gains = np.sum(mixture.scores(missing.log_probs(theta, rows, cells), rows) - own, axis=1)
    values = np.append(far[rows], NEAREST)
    totals = np.cumsum(gains - scan.row_penalty * scan.weights[rows])
    k = int(np.argmax(np.where(np.diff(values) < 0, totals, -np.inf)))
    low, beyond = values[k : k + 2].mean(), int(np.sum(far[rows] > dip))
    apart = _SAME_CUT * max(beyond, k + 1) <= min(beyond, k + 1)
    # Rows join a far interval only if they gain more than the threshold and one wild response.
    fewer = int(
        np.argmax((np.diff(values) < 0) & (totals >= totals[k] - max(scan.threshold, WILD)))
    )
    if not apart and values[fewer] > FAR > values[k] and totals[fewer] > scan.threshold:
        k, low = fewer, values[fewer : fewer + 2].mean()
    if apart or not low < dip < high:
        return [Interval(tail, low, high, bool(apart), totals[k])] * bool(
            apart or totals[k] > scan.threshold / 2
        )
    outer = totals[beyond - 1]
    return [
        Interval(tail, dip, high, True, outer),
        Interval(tail, low, dip, False, totals[k] - outer),
    ]


def search(scan: Scan, start: np.ndarray) -> tuple[list[Interval], Mixture, np.ndarray]:
    """The intervals, and the fit to the rows outside them. Each sweep cuts again under that fit."""
    rows, intervals = np.arange(len(scan.weights)), _first_intervals(scan)
    central = scan.outside(intervals)
    inner = replace(
        scan.problem,
        data=replace(scan.problem.data, importance=scan.problem.data.importance * central[:, None]),
    )
    mixture = Mixture.of(inner, likelihood.by_row(scan.problem, "excess_nll", start[None], rows))
    theta = mixture.fitted(start, central)
    mixture = Mixture.of(
        scan.problem, likelihood.by_row(scan.problem, "excess_nll", theta[None], rows)
    )
    tails = dict[Tail, bool]()
    known = [Interval(tail, found.first, np.inf, True) for tail, found in scan.valleys.items()]
    for _ in range(_SWEEPS):
        by_row = mixture.by_row(theta)
        for tail, cut in _suspicious(scan, by_row, known).items():
            tails[tail] = cut or tails.get(tail, False)
        missing, before = scan.missing(intervals), scan.outside(intervals)
        intervals = [s for s in intervals if s.tail in tails]
        # Two axes may show the same rows. The combinations come first, and so yield to a column.
        for tail in sorted(tails, key=lambda t: t.axis < len(scan.axes.single)):
            others = [s for s in intervals if s.tail != tail]
            edges = [*scan.valleys[tail].gaps, np.inf]
            intervals = others + [Interval(tail, a, b, True) for a, b in itertools.pairwise(edges)]
            intervals += (
                _cut(scan, mixture, missing, theta, by_row, tail, others) if tails[tail] else []
            )
        hidden, known, after = ~scan.outside(known), intervals, scan.outside(intervals)
        if (not intervals or np.array_equal(after, before)) and not (hidden & after).any():
            break
        theta = theta if np.array_equal(after, before) else mixture.fitted(theta, after)
    return intervals, mixture, theta
