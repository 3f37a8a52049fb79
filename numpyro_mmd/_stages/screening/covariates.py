"""The covariates that are screened: the model's own arguments, or else its design matrix."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np

from ..._base.types import Inputs
from ..._core.data import Columns
from ..._core.program import Program
from ..._jax.fingerprint import abstract
from ..._jax.jaxprs import shapes_of
from ..._objective.algebra import MATRIX_LIMIT
from ..._objective.problem import Problem
from ..design import columns_of, rounded
from ..start.sample import Sample

#: The most numbers that are read at once.
_CHUNK = 2**21
#: A column of the design matrix is an argument's own if their correlation is this near ±1.
_SAME = 1e-6


class Covariates(NamedTuple):
    names: list[str]
    values: np.ndarray  #: (R, c), of the rows that are screened
    #: The same for all rows, in chunks.
    everywhere: Callable[[], Iterator[np.ndarray]]
    #: Each one's array among the model's row inputs and its column there, if it can be changed.
    places: list[tuple[int, int]] | None = None

    def select(self, chosen: np.ndarray) -> "Covariates":
        return Covariates(
            [self.names[j] for j in chosen],
            self.values[:, chosen],
            lambda: (chunk[:, chosen] for chunk in self.everywhere()),
            self.places and [self.places[j] for j in chosen],
        )


@lru_cache(maxsize=64)
def _is_an_index(program: Program, inputs: Inputs, place: int) -> bool:
    """Whether the model needs this array of integers to stay one."""
    rows = list(inputs.rows)
    rows[place] = jax.ShapeDtypeStruct(rows[place].shape, float)  # type: ignore[call-overload]
    theta = jax.ShapeDtypeStruct((program.layout.size,), float)
    try:
        shapes_of(
            lambda *a: program.conditionals(*a) and None, theta, Inputs(tuple(rows), inputs.shared)
        )
    except (TypeError, ValueError, IndexError):
        return True
    return False


def _side_by_side(arrays: list[Columns], rows: np.ndarray | slice) -> np.ndarray:
    return np.hstack([columns.at(rows) for columns in arrays])


def _everywhere(arrays: list[Columns]) -> Iterator[np.ndarray]:
    size = max(_CHUNK // sum(len(columns.names) for columns in arrays), 1)
    return (_side_by_side(arrays, slice(k, k + size)) for k in range(0, len(arrays[0].array), size))


def _of_arguments(problem: Problem, rows: np.ndarray) -> Covariates | None:
    program, data, inputs = problem.program, problem.data, abstract(problem.space.inputs)
    arrays = [
        columns
        for columns in data.columns
        if columns.is_covariate
        if columns.place is None or columns.array.dtype.kind not in "iu"
        or not _is_an_index(problem.space.program, inputs, columns.place)
    ]  # fmt: skip
    if not arrays:
        return None
    # A table of draws holds for the covariates that it was made with, and no others.
    changeable = data.sliceable and program is program.original
    places = [(a.place, j) for a in arrays for j in range(len(a.names)) if a.place is not None]
    names = [name for columns in arrays for name in columns.names]
    return Covariates(
        names,
        _side_by_side(arrays, rows),
        partial(_everywhere, arrays),
        places if changeable and len(places) == len(names) else None,
    )


def _of_the_design(problem: Problem, rows: np.ndarray, t: int) -> Covariates:
    """A column that is some argument's, up to its unit and origin, takes that name and scale."""
    sample = Sample(rows, 1.0 * problem.data.active[rows])
    design, values = columns_of(problem, sample, np.random.default_rng(0))[t]
    names = [f"the covariate of {label}" for label in problem.space.labels(problem.program.layout)]
    slopes, intercepts, unnamed = np.ones(len(names)), np.zeros(len(names)), np.array(names)
    for columns in problem.data.columns:
        own = columns.at(rows)
        ours, theirs = values - values.mean(axis=0), own - own.mean(axis=0)
        products, squares = ours.T @ theirs, np.sum(ours**2, axis=0)
        same = products**2 > (1 - _SAME) * np.outer(squares, np.sum(theirs**2, axis=0))
        for j, k in zip(*np.nonzero(same), strict=True):
            names[j], slopes[j] = columns.names[k], products[j, k] / squares[j]
            intercepts[j] = own[:, k].mean() - slopes[j] * values[:, j].mean()
    # A column that is mostly 0 is that of a level or an item, and no row lies far out in it.
    sparse = np.mean(rounded(values) == 0, axis=0) > 0.5

    def converted(chunk: np.ndarray) -> np.ndarray:
        return np.where(sparse, np.abs(chunk) > rounding, intercepts + slopes * chunk)

    rounding = _SAME * np.abs(values).mean(axis=0)
    sparse &= np.array(names) == unnamed
    found = Covariates(names, converted(values), lambda: map(converted, design.everywhere(problem)))
    return found.select(np.flatnonzero(np.ptp(rounded(values), axis=0)))


def covariates_of(problem: Problem, rows: np.ndarray, t: int) -> Covariates | None:
    """Those that vary over these rows of response ``t``. None if they cannot be had.

    They are sorted by their correlation with the rows' own order, which the data define.
    """
    full = len(problem.data.y[t]) == problem.data.num_rows
    if not full or (found := _of_arguments(problem, rows)) is None:
        if problem.size > MATRIX_LIMIT:
            return None
        found = _of_the_design(problem, rows, t)
    centred = found.values - found.values[0]
    # A copy of the response is no covariate.
    own = problem.data.y[t][rows, :1] if full else np.nan
    varying = np.flatnonzero(centred.any(axis=0) & (found.values != own).any(axis=0))
    centred = centred[:, varying] / np.abs(centred[:, varying]).max(axis=0)
    trends = np.abs(np.linspace(-1, 1, len(rows)) @ centred) / centred.std(axis=0)
    return found.select(varying[np.argsort(trends)])


def with_values(
    problem: Problem, places: list[tuple[int, int]], values: np.ndarray, changed: np.ndarray
) -> Problem:
    """The problem whose rows have these values (n, c) in the columns that have ``changed``."""
    arrays = list(problem.data.inputs.rows)
    for k in {places[j][0] for j in changed}:
        arrays[k] = np.array(arrays[k], order="C")
    for j in changed:
        arrays[places[j][0]].reshape(len(values), -1)[:, places[j][1]] = values[:, j]
    inputs = problem.data.inputs._replace(rows=tuple(arrays))
    inputs = problem.data.recoded(inputs) if problem.data.recoded else inputs
    return replace(problem, data=replace(problem.data, inputs=inputs))
