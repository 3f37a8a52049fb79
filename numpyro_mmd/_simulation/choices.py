"""What is chosen from a sampler's draws: its bandwidth, and whether its paths can be followed."""

import numpy as np
from scipy import linalg, stats

from .._core.program import TINY
from .._kernels.kernels import Gaussian
from .features import spread_of
from .linear import Newton, linearise
from .sampler import Sampler
from .search import Point
from .steps import mean_squares

#: The bandwidths that are compared, in spreads.
WIDTHS = (Gaussian.width, 1.0, 0.6)
#: A narrower kernel is taken if its variance ratio is at most _WORTHWHILE, in the geometric mean.
#: No direction may lose more than _WORST, or than another gains.
_WORTHWHILE, _WORST = 0.8, 1.5
#: Noise flatters a variance, so _LEAST_SIGNAL of each of its curvatures must be more than noise, or
#: as much as of the wider kernel's, to within _SIGNAL_ERROR.
_LEAST_SIGNAL, _SIGNAL_ERROR = 0.5, 0.1
#: A variance below this many squared steps is that of a direction with no effect.
_LEAST_VARIANCE = 1e-9
#: Paths are compared with differences over _SHORT of a step, where the law is linear, on _BATCHES
#: batches. They agree if gap² < _AGREEMENT × slope².
_SHORT, _BATCHES, _AGREEMENT = 0.25, 2, 0.005


def _covariance(newton: Newton) -> np.ndarray:
    influences = newton.scores @ np.linalg.inv(newton.denoised)
    return influences.T @ influences + _LEAST_VARIANCE * np.eye(influences.shape[1])


def _beats(covariance: np.ndarray, other: np.ndarray) -> bool:
    ratios = linalg.eigvalsh(covariance, other)
    worst = max(_WORST, 1 / ratios.min())
    return bool(stats.gmean(ratios) < _WORTHWHILE and ratios.max() < worst)


def efficient_width(newtons: list[Newton]) -> float:
    """Of the `WIDTHS`. A law with a sharp peak or an edge is best seen through a narrow kernel."""
    covariances, best = [_covariance(newton) for newton in newtons], 0
    for k in range(1, len(newtons)):
        known = newtons[k].least_signal > min(
            _LEAST_SIGNAL, newtons[best].least_signal - _SIGNAL_ERROR
        )
        best = k if known and _beats(covariances[k], covariances[best]) else best
    return WIDTHS[best]


def has_paths(sampler: Sampler, point: Point) -> bool:
    """Whether differentiating the draws gives the slopes that their differences do.

    The features are bounded, so a heavy tail does not pass for a jump.
    """
    problem, seeds = sampler.problem, sampler.seeds(_BATCHES)
    if not problem.program.responses[0].pathwise:
        return False
    spread = spread_of(point.draws, problem.data.y[0])
    given = (sampler, point.theta, _SHORT * point.steps.matrix, seeds, spread, [spread.widened(1)])
    by_path, by_ends = (linearise(*given, pathwise=flag)[0][0].first for flag in (True, False))
    shares = problem.data.weights[:, 0] / problem.data.weights.sum()
    gaps, margins = mean_squares(by_path - by_ends, shares)
    return bool(np.all(gaps <= _AGREEMENT * mean_squares(by_ends, shares)[0] + margins + TINY))
