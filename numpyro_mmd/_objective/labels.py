"""Class weights: the counterpart, for a class, of a row's own bandwidth.

Any kernel on labels gives the Brier score, which all but ignores rows whose outcome is nearly
certain, and so rare events. The kernel ``g(y)² 1{y = y'}`` with ``g² = 1 / p(y)``
would be fully efficient, and not robust. A smaller power keeps most of both.
Weights that are fixed at one theta let a fit escape to infinity, so where they can they follow it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .._base.types import Array
from .._core.data import Block, KernelScaling
from .._core.program import Laws
from .._kernels.loss import Integrand
from .._rows.laws import Task
from .problem import Problem
from .tuning import LABEL_FLOOR, LABEL_POWER


def _probabilities(program: Laws, t: int, count: int, theta: Any, block: Block) -> Array:
    return program.conditionals(theta, block.inputs)[t].class_probabilities(block.y[t], count)


def class_probabilities(problem: Problem, t: int, theta: np.ndarray) -> np.ndarray:
    """(rows, classes)."""
    count = max(int(problem.data.y[t][:, -1].max()) + 1, 2)
    found = problem.laws.collect(Task(_probabilities, (t, count), count**2), theta)
    return np.nan_to_num(found[: len(problem.data.y[t])], nan=1 / count)


def with_class_weights(
    problem: Problem, theta: np.ndarray, scaling: KernelScaling
) -> KernelScaling:
    class_weights, class_offsets = list[np.ndarray | None](), list[np.ndarray | None]()
    for t, response in enumerate(problem.program.responses):
        own = offset = None
        if response.has_classes:
            p, y = class_probabilities(problem, t, theta), problem.data.y[t][:, -1].astype(int)
            weights = problem.data.weights[: len(p), t]
            shares = np.maximum(np.bincount(y.clip(0), weights, p.shape[1]), 1) / weights.sum()
            offset = np.broadcast_to(LABEL_FLOOR * shares, p.shape)
            squares = (p + offset) ** -LABEL_POWER
            own = np.sqrt(squares / np.average(np.sum(p * squares, axis=1), weights=weights))
        class_weights.append(own)
        class_offsets.append(offset)
    if all(own is None for own in class_weights):
        return scaling
    return scaling._replace(class_weights=tuple(class_weights), class_offsets=tuple(class_offsets))


def following(integrand: Integrand) -> Integrand:
    """With the class weights moving with theta, wherever the sum over classes is exact."""
    routes = tuple(
        replace(route, power=LABEL_POWER)
        if route.kind == "nodes" and response.kind == "labels" and response.has_classes
        else route
        for route, response in zip(integrand.routes, integrand.program.responses, strict=True)
    )
    return replace(integrand, routes=routes)
