"""Names for a fit's entries and rows: the user's own, or those of its data frames."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from .._base.errors import listing
from .._base.types import Params
from .._core.program import TINY, Layout
from .._model.arguments import as_arrays
from .._model.frames import PANDAS
from .._numerics.preconditioner import unit_vectors
from .._objective import likelihood
from .._objective.problem import Problem
from .._stages.design import Design, rounded

#: For each site, the names along each of its axes, or None.
Names = dict[str, list[list[str] | None]]

#: Rows on which a coefficient is compared with the columns, besides each column's extremes.
_ROWS = 200
#: A coefficient's derivative matches a column if the cosine between them exceeds this.
_MIN_COSINE = 1 - 1e-6
#: The same for a simulator, whose derivatives have Monte Carlo error.
_MIN_SIMULATED_COSINE = 0.95


def row_index(named: dict[str, Any], num_rows: int) -> pd.Index | None:
    """The index that all the pandas arguments of length ``num_rows`` share."""
    leaves = jax.tree.leaves(named)
    found = [leaf.index for leaf in leaves if isinstance(leaf, PANDAS) and len(leaf) == num_rows]
    return found[0] if found and all(found[0].equals(index) for index in found) else None


def checked(labels: Mapping[str, Any], values: Params) -> Names:
    """A vector takes a list of names. An array takes a list for each axis, or one for its first."""
    names: Names = {}
    for site, given in labels.items():
        if site not in values:
            raise ValueError(f"labels names '{site}', which is not among {listing(values)}.")
        shape, given = np.shape(values[site]), [given] if isinstance(given, str) else list(given)
        nested = len(shape) > 1 and all(axis is None or np.ndim(axis) for axis in given)
        axes = given if nested else [given] + [None] * (len(shape) - 1)
        lengths = [size if a is None else len(a) for a, size in zip(axes, shape, strict=False)]
        if len(axes) != len(shape) or tuple(lengths) != shape:
            raise ValueError(f"'{site}' has shape {shape}, but its labels have {len(given)} names.")
        names[site] = [None if axis is None else [str(name) for name in axis] for axis in axes]
    return names


def labelled(values: Params, names: Names) -> list[str]:
    """A name for each entry, such as ``beta[age]``."""
    labels = []
    for site, value in values.items():
        if site in names:
            pairs = zip(names[site], np.shape(value), strict=True)
            axes = [axis or map(str, range(size)) for axis, size in pairs]
            labels += [f"{site}[{', '.join(entry)}]" for entry in itertools.product(*axes)]
        else:
            labels += Layout.of({site: value}).labels()
    return labels


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    units = [a / (np.linalg.norm(a, axis=0) + TINY) for a in (first, second)]
    return np.abs(units[0].T @ units[1])


def _matched(design: np.ndarray, columns: np.ndarray, min_cosine: float) -> np.ndarray | None:
    """Each coefficient j's column k: design_ij = a_j + b_j x_ik, or |design_ij| = w_i |x_ij|."""
    design, columns = (np.nan_to_num(a) for a in (design, columns))
    constant = [np.ptp(rounded(a), axis=0) == 0 for a in (design, columns)]
    equal = _cosines(design - design.mean(axis=0), columns - columns.mean(axis=0)) > _MIN_COSINE
    equal = np.where(constant[0][:, None] | constant[1], np.outer(*constant), equal)
    if (equal.sum(axis=1) == 1).all() and equal.sum(axis=0).max() == 1:
        return equal.argmax(axis=1)
    if design.shape[1] != columns.shape[1] or design.shape[1] == 1:
        return None
    sizes = np.linalg.norm(columns, axis=0) + TINY
    design, columns = np.abs(design / sizes), np.abs(columns / sizes)
    factors = np.sum(design * columns, axis=1) / (np.sum(columns**2, axis=1) + TINY)
    proportional = np.diag(_cosines(design, factors[:, None] * columns)) > min_cosine
    return np.arange(len(sizes)) if proportional.all() else None


def _numeric(frame: Any) -> dict[str, np.ndarray]:
    columns = {str(name): as_arrays(frame[name]) for name in frame.columns}
    usable = {n: c for n, c in columns.items() if isinstance(c, np.ndarray) and c.ndim == 1}
    return {name: 1.0 * c for name, c in usable.items() if c.dtype.kind in "biuf"}


def from_frames(problem: Problem, named: dict[str, Any]) -> Names:
    """Coefficients take the names of the columns that they are seen to multiply."""
    program, data, found = problem.program, problem.data, dict[str, list]()
    frames = [
        _numeric(leaf)
        for leaf in jax.tree.leaves(named)
        if hasattr(leaf, "columns") and len(leaf) == data.num_rows
        if not isinstance(leaf.columns, pd.RangeIndex)
    ]
    min_cosine = _MIN_SIMULATED_COSINE if program is not program.original else _MIN_COSINE
    for frame in filter(None, frames):
        columns, rng = np.column_stack(list(frame.values())), np.random.default_rng(0)
        active = np.flatnonzero(data.active.any(axis=1) & ~data.dropped)
        extremes = [f(np.nan_to_num(columns[active]), axis=0) for f in (np.argmin, np.argmax)]
        rows = np.unique(np.append(rng.choice(active, _ROWS), active[np.ravel(extremes)]))
        for site, entries in program.layout.unravel(np.arange(problem.size)).items():
            shape = getattr(entries, "shape", ()) if site not in program.bounded else ()
            for axis in (a for a, size in enumerate(shape) if size <= len(frame)):
                line = np.moveaxis(entries, axis, -1).reshape(-1, shape[axis])[-1]
                axes = unit_vectors(line, problem.size)
                roots = np.nan_to_num(likelihood.roots_along(problem, data.guess, rows, axes))
                design = Design.of(data.guess, 0, roots).from_roots(roots)
                if (match := _matched(design, columns[rows], min_cosine)) is not None:
                    names = [list(frame)[k] for k in match]
                    own = [names if a == axis else None for a in range(len(shape))]
                    found.setdefault(site, []).append(own)
    return {site: all_[0] for site, all_ in found.items() if all(a == all_[0] for a in all_)}
