"""The bandwidth: the efficient one, unless outliers near the bulk clearly bias it.

The fits under a ladder of bandwidths tell near outliers from a family that is merely a little
wrong. With outliers the narrow rungs agree, and the fit leaves them only when the kernel reaches
the outliers. With a wrong shape, such as skewed noise, it drifts all the way down.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..._paper.kernels import Gaussian
from .. import bandwidth, calibration
from ..calibration import Calibration, Pilot
from ..descent import descend, seed_noise
from ..job import Job
from ..start.policies import policy_of
from ..start.sample import draw_sample, with_reference
from ..start.scoring import fisher_scoring
from . import clusters
from .choice import ALARMING, FALSE_ALARM, MATERIAL, Choice, coefficients, side_by_side

#: The rungs as factors on the efficient bandwidth: 0.7, 1, 1.4 and 1.9 spreads for a Gaussian.
_RUNGS = np.array([0.7, 1, 1.4, 1.9]) / 1.9
#: The bottom rung is a pilot with this factor on its bandwidth: half a spread, for a Gaussian.
_BOTTOM = 0.5
#: If the model is right, two rungs differ with about this share of an efficient fit's variance.
_RUNG_VARIANCE = 0.5
#: The rung of one spread lies on a plateau if it has gone less than this share of the way from the
#: bottom to the efficient fit. Outliers 4 spreads away give about 0.15, and skewed noise 0.4.
_PLATEAU = 0.28
#: Rungs are followed to the first many standard errors, in at most so many steps.
_TOLERANCE, _STEPS = 0.2, 40
#: A rung is taken if it is as near the bottom one as chance would leave it this often.
_AGREEMENT = 0.2
#: A first step may be this share of the way to go, since outliers flatten the loss.
_FIRST_STEP = 0.7
_KEPT = Choice("the efficient bandwidth")


class Narrower(NamedTuple):
    pilot: Pilot  #: sets the spreads, and the start
    factor: float  #: on the default bandwidth


def _chance(pilot: Pilot, level: float) -> float:
    """The distance in standard errors that two rungs exceed so often, if the model is right."""
    count = np.count_nonzero(coefficients(pilot.loss.problem))
    return np.hypot(np.sqrt(_RUNG_VARIANCE * stats.chi2.isf(level, count)), seed_noise(pilot.loss))


def _distance(pilot: Pilot, step: np.ndarray) -> float:
    """In standard errors of an efficient fit, over the coefficients."""
    problem = pilot.loss.problem
    moved = (step * coefficients(problem))[:, None]
    return float(np.sqrt(problem.geometry.along(pilot.information, moved)))


def _pull(pilot: Pilot, rung: Calibration, job: Job) -> float:
    """The length of the first step from the pilot, over all parameters."""
    return float(np.linalg.norm(rung.metric.pull(rung.target(pilot.theta, job.seed)[1])))


def _moved(pilot: Pilot, theta: np.ndarray) -> Pilot:
    problem = pilot.loss.problem
    spread = bandwidth.row_scales(problem, theta, pilot.spread.scaling.gains)
    return Pilot(pilot.loss, theta, spread, problem.information(theta).values)


def _bottom(pilot: Pilot, job: Job) -> Pilot:
    """Near outliers may have widened the pilot's spread, so begin from its better half."""
    problem, theta = pilot.loss.problem, pilot.theta
    if problem.geometry.forms_matrices:
        policy = policy_of(problem)
        sample = draw_sample(problem, policy.sample_size, np.random.default_rng(job.seed))
        sample = with_reference(problem, sample, theta)
        theta = fisher_scoring(policy, theta[None], sample, policy.concentrated, max_steps=_STEPS)[
            0
        ]
    bottom = calibration.pilot_fit(_moved(pilot, theta), job, _BOTTOM)
    return bottom._replace(information=problem.information(bottom.theta).values)


def _minimum(rung: Calibration, job: Job) -> np.ndarray:
    tolerance = max(_TOLERANCE, seed_noise(rung.target.loss))
    target, theta, metric, _ = rung
    return descend(target, theta, metric, job, tolerance=tolerance, max_steps=_STEPS).theta


def _reason(factor: float, gap: float) -> Choice:
    return Choice(
        f"{factor:.2g} of the default bandwidth, since outliers near the bulk move the wider fit "
        f"by {gap:.2g} standard deviations"
    )


