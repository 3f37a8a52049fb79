"""The rule: act on an interval that is clearly wrong, and report one that is doubtful.

An interval is *suspect* if treating its values as missing beats the model by the threshold. It is
*clearly wrong* if it lies both behind a valley and far out. If it does only one of these, missing
must also beat every bend of the curve: at all behind a valley, and otherwise by the threshold,
which only one far interval need pass. An interval behind a valley whose rows no fit to the bulk can
explain is clearly wrong too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..._numerics.trimming import chance_gain
from ..._objective.separation import separated
from ..._objective.tuning import FAR, LEAST_THRESHOLD, NEARLY_ALL, PLAUSIBLE
from .covariates import with_values
from .intervals import Interval, Scan, log_probs, search
from .missing import Missing, nearest
from .mixture import Mixture

#: In standard deviations of a row. A separated fit must have run far enough to be recognised.
_SEPARATION_TOLERANCE = 1e-5

#: ``needed``: it is wrong, but the other rows would leave a parameter undetermined or separated.
Ruling = Literal["wrong", "doubtful", "bent", "needed"]
Searched = tuple[list[Interval], Mixture, np.ndarray]


class Finding(NamedTuple):
    interval: Interval
    ruling: Ruling
    without: np.ndarray  #: the fit without its rows
    within: np.ndarray  #: and with them
    wild: bool  #: most of its responses are implausible whatever the covariate's value
    far: bool


@dataclass(frozen=True, eq=False)
class _Trial:
    """One interval, while the others stay missing."""

    scan: Scan
    mixture: Mixture
    interval: Interval
    others: list[Interval]
    theta: np.ndarray  #: the fit to the bulk, which lies outside all of them
    start: np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.interval.holds(self.scan.z) & (self.scan.weights > 0))

    @cached_property
    def bulk(self) -> np.ndarray:
        return self.scan.outside([*self.others, self.interval])

    @cached_property
    def cells(self) -> np.ndarray:
        """The other cells of its own rows."""
        return self.scan.cells(self.others) & self.interval.holds(self.scan.z)[:, None]

    @cached_property
    def missing(self) -> Missing:
        return self.scan.missing([*self.others, self.interval])

    @cached_property
    def distance(self) -> float:
        return float(np.median(self.scan.far(self.interval.tail)[self.rows]))

    @property
    def is_a_column(self) -> bool:
        return self.interval.tail.axis < len(self.scan.axes.single)

    def _scores(
        self, mixture: Mixture, missing: Missing, theta: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """Of the bulk and of the interval, and the share of the interval that is implausible."""
        by_row, rows, weights = mixture.by_row(theta), self.rows, self.scan.problem.data.weights
        found = log_probs(missing, theta, by_row, rows, cells[rows])
        wild = np.where(
            cells[rows].any(axis=1)[:, None],
            found < mixture.floor[rows],
            by_row.excess_nll[rows] > PLAUSIBLE,
        )
        share = np.average(
            (wild & (weights[rows] > 0)).any(axis=1), weights=self.scan.weights[rows]
        )
        return np.array(
            [
                mixture.scores(by_row.log_prob)[self.bulk].sum(),
                mixture.scores(found, rows).sum(),
                share,
            ]
        )

    def _on(self, values: np.ndarray) -> Mixture:
        covariates = self.scan.covariates
        changed = np.flatnonzero((values != covariates.values).any(axis=0))
        if covariates.places is None or not len(changed):
            return self.mixture
        return replace(
            self.mixture, problem=with_values(self.scan.problem, covariates.places, values, changed)
        )

    @cached_property
    def _kept(self) -> np.ndarray:
        """The rows of a fit with the interval. One with other cells needs them to be filled."""
        own = self.interval.holds(self.scan.z)
        return self.bulk | own & (
            self.scan.covariates.places is not None or ~self.cells.any(axis=1)
        )

    @cached_property
    def _filled(self) -> np.ndarray:
        return self.missing.filled(self.cells)

    @cached_property
    def as_missing(self) -> np.ndarray:
        cells = self.cells | self.scan.cells([self.interval])
        return self._scores(self.mixture, self.missing, self.theta, cells)

    @cached_property
    def unmoved(self) -> np.ndarray:
        return self._scores(self.mixture, self.missing, self.theta, self.cells)

    @cached_property
    def within(self) -> np.ndarray:
        """The fit with the interval, from the start."""
        return self._on(self._filled).fitted(self.start, self._kept)

    @cached_property
    def from_the_start(self) -> np.ndarray:
        return self._scores(self.mixture, self.missing, self.within, self.cells)

    @cached_property
    def as_given(self) -> np.ndarray:
        """The `_scores` of the best fit under the model, which may begin by trusting the rows."""
        theta = self._on(self._filled).trusting(self.theta, self._kept)
        trusting = self._scores(self.mixture, self.missing, theta, self.cells)
        return max(self.unmoved, self.from_the_start, trusting, key=lambda s: s[:2].sum())

    @cached_property
    def as_bent(self) -> float:
        """The best score with the tail drawn in: as by a logarithm, to its cut, or to half that."""
        scan, (axis, side), best = self.scan, self.interval.tail, -np.inf
        if scan.covariates.places is None:
            return np.nan
        far = scan.far(self.interval.tail)
        given = scan.covariates.values
        move = side * scan.axes.unit_move(axis)
        edge = far[far <= self.interval.low].max()
        for bent in (np.arcsinh(far), np.minimum(far, edge), np.where(far > edge, edge / 2, far)):
            values, filled = given.copy(), self._filled.copy()
            for j in np.flatnonzero(move):
                column = given[:, j] + move[j] * (bent - far) * (far > 0)
                values[:, j] = filled[:, j] = nearest(column, np.sort(given[:, j]))
            theta, mixture = self._on(filled).trusting(self.theta, self._kept), self._on(values)
            missing = replace(self.missing, problem=mixture.problem)
            best = max(best, self._scores(mixture, missing, theta, self.cells)[:2].sum())
        return best

    @property
    def threshold(self) -> float:
        """A value z deviations out is real with odds that fall as 1 / z², or 1 / z⁴ if apart."""
        discount = (
            2 * (1 + self.interval.apart) * np.log(max(self.distance / FAR, 1)) * self.is_a_column
        )
        row_penalty = (
            self.scan.row_penalty * self.scan.weights[self.rows].sum() * (self.distance <= FAR)
        )
        return max(self.scan.threshold - discount, LEAST_THRESHOLD) + row_penalty

    @property
    def is_unexplained(self) -> bool:
        """Most of its rows are implausible, unless the fit gives the bulk up for them."""
        if not self.interval.apart or self.unmoved[2] <= 0.5:
            return False
        # A good row far out may be badly predicted, but then its response is not an ordinary one.
        if self.from_the_start[2] > 0.5 > self.as_missing[2]:
            return True
        # Any real cluster costs the bulk something, but then the bulk's fit explains some of it.
        cost = (self.unmoved[0] - self.as_given[0]) * (self.unmoved[2] > NEARLY_ALL)
        return self.as_given[2] > 0.5 or cost > self.scan.threshold + chance_gain(self.theta.size)

    def ruling(self, *, scattered: bool) -> Ruling | None:
        """``scattered``: another far interval is clearly wrong, and has passed for them all."""
        if not len(self.rows):
            return None
        if self.is_unexplained:
            return "wrong"
        # A refit can only help the model, so it is not needed if the model does well without.
        gain = (missing := self.as_missing[:2].sum()) - self.unmoved[:2].sum()
        if gain < self.threshold or not gain:
            return None
        if (gain := missing - self.as_given[:2].sum()) < self.threshold:
            # A cluster can bend a small fit to suit it, until too little evidence is left.
            return "doubtful" if self.interval.apart and gain > 0 else None
        if self.interval.apart and self.distance > FAR:
            return "wrong"
        margin = missing - self.as_bent  # NaN where the curve cannot be bent.
        if self.interval.apart and not margin < 0:
            return "wrong"
        if self.distance > FAR and margin > self.scan.threshold * (not scattered):
            return "wrong"
        return "bent" if margin < -self.scan.threshold else "doubtful"


def _can_spare(scan: Scan, mixture: Mixture, intervals: list[Interval], theta: np.ndarray) -> bool:
    """Whether the other rows are a majority, which determines all that the whole data do."""
    whole, kept = scan.problem, scan.outside(intervals)
    if scan.weights @ kept <= scan.weights.sum() / 2:
        return False
    rest = whole.weighted(whole.data.importance * kept[:, None])
    lost = rest.preconditioner(theta, damped=False).undetermined
    if (
        lost.any()
        and (lost & ~whole.preconditioner(whole.data.guess, damped=False).undetermined).any()
    ):
        return False
    if not any(response.kind in ("labels", "counts") for response in whole.program.responses):
        return True
    if separated(rest, mixture.fitted(theta, kept, _SEPARATION_TOLERANCE)) is None:
        return True
    return (
        separated(whole, mixture.fitted(whole.data.guess, kept | True, _SEPARATION_TOLERANCE))
        is not None
    )


def _judged(
    scan: Scan, start: np.ndarray, searched: Searched, *, eager: bool, scattered: bool
) -> list[Finding]:
    """The weakest interval is judged first. One that stays in is part of the bulk from then on."""
    (out, mixture, theta), found, single = searched, list[Finding](), len(scan.axes.single)
    for interval in sorted(
        out, key=lambda s: (s.low > FAR, s.tail.axis < single, s.apart, s.gain, s.low)
    ):
        others = [s for s in out if s is not interval]
        trial = _Trial(scan, mixture, interval, others, theta, start)
        ruling = trial.ruling(scattered=scattered)
        ruling = "wrong" if ruling and eager else ruling
        aside = [f.interval for f in found if f.ruling == "wrong"]
        if ruling == "wrong" and not _can_spare(scan, mixture, [*aside, interval], theta):
            ruling = "needed"
        if ruling:
            wild, far = trial.as_missing[2] > 0.5, trial.distance > FAR
            found.append(Finding(interval, ruling, theta, trial.within, wild, far))
        if ruling != "wrong":
            before, out = trial.bulk, others
            if len(out) > len(aside) and not np.array_equal(before, scan.outside(out)):
                theta = mixture.fitted(theta, scan.outside(out))
    return found


def findings(scan: Scan, start: np.ndarray, *, eager: bool) -> tuple[list[Finding], Mixture]:
    """Errors that are scattered over many tails leave too few rows in each to pass a threshold."""
    searched = search(scan, start)
    found = _judged(scan, start, searched, eager=eager, scattered=False)
    if {"wrong", "doubtful"} <= {f.ruling for f in found if f.far}:
        found = _judged(scan, start, searched, eager=eager, scattered=True)
    return found, searched[1]
