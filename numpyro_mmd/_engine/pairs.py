"""The pairs of rows in θ̂'s objective, in memory linear in the number of rows.

Following the paper's Appendix A, the heaviest pairs are always summed and the rest are sampled.
A neighbour search finds the heavy ones. The rest are drawn by importance sampling: rows are put in
the order of a k-d tree, where close rows tend to be near each other, and a pair is a position in
that order with an offset. That keeps the variance low with ties and with wide kernels alike.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.stats import median_abs_deviation

from .. import kernels
from .._arrays import fetch
from .._errors import listing
from .._interface import Array, Data
from ..kernels import _Kernel

#: The most pairs that may be held at once; each takes about 100 bytes while it is being chosen.
MAX_PAIRS = 30_000_000
#: Up to this many rows, every pair is summed.
ALL_PAIRS_ROWS = 512
_PAPER_BANDWIDTH = 0.01
_CHUNK = 2**14


class PairList(NamedTuple):
    """Unordered pairs of distinct rows."""

    first: Array
    second: Array
    weights: Array

    def select(self, index: Array) -> "PairList":
        return PairList(*(column[index] for column in self))

    def join(self, other: "PairList") -> "PairList":
        return PairList(*(np.concatenate(columns) for columns in zip(self, other, strict=True)))

    def chunks(self, size: int) -> Iterator["PairList"]:
        """Pieces of equal size, the last padded with weight 0."""
        for start in range(0, len(self.first), size):
            piece = self.select(slice(start, start + size))
            yield PairList(*(np.pad(column, (0, size - len(column))) for column in piece))


def covariate_matrix(data: Data, names: Sequence[str] | None) -> np.ndarray:
    """The named arguments side by side, one row per observation."""
    usable = [name for name, arrays in data.named.items() if arrays]
    if unknown := [name for name in names or () if name not in usable]:
        raise ValueError(
            f"covariates names {listing(unknown)}, but the numeric arguments with one entry per "
            f"row are {listing(usable) or 'none'}."
        )
    arrays = [fetch(a) for name in (data.covariates if names is None else names)
              for a in data.named[name]]  # fmt: skip
    columns = [a.reshape(data.size, -1).astype(float) for a in arrays]
    return np.nan_to_num(np.concatenate(columns or [np.zeros((data.size, 1))], axis=1))


def standardised(x: np.ndarray) -> np.ndarray:
    """Columns over their median absolute deviation, or their mean one if most values are tied."""
    x = x - np.median(x, axis=0)
    scale = median_abs_deviation(x, axis=0, scale="normal")
    scale = np.where(scale > 0, scale, np.mean(np.abs(x), axis=0))
    return x / np.where(scale > 0, scale, 1)


@partial(jax.jit, static_argnums=0)
def _kernel_values(kernel: _Kernel, x: Array, y: Array) -> jax.Array:
    return kernels._broadcasting(kernel)(x, y)


_warp = jax.jit(kernels._psi)


def check_counts(n: int, num_heavy: int | None, num_sampled: int | None) -> None:
    requested = min((num_heavy or 0) + (num_sampled or 0), n * (n - 1) // 2)
    if requested > MAX_PAIRS:
        raise ValueError(
            f"{requested:,} pairs would not fit in memory; the limit is {MAX_PAIRS:,}. Leave "
            "num_heavy_pairs and num_sampled_pairs unset: sampling the pairs is unbiased, and "
            "its error is averaged away."
        )


class Pairs:
    """Weighted pairs whose sum is unbiased for the sum over all pairs."""

    def __init__(
        self,
        x: np.ndarray,
        kernel: _Kernel | None,
        num_heavy: int | None = None,
        num_sampled: int | None = None,
    ) -> None:
        kernel = kernels.Warped(kernels.Laplace()) if kernel is None else kernel
        if kernels._is_automatic(kernel):
            # ψ has slope 1/8 at 0, so an unwarped kernel needs 8 times the bandwidth.
            bandwidth = _PAPER_BANDWIDTH * (1 if isinstance(kernel, kernels.Warped) else 8)
            x, kernel = standardised(x), kernels._with_bandwidth(kernel, bandwidth)
        while isinstance(kernel, kernels.Warped):
            x, kernel = fetch(_warp(x)), kernel.kernel
        self.x, self.kernel = x, kernel
        n = len(x)
        everything = n * (n - 1) // 2
        automatic = num_heavy is None and num_sampled is None
        self._last: tuple[int, PairList] | None = None
        if (automatic and n <= ALL_PAIRS_ROWS) or (num_heavy or 0) + (
            num_sampled or 0
        ) >= everything:
            pairs = self._weighed(*np.triu_indices(n, 1))
            self.heavy, self.num_sampled = pairs.select(np.abs(pairs.weights) > 1e-6), 0
            return
        tree = KDTree(x)
        self.order = tree.indices
        self.heavy = self._heaviest(tree, n if num_heavy is None else num_heavy)
        self.heavy_codes = np.append(np.sort(self.heavy.first * n + self.heavy.second), n * n)
        self.offsets, mass = self._offset_law()
        enough = int(np.clip(32 * mass**2 / n + 64 * mass, 64, 4 * n))
        self.num_sampled = enough if num_sampled is None else num_sampled

    @property
    def random(self) -> bool:
        return self.num_sampled > 0

    def _weighed(self, first: np.ndarray, second: np.ndarray) -> PairList:
        weights = [np.zeros(0)]
        for piece in PairList(first, second, first).chunks(_CHUNK):
            x, y = (np.take(self.x, rows, axis=0) for rows in piece[:2])
            weights.append(fetch(_kernel_values(self.kernel, x, y)))
        weight = np.concatenate(weights)[: len(first)]
        return PairList(np.minimum(first, second), np.maximum(first, second), weight)

    def _heaviest(self, tree: KDTree, count: int) -> PairList:
        """The heaviest of the pairs that each row makes with its nearest neighbours."""
        n = len(self.x)
        if not count:
            return self._weighed(*np.zeros((2, 0), int))
        k = min(2 * count // n + 4, n)
        # Far neighbours are slow to find. Learn from some rows where the kernel has died away.
        some = self.order[:: n // 256 + 1]
        distances, neighbours = tree.query(self.x[some], k)
        weights = self._weighed(np.repeat(some, k), neighbours.ravel()).weights
        radius = distances.ravel()[weights > 1e-3].max(initial=0) * 1.001 + 1e-12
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
        pairs = pairs.select(np.abs(pairs.weights) > 1e-3)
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
        offsets = rng.integers(edges[:-1], edges[1:], (2048, len(edges) - 1))
        weights = self._at_offsets(offsets.ravel(), rng).weights.reshape(offsets.shape)
        widths = np.diff(edges)
        need = np.sqrt(np.mean(weights**2, axis=0)) * widths + 1e-300
        # Every octave keeps some probability, whatever the trial sample happened to find.
        shares = 0.8 * need / need.sum() + 0.2 / len(need)
        return np.repeat(shares / widths, widths), float(np.abs(weights).mean(axis=0) @ widths)

    def sample(self, seed: int) -> PairList:
        """``num_sampled`` pairs, thinned from more in proportion to their weights."""
        rng, count = np.random.default_rng(seed), 4 * self.num_sampled
        offsets = rng.choice(len(self.offsets), count, p=self.offsets) + 1
        pairs = self._at_offsets(offsets, rng)
        weights = pairs.weights / (count * self.offsets[offsets - 1])
        cumulative = np.cumsum(np.abs(weights))
        step = cumulative[-1] / self.num_sampled
        chosen = np.searchsorted(cumulative, step * (np.arange(self.num_sampled) + rng.random()))
        chosen = np.minimum(chosen, count - 1)
        return pairs.select(chosen)._replace(weights=step * np.sign(weights[chosen]))

    def draw(self, seed: int) -> PairList:
        if not self.random:
            return self.heavy
        if self._last is None or self._last[0] != seed:
            self._last = seed, self.heavy.join(self.sample(seed))
        return self._last[1]
