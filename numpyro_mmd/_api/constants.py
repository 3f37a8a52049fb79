"""A formula's knots, centres and scales, from the rows that its own fit keeps."""

import warnings
from collections.abc import Callable

import numpy as np

from .._base.errors import MMDWarning
from .._model.formula.design import Design
from .._model.formula.strays import strays
from .._record import FitRecord

#: A response with a smaller weight is a gross error. Clean rows are flagged too, but weigh more.
_NO_WEIGHT = 1e-3


def _wrong_rows(design: Design, record: FitRecord) -> np.ndarray:
    """For the terms, the rows that were set aside. For the response, the gross errors too."""
    estimate, factors = record.estimate, design.evaluated.values()
    matters = [any(f.has_constants for f in part) for part in (factors, design.outcome.evaluated)]
    gross = estimate.flags[0] & (estimate.weights[0] < _NO_WEIGHT)
    found = np.zeros(design.recipe.basis.shape, bool)
    found[design.fitted] = np.column_stack([estimate.leverage_weights[:, 0] == 0, gross]) & matters
    return found


def _first_basis(design: Design) -> np.ndarray:
    """Without the strays. Screening will set those of the terms aside, unless it is off."""
    basis, fitted = design.recipe.basis.copy(), np.flatnonzero(design.fitted)
    for found in design.strays:
        basis[fitted[found.rows], 0] = False
    for own in (own for own in design.outcome.evaluated if own.has_constants):
        for _, column in design.rows[own.expression.variables].select_dtypes("number").items():
            basis[fitted, 1] &= strays(column.to_numpy(float, na_value=np.nan)) == 0
    return basis


def with_constants_of_kept_rows(whole: Design, fit: Callable[[Design], FitRecord]) -> FitRecord:
    """A row that any round finds wrong stays out of the constants, so the rounds end."""
    record = fit(design := whole.with_basis(first := _first_basis(whole)))
    basis = (first | [True, False]) & ~_wrong_rows(design, record)
    while not np.array_equal(basis, design.recipe.basis):
        design = whole.with_basis(basis)
        with warnings.catch_warnings(action="ignore", category=MMDWarning):  # They were given.
            record = fit(design)
        basis = basis & ~_wrong_rows(design, record)
    return record
