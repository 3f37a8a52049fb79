"""Cross-validation. Each fold is a refit that starts at the fit, and keeps its bandwidths."""

from collections.abc import Sequence

import jax
import numpy as np

from .._base.errors import warn
from .._base.types import Array
from .._fit.estimate import Fitted
from .._inference.bootstrap import batch_size, refit
from .._inference.new_groups import redrawing
from .._inference.score import Scorer
from .._kernels.kernels import Gaussian
from .._multilevel.refits import refits
from .._objective import bandwidth, products
from .._objective.algebra import with_matrices
from .._objective.context import RunContext
from .._objective.problem import Problem

#: A direction is unidentified without a fold that holds more than this share of its information.
_SOLE_SHARE = 1 - 1e-6


def widest_bandwidths(fits: Sequence[Fitted]) -> list[np.ndarray]:
    """By response, that of the model with the least scale. A wider kernel would blur its shape."""
    spreads = [bandwidth.row_scales(f.problem, f.estimate.theta).typical for f in fits]
    return [
        Gaussian.width * np.min([np.median(spread, axis=0) for spread in by_model], axis=0)
        for by_model in zip(*spreads, strict=True)
    ]


def _uninformed(problem: Problem, theta: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """(folds, p): the entries of theta with zero information in the rows outside each fold."""
    weights = problem.data.weights
    return np.array(
        [products.information_diagonal(problem, theta, weights * ~out) == 0 for out in held_out]
    )


def _starts(fitted: Fitted, held_out: np.ndarray) -> np.ndarray:
    """Directions that only the fold identifies restart at the initial value, so none leaks in."""
    problem, theta, shape = fitted.problem, fitted.estimate.theta, fitted.estimate.sandwich
    starts, guess = np.tile(theta, (len(held_out), 1)), problem.data.guess
    if shape is None:
        lost = _uninformed(problem, theta, held_out) & ~problem.space.bounded
        return np.where(lost & (problem.space.hessian_diagonal(theta) == 0), guess, starts)
    problem = with_matrices(problem)
    information = problem.information(theta)
    basis = problem.preconditioner(theta, information.values, damped=False).matrix()
    shares = np.zeros((len(held_out), basis.shape[1], basis.shape[1]))
    for rows, weights, roots in information.by_row:
        white = np.sqrt(weights)[..., None, None] * roots @ basis
        for share, out in zip(shares, held_out, strict=True):
            part = white[out[rows]].reshape(-1, basis.shape[1])
            share += part.T @ part
    for start, (values, vectors) in zip(starts, map(np.linalg.eigh, shares), strict=True):
        lost = basis @ vectors[:, values > _SOLE_SHARE]
        start -= lost @ np.linalg.pinv(lost) @ (theta - guess)
    return starts


def _refits(fitted: Fitted, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    problem, estimate = fitted.problem, fitted.estimate
    if estimate.exact:
        return np.tile(estimate.theta, (len(held_out), 1)), np.ones(len(held_out), bool)
    preconditioner = (
        estimate.sandwich.preconditioner
        if estimate.sandwich
        else problem.preconditioner(estimate.theta)
    )
    starts, batch, found = _starts(fitted, held_out), batch_size(fitted, len(held_out)), []
    for first in range(0, len(held_out), batch):
        folds = np.arange(first, first + batch) % len(held_out)
        found.append(refit(fitted, 1.0 * ~held_out[folds], starts[folds], preconditioner, 0.0))
    thetas, good = (np.concatenate(parts)[: len(held_out)] for parts in zip(*found, strict=True))
    return thetas, good


def held_out_scores(
    name: str,
    fitted: Fitted,
    plain: Problem,
    folds: np.ndarray,
    widest: Sequence[Array],
    key: jax.Array,
    context: RunContext,
) -> np.ndarray:
    """(n, T), each row's under the fit without its fold. ``plain`` is the user's own problem.

    A group that is held out whole is scored as a new one, with its effect drawn from its law.
    """
    held_out = folds == np.arange(folds.max() + 1)[:, None, None]
    theta, program, scores = fitted.estimate.theta, plain.program, np.zeros(folds.shape)
    scorer, new = Scorer.of(plain, theta, fitted, Gaussian(), widest), None
    if (random_effects := fitted.estimate.random_effects) is None:
        thetas, good = _refits(fitted, held_out)
    else:
        routes = fitted.objective.loss.integrand.routes
        thetas, good = refits(plain, fitted.problem, random_effects, held_out, routes, context)
        new = _uninformed(plain, theta, held_out) & program.among(program.effects)
    if not good.all():
        warn(f"{np.sum(~good)} refits of '{name}' did not converge, so its score may be off.")
    for k, (out, found) in enumerate(zip(held_out, thetas, strict=True)):
        own = scorer
        if new is not None and new[k].any():
            space = plain.space.standardised
            params = plain.space.layout.unravel(plain.space.constrained(found))
            found = space.unconstrain(params, found, check=False) * ~new[k]
            own = scorer.drawn_from(redrawing(space.program, plain.data, 1.0 * new[k]))
        rows = np.flatnonzero(out.any(axis=1))
        scores[rows] += np.where(out[rows], own(found, key, rows), 0)
    return scores
