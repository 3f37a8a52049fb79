"""The pairs of rows in θ̂'s objective, in memory linear in the number of rows.

Following the paper's Appendix A, the heaviest pairs are always summed and the rest are sampled.
A neighbour search finds the heavy ones. The rest are drawn by importance sampling: rows are put in
the order of a k-d tree, where close rows tend to be near each other, and a pair is a position in
that order with an offset. That keeps the variance low with ties and with wide kernels alike.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.stats import median_abs_deviation

from .._base.types import Array, Kernel
from .._jax.cache import Keyed, compiled
from .._jax.devices import fetch
from . import kernels

#: The most pairs that may be held at once; each takes about 100 bytes while it is being chosen.
MAX_PAIRS = 30_000_000
#: Up to this many rows, summing every pair is quicker than averaging a sample's noise away.
ALL_PAIRS_ROWS = 512
#: The paper's bandwidth for the warped covariate kernel (section 5).
_PAPER_BANDWIDTH = 0.01
#: The kernel is evaluated on this many pairs at a time, so that it compiles once.
_CHUNK = 2**14
#: With k(x, x) = 1, a pair is dropped if k < _NEGLIGIBLE, and sampled, not summed, if k < _LIGHT.
_NEGLIGIBLE, _LIGHT = 1e-6, 1e-3
#: Pilot samples: rows to estimate the kernel's range, and pairs for each octave of offsets.
_TRIAL_ROWS, _TRIAL_PAIRS = 256, 2048
#: Defensive importance sampling: this share of the proposal is uniform over the octaves.
_DEFENSIVE = 0.2
#: Proposals per sampled pair. They are resampled by weight, which is cheaper than a pair's loss.
_THINNING = 4
#: Sampled pairs per unit of the light pairs' total weight. Their noise is then below the data's.
_PAIRS_PER_WEIGHT = 64


class PairList(NamedTuple):
    """Unordered pairs of distinct rows."""

    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray

    def select(self, index: np.ndarray | slice) -> "PairList":
        return PairList(*(column[index] for column in self))

    def join(self, other: "PairList") -> "PairList":
        return PairList(*(np.concatenate(columns) for columns in zip(self, other, strict=True)))

    def chunks(self, size: int) -> Iterator["PairList"]:
        """Pieces of equal size, the last padded with weight 0."""
        for start in range(0, len(self.first), size):
            piece = self.select(slice(start, start + size))
            yield PairList(*(np.pad(column, (0, size - len(column))) for column in piece))


def standardised(x: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Columns over their median absolute deviation, or their mean one if most values are tied."""
    x = x - np.median(x[typical], axis=0)
    scale = median_abs_deviation(x[typical], axis=0, scale="normal")
    scale = np.where(scale > 0, scale, np.mean(np.abs(x), axis=0))
    return x / np.where(scale > 0, scale, 1)


@compiled()
def _kernel_values(kernel: Keyed[Kernel], x: Array, y: Array) -> jax.Array:
    return kernels.broadcasting(kernel.value)(x, y)


