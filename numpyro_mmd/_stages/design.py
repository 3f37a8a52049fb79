"""The counterpart of a design matrix for any model.

At the first guess, a regression's rows differ only in how their laws answer to each parameter. So
the information's roots there hold the columns of X, however the model came by them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._objective import likelihood
from .._objective.problem import Problem
from .start.base import valid_guess
from .start.sample import Sample

#: Values that agree to this many decimals of a column's typical size are the same value.
_DECIMALS = 7


class Design(NamedTuple):
    """Turns rows of one response into columns, one for each parameter."""

    theta: np.ndarray
    t: int
    nodes: np.ndarray  #: (k, p): the blend of a row's nodes through which each parameter acts

    @classmethod
    def of(cls, theta: np.ndarray, t: int, roots: np.ndarray) -> "Design":
        """From the roots (R, k, p) of some rows at ``theta``."""
        lengths = np.linalg.norm(roots, axis=1, keepdims=True)
        units = (roots / np.where(lengths > 0, lengths, 1)).transpose(2, 0, 1)
        return cls(theta, t, np.linalg.eigh(units.swapaxes(1, 2) @ units)[1][..., -1].T)

    def from_roots(self, roots: np.ndarray) -> np.ndarray:
        return np.einsum("rkp,kp->rp", roots, self.nodes)

    def everywhere(self, problem: Problem) -> Iterator[np.ndarray]:
        """The columns of all rows, in chunks."""
        return (
            self.from_roots(c.roots[:, self.t])
            for c in likelihood.information_factors(problem, self.theta)
        )


def columns_of(
    problem: Problem, sample: Sample, rng: np.random.Generator
) -> list[tuple[Design, np.ndarray]]:
    """For each response, its design and the sample's columns (R, p)."""
    guess = valid_guess(problem, sample.few(problem.size), rng)
    roots = likelihood.by_row(problem, "derivatives", guess[None], sample.rows).roots[0]
    designs = [Design.of(guess, t, roots[w > 0, t]) for t, w in enumerate(sample.weights.T)]
    return [(design, design.from_roots(roots[:, design.t])) for design in designs]


def rounded(columns: np.ndarray) -> np.ndarray:
    """In units in which values that differ only by rounding are equal."""
    size = np.abs(columns).mean(axis=0)
    return np.round(columns / np.where(size > 0, size, 1), _DECIMALS)
