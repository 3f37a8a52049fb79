"""The axes along which rows lie far out, and the valleys that part such rows from the bulk."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ..tuning import GAP, NEAREST, VALLEY_DEPTH, VALLEY_ERRORS

#: The length of a standard Normal's shortest half.
_NORMAL_HALF = 2 * stats.norm.ppf(0.75)
#: Deviations are rounded, so that a change of units cannot break their ties.
_DECIMALS = 5
#: Deviations are cut off here in a covariance, so that no one row sets it.
FURTHEST = 10
#: A column with more distinct values than this takes part in the two combined axes.
_SMOOTH = 12
#: FastICA's fixed-point iteration converges quadratically.
_ICA_ROUNDS = 12
#: A combination with this correlation with a covariate is the same axis.
_SAME_AXIS = 0.95
#: The widths of the windows in which a valley is looked for, on the scale arcsinh(z).
_WINDOWS = (0.15, 0.3, 0.6)


def _centre_and_scale(ordered: np.ndarray) -> tuple[float, float]:
    """From the shortest half which, unlike the median, stays with the bulk beside a large cluster.

    Where most values are tied, the scale is the first quartile of the others' distances.
    """
    half = len(ordered) // 2
    lengths = ordered[half:] - ordered[: len(ordered) - half]
    firsts = np.flatnonzero(lengths <= lengths.min() * (1 + 10.0**-_DECIMALS))
    centre = np.median(ordered[firsts + half // 2] + ordered[firsts + (half + 1) // 2]) / 2
    distances = np.abs(ordered - centre)
    others = distances[distances > 0]
    quartile = np.partition(others, len(others) // 4)[len(others) // 4] if len(others) else 1.0
    return centre, max(lengths.min() / _NORMAL_HALF, quartile)


class Scale(NamedTuple):
    """From values (rows, c) to robust deviations."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        return cls(*np.reshape([_centre_and_scale(c) for c in np.sort(values.T)], (-1, 2)).T)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.round((values - self.centre) / self.scale, _DECIMALS)


def _combinations(z: np.ndarray) -> np.ndarray:
    """(c, 2): the most skewed direction and the most two-humped, where a cluster could hide."""
    centred = z - z.mean(axis=0)
    values, vectors = np.linalg.eigh(centred.T @ centred / len(z))
    whitening = vectors / np.sqrt(values + 10.0 ** (2 - _DECIMALS))
    white = centred @ whitening
    weighted = white * np.einsum("ij,ij->i", white, white)[:, None]
    skewed, humped = weighted.mean(axis=0), np.linalg.eigh(weighted.T @ white)[1][:, 0]
    for _ in range(_ICA_ROUNDS):
        skewed, humped = (a / (np.linalg.norm(a) or 1) for a in (skewed, humped))
        along = white @ humped
        skewed, humped = (
            (white @ skewed) ** 2 @ white,
            along**2 * along @ white - 3 * len(z) * humped,
        )
    return whitening @ np.column_stack([a / (np.linalg.norm(a) or 1) for a in (skewed, humped)])


def _unit(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)


class Axes(NamedTuple):
    """Each covariate with more than two values, and then up to two combinations of them."""

    scale: Scale
    single: np.ndarray  #: the covariates that are axes
    combinations: np.ndarray  #: (c, at most 2), of their deviations
    along: Scale  #: of those combinations
    #: (c, axes): how the deviations move if a row is wrong along an axis.
    moves: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Axes":
        scale, count = Scale.of(values), values.shape[1]
        z = scale(values)
        distinct = 1 + np.count_nonzero(np.diff(np.sort(z.T)), axis=1)
        single, smooth = np.flatnonzero(distinct > 2), distinct > _SMOOTH
        combinations = np.zeros((count, 2 if smooth.sum() > 1 else 0))
        near = np.clip(z, -FURTHEST, FURTHEST)
        if combinations.size:
            combinations[smooth] = _combinations(near[:, smooth])
        projections = near @ combinations
        # One that is nearly a single covariate adds nothing, and would hide that one's name.
        correlations = _unit(near).T @ _unit(projections)
        distinct = np.abs(correlations).max(axis=0, initial=0) < _SAME_AXIS
        combinations, projections = combinations[:, distinct], projections[:, distinct]
        covariances = (near - near.mean(axis=0)).T @ projections / len(z) * smooth[:, None]
        moves = np.hstack([1.0 * (np.arange(count)[:, None] == single), covariances])
        return cls(scale, single, combinations, Scale.of(projections), moves)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(rows, axes)."""
        z = self.scale(values)
        projections = np.clip(z, -FURTHEST, FURTHEST) @ self.combinations
        return np.hstack([z[:, self.single], self.along(projections)])


def _dip(t: np.ndarray, spacing: float) -> float | None:
    """The clearest window that holds far fewer of the sorted values than one on each side of it."""
    best, found = VALLEY_ERRORS, None
    for width in _WINDOWS:
        centres = np.arange(0, t[-1] + width, width / 3)
        counts = np.searchsorted(t, centres + width / 2) - np.searchsorted(t, centres - width / 2)
        before = np.maximum.accumulate(counts * (centres > width / 2))
        after = np.maximum.accumulate(counts[::-1])[::-1]
        peak = np.minimum(before, after)
        errors = (peak - counts) / np.sqrt(np.maximum(peak + counts, 1))
        # Between the values of a discrete covariate there is nothing, and yet no valley.
        usable = (np.sinh(centres) > NEAREST) & (width * np.cosh(centres) > 2 * spacing)
        errors = errors * (usable & (counts < VALLEY_DEPTH * peak))
        if errors.max() > best:
            best, found = errors.max(), float(np.sinh(centres[errors.argmax()]))
    return found


def valleys(z: np.ndarray) -> list[float]:
    """Of the positive side of an axis, from the bulk outwards: a dip, and then any wide gaps."""
    t = np.arcsinh(np.sort(z))
    wide = np.flatnonzero(
        (np.diff(np.maximum(t, 0)) > GAP) & (t[1:] > np.arcsinh(NEAREST) + 1.5 * GAP)
    )
    gaps = np.sinh((np.maximum(t[wide], np.arcsinh(NEAREST)) + t[wide + 1]) / 2).tolist()
    inner = t[: wide[0] + 1] if len(wide) else t
    steps = np.diff(np.sinh(inner))
    dip = _dip(inner, np.median(steps[steps > 0])) if inner[-1] > 0 and steps.any() else None
    return gaps if dip is None else [dip, *gaps]
