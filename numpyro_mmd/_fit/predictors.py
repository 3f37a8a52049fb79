"""The rows' predictors η and their Jacobian J, on the host.

Thetas are (p,) or (B, p), and rows are a slice or numbers, (R,) or (B, R). Each array of an `Eta`
is then (R,) or (B, R), with 1 in place of R if all rows have the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compute.batches import Batches
from .._compute.cache import compiled
from .._compute.fingerprint import ROUNDING
from .._core.program import Affine, Eta, Program, Slopes
from .._core.types import Array, Inputs

Rows = slice | np.ndarray

#: A Jacobian with more numbers than this is not kept, but found again for each block.
_KEPT_NUMBERS = 2**24
#: The tangents that are kept, besides that of the fitted rows.
_REMEMBERED = 4
#: The rows of a block.
BLOCK = 2**13
#: Beyond this, a predictor that the model exponentiates has been lost to overflow.
_OVERFLOW = 700
#: Intermediate values for each row and parameter, which sets the size of a compiled call.
_COST = 4


class Jacobian(NamedTuple):
    """Of one response's k predictors."""

    slopes: Sequence[Slopes]
    size: int  #: p

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        """J v for each predictor, from ``directions`` (p, ...)."""
        return [matrix @ directions[columns] for matrix, columns in self.slopes]

    def pull(self, factors: Sequence[np.ndarray]) -> np.ndarray:
        """Jᵀg, (..., p), from factors (..., R) for each predictor."""
        found = np.zeros((*factors[0].shape[:-1], self.size))
        for (matrix, columns), g in zip(self.slopes, factors, strict=True):
            shared = len(matrix) == 1
            found[..., columns] += (
                g.sum(axis=-1, keepdims=True) * matrix[0] if shared else g @ matrix
            )
        return found

    def without(self, unused: np.ndarray) -> "Jacobian":
        """With zeros in these rows, where a factor of 0 would not keep an overflow out of a sum."""
        return self._replace(slopes=[
            each if len(each.matrix) == 1 or np.isfinite(each.matrix[unused]).all()
            else each._replace(matrix=np.where(unused[:, None], 0, each.matrix))
            for each in self.slopes
        ])  # fmt: skip

    def by_row(self, factors: Sequence[Any], out: np.ndarray) -> None:
        """Add Σⱼ gⱼ Jⱼ to ``out`` (..., R, p). A factor that is None is 0."""
        for (matrix, columns), g in zip(self.slopes, factors, strict=True):
            if g is not None:
                out[..., columns] += np.asarray(g)[..., None] * matrix


class Predictor(ABC):
    is_linear: bool = False

    @abstractmethod
    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        """For each response."""


def _once_if_shared(values: np.ndarray, axis: int) -> np.ndarray:
    """With a single row if all have the same, so that a family computes on it once."""
    first = np.take(values, [0], axis)
    shared = np.array_equal(first, np.take(values, [-1], axis)) and (values == first).all()
    return first if shared else values


def _rows_of(array: np.ndarray, rows: Rows) -> np.ndarray:
    if len(array) == 1:
        return array
    return array[rows] if isinstance(rows, slice) else np.take(array, rows, axis=0)


@dataclass(frozen=True, eq=False)
class Linear(Predictor):
    """η = η₀ + Jθ."""

    responses: list[Affine]
    num_rows: int
    is_linear = True

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        count = len(range(self.num_rows)[rows]) if isinstance(rows, slice) else rows.shape[-1]
        found = []
        for at_zero, whole in self.responses:
            slopes = [Slopes(_rows_of(matrix, rows), columns) for matrix, columns in whole]
            values = [
                _rows_of(start, rows)
                + (thetas[..., at] @ J.T if J.ndim == 2 else (J @ thetas[:, at, None])[..., 0])
                for start, (J, at) in zip(at_zero.values, slopes, strict=True)
            ]
            if values[0].shape[-1] != count:
                values[0] = np.broadcast_to(values[0], (*thetas.shape[:-1], count))
            eta = Eta(values, [_rows_of(each, rows) for each in at_zero.given])
            found.append((eta, Jacobian(slopes, thetas.shape[-1])))
        return found


@compiled(static=2)
def _linearise(program: Program, axis: int | None, thetas: Array, inputs: Inputs) -> Any:
    """For each response: η (B, R, k), J (B, R, k, p), and what is given (B, R, ...)."""

    def predictors(theta: Array, inputs: Inputs) -> tuple[list, list]:
        found = program.predictors(theta, inputs)
        columns = [jnp.stack([*values, *given], axis=-1) for values, given in found]
        return [c[:, : len(eta.values)] for c, eta in zip(columns, found, strict=True)], columns

    axes: Any = (0, Inputs(axis, None))  # type: ignore[arg-type]
    return jax.vmap(jax.jacfwd(predictors, has_aux=True), axes)(thetas, inputs)


