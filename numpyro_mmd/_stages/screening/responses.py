"""Gross outliers that lie close to the bulk, between it and a bound.

A log-normal response that is a thousand times too small is all but impossible. Yet it lies within
two spreads of the centre, where no kernel can tell it from a good row. Its likelihood can.
"""

import numpy as np

from ..._objective import bandwidth, likelihood
from ..._objective.problem import Problem
from ..._objective.tuning import IMPOSSIBLE

#: In spreads. Further out, even a widened kernel ignores a row.
_IN_REACH = 8
#: A row deceives the kernel if a Normal's would be as unlikely only this many times as far out.
_DECEPTIVE = 1.5


def rows(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """(n, T)."""
    data, distances = problem.data, np.full(problem.data.active.shape, np.inf)
    skewed = [
        t
        for t, r in enumerate(problem.program.responses)
        if r.kind == "continuous" and r.density == "exact" and not (r.normal or r.integrated)
    ]
    if not skewed or (scales := bandwidth.row_scales(problem, theta)).exact:
        return np.zeros(distances.shape, bool)
    for t in skewed:
        if (scale := scales.scaling.scale[t]).shape[1] == 1:
            distances[: len(scale), t] = np.abs((data.y[t] - scales.scaling.centre[t]) / scale)[
                :, 0
            ]
    by_row = likelihood.by_row(problem, "excess_nll", theta[None], np.arange(data.num_rows))
    found = (distances < _IN_REACH) & data.inside & (data.weights > 0)
    found &= by_row.excess_nll[0] > np.maximum(IMPOSSIBLE, (_DECEPTIVE * distances) ** 2 / 2)
    return found & (np.average(found | (data.weights == 0), 0, data.counts) < 0.5)
