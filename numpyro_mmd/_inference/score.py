"""How close a fit is to data: the MMD to its own, and the kernel score of held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.stats import median_abs_deviation, sem

from .._base.types import Array, Kernel
from .._core.data import Block, Data, KernelScaling
from .._core.program import LABEL_SPREAD, Laws
from .._fit.estimate import Fitted
from .._jax.cache import Keyed
from .._jax.devices import seed_of
from .._jax.keys import as_key
from .._kernels.gradients import Route
from .._kernels.kernels import Gaussian, is_automatic
from .._kernels.loss import Integrand, Terms, embed, pair_terms
from .._objective import bandwidth, routes
from .._objective.problem import Problem
from .._rows.laws import Task

#: The fewest and the most seeds for a simulated squared distance, and its relative error.
_FEWEST_SEEDS, _MOST_SEEDS, _ERROR = 8, 256, 0.02
#: Draws for each row of a simulated score, whose noise is then far below that of the data.
_DRAWS = 256


def distance(fitted: Fitted) -> float:
    """The fitted MMD. Where the loss is simulated, it is averaged to an error of about 1%."""
    loss, estimate = fitted.objective.loss, fitted.estimate
    if any(route.kind == "fisher" for route in loss.integrand.routes):  # It has no distances.
        found = routes.choose(loss.problem, Gaussian(), "auto", estimate.theta, loss.scaling)
        loss = replace(loss, integrand=found)
    counts = loss.problem.data.weights.sum(axis=0) ** (1 if loss.pairs is None else 2)
    c, squares = estimate.sums.inlier_share(loss.inlier_shares), []
    for seed in range(estimate.seed, estimate.seed + (_MOST_SEEDS if loss.random else 1)):
        sums = loss.evaluate(estimate.theta, seed).sums
        squares.append(np.sum((sums.value(c) + sums.constant) / counts))
        if len(squares) >= _FEWEST_SEEDS and sem(squares) < _ERROR * np.mean(squares):
            break
    return float(np.sqrt(max(np.mean(squares), 0)))


def _terms(
    laws: Laws,
    kernel: Keyed[Kernel],
    routes: tuple[Route, ...],
    theta: Any,
    block: Block,
    seeds: Array,
) -> jax.Array:
    integrand = Integrand(laws, kernel, routes)
    key = as_key(seeds[0])
    embedded = embed(integrand, theta, theta, block, key)
    return pair_terms(integrand, embedded, Terms(block.weights), one_sided=False)


def _common_scale(y: np.ndarray, kind: str) -> np.ndarray:
    """A bandwidth from the responses alone, so that every model is scored by the same kernel."""
    scale = median_abs_deviation(y, axis=0, scale="normal")
    scale = np.where(scale > 0, scale, np.mean(np.abs(y - np.median(y, axis=0)), axis=0))
    return np.where(kind == "labels", 2 * LABEL_SPREAD, np.where(scale > 0, scale / 2, 1))


def _common_scaling(
    problem: Problem, like: KernelScaling, before: Data, widest: Sequence[Array]
) -> KernelScaling:
    centres, scales, data = [], [], problem.data
    for t, (response, own) in enumerate(zip(problem.program.responses, like.scale, strict=True)):
        y = data.y[t][data.active[: len(own), t]]
        if not np.ptp(y, axis=0).any():
            y = before.y[t][before.typical[t]]
        on_circle = y.shape[1] != own.shape[1]
        centre = 0.0 if on_circle else np.median(y, axis=0)
        scale = 0.5 if on_circle else _common_scale(y, response.kind)
        centres.append(np.broadcast_to(centre, own.shape))
        scales.append(np.broadcast_to(np.minimum(scale, widest[t]) if widest else scale, own.shape))
    return KernelScaling(tuple(centres), tuple(scales))


class Scorer(NamedTuple):
    problem: Problem
    integrand: Integrand
    scaling: KernelScaling
    c: np.ndarray

    @classmethod
    def of(
        cls,
        problem: Problem,
        theta: np.ndarray,
        fitted: Fitted,
        kernel: Kernel,
        widest: Sequence[Array] = (),
    ) -> "Scorer":
        """``widest`` caps each response's automatic bandwidth."""
        scaling = bandwidth.final_scaling(problem, kernel, bandwidth.row_scales(problem, theta))
        if is_automatic(kernel):
            scaling = _common_scaling(problem, scaling, fitted.problem.data, widest)
        try:
            integrand = routes.choose(problem, kernel, "auto", theta, scaling)
        except routes.NoRoute:  # No gradient is wanted, so plain draws will do.
            integrand = routes.integrand_of(problem, kernel, (Route("pathwise"),))
        precise = tuple(r if r.exact else replace(r, size=_DRAWS) for r in integrand.routes)
        return cls(problem, replace(integrand, routes=precise), scaling, 1 - fitted.outlier_shares)

    def drawn_from(self, problem: Problem) -> "Scorer":
        """Under the same kernel, for the same rows under a law that can only be sampled."""
        plain = (Route("pathwise", _DRAWS),) * len(problem.program.responses)
        integrand = replace(self.integrand, program=problem.program, routes=plain)
        return self._replace(problem=problem, integrand=integrand)

    def __call__(self, theta: np.ndarray, key: jax.Array, rows: np.ndarray) -> np.ndarray:
        """(rows, T): ``2c E k(Y, y) - c² E k(Y, Y')``, and NaN where they are masked."""
        problem, integrand, scaling, c = self
        static = integrand.keyed_kernel, integrand.routes
        task = Task(_terms, static, integrand.cost, scaling, on_host=False, seed=seed_of(key))
        a, b, _ = np.moveaxis(problem.laws.collect(task, theta, rows), -1, 0)
        return np.where(problem.data.active[rows], np.nan_to_num(2 * c * b - c**2 * a), np.nan)
