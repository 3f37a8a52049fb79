"""The working likelihood's derivatives by products, which form no matrix of the parameters."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._core.jacobians import Factors, Jacobian, combined, transposed
from .._rows.working import InEta
from .problem import Problem


class Local(NamedTuple):
    """One response's likelihood at one theta, on a block of rows."""

    places: tuple[slice, int]  #: of its rows and its response, in an array (R, T)
    found: InEta
    jacobian: Jacobian

    def weighted(self, weights: np.ndarray) -> tuple[Jacobian, np.ndarray]:
        """Its own weights, which are 0 where the law is undefined, and a Jacobian that suits."""
        own = weights[self.places] * np.isfinite(self.found.entropy)
        return self.jacobian.without(own == 0), own

    def pulled(self, weights: np.ndarray, factors: Factors) -> np.ndarray:
        """Jᵀ(wg)."""
        jacobian, w = self.weighted(weights)
        return jacobian.pull({j: np.where(w > 0, w * g, 0) for j, g in factors.items()})


def by_block(
    problem: Problem, theta: np.ndarray, rows: np.ndarray | None = None
) -> Iterator[Local]:
    """On all rows, or on these."""
    for part in problem.laws.blocks(problem.data.num_rows if rows is None else len(rows)):
        found = problem.laws.likelihood("derivatives", theta, part if rows is None else rows[part])
        yield from (Local((part, t), *each) for t, each in enumerate(found))


def _summed(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.nan_to_num(sum(parts))


def score(blocks: Iterable[Local], weights: np.ndarray) -> np.ndarray:
    return _summed(block.pulled(weights, block.found.scores) for block in blocks)


def information_times(blocks: Iterable[Local], weights: np.ndarray, v: np.ndarray) -> np.ndarray:
    """JᵀWJ v."""

    def product(block: Local) -> np.ndarray:
        moves, roots = block.jacobian.push(v), block.found.roots
        return block.pulled(weights, transposed(roots, [combined(root, moves) for root in roots]))

    return _summed(map(product, blocks))


def diagonal(blocks: Iterable[Local], weights: np.ndarray) -> np.ndarray:
    """Of JᵀWJ."""

    def own(block: Local) -> np.ndarray:
        jacobian, w = block.weighted(weights)
        return jacobian.diagonal(block.found.roots, w)

    return _summed(map(own, blocks))


def leverages(blocks: Iterable[Local], lengths: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(R, T), under the covariance diag(lengths²)."""
    found = np.empty(shape)
    for block in blocks:
        found[block.places] = block.jacobian.leverages(block.found.roots, lengths)
    return found


def information_diagonal(problem: Problem, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return diagonal(by_block(problem, theta), weights)
