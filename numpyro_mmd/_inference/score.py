"""How close a fit is to data: the MMD to its own, and the kernel score of held-out rows."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy.stats import median_abs_deviation, sem

from .. import kernels
from .._engine import routes
from .._engine.bandwidth import Bandwidth, unit_kernel
from .._engine.fit import Solution
from .._engine.loss import Spec, Terms, embed, pair_terms
from .._engine.rows import Block, Frame, Rows
from .._interface import Array, Data, Program
from ..kernels import _Kernel


def distance(solution: Solution) -> float:
    """The fitted MMD. Where the loss is simulated, it is averaged to an error of about 1%."""
    loss = solution.target.loss
    counts = loss.source.data.weights.sum(axis=0) ** (1 + (loss.pairs is not None))
    c, squares = solution.moments.share(loss.shares), []
    for seed in range(solution.seed, solution.seed + (256 if loss.random else 1)):
        moments = loss.moments(solution.theta, seed)
        squares.append(np.sum((moments.value(c) + moments.constant) / counts))
        if len(squares) >= 8 and sem(squares) < 0.02 * np.mean(squares):
            break
    return float(np.sqrt(max(np.mean(squares), 0)))


@partial(jax.jit, static_argnums=0)
def _terms(spec: Spec, theta: Array, key: jax.Array, block: Block) -> jax.Array:
    return pair_terms(spec, embed(spec, theta, theta, block, key), Terms(None, None, None))


def _common_scale(y: np.ndarray, labels: bool) -> np.ndarray:
    """A bandwidth from the responses alone, so that every model is scored by the same kernel."""
    scale = median_abs_deviation(y, axis=0, scale="normal")
    scale = np.where(scale > 0, scale, np.mean(np.abs(y - np.median(y, axis=0)), axis=0))
    return np.full(y.shape[1], 0.1) if labels else np.where(scale > 0, scale / 2, 1)


def kernel_scores(
    program: Program, data: Data, theta: np.ndarray, c: np.ndarray, kernel: _Kernel, key: jax.Array
) -> list[np.ndarray]:
    """``2c E k(Y, y) - c² E k(Y, Y')`` for each response's rows; NaN where they are masked."""
    bandwidth = Bandwidth(program, Rows(data), kernel)
    spread = bandwidth.spread(theta)
    frame = bandwidth.final(spread)
    if kernels._is_automatic(kernel):
        centres, scales = [], []
        for t, (response, like) in enumerate(zip(program.responses, frame.scale, strict=True)):
            y = data.y[t][data.weights[: len(like), t] > 0]
            on_circle = y.shape[1] != like.shape[1]
            centre = 0.0 if on_circle else np.median(y, axis=0)
            scale = 0.5 if on_circle else _common_scale(y, response.kind == "labels")
            centres.append(np.broadcast_to(centre, like.shape))
            scales.append(np.broadcast_to(scale, like.shape))
        frame = Frame(tuple(centres), tuple(scales))
    rows = Rows(data, frame)
    spec = routes.choose(program, unit_kernel(kernel), "auto", theta, rows)
    spec = replace(spec, routes=tuple(r if r.exact else replace(r, size=256) for r in spec.routes))
    a, b, _ = np.moveaxis(
        rows.with_cost(spec.cost).collect(partial(_terms, spec, theta, key)), -1, 0
    )
    scores = np.where(data.weights > 0, np.nan_to_num(2 * c * b - c**2 * a), np.nan)
    return [scores[: response.size, t] for t, response in enumerate(program.responses)]
