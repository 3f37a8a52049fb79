"""Finding regions of outlying covariates whose rows differ significantly from all the others.

A wrong covariate need not make its row surprising, and a cluster of them can bend the fit until
none is. So whole regions are tested: the far end of each axis of the design, cut at several depths.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from ..likelihood import PLAUSIBLE, View
from ..problem import Problem
from ..start.policies import Capped
from ..start.sample import Sample
from ..tuning import FALSE_ALARM
from .ties import Units

#: A region starts at one of these robust deviations. A large cluster widens the deviation itself,
#: hence the first, which is also the nearest that a region may come to the centre.
DEPTHS = np.array([1.25, 2, 3, 5])
#: Fewer rows are left to the kernel, unless the fit follows them beyond the last depth.
FEWEST_ROWS = 3
#: The most regions that are looked into.
_MOST_SUSPECTS = 6
#: The exponents over which Chernoff's bound is minimised.
_EXPONENTS = np.geomspace(0.02, 4, 16)
_RIDGE = 1e-9


class Region(NamedTuple):
    axis: int
    low: float
    high: float = np.inf
    margin: float = np.inf  #: the evidence against it, over what it takes if rows are independent

    def holds(self, distances: np.ndarray) -> np.ndarray:
        return (distances[:, self.axis] >= self.low) & (distances[:, self.axis] <= self.high)


class Scan(NamedTuple):
    """The rows of one response that are tested."""

    policy: Capped
    sample: Sample
    t: int
    distances: np.ndarray  #: (R, axes); minus infinity where the response has no row
    units: Units

    @property
    def counted(self) -> np.ndarray:
        return self.sample.weights[:, self.t] > 0

    @property
    def survey_effect(self) -> float:
        """A survey's row is drawn as often as its weight says, but is only one row's evidence."""
        if self.policy.problem.data.survey is None:
            return 1.0
        repeats = np.bincount(self.sample.rows[self.counted])
        return float(repeats @ repeats / repeats.sum())


def capped(view: View, t: int) -> np.ndarray:
    """(B, R). No one row may speak for a region."""
    return np.clip(view.excess_nll[..., t], -PLAUSIBLE, PLAUSIBLE)


def _whitened(problem: Problem, theta: np.ndarray, view: View, weights: np.ndarray) -> View:
    """One theta's view, in coordinates where the information of these rows is the identity."""
    roots = view.roots[0] * np.sqrt(weights)[..., None, None]
    basis = problem.metric(theta, roots.reshape(-1, theta.size)).basis
    return view._replace(scores=view.scores[0] @ basis, roots=view.roots[0] @ basis)


def _evidence_of_a_pull(view: View, kept: np.ndarray, t: int, members: np.ndarray) -> np.ndarray:
    """Minus the log p-value of each region's Hausman test, by one step from the fit to all rows.

    The statistic is the log-likelihood that the region costs the others. It is a sum of χ²
    variables, weighted by the region's shares of the information, in Satterthwaite's form.
    """
    scores, roots = view.scores * kept[..., None], view.roots[:, t] * kept[:, t, None, None]
    p = scores.shape[-1]
    shares = np.stack([(r := roots.compress(m, 0).reshape(-1, p)).T @ r for m in members])
    pulls = members @ scores[:, t] - shares @ scores.sum(axis=(0, 1))
    rest = (1 + _RIDGE) * np.eye(p) - shares
    statistics = np.sum(pulls * np.linalg.solve(rest, pulls[..., None])[..., 0], axis=1)
    dispersion = max(np.sum(scores[:, t] ** 2) / (np.sum(roots**2) + _RIDGE), 1)
    mean, square = np.einsum("kii->k", shares) + _RIDGE, np.sum(shares**2, axis=(1, 2)) + _RIDGE
    freedom, statistics = np.maximum(mean**2 / square, 1), statistics * mean / square / dispersion
    exact = -stats.chi2.logsf(statistics, freedom)
    return np.where(np.isfinite(exact), exact, statistics / 2)


def _evidence_of_surprise(surprise: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Minus Chernoff's bound on the log chance that so many of the other rows surprise as much."""
    members = members.astype(float)
    tilted, sizes = np.exp(surprise[:, None] * _EXPONENTS), members.sum(axis=1, keepdims=True)
    # One more row is taken to be as surprising as can be, since the others may happen not to be.
    others = tilted.sum(axis=0) - members @ tilted + np.exp(PLAUSIBLE * _EXPONENTS)
    cumulants = np.log(others / (len(surprise) - sizes + 1))
    return np.max((members @ surprise)[:, None] * _EXPONENTS - sizes * cumulants, axis=1, initial=0)


def suspects(scan: Scan, theta: np.ndarray, view: View) -> list[Region]:
    """The regions that differ significantly from the other rows, the clearest first."""
    problem, counted = scan.policy.problem, scan.counted
    members = (scan.distances.T[:, None] >= DEPTHS[:, None]).reshape(-1, len(counted))
    sizes = members.sum(axis=1)
    packed = np.packbits(members, axis=1)
    distinct = np.unique(
        np.ascontiguousarray(packed).view(f"V{packed.shape[1]}"), return_index=True
    )[1]
    room = (counted.sum() - problem.num_coefficients) / 2
    kept = 1.0 * (scan.sample.weights > 0) * (view.excess_nll[0] <= PLAUSIBLE)
    deepest = members[len(DEPTHS) - 1 :: len(DEPTHS)]
    far = sizes == deepest.sum(axis=1).repeat(len(DEPTHS))
    followed = sizes == (deepest & (kept[:, scan.t] > 0)).sum(axis=1).repeat(len(DEPTHS))
    enough = sizes >= np.where(followed, 1, FEWEST_ROWS)
    tested = distinct[enough[distinct] & (sizes[distinct] < room)]
    if not len(tested):
        return []
    pull = _evidence_of_a_pull(_whitened(problem, theta, view, kept), kept, scan.t, members[tested])
    surprise = _evidence_of_surprise(capped(view, scan.t)[0, counted], members[tested][:, counted])
    evidence = (pull + surprise) / scan.survey_effect
    # Fisher's combination of two tests, with Bonferroni's allowance for the number of regions.
    margins = evidence / special.gammainccinv(2, FALSE_ALARM / len(tested))
    axes, depths = np.divmod(tested, len(DEPTHS))
    order = np.argsort(-margins)
    # Once a few far rows have bent the fit, every large region differs more clearly than they do.
    furthest = order[far[tested[order]]][:1]
    order = order[(np.arange(len(order)) < _MOST_SUSPECTS) | np.isin(order, furthest)]
    return [Region(axes[k], DEPTHS[depths[k]], margin=margins[k]) for k in order if margins[k] > 1]
