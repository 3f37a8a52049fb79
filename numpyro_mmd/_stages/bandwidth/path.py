"""The bandwidth: the efficient one, unless outliers near the bulk clearly bias it.

The fits under a path of bandwidths tell near outliers from a family that is merely a little
wrong. With outliers the narrow bandwidths agree, and the fit leaves them only when the kernel
reaches the outliers. With a wrong shape, such as skewed noise, it drifts all the way down.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from ..._base.status import failed_if, passed
from ..._kernels.kernels import Gaussian
from ..._objective import bandwidth
from ..._objective.comparison import coefficients, side_by_side
from ..._objective.tuning import (
    ALARMING_SD,
    FALSE_ALARM,
    MATERIAL_SD,
    NARROWER_WIDTHS,
    NARROWEST_WIDTH,
    PLATEAU,
)
from ..._solvers.descent import descend, seed_noise
from ..start.policies import policy_of
from ..start.sample import draw_sample, with_reference
from ..start.scoring import fisher_scoring
from ..state import FitState
from . import clusters
from .pilot import at_factors, moved, pilot_fit, widened, with_routes_checked
from .rating import rated

#: If the model is right, two fits differ with about this share of an efficient fit's variance.
_STEP_VARIANCE = 0.5
_TOL_SE, _MOST_STEPS = 0.2, 40
#: A bandwidth is taken if it is as near the bottom one as chance would leave it this often.
_AGREEMENT = 0.2
#: A first step may be this share of the way to go, since outliers flatten the loss.
_FIRST_STEP = 0.7
_NARROWEST = NARROWEST_WIDTH / Gaussian.width

#: A state, and its factor on the default bandwidth if that is narrower than the efficient one.
Chosen = tuple[FitState, float | None]


def _chance(state: FitState, level: float) -> float:
    """The distance in standard errors that two fits exceed so often, if the model is right."""
    count = np.count_nonzero(coefficients(state.problem))
    return np.hypot(np.sqrt(_STEP_VARIANCE * stats.chi2.isf(level, count)), seed_noise(state.loss))


def _distance(state: FitState, theta: np.ndarray) -> float:
    """From the state's own theta, over the coefficients, in standard errors for known effects."""
    step = ((theta - state.theta) * coefficients(state.problem))[:, None]
    return float(np.sqrt(state.problem.algebra.along(state.information, step)))


def _pull(candidate: FitState) -> float:
    """The length of the first step, over all parameters."""
    return float(
        np.linalg.norm(
            candidate.preconditioner.pull(
                candidate.objective(candidate.theta, candidate.context.seed)[1]
            )
        )
    )


def _bottom(state: FitState) -> FitState:
    """Near outliers may have widened the pilot's spread, so begin from its better half."""
    problem, theta, policy = state.problem, state.theta, policy_of(state.problem)
    sample = draw_sample(problem, policy.sample_size)
    sample = with_reference(problem, sample, theta)
    found = fisher_scoring(
        policy, theta[None], sample, policy.concentrated, max_steps=_MOST_STEPS, prior=True
    )
    bottom = pilot_fit(moved(state, found[0]), NARROWEST_WIDTH)
    return replace(bottom, information=problem.information(bottom.theta).values)


def _minimum(candidate: FitState) -> np.ndarray:
    tolerance = max(_TOL_SE, seed_noise(candidate.loss))
    return descend(
        candidate.objective,
        candidate.theta,
        candidate.preconditioner,
        candidate.context,
        tolerance=tolerance,
        max_steps=_MOST_STEPS,
    ).theta


def _narrower(bottom: FitState, theta: np.ndarray, factor: float, gap: float) -> Chosen:
    note = (
        f"{factor:.2g} of the default bandwidth, since outliers near the bulk move the wider fit "
        f"by {gap:.2g} standard deviations"
    )
    return replace(bottom, theta=theta).noting(note, near_outliers=passed(note)), factor


def _by_path(efficient: FitState) -> Chosen | list[str]:
    """A narrower fit, or else any warnings."""
    problem = efficient.problem
    row = np.sqrt(problem.data.weights.sum())  # One standard deviation in every row is this long.
    clear = max(_chance(efficient, FALSE_ALARM), MATERIAL_SD * row)
    factors = bandwidth.pilot_factors(problem, efficient.scales, NARROWEST_WIDTH)
    if max(_pull(rated(at_factors(efficient, factors))), _pull(efficient)) < clear * _FIRST_STEP:
        return []

    # A rule too coarse for the narrow bandwidths would bias them, as outliers bias the wide ones.
    bottom, top = _bottom(with_routes_checked(efficient, _NARROWEST)), _minimum(efficient)
    gap = _distance(bottom, top)
    if gap < clear or bottom.scales.exact:
        return []
    thetas, candidates = [bottom.theta], np.array(NARROWER_WIDTHS) / Gaussian.width
    for factor in candidates:
        thetas.append(_minimum(widened(replace(bottom, theta=thetas[-1]), factor)))
    drift = np.array([_distance(bottom, theta) for theta in thetas[1:]])
    found = bottom.loss.evaluate(bottom.theta, bottom.context.seed).sums
    if drift[1] > PLATEAU * gap or found.inlier_share(bottom.loss.inlier_shares).min() <= 0.5:
        if gap < ALARMING_SD * row:
            return []
        both = side_by_side(problem.space, top, bottom.theta, efficient.preconditioner.lengths)
        return [
            "The data allow two fits. A narrow kernel, which follows the densest rows, gives about "
            f"{both}. No gap parts those rows from the rest, so the efficient fit is kept. The "
            "noise may be skewed, or outliers may lie close to the bulk: see fit.plot_bandwidth()."
        ]
    agrees = np.maximum.accumulate(drift) <= min(_chance(bottom, _AGREEMENT) / 2, PLATEAU * gap)
    k = max(int(agrees.sum()) - 1, 0)
    return _narrower(bottom, thetas[k + 1], candidates[k], gap / row)


def _by_clusters(efficient: FitState) -> Chosen | list[str]:
    """The same, where the efficient fit spans two clusters of residuals."""
    if (larger := clusters.majority(efficient)) is None:
        return []
    problem = efficient.problem
    row = np.sqrt(problem.data.weights.sum())
    bottom, top = moved(efficient, larger.theta), _minimum(efficient)
    if (gap := _distance(bottom, top)) < ALARMING_SD * row or bottom.scales.exact:
        return []
    if larger.parted:
        bottom = with_routes_checked(bottom, _NARROWEST)
        theta = _minimum(widened(bottom, _NARROWEST))
        if _distance(bottom, theta) < PLATEAU * gap:
            return _narrower(bottom, theta, _NARROWEST, gap / row)
    both = side_by_side(problem.space, top, larger.theta, efficient.preconditioner.lengths)
    return [
        f"The data allow two fits. The residuals of '{larger.name}' seem to form two clusters, "
        "too close for a kernel to part, and this fit spans both. Without the smaller one, which "
        f"holds {larger.share:.0%} of the rows, about {both}. Look for a missing factor or a "
        "shifted batch, or fit a mixture."
    ]


def choose(efficient: FitState) -> Chosen:
    """A narrower objective than the efficient one, if the data call for it."""
    measured = efficient.loss.integrand.has_bandwidth and not efficient.scales.exact
    warnings: list[str] = []
    for rule in (_by_path, _by_clusters) if measured else ():
        if not isinstance(found := rule(efficient), list):
            return found
        warnings = found or warnings
    note = "the Fisher kernel" if any(efficient.fisher) else "the efficient bandwidth"
    return efficient.noting(note, near_outliers=failed_if(warnings)), None
