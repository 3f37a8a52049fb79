"""The counterpart of a design matrix for any model, and the directions in which rows lie far out.

At the first guess, a regression's rows differ only in how their laws answer to each parameter. So
the information's roots there hold the columns of X, however the model came by them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from .. import likelihood
from ..algebra import DENSE_LIMIT
from ..problem import Problem
from ..start.base import valid_guess
from ..start.sample import Sample

#: Values that agree to this many decimals of a column's typical size are the same value.
_DECIMALS = 7
#: The length of a standard Normal's shortest half.
_NORMAL_HALF = 2 * stats.norm.ppf(0.75)
#: Columns are cut off at this many robust deviations, so that no one row sets a direction.
_FURTHEST = 30
#: Directions with less than this share of the largest variance come from collinear columns.
_COLLINEAR = 1e-9
#: Rounds of a search that converges quadratically, or needs only to come near.
_ROUNDS = 8


class Design(NamedTuple):
    """Turns rows of one response into columns, one for each parameter."""

    theta: np.ndarray
    t: int
    nodes: np.ndarray  #: (k, p): the blend of a row's nodes through which each parameter acts

    @classmethod
    def of(cls, theta: np.ndarray, t: int, roots: np.ndarray) -> "Design":
        """From the roots (R, k, p) of some rows at ``theta``."""
        lengths = np.linalg.norm(roots, axis=1, keepdims=True)
        units = (roots / np.where(lengths > 0, lengths, 1)).transpose(2, 0, 1)
        return cls(theta, t, np.linalg.eigh(units.swapaxes(1, 2) @ units)[1][..., -1].T)

    def from_roots(self, roots: np.ndarray) -> np.ndarray:
        return np.einsum("rkp,kp->rp", roots, self.nodes)

    def everywhere(self, problem: Problem) -> Iterator[np.ndarray]:
        """The columns of all rows, in chunks."""
        return (self.from_roots(c.roots[:, self.t]) for c in likelihood.roots(problem, self.theta))


def columns_of(
    problem: Problem, sample: Sample, rng: np.random.Generator
) -> list[tuple[Design, np.ndarray]]:
    """For each response, its design and the sample's columns (R, p)."""
    guess = valid_guess(problem, sample.few(problem.size), rng)
    roots = likelihood.view(problem, "derivatives", guess[None], sample.rows).roots[0]
    designs = [Design.of(guess, t, roots[w > 0, t]) for t, w in enumerate(sample.weights.T)]
    return [(design, design.from_roots(roots[:, design.t])) for design in designs]


def rounded(columns: np.ndarray) -> np.ndarray:
    """In units in which values that differ only by rounding are equal."""
    size = np.abs(columns).mean(axis=0)
    return np.round(columns / np.where(size > 0, size, 1), _DECIMALS)


class Scale(NamedTuple):
    """Robust deviations of each column. A value that most rows share, such as 0, deviates by 0."""

    centre: np.ndarray
    spread: np.ndarray  #: infinite for a dummy or a constant, in which no row lies far out
    common: np.ndarray  #: that value, or NaN

    @classmethod
    def of(cls, columns: np.ndarray) -> "Scale":
        return cls(*np.transpose([_shortest_half(column) for column in np.sort(columns.T)]))

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        shared = np.abs(columns - self.common) < 10.0**-_DECIMALS * self.spread
        return np.where(shared, 0, (columns - self.centre) / self.spread)


def _shortest_half(ordered: np.ndarray) -> tuple[float, float, float]:
    """Unlike the median and its deviation, these stay with the bulk beside a large cluster."""
    half, common = len(ordered) // 2, np.nan
    tie = 10.0**-_DECIMALS * np.median(np.abs(ordered))
    if (ordered[half:] - ordered[: len(ordered) - half]).min() <= tie:
        common = ordered[half]
        ordered = ordered[np.abs(ordered - common) > tie]
        if len(ordered) < 2:
            return 0.0, np.inf, common
        half, tie = len(ordered) // 2, 10.0**-_DECIMALS * np.median(np.abs(ordered))
    lengths = ordered[half:] - ordered[: len(ordered) - half]
    first = lengths.argmin()
    spread = lengths[first] / _NORMAL_HALF if lengths[first] > tie else np.inf
    return ordered[first : first + half + 1].mean(), spread, common