def _by_rungs(pilot: Pilot, efficient: Calibration, job: Job) -> tuple[Narrower | None, Choice]:
    problem, kernel = pilot.loss.problem, job.options.kernel
    row = np.sqrt(problem.data.weights.sum())  # One standard deviation in every row is this long.
    clear = max(_chance(pilot, FALSE_ALARM), MATERIAL * row)
    scaling = bandwidth.pilot_scaling(problem, kernel, pilot.spread, _BOTTOM)
    narrow = calibration.rated(
        replace(pilot.loss, scaling=scaling), pilot.theta, pilot.information, job
    )
    if max(_pull(pilot, rung, job) for rung in (narrow, efficient)) < clear * _FIRST_STEP:
        return None, _KEPT

    # A rule too coarse for the narrow rungs would bias them, as outliers bias the wide ones.
    pilot = calibration.with_routes_checked(pilot, _BOTTOM / Gaussian.width, job)
    bottom, top = _bottom(pilot, job), _minimum(efficient, job)
    gap = _distance(bottom, top - bottom.theta)
    if gap < clear or bottom.spread.exact:
        return None, _KEPT
    thetas = [bottom.theta]
    for factor in _RUNGS:
        below = bottom._replace(theta=thetas[-1])
        thetas.append(_minimum(calibration.final_target(below, None, factor, job), job))
    drift = np.array([_distance(bottom, theta - bottom.theta) for theta in thetas[1:]])
    found = bottom.loss.evaluate(bottom.theta, job.seed).sums
    shares = found.inlier_share(bottom.loss.inlier_shares)
    if drift[1] > _PLATEAU * gap or shares.min() <= 0.5:
        if gap < max(clear, ALARMING * row):
            return None, _KEPT
        both = side_by_side(problem, top, bottom.theta, efficient.metric.lengths)
        doubt = (
            "The data allow two fits. A narrow kernel, which follows the densest rows, gives about "
            f"{both}. No gap parts those rows from the rest, so the efficient fit is kept. The "
            "noise may be skewed, or outliers may lie close to the bulk: see fit.plot_bandwidth()."
        )
        return None, _KEPT._replace(doubts=(doubt,))
    agrees = np.maximum.accumulate(drift) <= min(_chance(pilot, _AGREEMENT) / 2, _PLATEAU * gap)
    k = max(int(agrees.sum()) - 1, 0)
    return Narrower(bottom._replace(theta=thetas[k + 1]), _RUNGS[k]), _reason(_RUNGS[k], gap / row)


def _by_clusters(
    pilot: Pilot, efficient: Calibration, job: Job
) -> tuple[Narrower | None, Choice] | None:
    """None unless the efficient fit spans two clusters of residuals."""
    if (larger := clusters.majority(pilot, job.seed)) is None:
        return None
    problem, factor = pilot.loss.problem, _BOTTOM / Gaussian.width
    row = np.sqrt(problem.data.weights.sum())
    bottom, top = _moved(pilot, larger.theta), _minimum(efficient, job)
    if (gap := _distance(bottom, top - larger.theta)) < ALARMING * row or bottom.spread.exact:
        return None
    if larger.parted:
        bottom = calibration.with_routes_checked(bottom, factor, job)
        theta = _minimum(calibration.final_target(bottom, None, factor, job), job)
        if _distance(bottom, theta - larger.theta) < _PLATEAU * gap:
            return Narrower(bottom._replace(theta=theta), factor), _reason(factor, gap / row)
    both = side_by_side(problem, top, larger.theta, efficient.metric.lengths)
    doubt = (
        f"The data allow two fits. The residuals of '{larger.name}' seem to form two clusters, "
        "too close for a kernel to part, and this fit spans both. Without the smaller one, which "
        f"holds {larger.share:.0%} of the rows, about {both}. Look for a missing factor or a "
        "shifted batch, or fit a mixture."
    )
    return None, _KEPT._replace(doubts=(doubt,))


def choose(pilot: Pilot, efficient: Calibration, job: Job) -> tuple[Narrower | None, Choice]:
    """A narrower objective than the efficient one, if the data call for it."""
    if efficient.exact or all(r.kind == "labels" for r in pilot.loss.problem.program.responses):
        return None, _KEPT
    narrower, choice = _by_rungs(pilot, efficient, job)
    if narrower:
        return narrower, choice
    return _by_clusters(pilot, efficient, job) or (None, choice)
