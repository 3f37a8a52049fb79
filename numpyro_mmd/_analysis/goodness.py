"""A kernel test that quantile residuals are standard Normal, whatever the covariates.

The kernel is a product. On the residual it has a few features, which have a mean of 0 under the
model and vanish in the far tails, so that outliers add nothing. On the covariates it is Gaussian.
Three such kernels look at the mean, at the spread and at the shape, and the largest counts.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import integrate, spatial, special, stats

from .._base.types import Array
from .._core.program import TINY
from .._covariance.sandwich import Sandwich
from .._fit.estimate import Fitted
from .._inference.clusters import gradients_by, summed
from .._objective import bandwidth
from .._objective.algebra import MATRIX_LIMIT
from .._objective.problem import Problem
from .._stages.design import columns_of, rounded
from .._stages.start.sample import Sample
from .residuals import DRAWS, Span, is_simulated, spans

#: Features are 0 beyond |residual| = 4 or, for a rank among draws, the Normal score of 1 / DRAWS.
_CUTOFF, _SIMULATED_CUTOFF = 4.0, float(-special.ndtri(1 / DRAWS))
#: Features are tapered polynomials of degrees 1 to 4: mean, variance, skewness and kurtosis.
_DEGREE = 4
#: The number of residuals at which they are tabulated.
_GRID = 4001
#: The bandwidth for one standardised covariate, under which a line outweighs a parabola by 4.
_BANDWIDTH = 1.5
#: The number of rows in the Nyström approximation of the covariates' kernel.
_LANDMARKS = 48
#: Eigenvalues of that kernel, and probabilities of atoms, below this count as 0.
_NEGLIGIBLE = 1e-8
#: Larger data are tested on a random sample of this size.
_MOST_ROWS = 20_000
#: Rows or clusters are pooled into at most this number of units, each with one bootstrap sign.
_MOST_UNITS = 2000
_REPLICATES = 1999
#: The step, in standard errors, of the forward difference of the features in theta.
_STEP_SE = 0.5


class FitTest(NamedTuple):
    """The result of `Fit.goodness_of_fit`."""

    statistic: float  #: the largest squared MMD, in standard deviations of its null law
    pvalue: float


@cache
def _table(cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levels of probability, orthonormal features there, and their integrals."""
    r = np.linspace(-cutoff, cutoff, _GRID)
    levels, taper = special.ndtr(r), (1 - (r / cutoff) ** 4) ** 2
    mass = np.gradient(levels)
    powers = r[:, None] ** np.arange(1, _DEGREE + 1)
    values = taper[:, None] * (powers - np.average(powers, axis=0, weights=mass * taper))
    values = values @ np.linalg.inv(np.linalg.cholesky(values.T * mass @ values, upper=True))
    return levels, values, integrate.cumulative_trapezoid(values, levels, axis=0, initial=0)


def _of_residuals(span: Span, cutoff: float) -> np.ndarray:
    """(R, d, features). An atom gets the mean over its levels, which adds no noise."""
    (low, high), (levels, values, integrals) = span.levels(), _table(cutoff)
    found = [
        np.where(
            high - low > _NEGLIGIBLE,
            (np.interp(high, levels, integral) - np.interp(low, levels, integral)) / (high - low),
            np.interp(low, levels, value),
        )
        for value, integral in zip(values.T, integrals.T, strict=True)
    ]
    return np.nan_to_num(np.stack(found, axis=-1))


def _of_covariates(
    problem: Problem, t: int, rows: np.ndarray, centres: Array, rng: np.random.Generator
) -> np.ndarray:
    """(R, landmarks), centred. The covariates are the model's own, so none can hold the outcome.

    Its design would, where a row's information shows whether it is censored or an extra zero.
    """
    columns = centres[rows]
    if not problem.measured[:, t].all():
        own = problem.data.columns if problem.program.is_explicit else ()
        columns = np.hstack([columns, *(each.at(rows) for each in own if each.is_covariate)])
    elif problem.size <= MATRIX_LIMIT:
        sample = Sample(rows, 1.0 * problem.data.active[rows])
        columns = np.hstack([columns, columns_of(problem, sample, rng)[t][1]])
    ranks = stats.rankdata(rounded(np.nan_to_num(columns)), axis=0)
    z = special.ndtri(ranks[:, np.ptp(ranks, axis=0) > 0] / (len(rows) + 1))
    if not z.size:
        return np.zeros((len(rows), 1))
    z = stats.zscore(z) / (_BANDWIDTH * np.sqrt(z.shape[1]))
    some = rng.permutation(len(z))[:_LANDMARKS]
    kernel = np.exp(-spatial.distance.cdist(z, z[some], "sqeuclidean") / 2)
    values, vectors = np.linalg.eigh(kernel[some])
    features = kernel @ (vectors[:, values > _NEGLIGIBLE] / np.sqrt(values[values > _NEGLIGIBLE]))
    return features - features.mean(axis=0)


