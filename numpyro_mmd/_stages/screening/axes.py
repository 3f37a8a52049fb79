"""The axes along which rows lie far out, and the valleys that part such rows from the bulk."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ..._numerics.preconditioner import unit_vectors
from ..._objective.tuning import FAR, GAP, NEAREST, VALLEY_DEPTH, VALLEY_ERRORS

#: The length of a standard Normal's shortest half.
_NORMAL_HALF = 2 * stats.norm.ppf(0.75)
#: Deviations are rounded, so that a change of units cannot break their ties.
_DECIMALS = 5
#: Deviations are cut off here in a covariance, so that no one row sets it.
FURTHEST = 10
#: FastICA's fixed-point iteration converges quadratically.
_ICA_ROUNDS = 12
#: A direction with less than this share of a covariate's variance is a relation among them, as of
#: x and x², whose curve would pass for a cluster.
_COLLINEAR = 0.1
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


def _pair(centred: np.ndarray) -> np.ndarray:
    """The sum or difference of two covariates that is most skewed beyond their own skews, as where
    two columns were swapped. Among many skewed covariates, no search over all directions finds it.
    """
    sizes = np.maximum(centred.std(axis=0), np.finfo(float).eps)
    u, signs = centred / sizes, np.array([1, -1])[:, None, None]
    mixed, identity = (u**2).T @ u / len(u), np.eye(len(sizes))
    own = np.diag(mixed)[:, None] + signs * np.diag(mixed)
    variances = np.maximum(2 + 2 * signs * (u.T @ u) / len(u), _COLLINEAR)
    gains = np.abs(own + 3 * signs * mixed + 3 * mixed.T) / variances**1.5 - np.abs(own) / 2**1.5
    s, j, k = np.unravel_index(np.argmax(np.where(identity, -np.inf, gains)), gains.shape)
    return (identity[j] + signs[s, 0] * identity[k]) / sizes


def _combinations(z: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """(c, 4), where a cluster could hide: the direction that is most skewed, the one that is most
    two-humped, the one in which the rows' excess NLL rises most, and a `_pair`.
    """
    centred = z - z.mean(axis=0)
    values, vectors = np.linalg.eigh(centred.T @ centred / len(z))
    kept = values > _COLLINEAR * np.median(np.var(z, axis=0))
    whitening = vectors[:, kept] / np.sqrt(values[kept])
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
    found = (skewed, humped, excess @ white)
    directions = whitening @ np.column_stack([a / (np.linalg.norm(a) or 1) for a in found])
    return np.column_stack([directions, _pair(centred)])


def _unit(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0)
    return centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)


class Axes(NamedTuple):
    """Each covariate with more than two values, and then up to four combinations of them."""

    scale: Scale
    single: np.ndarray  #: the covariates that are axes
    combinations: np.ndarray  #: (c, at most 4), of their deviations
    along: Scale  #: of those combinations
    #: (c, axes): how the deviations move if a row is wrong along an axis.
    moves: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, excess: np.ndarray) -> "Axes":
        scale, count = Scale.of(values), values.shape[1]
        z = scale(values)
        distinct = 1 + np.count_nonzero(np.diff(np.sort(z.T)), axis=1)
        single, smooth = np.flatnonzero(distinct > 2), distinct > 2
        combinations = np.zeros((count, 4 if smooth.sum() > 1 else 0))
        near = np.clip(z, -FURTHEST, FURTHEST)
        if combinations.size:
            combinations[smooth] = _combinations(near[:, smooth], excess)
        projections = near @ combinations
        # One that is nearly a single covariate adds nothing, and would hide that one's name.
        correlations = _unit(near).T @ _unit(projections)
        distinct = np.abs(correlations).max(axis=0, initial=0) < _SAME_AXIS
        combinations, projections = combinations[:, distinct], projections[:, distinct]
        covariances = (near - near.mean(axis=0)).T @ projections / len(z) * smooth[:, None]
        moves = np.hstack([unit_vectors(single, count).T, covariances])
        return cls(scale, single, combinations, Scale.of(projections), moves)

    def unit_move(self, axis: int) -> np.ndarray:
        """The change in the covariates that moves a row by one deviation along an axis."""
        move, k = self.moves[:, axis], axis - len(self.single)
        slope = 1 if k < 0 else move @ self.combinations[:, k] / self.along.scale[k]
        return move * self.scale.scale / slope

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(rows, axes)."""
        z = self.scale(values)
        projections = np.clip(z, -FURTHEST, FURTHEST) @ self.combinations
        return np.hstack([z[:, self.single], self.along(projections)])


def _dip(t: np.ndarray, nearest: float) -> float:
    """The clearest window that holds far fewer of the sorted values than one on each side of it."""
    steps = np.diff(np.sinh(t[t > np.arcsinh(NEAREST) / 2]))
    if not steps.any() or t[-1] < np.arcsinh(nearest):
        return np.inf
    best, found, spacing = VALLEY_ERRORS, np.inf, np.median(steps[steps > 0])
    for width in _WINDOWS:
        centres = np.arange(0, t[-1] + width, width / 3)
        counts = np.searchsorted(t, centres + width / 2) - np.searchsorted(t, centres - width / 2)
        before = np.maximum.accumulate(counts * (centres > width / 2))
        after = np.maximum.accumulate(counts[::-1])[::-1]
        peak = np.minimum(before, after)
        errors = (peak - counts) / np.sqrt(np.maximum(peak + counts, 1))
        # Between the values of a discrete covariate there is nothing, and yet no valley.
        usable = (np.sinh(centres) > nearest) & (width * np.cosh(centres) > 2 * spacing)
        errors = errors * (usable & (counts < VALLEY_DEPTH * peak))
        if errors.max() > best:
            best, found = errors.max(), float(np.sinh(centres[errors.argmax()]))
    return found


class Valleys(NamedTuple):
    """Of one side of an axis, in deviations."""

    dip: float  #: short of any gap, or infinite
    gaps: list[float]  #: wide empty intervals, and a dip that lies far out

    @property
    def first(self) -> float:
        return min([self.dip, *self.gaps])


def valleys(z: np.ndarray) -> Valleys:
    t = np.arcsinh(np.sort(np.append(z[z > -NEAREST / 2], 0)))
    wide = np.flatnonzero(
        (np.diff(np.maximum(t, 0)) > GAP) & (t[1:] > np.arcsinh(NEAREST) + 1.5 * GAP)
    )
    gaps = np.sinh((np.maximum(t[wide], np.arcsinh(NEAREST)) + t[wide + 1]) / 2).tolist()
    inner = t[: wide[0] + 1] if len(wide) else t
    if (far := _dip(inner, FAR)) < np.inf:
        gaps, inner = [far, *gaps], inner[inner < np.arcsinh(far)]
    return Valleys(_dip(inner, NEAREST), gaps)
