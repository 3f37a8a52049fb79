"""Gross outliers that lie close to the bulk, between it and a bound.

A log-normal response that is a thousand times too small is all but impossible. Yet it lies within
two spreads of the centre, where no kernel can tell it from a good row. Its likelihood can.
"""

import numpy as np

from .. import likelihood
from ..calibration import Pilot
from .choice import Choice

#: A right model gives such a excess NLL to about one row in ten thousand, which biases nothing.
_IMPOSSIBLE = 2 * likelihood.PLAUSIBLE
#: Beyond so many spreads, even a widened kernel ignores a row.
_IN_REACH = 8
#: A Normal's row would be as surprising if it lay at least this many times as far out.
_DECEPTIVE = 1.5


def rows(pilot: Pilot) -> np.ndarray:
    """(n, T)."""
    problem, scaling = pilot.loss.problem, pilot.spread.scaling
    data, distances = problem.data, np.full(problem.data.active.shape, np.inf)
    for t, (response, y) in enumerate(zip(problem.program.responses, data.y, strict=True)):
        smooth = response.kind == "continuous" and response.density == "exact"
        if (
            smooth
            and not (response.normal or response.integrated)
            and scaling.scale[t].shape[1] == 1
        ):
            distances[: len(y), t] = np.abs((y - scaling.centre[t]) / scaling.scale[t])[:, 0]
    found = (distances < _IN_REACH) & data.inside & (data.weights > 0) & (not pilot.spread.exact)
    if not found.any():
        return found
    view = likelihood.view(problem, "excess_nll", pilot.theta[None], np.arange(data.num_rows))
    found &= view.excess_nll[0] > np.maximum(_IMPOSSIBLE, (_DECEPTIVE * distances) ** 2 / 2)
    return found & (np.average(found | (data.weights == 0), 0, data.counts) < 0.5)


def choices(found: np.ndarray) -> tuple[Choice, ...]:
    count = np.count_nonzero(found.any(axis=1))
    return (Choice(f"{count} impossible responses near the bulk set aside"),) * bool(count)
