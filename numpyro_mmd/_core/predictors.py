"""The rows' predictors η with their Jacobian, and those that are linear in theta.

Thetas are (p,) or (B, p), and rows are a slice or numbers, (R,) or (B, R). Each array of an `Eta`
is then (R,) or (B, R), with 1 in place of R if all rows have the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .jacobians import Chained, Dense, Indexed, Jacobian, Slopes

Rows = slice | np.ndarray
#: From thetas to a parent's, with the products A v and Aᵀ g of that map's Jacobian.
Transform = Callable[[np.ndarray], tuple[np.ndarray, Callable, Callable]]

#: The rows of a block.
BLOCK = 2**13


class Eta(NamedTuple):
    """All that one response's law needs of each row. Every array has a number for each row."""

    values: Sequence[Any]  #: the predictors η, which move with theta
    given: Sequence[Any] = ()  #: the rest, such as numbers of trials and censoring flags


class Affine(NamedTuple):
    """One response's predictors, where they are ``at_zero`` plus their slopes times theta."""

    at_zero: Eta
    slopes: Sequence[Slopes]


class Predictor(ABC):
    is_linear: bool = False

    @abstractmethod
    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        """For each response."""


def blocks(num_rows: int, size: int = BLOCK) -> list[slice]:
    return [slice(first, min(first + size, num_rows)) for first in range(0, num_rows, size)]


def numbers(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def once_if_shared(values: np.ndarray, axis: int = -1) -> np.ndarray:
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
    is_linear = True

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Any]]:
        count = rows.stop - rows.start if isinstance(rows, slice) else rows.shape[-1]
        found = []
        for at_zero, whole in self.responses:
            jacobian = Dense(thetas.shape, [Slopes(_rows_of(m, rows), at) for m, at in whole])
            moves = zip(at_zero.values, jacobian.push(thetas), strict=True)
            values = [_rows_of(start, rows) + move for start, move in moves]
            if values[0].shape[-1] != count:
                values[0] = np.broadcast_to(values[0], (*thetas.shape[:-1], count))
            found.append((Eta(values, [_rows_of(each, rows) for each in at_zero.given]), jacobian))
        return found


@dataclass(frozen=True, eq=False)
class WithEffects(Predictor):
    """η = η₀ + Xβ + Zu for one response, where a row of Z has K entries."""

    fixed: Linear
    places: np.ndarray  #: (K, n), in theta
    values: np.ndarray  #: (K, n)
    is_linear = True

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        ((((first, *others), given), fixed),) = self.fixed.at(thetas, rows)
        jacobian = Indexed(thetas.shape, fixed, self.places[:, rows], self.values[:, rows])
        return [(Eta([first + jacobian.of_effects(thetas), *others], given), jacobian)]


@dataclass(frozen=True, eq=False)
class Reparameterised(Predictor):
    """A parent's predictors, whose own parameters follow from theta."""

    parent: Predictor
    transform: Transform

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        own, *products = self.transform(thetas)
        return [(eta, Chained(thetas.shape, J, *products)) for eta, J in self.parent.at(own, rows)]
