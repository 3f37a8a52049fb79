"""Fisher scoring of a weighted likelihood, for many candidates at once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._objective import likelihood
from ..._objective.likelihood import RowLikelihood
from ..._objective.problem import Linearisation, Problem
from .policies import Capped, Leverage
from .sample import Sample

#: From a view of a sample, and a way to get the rows' leverages, to their weights (B, R, T).
Weigh = Callable[[RowLikelihood, Sample, Leverage], np.ndarray]

#: The multiples of a scoring step that are tried, the likeliest first.
_LENGTHS = np.array([1, 0.4, 2.5, 6])
#: Shorter multiples are tried too, in geometric steps from `_LONGEST_SHORT` down to `_SHORTEST`, or
#: to the one that moves a row by `_SHORTEST_MOVE` standard deviations.
_NUM_SHORT, _LONGEST_SHORT, _SHORTEST, _SHORTEST_MOVE = 4, 0.15, 0.003, 0.09
#: Where a step moves a row by less than this, the full step is nearly always the best one.
_NEAR_THE_TOP = 0.2
#: The shortest step that earns this share of the best one's gain is taken. From far below under a
#: log link, a gross overshoot gains a little more, and leaves no curvature to come back by.
_ENOUGH = 0.9
#: A step on a log scale is taken at face value up to this length.
_TRUSTED_LOG_STEP = 2
#: A trace of every row keeps directions that only the rows left out inform from vanishing.
_TRACE = 1e-30
#: A candidate stops once its step moves a row by less than this many standard deviations.
TOLERANCE = 0.02


def _leverages(local: Linearisation, weights: np.ndarray) -> np.ndarray:
    return local.leverages(weights + _TRACE)


def _tempered(steps: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """Scoring overshoots exponentially on a log scale that is far too small; undo that."""
    excess = np.maximum(np.abs(steps) - _TRUSTED_LOG_STEP, 0) * bounded
    shortened = np.sign(steps) * (_TRUSTED_LOG_STEP + np.log1p(excess) / 2)
    return np.where(excess > 0, shortened, steps)


def _penalty(policy: Capped, thetas: np.ndarray, *, prior: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of thetas (B, p), with its gradient: the prior's if wanted, and the policy's penalty.

    The penalty pulls constrained parameters towards the first guess. It is never worth more than
    about one row, but it keeps a shape or a correlation from running to its limit, where no
    gradient could bring it back.
    """
    problem = policy.problem
    gaps = (thetas - problem.data.guess) * (problem.space.bounded & policy.penalised)
    values, gradients = np.sum(np.hypot(gaps, 1), axis=-1), gaps / np.hypot(gaps, 1)
    if prior:
        penalties, pulls = zip(*map(problem.space.penalty, thetas), strict=True)
        return values + penalties, gradients + pulls
    return values, gradients


def _trials(
    problem: Problem, thetas: np.ndarray, steps: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Multiples (B, lengths) of steps that move a row by ``size``, and the points there."""
    shortest = np.clip(np.nan_to_num(_SHORTEST_MOVE / size), _TRACE**10, _SHORTEST)
    ratios = shortest[:, None] / _LONGEST_SHORT
    short = _LONGEST_SHORT * ratios ** (np.arange(_NUM_SHORT) / (_NUM_SHORT - 1))
    lengths = np.concatenate([np.tile(_LENGTHS, (len(thetas), 1)), short], axis=1)
    steps = _tempered(lengths[..., None] * steps[:, None], problem.space.bounded)
    return lengths, thetas[:, None] + steps * ~problem.held


def fisher_scoring(
    policy: Capped,
    thetas: np.ndarray,
    sample: Sample,
    weigh: Weigh,
    *,
    max_steps: int,
    prior: bool = False,
    tolerance: float = TOLERANCE,
) -> np.ndarray:
    """Alternate between reweighting the sample's rows and a step of each candidate."""
    problem, thetas = policy.problem, thetas.copy()
    index = np.broadcast_to(sample.rows, (len(thetas), sample.rows.shape[-1]))
    weights = np.broadcast_to(sample.weights, (*index.shape, sample.weights.shape[-1]))
    prior = prior and problem.program.has_prior
    active = np.arange(len(thetas))

    def objective(thetas: np.ndarray, log_prob: np.ndarray, w: np.ndarray) -> np.ndarray:
        total = np.sum(np.where(w > 0, log_prob, 0) * w, axis=(-1, -2))
        total -= _penalty(policy, thetas.reshape(-1, problem.size), prior=prior)[0].reshape(
            total.shape
        )
        return np.where(np.isfinite(total), total, -np.inf)

    for _ in range(max_steps):
        now, rows = thetas[active], index[active]
        local = problem.algebra.linearise(problem, now, rows, prior=prior)
        by_row, usable = local.by_row, weights[active] * np.isfinite(local.by_row.excess_nll)
        w = weigh(by_row, sample._replace(rows=rows, weights=usable), partial(_leverages, local))
        steps, lengths = local.step(w, _penalty(policy, now, prior=prior)[1])
        size = lengths / np.sqrt(np.maximum(w.sum(axis=(1, 2)), _TRACE))
        multiples, trials = _trials(problem, now, steps, size)
        before = objective(now, by_row.log_prob, w)
        for count in (1, trials.shape[1]):
            some = trials[:, :count]
            flat = some.reshape(-1, problem.size)
            tried = likelihood.by_row(problem, "value", flat, rows.repeat(count, 0)).log_prob
            values = objective(some, tried.reshape(len(now), count, *w.shape[1:]), w[:, None])
            better = values.max(axis=1) > before
            # On a parabola, a step that gains r times its forecast earns r (2 - r) of the best.
            ratio = (values[:, 0] - before) / (lengths**2 / 2)
            suffices = (ratio * (2 - ratio) >= _ENOUGH) | better & (size < _NEAR_THE_TOP)
            if np.all(suffices | (size <= tolerance)):
                break
        gains = values - before[:, None]
        enough = np.where(
            np.isfinite(gains),
            gains >= _ENOUGH * gains.max(axis=1, keepdims=True),
            values == values.max(axis=1, keepdims=True),
        )
        chosen = np.where(enough, multiples[:, :count], np.inf).argmin(axis=1)
        thetas[active[better]] = trials[np.arange(len(now)), chosen][better]
        active = active[better & (size > tolerance)]
        if not active.size:
            break
    return thetas
