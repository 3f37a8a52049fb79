"""The rows on which the start is searched for."""

from typing import NamedTuple

import numpy as np

from ..._core.data import in_proportion
from ..._numerics.trimming import HUGE, quantile
from ..._objective import likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import PLAUSIBLE

#: Rows for each parameter that place a start well within the basin of the loss.
_ROWS_PER_PARAMETER = 20
#: Candidates are first compared on `_FEW_ROWS` + `_FEW_ROWS_PER_PARAMETER` × p rows.
_FEW_ROWS, _FEW_ROWS_PER_PARAMETER = 100, 10
#: A row with this much leverage on the sample is unlike any in it.
_RARE = 0.2
#: The most rare rows that are added, as a multiple of the sample's size.
_MOST_RARE = 4


class Sample(NamedTuple):
    rows: np.ndarray  #: (R,), in random order; or (B, R) if each candidate has its own
    weights: np.ndarray  #: (..., R, T), scaled to stand for the whole data set
    #: (R, T): each row's entropy under a base fit, from which its cost is measured.
    reference: np.ndarray = np.zeros((1, 1))
    complete: bool = False  #: it holds every row that counts

    def few(self, num_parameters: int) -> "Sample":
        count = _FEW_ROWS + _FEW_ROWS_PER_PARAMETER * num_parameters
        return Sample(self.rows[:count], self.weights[:count], self.reference[:count])


def draw_sample(problem: Problem, enough: int, *, balanced: bool = False) -> Sample:
    """Evenly spaced along the data's own order, and then shuffled under a fixed seed.

    A row of weight w is drawn as often as w rows of weight 1 would be. If ``balanced``, each class
    of labels is drawn as often as any other, so that rare events are all there.
    """
    data = problem.data
    weights = data.weights * data.inside
    sizes = weights.max(axis=1)
    counted = data.in_order(sizes > 0)
    available = max(round(sizes.sum()), len(counted))
    count = problem.batches.rows_computed(max(enough, _ROWS_PER_PARAMETER * problem.size))
    if balanced and count < available and problem.rarity is not None:
        sizes = sizes * np.exp(problem.rarity.max(axis=1))
    count = min(count, available)
    rows = np.random.default_rng(0).permutation(counted[in_proportion(sizes[counted], count)])
    shares = weights[rows] / sizes[rows, None]
    complete = count >= len(counted) and bool(np.isin(counted, rows).all())
    return Sample(rows, shares * sizes.sum() / count, complete=complete)


def with_reference(problem: Problem, sample: Sample, base: np.ndarray) -> Sample:
    entropy = likelihood.by_row(problem, "excess_nll", base[None], sample.rows).entropy
    typical = np.minimum(quantile(entropy, sample.weights, 0.5), HUGE)
    return sample._replace(reference=np.where(np.isfinite(entropy), entropy, typical)[0])


def with_rare_rows(
    problem: Problem, sample: Sample, theta: np.ndarray, rng: np.random.Generator
) -> Sample | None:
    """The sample, plus any rows unlike all in it, such as those of a rare factor level."""
    if sample.complete:
        return None
    local = problem.algebra.linearise(problem, theta[None], sample.rows, prior=False)
    plausible = 1.0 * (local.by_row.excess_nll < PLAUSIBLE)
    preconditioner = problem.preconditioner(theta, local.information(plausible)[0], prior=False)
    if (
        not preconditioner.undetermined.any()
        and np.max(local.leverages(plausible) * plausible) < _RARE
    ):
        return None
    rare = problem.data.in_order(
        problem.algebra.leverages(problem, theta, preconditioner).sum(1) > _RARE
    )
    extra = rng.permutation(rare)[: _MOST_RARE * len(sample.rows)]
    data, common = problem.data, ~np.isin(sample.rows, extra)
    return Sample(
        np.concatenate([sample.rows[common], extra]),
        np.concatenate([sample.weights[common], data.weights[extra] * data.inside[extra]]),
    )
