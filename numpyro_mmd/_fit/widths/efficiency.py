"""The efficient bandwidth of a family other than the Normal.

1.9 spreads are 95% efficient for a Normal, but 87% for an exponential, whose information lies far
out in one tail. So the model's own efficiency is worked out, and the kernel widened to match.
"""

from typing import Any

import jax
import numpy as np

from ..._compute.cache import compiled
from ..._compute.devices import fetch
from ..._core.data import Block, KernelScaling
from ..._core.program import Laws
from ..._families.quadrature import Grid
from ..._paper.gradients import weighted_nodes
from ..._paper.kernels import Gaussian
from ..._paper.slopes import on_nodes
from ..comparison import coefficients
from ..problem import Problem
from ..rows import Families, cut_at
from ..state import FitState
from ..tuning import EFFICIENCY, WIDER

#: Short of the aim, the kernel is not widened for the last of the efficiency that it could gain.
_NEGLIGIBLE = 0.005
#: Typical rows, and nodes for each, that give the efficiency to a fraction of a percent.
_ROWS, _NODES = 64, 32


def _by_autodiff(program: Laws, t: int, theta: Any, step: Any, block: Block) -> tuple:
    anchor = program.conditionals(theta, block.inputs)[t]

    def at_nodes(theta: Any) -> tuple:
        law = program.conditionals(theta, block.inputs)[t]
        cloud, log_probs = weighted_nodes(law, anchor, _NODES)
        return log_probs, (law.features(cloud.points), cloud.weights)

    _, scores, (points, weights) = jax.jvp(at_nodes, (theta,), (step,), has_aux=True)
    return (points / block.scaling.scale[t]).swapaxes(0, 1), weights.T, scores.T


def _by_hand(families: Laws, t: int, eta: Any, step: Any, block: Block) -> tuple:
    law: Any = families.conditionals(eta, block.inputs)[t]
    points, weights, _ = on_nodes(law, law, Grid(_NODES)).cloud
    pairs = zip(law.linked(law.scores(points[..., 0])), step[t], strict=True)
    scores = np.where(weights > 0, sum(score * move for score, move in pairs), 0)
    return (points / block.scaling.scale[t]).swapaxes(0, 1), weights.T, scores.T


def _node_scores(
    problem: Problem, t: int, theta: np.ndarray, step: np.ndarray, rows: Any, scaling: KernelScaling
) -> list[np.ndarray]:
    """These rows' nodes in spreads, with their weights and their scores along a step."""
    if problem.predictor is None:
        block, places = problem.batches.covering(problem.rows(scaling), rows)
        found = fetch(compiled(2)(_by_autodiff)(problem.program, t, theta, step, block))
        return [a[places].swapaxes(0, 1) for a in found]
    families, (_, eta, jacobians, block) = (
        Families.of(problem.program),
        cut_at(problem, theta, rows, scaling),
    )
    arrays, closed = (eta, [J.push(step) for J in jacobians], block), families.are_closed
    found = families.apply(_by_hand if closed else _by_autodiff, (t,), arrays, _NODES**3, closed)
    return [a.swapaxes(0, 1) for a in found]


def efficiencies(
    points: np.ndarray, weights: np.ndarray, scores: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """For each width of a Gaussian kernel: the squared correlation of a row's pull with its score.

    ``points`` are (m, n, d), and the rest (m, n). The result is the median over the rows.
    """
    scores = scores - np.sum(weights * scores, axis=0)
    squares = np.sum((points[:, None] - points) ** 2, axis=-1)
    gram = np.exp(-squares / (2 * widths[:, None, None, None] ** 2))
    pulls = np.einsum("wabn,bn->wan", gram, weights * scores)
    pulls -= np.sum(weights * pulls, axis=1, keepdims=True)
    variances = np.sum(weights * pulls**2, axis=1) * np.sum(weights * scores**2, axis=0)
    ratios = np.sum(weights * pulls * scores, axis=1) ** 2 / variances
    return np.median(np.nan_to_num(ratios, nan=1), axis=1)


def widening(pilot: FitState) -> np.ndarray:
    """For each response, the least factor on the default bandwidth that is efficient enough."""
    problem, factors = pilot.problem, np.ones(len(pilot.scales.misfit))
    if type(pilot.job.options.kernel) is not Gaussian or pilot.scales.exact:
        return factors
    if (own := pilot.model.efficient_factors(pilot)) is not None:
        return own
    for t, response in enumerate(problem.program.responses):
        plain = response.kind in ("continuous", "counts") and not response.normal
        if not (plain and response.nodes and response.density == "exact"):
            continue
        typical = problem.data.typical[t]
        rows = typical[((np.arange(_ROWS) + 0.5) * len(typical) / _ROWS).astype(int)]
        sizes = np.sqrt(problem.algebra.diagonal(pilot.information))
        step = np.sign(pilot.theta) * coefficients(problem) / np.where(sizes > 0, sizes, 1)
        found = _node_scores(problem, t, pilot.theta, step, rows, pilot.scales.scaling)
        points, weights, scores = found
        ratios = efficiencies(points, weights, scores, Gaussian.width * np.array(WIDER))
        aim = min(EFFICIENCY, ratios.max() - _NEGLIGIBLE)
        factors[t] = np.interp(aim, np.maximum.accumulate(ratios), WIDER) if aim > ratios[0] else 1
    return factors
