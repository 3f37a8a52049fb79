"""Gains for labels: the counterpart, for a class, of a row's own bandwidth.

Any kernel on labels gives the Brier score, which all but ignores rows whose outcome is nearly
certain, and so rare events. The kernel ``g(y)² 1{y = y'}`` with ``g² = 1 / p(y)`` at the start
would be fully efficient, and not robust. A smaller power keeps most of both.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ..._compute.cache import compiled
from ..._core.data import Block
from ..._core.program import Program
from ..._core.types import Array
from ..calibration import Pilot
from ..problem import Problem

#: The power. A label of probability p then pulls with p to the power of 0.15.
_POWER = 0.85
#: A probability counts as at least this share of its class's mean one. Without such a floor, a
#: wrong label that the start thought impossible would have gain enough to draw the fit to it.
_FLOOR = 0.02


@compiled(static=3)
def _probabilities(program: Program, t: int, count: int, theta: Array, block: Block) -> jax.Array:
    return program.conditionals(theta, block.inputs)[t].class_probabilities(block.y[t], count)


def class_probabilities(problem: Problem, t: int, theta: np.ndarray) -> np.ndarray:
    """(rows, classes)."""
    count = max(int(problem.data.y[t][:, -1].max()) + 1, 2)
    function = partial(_probabilities, problem.program, t, count, theta)
    return np.nan_to_num(problem.collect(function, count**2), nan=1 / count)


def with_gains(pilot: Pilot) -> Pilot:
    problem, gains = pilot.loss.problem, list[np.ndarray | None]()
    for t, response in enumerate(problem.program.responses):
        if not response.has_classes:
            gains.append(None)
            continue
        p = class_probabilities(problem, t, pilot.theta)
        weights = problem.data.weights[: len(p), t]
        floor = _FLOOR * np.maximum(np.average(p, 0, weights), 1 / weights.sum())
        squares = (p + floor) ** -_POWER
        gains.append(np.sqrt(squares / np.average(np.sum(p * squares, axis=1), weights=weights)))
    if all(gain is None for gain in gains):
        return pilot
    scaling = pilot.spread.scaling._replace(gains=tuple(gains))
    return pilot._replace(spread=replace(pilot.spread, scaling=scaling))
