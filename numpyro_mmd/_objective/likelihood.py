"""The working likelihood, which supplies the start and the preconditioner but not the estimate.

A row's *excess NLL* is how far its log-likelihood falls below what the model expects for that row:
``(z² - 1) / 2`` for a Normal.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.jacobians import combined
from .._jax.batches import BLOCK_BUDGET
from .._rows.working import Detail
from .problem import InformationFactors, Problem
from .tuning import PLAUSIBLE

#: A gradient costs about this many evaluations.
_GRADIENT_COST = 4
#: The fewest rows for which a call's overhead is small.
_FEWEST_ROWS = 256


class RowLikelihood(NamedTuple):
    """The working likelihood by row and response, (..., T)."""

    log_prob: Any
    excess_nll: Any = None  #: this and the entropy need the detail ``excess_nll``
    entropy: Any = None  #: the excess_nll is ``-log_prob - entropy``; infinite if undefined
    scores: Any = None  #: (..., T, p); this and the roots need the detail ``derivatives``
    roots: Any = None  #: (..., T, k, p); ``roots.T @ roots`` is the Fisher information


def _of_block(
    problem: Problem, detail: Detail, thetas: np.ndarray, index: np.ndarray
) -> RowLikelihood:
    shape = (len(thetas), index.shape[-1], len(problem.data.y))
    log_prob, entropy = np.empty(shape), np.empty(shape)
    parts = problem.laws.likelihood(detail, thetas, index)
    for t, (found, _) in enumerate(parts):
        log_prob[..., t] = found.log_prob
        entropy[..., t] = 0 if detail == "value" else found.entropy
    log_prob = np.where(np.isfinite(log_prob), log_prob, -np.inf)
    if detail == "value":
        return RowLikelihood(log_prob)
    defined = np.isfinite(entropy)
    excess_nll, entropy = (np.where(defined, a, np.inf) for a in (-log_prob - entropy, entropy))
    if detail == "excess_nll":
        return RowLikelihood(log_prob, excess_nll, entropy)
    scores = np.zeros((*shape, problem.size))
    roots = np.zeros((*shape, max(len(found.roots) for found, _ in parts), problem.size))
    for t, (found, jacobian) in enumerate(parts):
        (dense := jacobian.dense()).by_row(found.scores, scores[:, :, t])
        for i, factors in enumerate(found.roots):
            dense.by_row(factors, roots[:, :, t, i])
    return RowLikelihood(log_prob, excess_nll, entropy, scores, roots)


def _without_overflow(by_row: RowLikelihood) -> RowLikelihood:
    """A row whose derivatives overflow counts as undefined. NumPy checks that faster than XLA."""
    if np.isfinite(np.vdot(by_row.scores, by_row.scores) + np.vdot(by_row.roots, by_row.roots)):
        return by_row
    squares = np.einsum("...p,...p", by_row.scores, by_row.scores)
    valid = np.isfinite(squares + np.einsum("...kp,...kp->...", by_row.roots, by_row.roots))
    return by_row._replace(
        excess_nll=np.where(valid, by_row.excess_nll, np.inf),
        scores=np.where(valid[..., None], by_row.scores, 0),
        roots=np.where(valid[..., None, None], by_row.roots, 0),
    )


def plausible(excess_nll: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights of the rows that the model accounts for, or of its better half."""
    limit = PLAUSIBLE
    if weights[excess_nll <= limit].sum() < weights.sum() / 2:
        limit = np.quantile(excess_nll, 0.5, weights=weights, method="inverted_cdf")
    return weights * ((excess_nll <= limit) & np.isfinite(excess_nll))


def by_row(
    problem: Problem, detail: Detail, thetas: np.ndarray, index: np.ndarray
) -> RowLikelihood:
    """The view from each of B thetas, of its own rows (B, R) or of common ones (R,)."""
    data, excused = problem.data, detail != "value"
    blocks = problem.laws.blocks(index.shape[-1])
    parts = [_of_block(problem, detail, thetas, index[..., part]) for part in blocks]
    found = parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.hstack(a), *parts)
    found = _without_overflow(found) if detail == "derivatives" else found
    if excused and (rarity := problem.rarity) is not None:
        found = found._replace(
            excess_nll=found.excess_nll - rarity[index], entropy=found.entropy + rarity[index]
        )
    if (inside := data.inside[index]).all():
        return found
    excess_nll = None if found.excess_nll is None else np.where(inside, found.excess_nll, np.inf)
    return found._replace(log_prob=np.where(inside, found.log_prob, -np.inf), excess_nll=excess_nll)


def deviance(
    problem: Problem, thetas: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the weighted log-likelihood and its gradient, as means over some points (S, p)."""
    value, gradient = 0.0, np.zeros(problem.size)
    for points, rows in problem.laws.tiles(len(thetas), 1):
        parts = problem.laws.likelihood("scores", thetas[points], rows)
        for (found, jacobian), w in zip(parts, weights[rows].T, strict=True):
            unused, w = w == 0, shares[points, None] * w
            factors = {j: w * g for j, g in found.scores.items()}
            for each in (terms := w * found.log_prob, *factors.values()):
                each[:, unused] = 0
            value -= terms.sum()
            gradient -= jacobian.without(unused).pull(factors).sum(axis=0)
    return value, gradient


def scores_along(
    problem: Problem, thetas: np.ndarray, shares: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """(n, T, d): each row's unweighted score along directions (d, p), as a mean over points."""
    scores = np.zeros((*problem.data.active.shape, len(directions)))
    for points, rows in problem.laws.tiles(len(thetas), len(directions)):
        for t, (found, J) in enumerate(problem.laws.likelihood("scores", thetas[points], rows)):
            along = combined(found.scores, J.push(directions[:, None]))
            scores[rows, t] += np.einsum("s,dsr->rd", shares[points], along)
    return scores


def roots_along(
    problem: Problem, theta: np.ndarray, rows: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """(R, k, d): the roots of these rows' information, in all responses, along directions."""
    along = []
    for found, jacobian in problem.laws.likelihood("derivatives", theta, rows):
        moves, shape = jacobian.push(directions), (len(directions), len(rows))
        along += [np.broadcast_to(combined(root, moves), shape) for root in found.roots]
    return np.array(along).transpose(2, 0, 1)


@dataclass(frozen=True)
class _Recomputed:
    """An iterable that is too large to keep, and so is made afresh each time that it is read."""

    make: Callable[[], Iterator[InformationFactors]]

    def __iter__(self) -> Iterator[InformationFactors]:
        return self.make()


def information_factors(problem: Problem, theta: np.ndarray) -> Iterable[InformationFactors]:
    """Every row's information, in chunks."""
    data, cost = problem.data, problem.laws.cost * problem.size
    size = problem.batches.rows_computed(
        max(BLOCK_BUDGET // _GRADIENT_COST // cost, _FEWEST_ROWS, 2 * problem.size)
    )

    def chunks() -> Iterator[InformationFactors]:
        for index in np.array_split(np.arange(data.num_rows), math.ceil(data.num_rows / size)):
            found = by_row(problem, "derivatives", theta[None], index)
            yield InformationFactors(
                index, plausible(found.excess_nll[0], data.weights[index]), found.roots[0]
            )

    return _Recomputed(chunks) if data.num_rows * cost > 2 * BLOCK_BUDGET else list(chunks())
