"""A formula's knots, centres and scales, from the rows that its own fit keeps."""

import warnings
from collections.abc import Callable

import numpy as np

from .._base.errors import MMDWarning
from .._model.formula.design import Design
from .._record import FitRecord

#: A response with a smaller weight is a gross error. Clean rows are flagged too, but weigh more.
_NO_WEIGHT = 1e-3


def _wrong_rows(design: Design, record: FitRecord) -> np.ndarray:
    """For the terms, the rows that were set aside. For the response, the gross errors too."""
    estimate, factors = record.estimate, [f for t in design.terms for f in t.evaluated.values()]
    matters = [any(f.has_constants for f in part) for part in (factors, design.outcome.evaluated)]
    gross = estimate.flags[0] & (estimate.weights[0] < _NO_WEIGHT)
    found = np.zeros(design.recipe.basis.shape, bool)
    found[design.fitted] = np.column_stack([estimate.leverage_weights[:, 0] == 0, gross]) & matters
    return found


def with_constants_of_kept_rows(whole: Design, fit: Callable[[Design], FitRecord]) -> FitRecord:
    """A row that any round finds wrong stays out of the constants, so the rounds end."""
    basis = whole.recipe.basis.copy()
    for strays in whole.strays:  # Screening will set them aside, unless it is off.
        basis[np.flatnonzero(whole.fitted)[strays.rows], 0] = False
    record = fit(design := whole.with_basis(basis))
    basis = ~_wrong_rows(design, record)
    with warnings.catch_warnings(action="ignore", category=MMDWarning):  # They have been given.
        while not np.array_equal(basis, design.recipe.basis):
            record = fit(design := whole.with_basis(basis))
            basis = basis & ~_wrong_rows(design, record)
    return record
