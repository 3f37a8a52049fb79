"""The Jacobian J of one response's predictors in theta, in forms that answer the same products.

It is taken at one theta (p,) or at several (B, p), on R rows. Directions are (..., p) and factors
are (..., R). At several thetas, the last of their leading axes is B or 1.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._base.types import Shape

#: A factor on each row, for those predictors that have one.
Factors = Mapping[int, Any]

#: Products with random signs behind a diagonal or a leverage. Both only scale something.
_PROBES = 16


class Slopes(NamedTuple):
    """One predictor's Jacobian, which is 0 outside a range of theta."""

    matrix: np.ndarray  #: (..., rows, columns), with a single row if all have the same
    columns: slice

    def times(self, directions: np.ndarray) -> np.ndarray:
        own = directions[..., self.columns]
        if self.matrix.ndim > 2:
            return (self.matrix @ own[..., None])[..., 0]
        flat = own.reshape(math.prod(own.shape[:-1]), own.shape[-1])
        return (flat @ self.matrix.T).reshape(*own.shape[:-1], len(self.matrix))


def combined(factors: Factors, moves: Sequence[np.ndarray]) -> np.ndarray:
    """Σⱼ gⱼ Jⱼv, from the moves Jⱼv of the predictors."""
    first, *others = (g * moves[j] for j, g in factors.items())
    return sum(others, first)


def transposed(roots: Sequence[Factors], values: Sequence[np.ndarray]) -> Factors:
    """Rᵀu, for the factors R of an information W = RᵀR and a value u for each of them."""
    found: dict[int, Any] = {}
    for root, value in zip(roots, values, strict=True):
        for j, g in root.items():
            found[j] = found.get(j, 0) + g * value
    return found


@dataclass(frozen=True, eq=False)
class Jacobian(ABC):
    shape: Shape  #: of the thetas

    @abstractmethod
    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        """Jv for each predictor, (..., R). There may be a single row, if all have the same."""

    @abstractmethod
    def pull(self, factors: Factors) -> np.ndarray:
        """Jᵀg, (..., p)."""

    @abstractmethod
    def without(self, unused: np.ndarray) -> "Jacobian":
        """Safe from these rows (R,), where a factor of 0 would not keep an overflow out of Jᵀg."""

    def dense(self) -> "Dense":
        size = self.shape[-1]
        moves = self.push(np.eye(size).reshape(size, *[1] * len(self.shape[:-1]), size))
        matrices = (np.broadcast_to(m, (size, *self.shape[:-1], m.shape[-1])) for m in moves)
        return Dense(self.shape, [Slopes(np.moveaxis(m, 0, -1), slice(None)) for m in matrices])

    def diagonal(self, roots: Sequence[Factors], weights: np.ndarray) -> np.ndarray:
        """Of JᵀWJ at one theta, where a row's W is its weight times RᵀR."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(roots), _PROBES, len(weights)))
        factors = transposed(roots, list(signs * np.sqrt(weights)))
        found = self.pull({j: np.where(weights > 0, g, 0) for j, g in factors.items()})
        return np.mean(found**2, axis=0)

    def leverages(self, roots: Sequence[Factors], lengths: np.ndarray) -> np.ndarray:
        """(R,) at one theta: each row's trace of R J diag(lengths²) Jᵀ Rᵀ."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(lengths)))
        moves = self.push(signs * lengths)
        return np.mean(sum(combined(root, moves) ** 2 for root in roots), axis=0)


@dataclass(frozen=True, eq=False)
class Dense(Jacobian):
    slopes: Sequence[Slopes]

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        return [each.times(directions) for each in self.slopes]

    def pull(self, factors: Factors) -> np.ndarray:
        found = np.zeros((*next(iter(factors.values())).shape[:-1], self.shape[-1]))
        for j, g in factors.items():
            matrix, columns = self.slopes[j]
            g = g.sum(axis=-1, keepdims=True) if matrix.shape[-2] == 1 else g
            found[..., columns] += (
                g @ matrix if matrix.ndim == 2 else (g[..., None, :] @ matrix)[..., 0, :]
            )
        return found

    def without(self, unused: np.ndarray) -> "Dense":
        return replace(self, slopes=[
            each if each.matrix.shape[-2] == 1 or np.isfinite(each.matrix[..., unused, :]).all()
            else each._replace(matrix=np.where(unused[:, None], 0, each.matrix))
            for each in self.slopes
        ])  # fmt: skip

    def dense(self) -> "Dense":
        return self

    def by_row(self, factors: Factors, out: np.ndarray) -> None:
        """Add Σⱼ gⱼ Jⱼ to ``out`` (..., R, p)."""
        for j, g in factors.items():
            out[..., self.slopes[j].columns] += np.asarray(g)[..., None] * self.slopes[j].matrix

    def _squares(self, roots: Sequence[Factors]) -> np.ndarray:
        """(R, p): the diagonal of each row's JᵀRᵀRJ."""
        sizes = [np.size(g) for root in roots for g in root.values()]
        total = np.zeros((max(*sizes, *(len(m) for m, _ in self.slopes)), self.shape[-1]))
        for factors in roots:
            self.by_row(factors, root := np.zeros(total.shape))
            total += root * root
        return total

    def diagonal(self, roots: Sequence[Factors], weights: np.ndarray) -> np.ndarray:
        squares = np.broadcast_to(self._squares(roots), (len(weights), self.shape[-1]))
        return weights[used := weights > 0] @ squares[used]

    def leverages(self, roots: Sequence[Factors], lengths: np.ndarray) -> np.ndarray:
        return self._squares(roots) @ lengths**2


@dataclass(frozen=True, eq=False)
class Indexed(Jacobian):
    """Dense columns and, in the first predictor, a few of many effects in each row."""

    fixed: Dense
    places: np.ndarray  #: (K, R) or (K, B, R): where in theta each row's effects lie
    values: np.ndarray  #: like ``places``: its slope in each of them

    def of_effects(self, directions: np.ndarray) -> np.ndarray:
        """Their part of the first predictor's Jv."""

        def taken(places: np.ndarray) -> np.ndarray:
            if places.ndim == 1:
                return np.take(directions, places, axis=-1)
            return directions[..., np.arange(directions.shape[-2])[:, None], places]

        return combined(dict(enumerate(self.values)), [taken(places) for places in self.places])

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        first, *others = self.fixed.push(directions)
        return [first + self.of_effects(directions), *others]

    def pull(self, factors: Factors) -> np.ndarray:
        found = self.fixed.pull(factors)
        starts = np.arange(0, found.size, found.shape[-1]).reshape(*found.shape[:-1], 1)
        for places, values in zip(self.places, self.values, strict=True):
            sums = np.bincount((starts + places).ravel(), (factors[0] * values).ravel(), found.size)
            found += sums.reshape(found.shape)
        return found

    def without(self, unused: np.ndarray) -> "Indexed":
        """A design is finite."""
        return self


@dataclass(frozen=True, eq=False)
class Chained(Jacobian):
    """J A, where other parameters follow from theta with the Jacobian A."""

    outer: Jacobian
    forward: Callable[[np.ndarray], np.ndarray]  #: A v
    backward: Callable[[np.ndarray], np.ndarray]  #: Aᵀ g

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        return self.outer.push(self.forward(directions))

    def pull(self, factors: Factors) -> np.ndarray:
        return self.backward(self.outer.pull(factors))

    def without(self, unused: np.ndarray) -> "Chained":
        return replace(self, outer=self.outer.without(unused))
