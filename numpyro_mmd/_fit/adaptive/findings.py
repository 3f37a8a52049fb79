"""Looking into a suspect region: do its rows contradict the fit to all the others?"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from .. import likelihood
from ..comparison import coefficients
from ..likelihood import PLAUSIBLE, View
from ..start.sample import Sample
from ..start.scoring import fisher_scoring
from ..tuning import ALARMING_SD as ALARMING
from ..tuning import FALSE_ALARM
from ..tuning import MATERIAL_SD as MATERIAL
from . import ties
from .regions import DEPTHS, FEWEST_ROWS, Region, Scan

#: Scoring steps for a refit without a region.
REFIT_STEPS = 15
#: A region contradicts the others if its rows' mean surprise exceeds theirs by the first, as a
#: shift of one standard deviation would make it. Beyond the second, nearly all are implausible.
CONTRADICTING, _IMPLAUSIBLE = 0.5, 3
#: A region's edge takes in rows while they have this share of its excess surprise. It is below a
#: half because a bad row left in costs more than a good one left out.
_EDGE = 0.25
#: A region reaches to the end of its axis unless more than this share of its size lies beyond it.
_STRAGGLERS = 0.1
#: A region with at most this share of the rows is a tail. A larger one must be a separate cluster.
_TAIL = 0.12
#: It is one if a stretch before it is at most this share as dense as its middle half, even with so
#: many of that count's standard errors added. A stretch is at least the last many deviations long.
_VALLEY, _VALLEY_ERRORS, _SHORTEST_STRETCH = 0.7, 1.5, 0.25
_TIE = 1e-6
#: One in so many of the other rows, at each end, is too sparse to show their spacing.
_TRIMMED = 10
#: An implausible region explains the disagreement if it leaves less than this share of it.
_LEFT_OVER = 0.6
#: A fit has seen a region for what it is if it rejects this share of its rows.
_MOSTLY = 0.75
#: A cluster that the fit to all rows accounts for is given up only if that gains the others this
#: much log-likelihood for each of its rows. Ordinary misfit between two kinds of unit gains less.
_WORTH_A_ROW = 0.2
#: With more rows than are tested, a material shift shrinks with the standard errors, to this share.
_LEAST_MATERIAL = 0.5
#: Other axes are not tried for the sake of good rows that are at most this share of a region.
_NOT_WORTH_SPARING = 0.03


class Finding(NamedTuple):
    """A region, as the fit to all other rows sees it."""

    region: Region
    theta: np.ndarray
    excess: float  #: its rows' mean surprise, over the others'
    shift: float  #: how far its rows would move the others' laws, in standard deviations
    #: It is a tail or a separate cluster. Otherwise it is part of the data's own range, where
    #: disagreement says that the model should bend.
    outlying: bool
    size: int
    rejected: bool  #: the fit to all rows already finds most of its rows implausible
    costly: bool  #: it is a large cluster, and the others would gain little for the loss of it
    material: float  #: the least shift that matters
    by_row: np.ndarray  #: the excess of every tested row

    @property
    def implausible(self) -> bool:
        """Such rows could yet draw the fit to them, so they need not matter at the start."""
        return self.outlying and self.excess > _IMPLAUSIBLE

    @property
    def contradicts(self) -> bool:
        matters = self.excess > CONTRADICTING and self.shift > self.material
        return (self.implausible or (self.outlying and matters)) and not self.costly

    @property
    def alarming(self) -> bool:
        """If the region is kept, the fit without it is still worth showing."""
        return self.shift > ALARMING and (self.outlying or self.excess > CONTRADICTING)

    def explains(self, left_over: "Finding") -> bool:
        """If the model is the wrong shape, each region that is cut off leaves another like it."""
        return left_over.shift < self.shift * (_LEFT_OVER if self.implausible else _LEFT_OVER / 2)


class _Refit(NamedTuple):
    """The fit to the plausible rows outside a region."""

    theta: np.ndarray
    excess: np.ndarray  #: each row's surprise over the others' mean, given the fit's uncertainty
    shift: float
    design_effect: float
    captured: bool  #: the fit to all rows follows the region, at a clear cost to the others


class _Whole(NamedTuple):
    """The fit to all rows."""

    theta: np.ndarray
    log_prob: np.ndarray
    rejected: np.ndarray


def _is_labels(scan: Scan) -> bool:
    return scan.policy.problem.program.responses[scan.t].kind == "labels"


def _refit(scan: Scan, inside: np.ndarray, start: np.ndarray, fit: _Whole) -> _Refit | None:
    """None if the region alone determines some parameter."""
    policy, problem, t = scan.policy, scan.policy.problem, scan.t
    weights = scan.sample.weights.copy()
    weights[inside, t] = 0
    sample = Sample(scan.sample.rows, weights)
    at = fisher_scoring(
        policy, start[None], sample, policy.readmitted, max_steps=REFIT_STEPS, prior=True
    )
    view, theta = likelihood.view(problem, "derivatives", at, sample.rows), at[0]
    damped = (scan.sample.weights > 0) * PLAUSIBLE / np.maximum(view.excess_nll[0], PLAUSIBLE)
    roots = view.roots[0] * np.sqrt(damped)[..., None, None]
    others = roots * (weights > 0)[..., None, None]
    whole, rest = (problem.metric(theta, r.reshape(-1, theta.size)) for r in (roots, others))
    if (rest.undetermined & ~whole.undetermined).any():
        return None
    # The fit to all rows may have rejected these one by one, and still be drawn to them later.
    pulled = whole.push(whole.pull(damped[inside, t] @ view.scores[0, inside, t]))
    moves = others[:, t] @ (np.stack([pulled, fit.theta - theta]) * coefficients(problem)).T
    shift = np.sqrt(np.sum(moves**2, axis=(0, 1)).max() / np.count_nonzero(weights[:, t]))
    kept = (weights[:, t] > 0) & (view.excess_nll[0, :, t] <= PLAUSIBLE)
    effect = ties.design_effect(
        scan.units, np.where(kept[:, None], view.scores[0, :, t], 0), inside
    )
    # A good row far out is predicted badly, by as much as its leverage says.
    leverage = np.sum((view.roots[0, :, t] @ rest.basis) ** 2, axis=(1, 2)) * inside * effect
    half = policy.dims[t] / 2
    surprise = np.clip(
        (view.excess_nll[0, :, t] + half) / (1 + leverage) - half, -PLAUSIBLE, PLAUSIBLE
    )
    excess = surprise - surprise[weights[:, t] > 0].mean()
    # Surprise can fail in two ways. Under a log link, a wild prediction has a wilder leverage. And
    # a skewed law finds no value near 0 surprising. The rows' gains from the fit show both.
    # Labels have neither fault, and half of a wrong cluster's would pass for good rows.
    gains = np.clip(np.nan_to_num(fit.log_prob - view.log_prob[0, :, t]), -PLAUSIBLE, PLAUSIBLE)
    chance = stats.chi2.isf(FALSE_ALARM, theta.size) * effect * scan.survey_effect
    captured = bool(-2 * gains[kept].sum() > chance) and not _is_labels(scan)
    if captured:
        better = gains[inside].mean() > excess[inside].mean() + CONTRADICTING
        excess = np.where(better | (inside & (gains == PLAUSIBLE)), gains, excess)
    return _Refit(theta, excess, float(shift), effect, captured)


def tightened(distances: np.ndarray, excess: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """The stretch of an axis that holds most excess surprise."""
    order = np.argsort(-distances)[: np.isfinite(distances).sum() // 2]
    order = order[distances[order] >= DEPTHS[0]]
    price = _EDGE * max(excess[inside].mean(), CONTRADICTING)
    totals = np.append(0, np.cumsum(excess[order] - price))
    last = max(int(np.argmax(totals - np.minimum.accumulate(totals))), 1)
    first = int(np.argmin(totals[:last]))
    low = float(np.mean(distances[order[last - 1 : last + 1]]))
    if first <= _STRAGGLERS * (last - first):
        return low, np.inf
    return low, float(distances[order[first - 1 : first + 1]].mean())


def is_outlying(distances: np.ndarray, inside: np.ndarray) -> bool:
    if inside.sum() <= max(_TAIL * np.isfinite(distances).sum(), 2 * FEWEST_ROWS):
        return True
    first, middle, third = np.quantile(distances[inside], [0.25, 0.5, 0.75])
    if middle > DEPTHS[-1]:  # Rows in the wrong unit spread thinly, with no valley before them.
        return True
    ordered = np.sort(distances[np.isfinite(distances)])
    # Between the values of a discrete covariate there is nothing, and yet no valley.
    others = ordered[ordered < distances[inside].min()]
    spacing = np.diff(others[len(others) // _TRIMMED : -len(others) // _TRIMMED]).max(initial=0)
    width = max(min(third - first, (first - DEPTHS[0]) / 2), _SHORTEST_STRETCH, 2 * spacing)
    if third < DEPTHS[1]:
        return False
    ends = np.arange(first, DEPTHS[0] - _SHORTEST_STRETCH, -width / 4)
    fewest = np.min(np.searchsorted(ordered, ends) - np.searchsorted(ordered, ends - width))
    dense = inside.sum() / 2 * width / max(third - first, width)
    return bool(fewest + _VALLEY_ERRORS * np.sqrt(fewest + 1) < _VALLEY * dense)


def _edges(scan: Scan, region: Region, found: _Refit) -> Region:
    distances, inside = scan.distances[:, region.axis], region.holds(scan.distances)
    wild = inside & (found.excess == PLAUSIBLE) & found.captured
    if 2 * found.excess[wild].sum() <= max(found.excess[inside].sum(), 0):
        return Region(region.axis, *tightened(distances, found.excess, inside))
    # A few rows hold most of the excess, and any of them that was left in would capture the refit.
    low, high = tightened(distances, found.excess, wild)
    return Region(
        region.axis, low, np.inf if distances[wild].max() > max(high, DEPTHS[-1]) else high
    )


def _look_into(scan: Scan, region: Region, fit: _Whole) -> Finding | None:
    distances, inside = scan.distances[:, region.axis], region.holds(scan.distances)
    margin, rejected = region.margin, fit.rejected
    if (found := _refit(scan, inside, fit.theta, fit)) is None:
        return None
    region, before = _edges(scan, region, found), inside
    inside = region.holds(scan.distances)
    if inside.sum() < (1 if found.captured else FEWEST_ROWS):
        return None
    if already := bool(rejected[inside].mean() >= _MOSTLY):
        # The fit needs no help to see these rows, so it has the last word on those at the edges.
        ends = distances[inside & rejected]
        high = ends.max() + _TIE if np.isfinite(region.high) else np.inf
        region = Region(region.axis, ends.min() - _TIE, high)
        inside = region.holds(scan.distances)
    if (inside != before).any() and (found := _refit(scan, inside, found.theta, fit)) is None:
        return None
    # Few regions lie so far out, so their own test needs no allowance for the search.
    proven = found.captured and np.median(distances[inside]) > DEPTHS[-1]
    if margin < found.design_effect and not (already or proven):
        return None
    excess, outlying = float(found.excess[inside].mean()), is_outlying(distances, inside)
    size, total = int(inside.sum()), scan.counted.sum()
    worth = found.shift**2 / 2 * (total - size) / size
    # A label says so little that no cluster of them is worth much.
    costly = size > _TAIL * total and worth < _WORTH_A_ROW and not (already or _is_labels(scan))
    tested = np.count_nonzero(scan.counted) / scan.policy.problem.data.num_rows
    material = MATERIAL * float(np.clip(np.sqrt(tested), _LEAST_MATERIAL, 1))
    return Finding(
        region, found.theta, excess, found.shift, outlying, size, already, bool(costly), material,
        found.excess,
    )  # fmt: skip


def rank(finding: Finding) -> tuple[bool, float]:
    """Of regions that contradict the rest, the best holds most surprise in fewest rows."""
    if finding.contradicts:
        return True, finding.size * (finding.excess - CONTRADICTING)
    return False, finding.shift


def _is_clearest(finding: Finding, scan: Scan, rejected: np.ndarray, regions: list[Region]) -> bool:
    """Whether no other axis can part its rejected rows from good ones that lie as far out."""
    inside = finding.region.holds(scan.distances)
    if not (finding.implausible and finding.rejected):
        return False
    distances = scan.distances[:, [region.axis for region in regions]]
    good, bad = distances[~rejected], distances[inside & rejected]
    reached = (good >= bad.min(axis=0)) & (good <= bad.max(axis=0))
    spared = np.count_nonzero(inside & ~rejected) - reached.sum(axis=0).min()
    return bool(spared <= _NOT_WORTH_SPARING * finding.size)


def _may_beat(best: Finding, scan: Scan, region: Region) -> bool:
    """Most suspects are one cluster seen along several axes, so one refit can judge them all."""
    distances, inside = scan.distances[:, region.axis], region.holds(scan.distances)
    same = best.region.holds(scan.distances)
    if not best.contradicts or np.count_nonzero(inside & same) < min(inside.sum(), best.size) / 2:
        return True
    inside = Region(region.axis, *tightened(distances, best.by_row, inside)).holds(scan.distances)
    gain = np.sum(best.by_row[inside] - CONTRADICTING) - rank(best)[1]
    return bool(gain > _NOT_WORTH_SPARING * best.size * CONTRADICTING)


def examine(scan: Scan, fit: np.ndarray, view: View, regions: list[Region]) -> Finding | None:
    """The clearest finding among these regions. ``fit`` is that to all rows, with its view."""
    best, rejected = None, view.excess_nll[0, :, scan.t] > PLAUSIBLE
    whole = _Whole(fit, view.log_prob[0, :, scan.t], rejected)
    for region in regions:
        if best and not _may_beat(best, scan, region):
            continue
        if (finding := _look_into(scan, region, whole)) is not None:
            if _is_clearest(finding, scan, rejected, regions):
                return finding
            best = max(best or finding, finding, key=rank)
    return best
