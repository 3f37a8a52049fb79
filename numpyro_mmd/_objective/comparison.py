"""How two fits of one problem are compared."""

import numpy as np

from .problem import Problem
from .space import Space

#: The parameters that a warning shows.
_SHOWN = 3


def coefficients(problem: Problem) -> np.ndarray:
    """The entries that place the rows' laws. A scale differs between fits that agree on those."""
    free = ~problem.held
    unbounded = free & ~problem.space.bounded
    return unbounded if unbounded.any() else free


def side_by_side(space: Space, kept: np.ndarray, other: np.ndarray, errors: np.ndarray) -> str:
    """The other fit's estimates, and their gaps to the chosen one's, where those are largest."""
    ours, theirs = space.constrained(kept), space.constrained(other)
    errors = np.abs(space.jacobian(kept)) @ errors
    gaps = np.abs(theirs - ours) / np.where(errors > 0, errors, np.inf)
    return largest_gaps(space.labels(space.layout), ours, theirs, gaps)


def largest_gaps(labels: list[str], ours: np.ndarray, theirs: np.ndarray, gaps: np.ndarray) -> str:
    return ", ".join(
        f"{labels[k]} = {theirs[k]:.4g} ({theirs[k] - ours[k]:+.2g})"
        for k in np.argsort(-gaps)[:_SHOWN]
        if gaps[k] > 0
    )
