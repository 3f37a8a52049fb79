"""The inverse of a sparse precision matrix, such as that of nested or crossed group effects.

The largest set of effects is block-diagonal, and is eliminated first. What is left falls into
blocks too: small ones if the sets are nested, and one large one if they are crossed.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components


def _blocks(labels: np.ndarray, entries: np.ndarray) -> list[np.ndarray]:
    """The entries that share a label: for each size of such a set, an array (sets, size)."""
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)[labels[order]]
    return [entries[order[sizes == size]].reshape(-1, size) for size in np.unique(sizes)]


class Pattern(NamedTuple):
    """Where some values go in a sparse matrix, found once for all values."""

    empty: sparse.csr_array
    cells: np.ndarray  #: of each value, among the matrix's entries

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, size: int) -> "Pattern":
        """A value in the row or the column ``size`` is left out."""
        codes = np.where((rows < size) & (columns < size), rows * size + columns, size**2)
        codes, cells = np.unique(codes, return_inverse=True)
        places = np.divmod(codes[codes < size**2], size)
        return cls(sparse.csr_array((np.ones(len(places[0])), places), (size, size)), cells)

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        """Values in the same cell add up."""
        like = self.empty
        data = np.bincount(self.cells, values, like.nnz)[: like.nnz]
        return sparse.csr_array((data, like.indices, like.indptr), like.shape)


def _inverse_root(matrix: sparse.csr_array, blocks: list[np.ndarray]) -> sparse.csr_array:
    """Upper triangular U, with ``U @ U.T`` the inverse of each block."""
    size, parts = matrix.shape[0], []
    rows, columns = np.repeat(np.arange(size), np.diff(matrix.indptr)), matrix.indices
    for index in blocks:
        (count, width), places = index.shape, np.full(size, -1)
        places[index.ravel()] = np.arange(index.size)
        own, dense = (places[rows] >= 0) & (places[columns] >= 0), np.zeros((index.size, width))
        dense[places[rows[own]], places[columns[own]] % width] = matrix.data[own]
        factors = np.linalg.cholesky(dense.reshape(count, width, width), upper=True)
        inverses = (
            linalg.lapack.dtrtri(factors[0])[0][None] if count == 1 else np.linalg.inv(factors)
        )
        i, j = np.nonzero(np.tri(width, dtype=bool).T)
        parts.append((inverses[:, i, j].ravel(), index[:, i].ravel(), index[:, j].ravel()))
    values, *cells = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((values, cells), matrix.shape)


class Root(NamedTuple):
    """``R = (I - coupling) @ upper``, where the covariance is ``R @ R.T``."""

    upper: sparse.csr_array
    coupling: sparse.csr_array
    first: np.ndarray  #: the entries that were eliminated first
    places: np.ndarray  #: each entry's position in its block

    def push(self, noise: np.ndarray) -> np.ndarray:
        values = self.upper @ noise
        return values - self.coupling @ values

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return self.upper.T @ (gradient - self.coupling.T @ gradient)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self.push(self.pull(gradient))

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.upper.diagonal()).sum())

    def directions(self, most: int) -> np.ndarray:
        """A matrix D, with (D @ D.T)[i, j] the covariance wherever effects i and j are coupled.

        Separate blocks share columns. One of more than ``most`` entries shares them within itself,
        under random signs, and the product is then only unbiased.
        """
        width = min(self.places[self.first].max() + 1, most)
        columns = self.places % most + width * ~self.first
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(columns))
        noise = np.zeros((len(columns), columns.max() + 1))
        noise[np.arange(len(columns)), columns] = np.where(self.places < most, 1, signs)
        return self.push(noise)

    def cubature(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Points (S, q) and weights for a mean under this covariance. The first point is 0.

        They match the Normal's moments to order 3, and to order 4 if the directions count equally.
        """
        directions = self.directions(most)
        count = directions.shape[1]
        signs = linalg.hadamard(2 ** math.ceil(math.log2(count)))[:, :count]
        centre = 2 / (3 * count)
        points = signs @ directions.T / np.sqrt(1 - centre)
        weights = np.full(2 * len(points), (1 - centre) / (2 * len(points)))
        return np.concatenate([0 * points[:1], points, -points]), np.append(centre, weights)


class Elimination(NamedTuple):
    """The elimination order for all matrices of one sparsity pattern."""

    first: np.ndarray
    first_blocks: list[np.ndarray]
    last_blocks: list[np.ndarray]
    clusters: np.ndarray  #: a label for each set of entries that is independent of all others

    @classmethod
    def of(cls, pattern: sparse.sparray, first: np.ndarray) -> "Elimination":
        clusters = connected_components(pattern, directed=False)[1]
        early, late = np.flatnonzero(first), np.flatnonzero(~first)
        labels = connected_components(pattern[early][:, early], directed=False)[1]
        # The Schur complement of the first entries is dense within each connected component.
        return cls(first, _blocks(labels, early), _blocks(clusters[late], late), clusters)

    @property
    def largest_block(self) -> int:
        return max(index.shape[1] for index in self.first_blocks + self.last_blocks)

    def root(self, precision: sparse.csr_array) -> Root | None:
        """None unless the matrix is finite and positive definite."""
        try:
            return self._root(precision) if np.isfinite(precision.data).all() else None
        except np.linalg.LinAlgError:
            return None

    def _root(self, precision: sparse.csr_array) -> Root:
        upper = _inverse_root(precision, self.first_blocks)
        coupling = sparse.csr_array(precision.shape)
        if self.last_blocks:
            late = precision.copy()
            late.data *= ~self.first[late.indices]
            between = upper.T @ late
            coupling = sparse.csr_array(upper @ between)
            schur = sparse.csr_array(precision - between.T @ between)
            upper += _inverse_root(schur, self.last_blocks)
        places = np.zeros(len(self.first), int)
        for index in self.first_blocks + self.last_blocks:
            places[index] = np.arange(index.shape[1])
        return Root(upper, coupling, self.first, places)
