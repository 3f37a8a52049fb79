"""The efficient bandwidth of a family other than the Normal.

1.9 spreads are 95% efficient for a Normal, but 87% for an exponential, whose information lies far
out in one tail. So the model's own efficiency is worked out, and the kernel widened to match.
Where no width comes near, the response gets the Fisher kernel.
"""

from typing import Any

import jax
import numpy as np

from ..._core.data import Block
from ..._core.jacobians import combined
from ..._core.program import Laws, Response
from ..._families.base import ClosedForm
from ..._families.quadrature import Grid
from ..._kernels.fisher import power_of
from ..._kernels.gradients import Route, weighted_nodes
from ..._kernels.kernels import Gaussian
from ..._kernels.slopes import on_nodes
from ..._objective import routes
from ..._objective.bandwidth import RowScales
from ..._objective.comparison import coefficients
from ..._objective.problem import Problem
from ..._objective.tuning import EFFICIENCY, LEAST_EFFICIENCY, PLAUSIBLE, RARE_EVENTS, WIDER
from ..._rows.laws import Task
from ..state import FitState

#: Short of the aim, the kernel is not widened for the last of the efficiency that it could gain.
_NEGLIGIBLE = 0.005
#: Typical rows, and nodes for each, that give the efficiency to a fraction of a percent.
_ROWS, _NODES = 64, 32


def _node_scores(program: Laws, t: int, theta: Any, block: Block, step: Any) -> tuple:
    """Each row's nodes in spreads, with their weights and their scores along a step."""
    anchor = program.conditionals(theta, block.inputs)[t]

    def at_nodes(theta: Any) -> tuple:
        law = program.conditionals(theta, block.inputs)[t]
        measure, log_probs = weighted_nodes(law, anchor, _NODES)
        return log_probs, (law.features(measure.points), measure.weights)

    if isinstance(anchor, ClosedForm):
        points, weights, _ = on_nodes(anchor, anchor, Grid(_NODES)).measure
        slopes = anchor.linked(dict(enumerate(anchor.scores(points[..., 0]))))
        scores = np.where(weights > 0, combined(slopes, step[t]), 0)
    else:
        _, scores, (points, weights) = jax.jvp(at_nodes, (theta,), (step,), has_aux=True)
    return (points / block.scaling.scale[t]).swapaxes(0, 1), weights.T, scores.T


def efficiencies(
    points: np.ndarray, weights: np.ndarray, scores: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """For each width of a Gaussian kernel: the squared correlation of a row's pull with its score.

    ``points`` are (m, n, d), and the rest (m, n). The result is (widths, n).
    """
    scores = scores - np.sum(weights * scores, axis=0)
    squares = np.sum((points[:, None] - points) ** 2, axis=-1)
    gram = np.exp(-squares / (2 * widths[:, None, None, None] ** 2))
    pulls = np.einsum("wabn,bn->wan", gram, weights * scores)
    pulls -= np.sum(weights * pulls, axis=1, keepdims=True)
    variances = np.sum(weights * pulls**2, axis=1) * np.sum(weights * scores**2, axis=0)
    ratios = np.sum(weights * pulls * scores, axis=1) ** 2 / variances
    return np.nan_to_num(ratios, nan=1)


def is_skewed(response: Response) -> bool:
    """Whether its efficiency may differ from a Normal's, and can be worked out."""
    plain = response.kind in ("continuous", "counts") and not response.normal
    return plain and response.nodes and response.density == "exact"


def _efficiencies(problem: Problem, scales: RowScales, t: int) -> np.ndarray:
    """(`WIDER`, rows), about the coefficients, for some typical rows."""
    typical = problem.data.typical[t]
    rows = typical[((np.arange(_ROWS) + 0.5) * len(typical) / _ROWS).astype(int)]
    local = problem.algebra.linearise(problem, scales.theta[None], rows, prior=False)
    plausible = 1.0 * (local.by_row.excess_nll < PLAUSIBLE)
    sizes = np.sqrt(problem.algebra.diagonal(local.information(plausible)[0]))
    step = np.sign(scales.theta) * coefficients(problem) / np.where(sizes > 0, sizes, 1)
    task = Task(_node_scores, (t,), _NODES**3, scales.scaling, step=step)
    found = problem.laws.collect(task, scales.theta, rows)
    points, weights, scores = (a.swapaxes(0, 1) for a in found)
    return efficiencies(points, weights, scores, Gaussian.width * np.array(WIDER))


def fisher_routes(start: FitState, scales: RowScales) -> tuple[Route | None, ...]:
    """For each response that is censored or asks for it, or that no bandwidth serves well."""
    problem, context, options = start.problem, start.context, start.context.options
    default = options.adapts and type(options.kernel) is Gaussian and options.estimator == "tilde"
    default &= options.gradient in ("auto", "exact")
    if not default or context.for_objective:
        return ()

    def needs_it(t: int, response: Response) -> bool:
        if response.by_scores and options.contamination != 0:
            return True
        if not response.one_sided or response.density != "exact" or response.integrated:
            return False
        # A share of 0 asks for the paper's objective, which has no censored rows.
        if response.censored or not is_skewed(response) or options.contamination == 0:
            return response.censored
        events = problem.data.y[t][problem.data.typical[t]] != 0
        if response.kind == "counts" and events.mean() < RARE_EVENTS:
            return True
        return _efficiencies(problem, scales, t).mean(axis=1).max() < LEAST_EFFICIENCY

    def route(t: int, response: Response) -> Route | None:
        # Events lie in one tail of their law, where the weights would differ most. So does the
        # information about a shape, or about which zeros are extra.
        wide = response.censored or response.by_scores
        power = power_of(context.widen * (WIDER[-1] if wide else 1))
        return routes.fisher_route(problem, t, start.theta, power)

    return tuple(
        route(t, response) if needs_it(t, response) else None
        for t, response in enumerate(problem.program.responses)
    )


def widening(pilot: FitState) -> np.ndarray:
    """For each response, the least factor on the default bandwidth that is efficient enough."""
    problem, factors = pilot.problem, np.ones(len(pilot.scales.misfit))
    if type(pilot.context.options.kernel) is not Gaussian or pilot.scales.exact:
        return factors
    if (own := pilot.model.efficient_factors(pilot)) is not None:
        return own
    for t, response in enumerate(problem.program.responses):
        if not is_skewed(response) or pilot.loss.integrand.routes[t].kind == "fisher":
            continue
        ratios = np.median(_efficiencies(problem, pilot.scales, t), axis=1)
        aim = min(EFFICIENCY, ratios.max() - _NEGLIGIBLE)
        factors[t] = np.interp(aim, np.maximum.accumulate(ratios), WIDER) if aim > ratios[0] else 1
    return factors
