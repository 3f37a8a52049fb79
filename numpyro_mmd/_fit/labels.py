"""Gains for labels: the counterpart, for a class, of a row's own bandwidth.

Any kernel on labels gives the Brier score, which all but ignores rows whose outcome is nearly
certain, and so rare events. The kernel ``g(y)² 1{y = y'}`` with ``g² = 1 / p(y)`` at the start
would be fully efficient, and not robust. A smaller power keeps most of both.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from .._compute.cache import compiled
from .._core.data import Block
from .._core.program import Program
from .._core.types import Array
from .bandwidth import RowScales
from .problem import Problem
from .tuning import LABEL_FLOOR, LABEL_POWER


@compiled(static=3)
def _probabilities(program: Program, t: int, count: int, theta: Array, block: Block) -> jax.Array:
    return program.conditionals(theta, block.inputs)[t].class_probabilities(block.y[t], count)


def class_probabilities(problem: Problem, t: int, theta: np.ndarray) -> np.ndarray:
    """(rows, classes)."""
    count = max(int(problem.data.y[t][:, -1].max()) + 1, 2)
    function = partial(_probabilities, problem.program, t, count, theta)
    return np.nan_to_num(problem.collect(function, count**2), nan=1 / count)


def with_gains(problem: Problem, scales: RowScales) -> RowScales:
    gains = list[np.ndarray | None]()
    for t, response in enumerate(problem.program.responses):
        if not response.has_classes:
            gains.append(None)
            continue
        p = class_probabilities(problem, t, scales.theta)
        weights = problem.data.weights[: len(p), t]
        floor = LABEL_FLOOR * np.maximum(np.average(p, 0, weights), 1 / weights.sum())
        squares = (p + floor) ** -LABEL_POWER
        gains.append(np.sqrt(squares / np.average(np.sum(p * squares, axis=1), weights=weights)))
    if all(gain is None for gain in gains):
        return scales
    return replace(scales, scaling=scales.scaling._replace(gains=tuple(gains)))
