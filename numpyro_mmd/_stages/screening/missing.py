"""The likelihood of rows some of whose covariates are missing."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import interpolate, special, stats

from ..._objective import likelihood
from ..._objective.problem import Problem
from .axes import FURTHEST, Axes
from .covariates import Covariates, with_values

#: Equally likely values of each missing covariate. They follow an effect of 4 residual deviations.
_NODES = 12
#: A missing covariate is moved to the nearest of this many of its quantiles.
_LEVELS = 128
#: Added to the deviations' variances, with c / n, so that collinear covariates have a precision.
_RIDGE = 0.02
#: Where the model cannot be given other covariates: the responses, and the Normal scores of the
#: good rows, at which its density is tabulated.
_GRID, _SCORES = 32, np.linspace(-2.5, 2.5, 26)


@cache
def _nodes(count: int) -> np.ndarray:
    """(nodes, count): a Latin hypercube with a mean of 0 and a variance of 1."""
    first = stats.zscore(special.ndtri((np.arange(_NODES) + 0.5) / _NODES))
    return np.random.default_rng(0).permuted(np.tile(first, (count, 1)), axis=1).T


class Imputation(NamedTuple):
    """A Normal law for the deviations of the good rows."""

    mean: np.ndarray
    precision: np.ndarray

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray) -> "Imputation":
        mean = weights @ z / weights.sum()
        covariance = (z - mean).T * weights @ (z - mean) / weights.sum()
        ridge = _RIDGE + (len(mean) / weights.sum()) ** 2
        return cls(mean, np.linalg.inv(covariance + ridge * np.eye(len(mean))))

    def drawn(self, z: np.ndarray, moves: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """(nodes, rows, c), with each row's ``cells`` drawn given the rest of it.

        For the moves V of those axes and the precision Ω, the covariance is G = V (VᵀΩV)⁻¹ Vᵀ and
        the mean is z - G Ω (z - mean).
        """
        found = np.tile(z, (_NODES, 1, 1))
        packed = np.ascontiguousarray(np.packbits(cells, axis=1))
        _, firsts, owners = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
        for k in range(len(firsts)):
            rows = np.flatnonzero(owners == k)
            own = moves[:, cells[rows[0]]]
            values, vectors = np.linalg.eigh(own.T @ self.precision @ own)
            root = own @ (vectors / np.sqrt(np.maximum(values, 1e-9 * values[-1]))) @ vectors.T
            pulls = (z[rows] - self.mean) @ (self.precision @ root)
            for j in np.flatnonzero(own.any(axis=1)):
                found[:, rows, j] += (_nodes(own.shape[1]) @ root[j])[:, None] - pulls @ root[j]
        return found


def nearest(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Among sorted levels. Values that occur are valid for the model, whatever its needs."""
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]


