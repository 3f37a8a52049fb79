"""The rule: act on a stretch that is clearly wrong, and report one that is doubtful.

A stretch is *suspect* if treating its values as missing beats the model by the price. It is
*clearly wrong* if a valley parts it from the bulk and no bend of the curve does clearly better, or
if it lies far out and every bend does clearly worse. So is a stretch behind a valley whose rows no
fit to the bulk can explain at all.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..._numerics.trimming import chance_gain
from ..checks.solution import separated
from ..tuning import BENDS, FAR, LEAST_PRICE, PLAUSIBLE
from .covariates import with_values
from .missing import Missing, nearest
from .mixture import Mixture
from .stretches import Scan, Stretch, log_probs, search

#: In standard deviations of a row. A separated fit must have run far enough to be recognised.
_SEPARATION_TOLERANCE = 1e-5

#: ``needed``: it is wrong, but the other rows would leave a parameter undetermined or separated.
Ruling = Literal["wrong", "doubtful", "bent", "needed"]


class Finding(NamedTuple):
    stretch: Stretch
    ruling: Ruling
    without: np.ndarray  #: the fit without its rows
    within: np.ndarray  #: and with them


@dataclass(frozen=True, eq=False)
class _Trial:
    """One stretch, while the others stay missing."""

    scan: Scan
    mixture: Mixture
    stretch: Stretch
    others: list[Stretch]
    theta: np.ndarray  #: the fit to the bulk, which lies outside all of them
    start: np.ndarray

    @cached_property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.stretch.holds(self.scan.z) & (self.scan.weights > 0))

    @cached_property
    def bulk(self) -> np.ndarray:
        return self.scan.outside([*self.others, self.stretch])

    @cached_property
    def cells(self) -> np.ndarray:
        """The other cells of its own rows."""
        return self.scan.cells(self.others) & self.stretch.holds(self.scan.z)[:, None]

    @cached_property
    def missing(self) -> Missing:
        return self.scan.missing([*self.others, self.stretch])

    @cached_property
    def distance(self) -> float:
        return float(np.median(self.scan.far(self.stretch.tail)[self.rows]))

    @property
    def is_a_column(self) -> bool:
        return self.stretch.tail.axis < len(self.scan.axes.single)

    def _scores(
        self, mixture: Mixture, missing: Missing, theta: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """Of the bulk and of the stretch, and the share of the stretch that is implausible."""
        view, rows, weights = mixture.view(theta), self.rows, self.scan.problem.data.weights
        found = log_probs(missing, theta, view, rows, cells[rows])
        wild = np.where(
            cells[rows].any(axis=1)[:, None],
            found < mixture.floor[rows],
            view.excess_nll[rows] > PLAUSIBLE,
        )
        share = np.average(
            (wild & (weights[rows] > 0)).any(axis=1), weights=self.scan.weights[rows]
        )
        return np.array(
            [
                mixture.scores(view.log_prob)[self.bulk].sum(),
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
        """The rows of a fit with the stretch: those with other cells only if these can be filled."""
        own = self.stretch.holds(self.scan.z)
        return self.bulk | own & (
            self.scan.covariates.places is not None or ~self.cells.any(axis=1)
        )

    @cached_property
    def _filled(self) -> np.ndarray:
        return self.missing.filled(self.cells)

    @cached_property
    def as_missing(self) -> float:
        cells = self.cells | self.scan.cells([self.stretch])
        return self._scores(self.mixture, self.missing, self.theta, cells)[:2].sum()

    @cached_property
    def unmoved(self) -> np.ndarray:
        return self._scores(self.mixture, self.missing, self.theta, self.cells)

    @cached_property
    def refits(self) -> tuple[np.ndarray, np.ndarray]:
        """With the stretch: from the start, and by way of trusting its rows."""
        mixture = self._on(self._filled)
        return mixture.fitted(self.start, self._kept), mixture.trusting(self.theta, self._kept)

    @cached_property
    def as_given(self) -> np.ndarray:
        """The `_scores` of the best fit under the model."""
        refits = [self._scores(self.mixture, self.missing, t, self.cells) for t in self.refits]
        return max(self.unmoved, *refits, key=lambda scores: scores[:2].sum())

    @cached_property
    def as_bent(self) -> float:
        """The best score with the tail drawn in, as by a logarithm, or flat beyond the cut."""
        scan, (axis, side) = self.scan, self.stretch.tail
        if scan.covariates.places is None or not self.is_a_column:
            return np.nan
        j, far, best = scan.axes.single[axis], scan.far(self.stretch.tail), -np.inf
        (centre, scale), given = scan.axes.scale, scan.covariates.values
        edge = far[far <= self.stretch.low].max()
        for bent in (*(k * np.arcsinh(far / k) for k in BENDS), np.minimum(far, edge)):
            column = np.where(
                far > 0,
                nearest(centre[j] + scale[j] * side * bent, np.sort(given[:, j])),
                given[:, j],
            )
            values, filled = given.copy(), self._filled.copy()
            values[:, j] = filled[:, j] = column
            theta, mixture = self._on(filled).trusting(self.theta, self._kept), self._on(values)
            missing = replace(self.missing, problem=mixture.problem)
            best = max(best, self._scores(mixture, missing, theta, self.cells)[:2].sum())
        return best

    @property
    def price(self) -> float:
        """The further out a value lies, the less likely it is to be real: as 1 / z² is."""
        discount = 2 * np.log(max(self.distance / FAR, 1)) * self.is_a_column
        return max(self.scan.price - discount, LEAST_PRICE)

    @property
    def is_unexplained(self) -> bool:
        """Most of its rows are implausible, unless the fit gives the bulk up for them."""
        if not self.stretch.apart or self.unmoved[2] <= 0.5:
            return False
        cost = self.unmoved[0] - self.as_given[0]
        return self.as_given[2] > 0.5 or cost > self.scan.price + chance_gain(self.theta.size)

    def ruling(self) -> Ruling | None:
        if not len(self.rows):
            return None
        if self.is_unexplained:
            return "wrong"
        # A refit can only help the model, so it is not needed if the model does well without.
        gain = self.as_missing - self.unmoved[:2].sum()
        if gain < self.price or not gain or self.as_missing - self.as_given[:2].sum() < self.price:
            return None
        margin = self.as_missing - self.as_bent  # NaN where the curve cannot be bent.
        if margin < -self.scan.price:
            return "bent"
        far_and_unbent = self.distance > FAR and margin > self.scan.price
        return "wrong" if self.stretch.apart or far_and_unbent else "doubtful"


def _can_spare(scan: Scan, mixture: Mixture, stretches: list[Stretch], theta: np.ndarray) -> bool:
    """Whether the other rows are a majority, which determines all that the whole data do."""
    whole, kept = scan.problem, scan.outside(stretches)
    if scan.weights @ kept <= scan.weights.sum() / 2:
        return False
    rest = whole.weighted(whole.data.importance * kept[:, None])
    lost = rest.metric(theta, damped=False).undetermined
    if lost.any() and (lost & ~whole.metric(whole.data.guess, damped=False).undetermined).any():
        return False
    if not any(response.kind in ("labels", "counts") for response in whole.program.responses):
        return True
    if separated(rest, mixture.fitted(theta, kept, _SEPARATION_TOLERANCE)) is None:
        return True
    return separated(whole, mixture.fitted(theta, kept | True, _SEPARATION_TOLERANCE)) is not None


def findings(scan: Scan, start: np.ndarray, *, eager: bool) -> tuple[list[Finding], Mixture]:
    """The weakest stretch is judged first. One that stays in is part of the bulk from then on."""
    out, mixture, theta = search(scan, start)
    found, single = list[Finding](), len(scan.axes.single)
    for stretch in sorted(out, key=lambda s: (s.tail.axis < single, s.gain)):
        others = [s for s in out if s is not stretch]
        trial = _Trial(scan, mixture, stretch, others, theta, start)
        ruling = trial.ruling()
        ruling = "wrong" if ruling and eager else ruling
        aside = [f.stretch for f in found if f.ruling == "wrong"]
        if ruling == "wrong" and not _can_spare(scan, mixture, [*aside, stretch], theta):
            ruling = "needed"
        if ruling:
            found.append(Finding(stretch, ruling, theta, trial.refits[0]))
        if ruling != "wrong":
            before, out = trial.bulk, others
            if len(out) > len(aside) and not np.array_equal(before, scan.outside(out)):
                theta = mixture.fitted(theta, scan.outside(out))
    return found, mixture
