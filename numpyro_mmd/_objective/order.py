"""An order of the rows that the data define, so that a subsample needs no random key.

Rows are sorted by z(y) + Σⱼ corr(xⱼ, y) z(xⱼ), for standardised values z. That is the same under
any order of the rows or columns, and any units or origins.
"""

from dataclasses import replace

import numpy as np

from .._core.data import Columns
from .problem import Problem

#: The most numbers that are read at once.
_CHUNK = 2**21


def _projection(columns: Columns, shares: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """Σⱼ corr(xⱼ, target) z(xⱼ), or Σⱼ z(xⱼ) / √j where there is no target yet."""
    size = max(_CHUNK // len(columns.names), 1)
    origin = columns.at(np.argmax(shares, keepdims=True))
    parts = [slice(first, first + size) for first in range(0, len(shares), size)]
    moments = np.zeros((3, len(columns.names)))
    for part in parts:
        x, w = columns.at(part) - origin, shares[part]
        moments += w @ x, w @ x**2, (w if target is None else w * target[part]) @ x
    mean, sd = moments[0], np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 0))
    sd = np.where(np.isfinite(sd) & (sd > 0), sd, np.inf)
    factors = np.arange(1, len(sd) + 1) ** -0.5 if target is None else moments[2] / sd
    weights = np.nan_to_num(factors / sd)
    return np.concatenate([(columns.at(part) - origin - mean) @ weights for part in parts])


def ordered(problem: Problem) -> Problem:
    data = problem.data
    shares = data.counts.max(axis=1) / data.counts.max(axis=1).sum()
    y = np.hstack([np.pad(y, [(0, data.num_rows - len(y)), (0, 0)]) for y in data.y])
    response = _projection(Columns(("y",) * y.shape[1], y, False), shares, None)
    key = response + sum(_projection(columns, shares, response) for columns in data.columns)
    return replace(problem, data=replace(data, order=np.argsort(key)))