@dataclass(frozen=True, eq=False)
class Missing:
    """For the rows of a problem. ``cells`` (n, axes) say where each is missing."""

    problem: Problem
    covariates: Covariates
    axes: Axes
    good: np.ndarray  #: the weights of the rows whose covariates are trusted

    @cached_property
    def _z(self) -> np.ndarray:
        return np.clip(self.axes.scale(self.covariates.values), -FURTHEST, FURTHEST)

    @cached_property
    def _imputation(self) -> Imputation:
        return Imputation.of(self._z, self.good)

    @cached_property
    def _levels(self) -> np.ndarray:
        ordered = np.sort(self.covariates.values[self.good > 0].T)
        return ordered[:, np.linspace(0, ordered.shape[1] - 1, _LEVELS).round().astype(int)]

    def _values(self, z: np.ndarray, rows: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, ...]:
        """The covariates (..., rows, c) at these deviations, and the ones that have changed."""
        given, (centre, scale) = self.covariates.values, self.axes.scale
        moved = cells @ (self.axes.moves != 0).T
        values, changed = np.broadcast_to(given[rows], z.shape).copy(), np.flatnonzero(moved.any(0))
        for j in changed:
            drawn = nearest(centre[j] + scale[j] * z[..., j], self._levels[j])
            values[..., j] = np.where(moved[:, j], drawn, values[..., j])
        return values, changed

    def filled(self, cells: np.ndarray) -> np.ndarray:
        """All rows' covariates, with the missing ones at their conditional means."""
        values, rows = self.covariates.values.copy(), np.flatnonzero(cells.any(axis=1))
        if len(rows):
            means = self._imputation.drawn(self._z[rows], self.axes.moves, cells[rows]).mean(axis=0)
            values[rows] = self._values(means, rows, cells[rows])[0]
        return values

    def log_probs(self, theta: np.ndarray, rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """(rows, T), with the ``cells`` (rows, axes) integrated out."""
        z = self._imputation.drawn(self._z[rows], self.axes.moves, cells)
        if (places := self.covariates.places) is None:
            return np.column_stack(
                [self._by_table(theta, rows, z, t) for t in range(len(self.problem.data.y))]
            )
        values, changed = self._values(z, rows, cells)
        copies = self.problem.restricted(np.tile(rows, _NODES))
        copies = with_values(copies, places, np.concatenate(values), changed)
        copies = replace(copies, tangents=None)  # One evaluation would not repay them.
        found = likelihood.by_row(
            copies, "value", theta[None], np.arange(_NODES * len(rows))
        ).log_prob
        return np.logaddexp.reduce(found.reshape(_NODES, len(rows), -1)) - np.log(_NODES)

    def _at(self, theta: np.ndarray, t: int, value: float, rows: np.ndarray) -> np.ndarray:
        """The log-density of one value under these rows' laws."""
        data = self.problem.data
        y = (*data.y[:t], np.full_like(data.y[t], value), *data.y[t + 1 :])
        problem = replace(self.problem, data=replace(data, y=y))
        return likelihood.by_row(problem, "value", theta[None], rows).log_prob[0, :, t]

    @cached_property
    def _tables(self) -> dict[tuple[bytes, int], tuple]:
        return {}

    def _table(self, theta: np.ndarray, t: int) -> tuple:
        """The good rows are ranked by their log-odds of a high response over a low one."""
        data = self.problem.data
        good = np.flatnonzero((self.good > 0) & (data.weights[:, t] > 0))
        y = data.y[t][:, 0]
        grid = np.unique(np.quantile(y, np.linspace(0, 1, _GRID), method="nearest"))
        low, high = (
            self._at(theta, t, grid[k], good) for k in (len(grid) // 4, -1 - len(grid) // 4)
        )
        odds = np.nan_to_num(high - low)
        scores = special.ndtri(stats.rankdata(odds) / (len(good) + 1))
        design = np.c_[np.ones(len(good)), self._z[good]]
        slopes = np.linalg.lstsq(design, scores)[0]
        donors = good[np.argsort(odds)[(special.ndtr(_SCORES) * len(good)).astype(int)]]
        table = np.nan_to_num([self._at(theta, t, value, donors) for value in grid], neginf=-1e9)
        return (
            slopes,
            np.var(scores - design @ slopes),
            interpolate.make_interp_spline(grid, table, k=1),
        )

    def _by_table(self, theta: np.ndarray, rows: np.ndarray, z: np.ndarray, t: int) -> np.ndarray:
        """A row borrows the laws of the good rows that its other covariates resemble."""
        data, response = self.problem.data, self.problem.program.responses[t]
        scalar = data.y[t].shape[1] == 1 and not response.censored and np.ptp(data.y[t]) > 0
        if not (scalar and data.weights[:, t].any()):
            return np.full(len(rows), -np.inf)
        if (key := (theta.tobytes(), t)) not in self._tables:
            self._tables[key] = self._table(theta, t)
        slopes, unexplained, table = self._tables[key]
        scores = slopes[0] + z @ slopes[1:]
        variance = scores.var(axis=0) + unexplained + np.diff(_SCORES)[0] ** 2 / 4
        shares = special.log_softmax(
            -((_SCORES - scores.mean(axis=0)[:, None]) ** 2) / (2 * variance[:, None]), axis=1
        )
        return special.logsumexp(
            shares + table(data.y[t][np.minimum(rows, len(data.y[t]) - 1), 0]), axis=1
        )
