"""Predictors that seem to be linear, so that the model need not be called again."""

from dataclasses import dataclass, field

import numpy as np

from .._base.types import Inputs
from .._core.jacobians import Dense, Slopes
from .._core.predictors import Affine, Eta, Linear, Predictor, Rows, blocks, once_if_shared
from .._jax.fingerprint import ROUNDING

#: A Jacobian with more numbers than this is not kept, but found again for each block.
_KEPT_NUMBERS = 2**24
#: The tangents that are kept, besides that of the fitted rows.
_REMEMBERED = 4
#: Beyond this, a predictor that the model exponentiates has been lost to overflow.
_OVERFLOW = 700


def _tangent(predictor: Predictor, theta: np.ndarray, num_rows: int) -> Linear:
    responses = []
    for eta, jacobian in predictor.at(theta, slice(0, num_rows)):
        slopes = []
        for matrix, _ in jacobian.dense().slopes:
            matrix = once_if_shared(matrix, 0)
            used = np.flatnonzero(np.any(matrix != 0, axis=0))
            columns = slice(used[0], used[-1] + 1) if len(used) else slice(0)
            slopes.append(Slopes(np.ascontiguousarray(matrix[:, columns]), columns))
        moves = Dense(theta.shape, slopes).push(theta)
        starts = [value - move for value, move in zip(eta.values, moves, strict=True)]
        responses.append(Affine(Eta(list(map(once_if_shared, starts)), eta.given), slopes))
    return Linear(responses)


def agree(
    predictor: Predictor, tangent: Predictor, theta: np.ndarray, rows: Rows, used: np.ndarray
) -> bool:
    """Whether both have the same η. Only a row that is not ``used`` may overflow."""
    for (ours, exact), (theirs, jacobian) in zip(
        predictor.at(theta, rows), tangent.at(theta, rows), strict=True
    ):
        slopes = exact.dense().slopes, jacobian.dense().slopes
        parts = zip(ours.values, theirs.values, *slopes, strict=True)
        for a, b, (own, _), (matrix, columns) in parts:
            size = 1 + np.abs(b) + np.abs(matrix) @ np.abs(theta[columns])
            same = ((a == b) | (np.abs(a - b) < ROUNDING * size)) & np.isfinite(own).all(-1)
            overflows = ~(np.abs(a) < _OVERFLOW) | ~np.isfinite(own).all(axis=-1)
            if not np.all(same | (overflows & ~used)):
                return False
    return True


@dataclass(frozen=True, eq=False)
class Tangents:
    """A model's predictors as linear ones, for the fitted rows and for any that stages make up."""

    theta: np.ndarray  #: where they touch
    known: dict[int, tuple[Inputs, Linear]] = field(default_factory=dict)

    @classmethod
    def if_linear(
        cls, predictor: Predictor, inputs: Inputs, num_rows: int, theta: np.ndarray
    ) -> "Tangents | None":
        """If the tangent at ``theta`` still holds where some rows have moved by a unit or so."""
        if num_rows * theta.size > _KEPT_NUMBERS:
            return None
        found, reach = cls(theta), np.zeros(theta.size)
        tangent = found.of(predictor, inputs, num_rows)
        for matrix, columns in (each for response in tangent.responses for each in response.slopes):
            reach[columns] = np.maximum(reach[columns], np.abs(matrix).max(axis=0))
        shift = np.random.default_rng(0).normal(size=theta.size) / np.where(reach > 0, reach, 1)
        rows = blocks(num_rows)[0]
        holds = agree(predictor, tangent, theta + shift, rows, np.ones(rows.stop, bool))
        return found if holds and np.isfinite(reach).all() else None

    def of(self, predictor: Predictor, inputs: Inputs, num_rows: int) -> Linear:
        """Inputs are known by their identity, so each is kept beside its tangent."""
        if (key := id(inputs)) not in self.known:
            for old in list(self.known)[1:-_REMEMBERED]:
                del self.known[old]
            self.known[key] = inputs, _tangent(predictor, self.theta, num_rows)
        return self.known[key][1]