def _whitening(z: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(z.T)))
    kept = values > _COLLINEAR * values.max()
    return vectors[:, kept] / np.sqrt(values[kept])


def _cluster_directions(z: np.ndarray, surprise: np.ndarray) -> np.ndarray:
    """A cluster that hides in every single column shows as skewness, kurtosis or surprise."""
    whitening = _whitening(z)
    white = (z - z.mean(axis=0)) @ whitening
    squares = np.sum(white**2, axis=1)
    by_kurtosis = np.linalg.eigh(white.T @ (white * squares[:, None]))[1][:, [0, -1]]
    starts = np.column_stack([squares @ white, surprise @ white, by_kurtosis])
    skewed, flat = starts, starts
    for _ in range(_ROUNDS):  # The fixed-point iterations of FastICA.
        skewed, flat = (w / np.linalg.norm(w, axis=0).clip(_COLLINEAR) for w in (skewed, flat))
        skewed = white.T @ (white @ skewed) ** 2
        along = white @ flat  # NumPy's cube is a hundred times slower than its square.
        flat = white.T @ (along**2 * along) / len(white) - 3 * flat
    return whitening @ np.column_stack([starts[:, 1], skewed, flat])


class Axes(NamedTuple):
    """From columns to distances (R, A) from the bulk, on each of the axes that are searched."""

    columns: Scale
    directions: np.ndarray  #: (columns, D)
    along: Scale
    centre: np.ndarray  #: of the central half of the rows
    whitening: np.ndarray  #: of the same
    radial: Scale

    @classmethod
    def of(cls, columns: np.ndarray, surprise: np.ndarray) -> "Axes | None":
        scale = Scale.of(columns)
        varying = np.isfinite(scale.spread)
        if not varying.any():
            return None
        z = np.clip(scale(columns), -_FURTHEST, _FURTHEST)
        directions = _cluster_directions(z, surprise)
        centre, whitening = np.zeros(z.shape[1]), np.eye(z.shape[1])
        for _ in range(_ROUNDS // 2):  # The concentration steps of FAST-MCD.
            radii = np.linalg.norm((z - centre) @ whitening, axis=1)
            half = min((len(z) + varying.sum() + 1) // 2, len(z))
            central = z[np.argpartition(radii, half - 1)[:half]]
            centre, whitening = central.mean(axis=0), _whitening(central)
        radial = Scale.of(cls._radii(z, centre, whitening))
        return cls(scale, directions, Scale.of(z @ directions), centre, whitening, radial)

    @staticmethod
    def _radii(z: np.ndarray, centre: np.ndarray, whitening: np.ndarray) -> np.ndarray:
        """For rows that lie far out each in its own way: in any direction, or in any column."""
        return np.stack([np.linalg.norm((z - centre) @ whitening, axis=1), np.abs(z).max(1)], 1)

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        z = self.columns(columns)
        near = np.clip(z, -_FURTHEST, _FURTHEST)
        signed = np.hstack(
            [z[:, np.isfinite(self.columns.spread)], self.along(near @ self.directions)]
        )
        radii = self.radial(self._radii(near, self.centre, self.whitening))
        return np.hstack([signed, -signed, np.abs(signed), radii])


def outlyingness(problem: Problem, rows: np.ndarray, t: int) -> np.ndarray:
    """Each row's largest robust deviation on any axis, or 0 if no covariate can lie far out."""
    if problem.size > DENSE_LIMIT:
        return np.zeros(len(rows))
    sample = Sample(rows, 1.0 * problem.data.active[rows])
    columns = columns_of(problem, sample, np.random.default_rng(0))[t][1]
    axes = Axes.of(columns, np.zeros(len(rows)))
    return np.zeros(len(rows)) if axes is None else axes(columns).max(axis=1)
