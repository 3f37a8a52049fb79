"""A finite set of features for the Gaussian kernel: its values at fixed landmarks (Nyström).

Data and draws pass through the same features, so the loss is an exact MMD under a kernel of finite
rank. For a scalar response that kernel is the Gaussian one, out to five bandwidths. An atom, such
as the zeros of a zero-inflated law, is moved to a landmark of its own, or the kernel would blur it
with the small values beside it. The rest is warped until the law is about Normal, so that one
bandwidth resolves a sharp peak and reaches a long tail.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats

from .._core.program import COUNT_SPREAD, ONE_SIGMA, TINY
from .sampler import BATCH

#: Landmarks for each coordinate, and the most in all.
_LANDMARKS, _MOST_LANDMARKS = 16, 64
#: In bandwidths: a scalar's landmarks reach _REACH. A vector's are scattered by _SCATTER in each
#: coordinate, and by at most _TOTAL_SCATTER in all.
_REACH, _SCATTER, _TOTAL_SCATTER = 5.25, 1.2, 2.0
#: Where an atom is put, in bandwidths.
ATOM_PLACE = -12.0
#: A value is an atom if it holds this share of the draws, and this many times as many as any other.
_ATOM_SHARE, _ATOM_RATIO = 0.01, 3
#: A direction among the landmarks with less than this share of the largest variance is rounding.
_RESOLVED = 1e-5
#: A draw that is further out than this, or is NaN, has no features.
_FAR = 1e4
#: Below this exponent single precision turns subnormal, and slow.
_LOWEST_EXPONENT = -60
#: The warp is straight between the quantiles of these Normal scores, and beyond them. Going
#: further out would draw outliers in.
_SCORES = np.linspace(-2, 2, 9)
#: It stretches by between these factors.
_FLATTEST, _STEEPEST = 0.2, 5.0
UNWARPED = np.tile(np.concatenate([[-_FAR], _SCORES, [_FAR]]), (2, 1))


class Window(NamedTuple):
    """The kernel sees the warp of ``(y - centre) / scale``, over the width."""

    centre: np.ndarray  #: (n, d)
    scale: np.ndarray  #: (n, d)
    atom: float = np.nan
    warp: np.ndarray = UNWARPED  #: its corners, before and after
    width: float = 1.0

    def without_atom(self, values: np.ndarray) -> np.ndarray:
        return np.where(values == self.atom, np.nan, values)

    def widened(self, factor: float) -> "Window":
        """Distances grow with the dimension, as they do for any other model."""
        return self._replace(width=factor * ((self.scale.shape[1] + 2) / 3) ** 0.25)


@cache
def landmarks(d: int) -> tuple[np.ndarray, np.ndarray]:
    """The points (K, d), and the inverse root (K, K) of their Gram matrix."""
    if d == 1:
        points = np.append(np.linspace(-_REACH, _REACH, _LANDMARKS - 1), ATOM_PLACE)[:, None]
    else:
        levels = stats.qmc.Halton(d, rng=0).random(min(_LANDMARKS * d, _MOST_LANDMARKS))
        points = stats.norm.ppf(levels) * min(_SCATTER, _TOTAL_SCATTER / np.sqrt(d))
    values, vectors = np.linalg.eigh(np.exp(-np.sum((points[:, None] - points) ** 2, -1) / 2))
    return points, vectors / np.sqrt(np.where(values > _RESOLVED * values[-1], values, np.inf))


def kernel_sums(draws: np.ndarray, window: Window) -> np.ndarray:
    """(2, K, n): the kernel at each landmark, summed over the even draws and over the odd ones."""
    points = landmarks(draws.shape[-1])[0].astype(np.float32) / np.float32(2**0.5)
    z = np.fmax(np.fmin((draws - window.centre) / window.scale, _FAR), -_FAR)
    z = (z if window.warp is UNWARPED else np.interp(z, *window.warp)) / (window.width * 2**0.5)
    z[draws == window.atom] = ATOM_PLACE / 2**0.5
    z = np.moveaxis(z.astype(np.float32), -1, 0)
    squares = (z[0] - points[:, 0, None, None]) ** 2
    for k in range(1, len(z)):
        squares += (z[k] - points[:, k, None, None]) ** 2
    np.negative(np.minimum(squares, -_LOWEST_EXPONENT, out=squares), out=squares)
    values = np.exp(squares, out=squares)
    return np.stack([values[:, 0::2].sum(axis=1), values[:, 1::2].sum(axis=1)])


def features(sums: np.ndarray, d: int) -> np.ndarray:
    """From kernels (..., K, n) to coordinates (..., n, K) whose dot product is the kernel."""
    return sums.swapaxes(-1, -2) @ landmarks(d)[1]


def quantiles(draws: np.ndarray, levels: list[float]) -> np.ndarray:
    """Of each row's draws that are not NaN. NumPy's own loops over the rows."""
    ordered, last = np.sort(draws, axis=0), np.maximum(np.sum(~np.isnan(draws), axis=0) - 1, 0)
    ranks = np.reshape(levels, (-1, 1, 1)) * last
    below, above = (
        np.take_along_axis(ordered, f(ranks).astype(int), 0) for f in (np.floor, np.ceil)
    )
    return below + (above - below) * (ranks % 1)


def _atom_of(draws: np.ndarray) -> float:
    values, counts = np.unique(draws[:BATCH], return_counts=True)
    if draws.shape[-1] > 1 or (len(values) <= 2 and not np.any(values % 1)):
        return np.nan
    second, first = np.sort(np.append(counts, 1))[-2:]
    common = first > max(_ATOM_SHARE * counts.sum(), _ATOM_RATIO * second)
    return values[counts.argmax()] if common else np.nan


def _warp_of(z: np.ndarray) -> np.ndarray:
    """From standardised draws, pooled over the rows."""
    if z.shape[-1] > 1 or np.isnan(z).all():
        return UNWARPED
    steps, ends = np.diff(_SCORES), np.nanquantile(z, stats.norm.cdf(_SCORES))
    lengths = np.clip(np.diff(ends), steps / _STEEPEST, steps / _FLATTEST)
    corners = np.append(0, np.cumsum(lengths))
    corners += ends[len(ends) // 2] - corners[len(ends) // 2]
    before = np.concatenate([corners[:1] - _FAR, corners, corners[-1:] + _FAR])
    slopes = _FAR * steps / lengths
    return np.stack(
        [before, np.concatenate([_SCORES[:1] - slopes[0], _SCORES, _SCORES[-1:] + slopes[-1]])]
    )


def spread_of(draws: np.ndarray, y: np.ndarray, *, warped: bool = True) -> Window:
    """Each row's median and spread, shrunk together by as much as their differences are noise."""
    atom = _atom_of(draws)
    draws = np.where(np.isfinite(draws) & (draws != atom), draws, np.nan)
    whole = ~np.any(draws % 1 > 0, axis=(0, 1)) & ~np.any(y % 1, axis=0)
    levels = [1 - ONE_SIGMA, 0.5, ONE_SIGMA]
    low, centres, high = np.stack(
        [quantiles(d, levels) for d in (draws[::2], draws[1::2], draws)], 1
    )
    logs = np.ma.masked_invalid(np.log(np.maximum((high - low) / 2, COUNT_SPREAD * whole)))
    # Where no draws differ, the data are the only guide to the response's unit.
    unit = np.log(np.abs(y - np.median(y, axis=0)).mean(axis=0) + TINY)
    middle = np.where(logs[2].count(axis=0), logs[2].mean(axis=0).filled(0), unit)
    first, second = (logs[:2] - logs[:2].mean(axis=1, keepdims=True)).filled(0)
    signal, total = np.sum(first * second, axis=0), np.sum((first + second) ** 2, axis=0) / 4
    shrunk = middle + np.clip(signal / (total + TINY), 0, 1) * (logs[2] - middle).filled(0)
    typical = np.ma.median(np.ma.masked_invalid(centres[2]), axis=0).filled(0)
    centre, scale = np.where(np.isnan(centres[2]), typical, centres[2]), np.exp(shrunk)
    warp = _warp_of((draws - centre) / scale) if warped and not whole.any() else UNWARPED
    return Window(centre, scale, atom, warp)
