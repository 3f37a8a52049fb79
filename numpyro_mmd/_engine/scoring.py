"""Fisher scoring of a weighted likelihood, for many candidates at once."""

from collections.abc import Callable

import numpy as np

from .likelihood import Likelihood, View
from .metric import Metric, whiten
from .space import Space

#: From a view, and a way to get the rows' leverages under given weights, to weights (B, R, T).
Weigh = Callable[[View, np.ndarray, Callable[[np.ndarray], np.ndarray]], np.ndarray]

_LENGTHS = np.array([1, 0.4, 2.5, 6])


def leverages(roots: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The share of a parameter's worth of information in each row, (B, R, T)."""
    flat = roots.reshape(len(roots), -1, roots.shape[-1]) @ basis
    flat = flat.reshape(*roots.shape[:-2], -1)
    return np.einsum("...i,...i", flat, flat)


def _metric(
    likelihood: Likelihood, roots: np.ndarray, weights: np.ndarray, extra: np.ndarray
) -> Metric:
    space = likelihood.space
    weighted = (np.sqrt(weights)[..., None, None] * roots).reshape(len(roots), -1, space.size)
    stacked = np.concatenate([weighted, extra], axis=1)
    return whiten(stacked * ~space.held if space.held.any() else stacked, space.resolution)


def _tempered(steps: np.ndarray, bounded: np.ndarray) -> np.ndarray:
    """Scoring overshoots exponentially on a log scale that is far too small; undo that."""
    excess = np.maximum(np.abs(steps) - 2, 0) * bounded
    shortened = np.sign(steps) * (2 + np.log1p(excess) / 2)
    return np.where(excess > 0, shortened, steps)


def _tether(space: Space, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A penalty, with its gradient, that pulls constrained parameters towards the first guess.

    It is never worth more than about one row, but it keeps a shape or a correlation from running
    to its limit, where no gradient could bring it back.
    """
    gaps = (thetas - space.data.theta) * space.bounded
    return np.sum(np.hypot(gaps, 1), axis=-1), gaps / np.hypot(gaps, 1)


def climb(
    likelihood: Likelihood,
    thetas: np.ndarray,
    index: np.ndarray,
    weights: np.ndarray,
    weigh: Weigh,
    max_steps: int,
    prior: bool = False,
    tolerance: float = 0.02,
    *,
    tethered: bool,
) -> np.ndarray:
    """Alternate between reweighting the rows ``index`` and a step of each candidate.

    A candidate stops once its step is below ``tolerance``, in standard deviations of a row.
    """
    space = likelihood.space
    thetas = thetas.copy()
    index = np.broadcast_to(index, (len(thetas), index.shape[-1]))
    weights = np.broadcast_to(weights, (*index.shape, weights.shape[-1]))
    prior = prior and space.program.has_prior
    damping = np.diag(np.sqrt(space.damping))[space.bounded]
    active = np.arange(len(thetas))

    def objective(thetas: np.ndarray, log_prob: np.ndarray, w: np.ndarray) -> np.ndarray:
        total = np.sum(np.where(w > 0, log_prob, 0) * w, axis=(-1, -2))
        total -= tethered * _tether(space, thetas)[0]
        if prior:
            total -= np.apply_along_axis(lambda t: space.penalty(t)[0], -1, thetas)
        return np.where(np.isfinite(total), total, -np.inf)

    for _ in range(max_steps):
        now, rows = thetas[active], index[active]
        view = likelihood.view("derivatives", now, rows)
        extra = np.broadcast_to(damping, (len(now), *damping.shape))
        if prior:
            extra = np.concatenate([extra, [space.prior_root(theta) for theta in now]], axis=1)

        def leverage(w: np.ndarray, view: View = view, extra: np.ndarray = extra) -> np.ndarray:
            # A trace of every row keeps directions that only the others inform from vanishing.
            basis = _metric(likelihood, view.roots, w + 1e-30, extra).basis
            return leverages(view.roots, basis)

        w = weigh(view, weights[active] * np.isfinite(view.surprise), leverage)
        gradient = (w.reshape(len(w), 1, -1) @ view.scores.reshape(len(w), -1, space.size))[:, 0]
        gradient -= tethered * _tether(space, now)[1]
        if prior:
            gradient -= [space.penalty(theta)[1] for theta in now]
        metric = _metric(likelihood, view.roots, w, extra)
        whitened = metric.pull(np.nan_to_num(gradient) * ~space.held)
        size = np.linalg.norm(whitened, axis=1) / np.sqrt(np.maximum(w.sum(axis=(1, 2)), 1e-300))
        short = np.geomspace(0.15, 0.003 / np.maximum(size / 30, 1), 4, axis=1)
        lengths = np.concatenate([np.tile(_LENGTHS, (len(now), 1)), short], axis=1)
        steps = _tempered(lengths[..., None] * metric.push(whitened)[:, None], space.bounded)
        trials = now[:, None] + steps * ~space.held
        before = objective(now, view.log_prob, w)
        # Near the top, the full step is nearly always the best one.
        for count in (1, len(_LENGTHS) + 4) if size.max() < 0.2 else (len(_LENGTHS) + 4,):
            some = trials[:, :count]
            tried = likelihood.view("value", some.reshape(-1, space.size), rows.repeat(count, 0))
            log_prob = tried.log_prob.reshape(len(now), count, *w.shape[1:])
            values = objective(some, log_prob, w[:, None])
            better = values.max(axis=1) > before
            if np.all(better | (size <= tolerance)):
                break
        thetas[active[better]] = trials[np.arange(len(now)), values.argmax(axis=1)][better]
        active = active[better & (size > tolerance)]
        if not active.size:
            break
    return thetas
