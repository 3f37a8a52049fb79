"""L-BFGS in a given preconditioner, for a batch of problems at once.

The objectives are calibrated like a negative log-likelihood and preconditioned by its information,
so lengths are in standard errors and one tolerance suits every model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .preconditioner import Preconditioner

#: From thetas (B, p) to values (B,) and gradients (B, p).
Function = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

#: Pairs of steps and gradients that are remembered. They cost little beside a pass over the rows.
_MEMORY = 30
#: The trust radius grows by this factor after an accepted step, and shrinks by it otherwise.
_GROWTH = 3
#: The search has stalled once the trust radius is below _STALLED * tolerance.
_STALLED = 1e-3
#: A step with length < _SHORT * radius may be accepted on its gradients alone, if the value rises
#: by less than _VALUE_NOISE * length, which noise could explain.
_SHORT, _VALUE_NOISE = 0.05, 0.1
#: The curvature condition: a pair (s, y) is used only if s·y > _LEAST_COSINE * |s| |y|.
_LEAST_COSINE = 1e-8
_TINY = np.finfo(float).tiny


class Minima(NamedTuple):
    thetas: np.ndarray
    values: np.ndarray
    remaining: np.ndarray  #: the estimated distance to the minimum, in standard errors
    moved: np.ndarray  #: the distance from the start
    steps: int


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("bi,bi->b", a, b)


def _newton_step(gradient: np.ndarray, history: list[tuple[np.ndarray, ...]]) -> np.ndarray:
    """The two-loop recursion. Pairs that are to be ignored have ``rho`` 0."""
    q, alphas = gradient.copy(), []
    for s, y, rho, _ in reversed(history):
        alphas.append(rho * _dot(s, q))
        q -= alphas[-1][:, None] * y
    if history:
        q *= history[-1][3][:, None]
    for (s, y, rho, _), alpha in zip(history, reversed(alphas), strict=True):
        q += (alpha - rho * _dot(y, q))[:, None] * s
    return -q


def minimise(
    function: Function,
    thetas: np.ndarray,
    preconditioner: Preconditioner,
    *,
    radius: float,
    tolerance: float,
    max_steps: int,
    trust_values: bool = True,
    on_step: Callable[[np.ndarray], bool | None] = lambda thetas: None,
) -> Minima:
    """Move downhill by steps no longer than ``radius``, so as to stay in the start's basin.

    A short step is judged by its gradients as well as its value: they stay accurate where
    rounding, quadrature or resampling leave the value too noisy. ``on_step`` may return True to
    stop.
    """

    def evaluate(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = function(thetas)
        gradients = preconditioner.pull(gradients)
        finite = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        return np.where(finite, values, np.inf), np.where(finite[:, None], gradients, 0)

    values, gradients = evaluate(thetas)
    position = np.zeros_like(gradients)
    limit, gamma = np.full(len(thetas), radius), np.ones(len(thetas))
    history: list[tuple[np.ndarray, ...]] = []
    for count in range(max_steps + 1):
        step = _newton_step(gradients, history)
        length = np.linalg.norm(step, axis=1)
        remaining = np.maximum(length, np.linalg.norm(gradients, axis=1))
        remaining = np.where(np.isfinite(values), remaining, np.inf)
        active = (remaining > tolerance) & (limit > tolerance * _STALLED) & np.isfinite(values)
        if count == max_steps or not active.any():
            break
        length = np.minimum(length, limit) * active
        step *= (length / np.maximum(np.linalg.norm(step, axis=1), _TINY))[:, None]
        trial = thetas + preconditioner.push(step)
        new_values, new_gradients = evaluate(trial)
        usable = active & np.isfinite(new_values)
        by_gradients = _dot(gradients + new_gradients, step) < 0
        short = (length < _SHORT * radius) & (new_values < values + _VALUE_NOISE * length)
        short |= not trust_values
        accept = usable & ((new_values < values) & trust_values | short & by_gradients)
        change = (new_gradients - gradients) * usable[:, None]
        curvature, size = _dot(step, change), _dot(change, change)
        convex = curvature > _LEAST_COSINE * np.sqrt(size) * length
        rho = convex / np.where(convex, curvature, 1)
        # Under negative curvature the pair is skipped, and an accepted step is lengthened.
        gamma = np.where(convex, curvature / np.where(convex, size, 1), gamma * _GROWTH**accept)
        history = [*history[-_MEMORY:], (step, change, rho, gamma)]
        limit = np.where(
            accept, np.minimum(_GROWTH * limit, radius), np.where(active, length / _GROWTH, limit)
        )
        thetas = np.where(accept[:, None], trial, thetas)
        gradients = np.where(accept[:, None], new_gradients, gradients)
        values = np.where(accept, new_values, values)
        position += step * accept[:, None]
        if on_step(thetas):
            count += 1
            break
    return Minima(thetas, values, remaining, np.linalg.norm(position, axis=1), count)


def single(function: Callable[[np.ndarray], tuple[float, np.ndarray]]) -> Function:
    """A function of one theta as a function of a batch of one."""

    def batched(thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = function(thetas[0])
        return np.array([value]), gradient[None]

    return batched
