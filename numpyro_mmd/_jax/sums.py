"""Sums over a short leading axis."""

import numpy as np

from .._base.types import Array

#: Up to this length, written-out additions are about ten times quicker than XLA's reduction.
_UNROLLED = 16


def total(terms: Array) -> Array:
    if isinstance(terms, np.ndarray) or len(terms) > _UNROLLED:
        return terms.sum(axis=0)
    return sum(terms[1:], terms[0])