def check_counts(n: int, num_heavy: int | None, num_sampled: int | None) -> None:
    requested = min((num_heavy or 0) + (num_sampled or 0), n * (n - 1) // 2)
    if requested > MAX_PAIRS:
        raise ValueError(
            f"{requested:,} pairs would not fit in memory; the limit is {MAX_PAIRS:,}. Leave "
            "num_heavy_pairs and num_sampled_pairs unset: sampling the pairs is unbiased, and "
            "its error is averaged away."
        )


class Pairs:
    """Appendix A: weighted pairs whose sum is unbiased for the sum over all pairs.

    The kernel's scale cannot move θ̂, so it is divided by its mean on the diagonal.
    """

    def __init__(
        self,
        x: np.ndarray,
        typical: np.ndarray,
        kernel: Kernel | None,
        num_heavy: int | None = None,
        num_sampled: int | None = None,
    ) -> None:
        kernel = kernels.Warped(kernels.Laplace()) if kernel is None else kernel
        if kernels.is_automatic(kernel):
            slope = 1 if isinstance(kernel, kernels.Warped) else kernels.PSI_SLOPE
            x = standardised(x, typical)
            kernel = kernels.with_bandwidth(kernel, _PAPER_BANDWIDTH / slope)
        n = len(x)
        while isinstance(kernel, kernels.Warped):
            x, kernel = kernels.psi(x), kernel.kernel
        self.x, self.kernel = x, kernels.keyed(kernel, [x.shape[1]])
        diagonal = self._values(np.arange(n), np.arange(n))
        self.unit = diagonal.mean()
        if not self.unit > 0:
            raise ValueError("covariate_kernel must be positive between a point and itself.")
        self.diagonal = diagonal / self.unit
        self.draw = lru_cache(maxsize=1)(self._draw)
        everything = n * (n - 1) // 2
        automatic = num_heavy is None and num_sampled is None
        requested = (num_heavy or 0) + (num_sampled or 0)
        if (automatic and n <= ALL_PAIRS_ROWS) or requested >= everything:
            pairs = self._weighed(*np.triu_indices(n, 1))
            self.heavy, self.num_sampled = pairs.select(np.abs(pairs.weights) > _NEGLIGIBLE), 0
            return
        tree = KDTree(x)
        self.order = tree.indices
        self.heavy = self._heaviest(tree, n if num_heavy is None else num_heavy)
        self.heavy_codes = np.append(np.sort(self.heavy.first * n + self.heavy.second), [n * n])
        self.offsets, mass = self._offset_law()
        # The factor 1 + mass / 2n allows for the extra noise when the weight per row exceeds 1.
        wanted = _PAIRS_PER_WEIGHT * mass * (1 + mass / (2 * n))
        enough = int(np.clip(wanted, _PAIRS_PER_WEIGHT, _THINNING * n))
        self.num_sampled = enough if num_sampled is None else num_sampled

    @property
    def random(self) -> bool:
        return self.num_sampled > 0

    def _values(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        weights = [np.zeros(0)]
        for piece in PairList(first, second, first).chunks(_CHUNK):
            x, y = (np.take(self.x, rows, axis=0) for rows in piece[:2])
            weights.append(fetch(_kernel_values(self.kernel, x, y)))
        return np.concatenate(weights)[: len(first)]

    def _weighed(self, first: np.ndarray, second: np.ndarray) -> PairList:
        weight = self._values(first, second) / self.unit
        return PairList(np.minimum(first, second), np.maximum(first, second), weight)

    def _heaviest(self, tree: KDTree, count: int) -> PairList:
        """The heaviest of the pairs that each row makes with its nearest neighbours."""
        n = len(self.x)
        if not count:
            return self._weighed(*np.zeros((2, 0), int))
        k = min(2 * count // n + 4, n)
        # Far neighbours are slow to find. Estimate the radius at which k falls below _LIGHT.
        some = self.order[:: n // _TRIAL_ROWS + 1]
        distances, neighbours = tree.query(self.x[some], k)
        weights = self._weighed(np.repeat(some, k), neighbours.ravel()).weights
        radius = distances.ravel()[weights > _LIGHT].max(initial=0) * (1 + _LIGHT) + _NEGLIGIBLE**2
        # A tree cannot split tied rows, so search among the distinct ones and sample the ties.
        sorted_x = self.x[self.order]
        distinct = self.order[np.append(True, (sorted_x[1:] != sorted_x[:-1]).any(axis=1))]
        if len(distinct) < n:
            tree = KDTree(self.x[distinct])
            sources = distinct
        else:
            sources, distinct = self.order, np.arange(n)
        found = tree.query(self.x[sources], k, distance_upper_bound=radius, eps=0.5, workers=-1)[1]
        keep = found < tree.n
        first = np.concatenate([np.repeat(sources, k)[keep.ravel()], self.order[:-1]])
        second = np.concatenate([distinct[found[keep]], self.order[1:]])
        codes = np.unique(
            (np.minimum(first, second) * n + np.maximum(first, second))[first != second]
        )
        pairs = self._weighed(*np.divmod(codes, n))
        pairs = pairs.select(np.abs(pairs.weights) > _LIGHT)
        return pairs.select(np.argsort(-np.abs(pairs.weights), kind="stable")[:count])

    def _at_offsets(self, offsets: np.ndarray, rng: np.random.Generator) -> PairList:
        """A random pair at each offset, weighted to stand for all the light pairs at it."""
        n = len(self.x)
        start = rng.integers(0, n - offsets)
        pairs = self._weighed(self.order[start], self.order[start + offsets])
        codes = pairs.first * n + pairs.second
        light = self.heavy_codes[np.searchsorted(self.heavy_codes, codes)] != codes
        return pairs._replace(weights=pairs.weights * light * (n - offsets))

    def _offset_law(self) -> tuple[np.ndarray, float]:
        """Probabilities for the offsets 1 to n - 1, by octave, and the light pairs' weight."""
        n, rng = len(self.x), np.random.default_rng(0)
        edges = np.unique(np.minimum(2 ** np.arange(n.bit_length() + 1), n))
        offsets = rng.integers(edges[:-1], edges[1:], (_TRIAL_PAIRS, len(edges) - 1))
        weights = self._at_offsets(offsets.ravel(), rng).weights.reshape(offsets.shape)
        widths = np.diff(edges)
        need = np.sqrt(np.mean(weights**2, axis=0)) * widths + np.finfo(float).tiny
        shares = (1 - _DEFENSIVE) * need / need.sum() + _DEFENSIVE / len(need)
        return np.repeat(shares / widths, widths), float(np.abs(weights).mean(axis=0) @ widths)

    def sample(self, seed: int) -> PairList:
        """``num_sampled`` pairs, thinned from more in proportion to their weights."""
        rng, count = np.random.default_rng(seed), _THINNING * self.num_sampled
        offsets = rng.choice(len(self.offsets), count, p=self.offsets) + 1
        pairs = self._at_offsets(offsets, rng)
        weights = pairs.weights / (count * self.offsets[offsets - 1])
        cumulative = np.cumsum(np.abs(weights))
        step = cumulative[-1] / self.num_sampled
        chosen = np.searchsorted(cumulative, step * (np.arange(self.num_sampled) + rng.random()))
        chosen = np.minimum(chosen, count - 1)
        return pairs.select(chosen)._replace(weights=step * np.sign(weights[chosen]))

    def _draw(self, seed: int) -> PairList:
        return self.heavy.join(self.sample(seed)) if self.random else self.heavy