def _terms_of(
    problem: Problem, t: int, rows: np.ndarray, covariates: np.ndarray
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """From theta to the rows' weighted features (R, ...) under each of the three kernels."""
    cutoff = _SIMULATED_CUTOFF if is_simulated(problem.program.responses[t]) else _CUTOFF

    def terms(theta: np.ndarray) -> list[np.ndarray]:
        own = _of_residuals(spans(problem, t, theta, rows), cutoff)
        own *= problem.data.weights[rows, t, None, None]
        parts = [own[..., k, None] * covariates[:, None] for k in range(2)]
        return [part.reshape(len(rows), -1) for part in (*parts, own)]

    return terms


def goodness_of_fit(
    fitted: Fitted,
    shape: Sandwich | None,
    clusters: np.ndarray | None,
    draw: Callable[[], np.ndarray],
    rng: np.random.Generator,
) -> FitTest:
    """The null law is a wild bootstrap, in which each row also moves the estimate.

    A multilevel model has no ``shape``. It is tested at a ``draw`` of theta instead, at which
    residuals have about the law that they have at the truth (Johnson, 2007).
    """
    problem, data = fitted.problem, fitted.problem.data
    if fitted.estimate.exact:
        raise ValueError("Most rows lie exactly on the fit, so there are no residuals to test.")
    bread = shape and shape.bread
    theta = fitted.estimate.theta if bread else draw()
    labels, each = clusters, np.ones(data.active.shape)
    if labels is None:  # A row of frequency f stands for f independent ones.
        labels = np.broadcast_to(rng.permutation(data.num_rows)[:, None], each.shape)
        each = 1 / np.sqrt(np.where(data.active, data.counts, 1))
    labels = np.where(labels < 0, -1, labels % _MOST_UNITS)
    if shape and bread:
        basis = shape.preconditioner.matrix()
        moves = -gradients_by(labels, fitted, bread, each).mean(axis=0) @ bread.gain.T
        moves = np.linalg.lstsq(basis, moves.T)[0].T
    else:
        basis, moves = np.zeros((theta.size, 0)), np.zeros((labels.max() + 1, 0))
    signs, scores = rng.choice([-1.0, 1.0], (_REPLICATES, len(moves))), []
    for t, centres in enumerate(bandwidth.row_scales(problem, theta).scaling.centre):
        rows = np.flatnonzero(data.weights[:, t] * data.inside[:, t])
        rows = np.sort(rng.permutation(rows)[:_MOST_ROWS])
        terms = _terms_of(problem, t, rows, _of_covariates(problem, t, rows, centres, rng))
        ahead = [[part.sum(axis=0) for part in terms(theta + _STEP_SE * step)] for step in basis.T]
        for k, part in enumerate(terms(theta)):
            total = part.sum(axis=0)
            slopes = np.reshape([(sums[k] - total) / _STEP_SE for sums in ahead], (-1, total.size))
            units = summed(labels[rows, t], part * each[rows, t, None], len(moves)) + moves @ slopes
            squares = np.sum(np.vstack([total, signs @ units]) ** 2, axis=1)
            if squares[1:].std() > TINY:
                scores.append((squares - squares[1:].mean()) / squares[1:].std())
    if not scores:
        raise ValueError("The fit calls nearly every row an outlier, so none is left to test.")
    largest = np.max(scores, axis=0)
    return FitTest(float(largest[0]), float(np.mean(largest >= largest[0])))