@dataclass(frozen=True, eq=False)
class Traced(Predictor):
    """From the one compiled function of a model."""

    program: Program
    inputs: Inputs
    batches: Batches

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        size, stacked = thetas.shape[-1], np.atleast_2d(thetas)
        index = np.arange(*rows.indices(self.batches.num_rows)) if isinstance(rows, slice) else rows
        index = np.broadcast_to(index, (len(stacked), index.shape[-1]))
        function, found = partial(_linearise, self.program), []
        parts = self.batches.over_candidates(function, stacked, self.inputs, index, _COST * size)
        for J, columns in zip(*parts, strict=True):
            J, columns = (J, columns) if thetas.ndim > 1 else (J[0], columns[0])
            first, *others = np.ascontiguousarray(np.moveaxis(columns, -1, 0))
            values, k = [first, *(_once_if_shared(each, -1) for each in others)], J.shape[-2]
            slopes = [Slopes(J[..., j, :], slice(None)) for j in range(k)]
            found.append((Eta(values[:k], values[k:]), Jacobian(slopes, size)))
        return found

    def tangent(self, theta: np.ndarray) -> Linear:
        """The linear predictor that touches this one at ``theta``."""
        n, responses = self.batches.num_rows, []
        for eta, jacobian in self.at(theta, slice(n)):
            slopes = []
            for matrix, _ in jacobian.slopes:
                matrix = _once_if_shared(matrix, 0)
                used = np.flatnonzero(np.any(matrix != 0, axis=0))
                columns = slice(used[0], used[-1] + 1) if len(used) else slice(0)
                slopes.append(Slopes(np.ascontiguousarray(matrix[:, columns]), columns))
            moves = Jacobian(slopes, theta.size).push(theta)
            starts = [value - move for value, move in zip(eta.values, moves, strict=True)]
            at_zero = Eta([_once_if_shared(start, 0) for start in starts], eta.given)
            responses.append(Affine(at_zero, slopes))
        return Linear(responses, n)

    def agrees(self, other: Linear, theta: np.ndarray, rows: Rows, used: np.ndarray) -> bool:
        """Whether both have the same η. Only a row that is not ``used`` may overflow."""
        for (ours, exact), (theirs, jacobian) in zip(
            self.at(theta, rows), other.at(theta, rows), strict=True
        ):
            parts = zip(ours.values, theirs.values, exact.slopes, jacobian.slopes, strict=True)
            for a, b, (own, _), (matrix, columns) in parts:
                size = 1 + np.abs(b) + np.abs(matrix) @ np.abs(theta[columns])
                same = ((a == b) | (np.abs(a - b) < ROUNDING * size)) & np.isfinite(own).all(-1)
                overflows = ~(np.abs(a) < _OVERFLOW) | ~np.isfinite(own).all(axis=-1)
                if not np.all(same | (overflows & ~used)):
                    return False
        return True


def blocks(num_rows: int, size: int = BLOCK) -> list[slice]:
    return [slice(first, min(first + size, num_rows)) for first in range(0, num_rows, size)]


@dataclass(frozen=True, eq=False)
class Tangents:
    """A model's predictors as linear ones, for the fitted rows and for any that stages make up."""

    theta: np.ndarray  #: where they touch
    fitted: Traced
    known: dict[int, tuple[Inputs, Linear]] = field(default_factory=dict)

    @classmethod
    def if_linear(cls, traced: Traced, theta: np.ndarray) -> "Tangents | None":
        """If the tangent at ``theta`` still holds where some rows have moved by a unit or so."""
        if traced.batches.num_rows * theta.size > _KEPT_NUMBERS:
            return None
        found, reach = cls(theta, traced), np.zeros(theta.size)
        tangent = found.of(traced)
        for matrix, columns in (each for response in tangent.responses for each in response.slopes):
            reach[columns] = np.maximum(reach[columns], np.abs(matrix).max(axis=0))
        shift = np.random.default_rng(0).normal(size=theta.size) / np.where(reach > 0, reach, 1)
        rows = blocks(tangent.num_rows)[0]
        holds = traced.agrees(tangent, theta + shift, rows, np.ones(rows.stop, bool))
        return found if holds and np.isfinite(reach).all() else None

    def of(self, traced: Traced) -> Linear:
        """Inputs are known by their identity, so each is kept beside its tangent."""
        if (key := id(traced.inputs)) not in self.known:
            for old in list(self.known)[1:-_REMEMBERED]:
                del self.known[old]
            self.known[key] = traced.inputs, traced.tangent(self.theta)
        return self.known[key][1]

    def hold_at(self, theta: np.ndarray, inputs: Inputs, used: np.ndarray) -> bool:
        """Whether the model itself has these predictors in every row."""
        traced = replace(self.fitted, inputs=inputs)
        size = traced.batches.rows_at_once(BLOCK)
        return all(
            traced.agrees(self.of(traced), theta, rows, used[rows])
            for rows in blocks(len(used), size)
        )
