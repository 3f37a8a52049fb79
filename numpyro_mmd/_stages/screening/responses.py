"""Gross outliers that the kernel would not discount, though their likelihood rules them out.

A log-normal response that is a thousand times too small is all but impossible. Yet it lies within
two spreads of the centre, where no kernel can tell it from a good row. And the Fisher kernel
follows the fit, so a cluster in its reach would widen the law until it had room.
"""

import numpy as np

from ..._objective import bandwidth, likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import IMPOSSIBLE, IMPOSSIBLE_DISCOVERIES, PLAUSIBLE

#: In spreads. Further out, even a widened kernel ignores a row.
_IN_REACH = 8
#: A row deceives the kernel if a Normal's would be as unlikely only this many times as far out.
_DECEPTIVE = 1.5


def _standardised(problem: Problem, t: int, scales: bandwidth.RowScales) -> np.ndarray:
    """(n,), in spreads from the centre. NaN unless the response is a scalar."""
    z, (centre, scale) = np.full(problem.data.num_rows, np.nan), scales.scaling[:2]
    if scale[t].shape[1] == 1:
        z[: len(scale[t])] = ((problem.data.y[t] - centre[t]) / scale[t])[:, 0]
    return z


def _excess(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """(n, T), with no excuse for a rare event. NaN for a row that does not count."""
    data = problem.data
    found = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(data.num_rows))
    excess = found.excess_nll[0] + (0 if problem.rarity is None else problem.rarity)
    return np.where(data.inside & (data.weights > 0), excess, np.nan)


def _if_few(problem: Problem, found: np.ndarray) -> np.ndarray:
    return found & (np.average(found | (problem.data.weights == 0), 0, problem.data.counts) < 0.5)


def near_the_bulk(problem: Problem, scales: bandwidth.RowScales, among: list[int]) -> np.ndarray:
    """(n, T), for these responses under a Gaussian kernel."""
    distances = np.full(problem.data.active.shape, np.inf)
    for t in among:
        distances[:, t] = np.abs(_standardised(problem, t, scales))
    limits = np.maximum(IMPOSSIBLE, (_DECEPTIVE * distances) ** 2 / 2)
    return _if_few(problem, (distances < _IN_REACH) & (_excess(problem, scales.theta) > limits))


def _discoveries(excess: np.ndarray, counts: np.ndarray, total: float) -> np.ndarray:
    """Benjamini and Hochberg's rule. A row's excess NLL exceeds e with a chance of exp(-1 - e)."""
    rows = np.flatnonzero(excess > PLAUSIBLE)
    rows = rows[np.argsort(-excess[rows])]
    found = total * np.exp(-1 - excess[rows]) <= IMPOSSIBLE_DISCOVERIES * np.cumsum(counts[rows])
    return excess >= excess[rows[found]].min() if found.any() else np.zeros(len(excess), bool)


def in_the_tails(problem: Problem, scales: bandwidth.RowScales, among: list[int]) -> np.ndarray:
    """(n, T), for these responses under the Fisher kernel. Each tail is judged on its own."""
    excess, counts = _excess(problem, scales.theta), problem.data.counts
    found = np.zeros(excess.shape, bool)
    for t in among:
        above = _standardised(problem, t, scales) > 0
        for side in (above, ~above):
            own = np.where(side, excess[:, t], np.nan)
            found[:, t] |= _discoveries(own, counts[:, t], counts[:, t].sum())
    return _if_few(problem, found)
