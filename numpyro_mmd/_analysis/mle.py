"""The ordinary fit of the same model to all rows, under the same priors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from .._base.errors import listing, warn
from .._fit.estimate import Estimate
from .._inference.clusters import summed
from .._jax.batches import BLOCK_BUDGET
from .._multilevel import start
from .._multilevel.hierarchy import Hierarchy, hierarchy_of
from .._multilevel.huber import huber_effects
from .._multilevel.marginal import Marginal, Weights, maximise
from .._numerics.preconditioner import compress
from .._objective import likelihood
from .._objective.algebra import Dense
from .._objective.context import RunContext
from .._objective.problem import Linearisation, Problem
from .._solvers.descent import DEFAULT_STEPS
from .._stages.start.policies import Capped, as_given
from .._stages.start.sample import Sample
from .._stages.start.scoring import fisher_scoring

#: In standard errors: where the search stops, and how far short of the maximum it warns.
_TOLERANCE, _SHORT = 1e-4, 0.05
_STEPS = 200
#: The step of a difference, in standard errors.
_STEP = 1e-4


class Ordinary(NamedTuple):
    """On the constrained scale."""

    values: np.ndarray
    errors: np.ndarray  #: NaN for group effects and their scales


class _Maximum(NamedTuple):
    theta: np.ndarray
    root: np.ndarray  #: of theta's covariance
    remaining: float  #: the distance to the maximum, in standard errors


@dataclass(frozen=True)
class _Unpenalised(Capped):
    penalised: ClassVar[bool] = False


def _weighted(
    problem: Problem, theta: np.ndarray
) -> Iterator[tuple[np.ndarray, likelihood.RowLikelihood]]:
    """Block by block, the rows and their view, with their weights in its scores and roots."""
    data, cost = problem.data, problem.laws.cost * problem.size
    size = problem.batches.rows_computed(max(BLOCK_BUDGET // cost, 2 * problem.size))
    for rows in np.array_split(np.arange(data.num_rows), math.ceil(data.num_rows / size)):
        by_row = likelihood.by_row(problem, "derivatives", theta[None], rows)
        weights = (data.weights[rows] * np.isfinite(by_row.excess_nll[0]))[..., None]
        roots = (np.sqrt(weights)[..., None] * by_row.roots[0]).reshape(-1, problem.size)
        yield rows, by_row._replace(scores=weights * by_row.scores[0], roots=roots)


class _Totals(Linearisation):
    """Of all rows under the data's own weights. No row's derivatives outlast its block."""

    def __init__(self, problem: Problem, thetas: np.ndarray) -> None:
        shape, p = (len(thetas), *problem.data.weights.shape), problem.size
        self.problem, self.thetas = problem, thetas
        self.by_row = likelihood.RowLikelihood(np.empty(shape), np.empty(shape))
        self.scores, self.roots = np.zeros(thetas.shape), np.zeros((len(thetas), p, p))
        for b, theta in enumerate(thetas):
            for rows, by_row in _weighted(problem, theta):
                self.by_row.log_prob[b, rows], self.by_row.excess_nll[b, rows] = by_row[:2]
                self.scores[b] += by_row.scores.sum(axis=(0, 1))
                self.roots[b] = compress(np.concatenate([self.roots[b], by_row.roots]))

    def information(self, weights: np.ndarray) -> np.ndarray:
        return self.roots

    def leverages(self, weights: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def step(self, weights: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bases = np.array(
            [m.basis for m in map(self.problem.preconditioner, self.thetas, self.roots)]
        )
        whitened = np.einsum("bp,bpk->bk", np.nan_to_num(self.scores - pulls), bases)
        return np.einsum("bpk,bk->bp", bases, whitened), np.linalg.norm(whitened, axis=1)


class _ByBlocks(Dense):
    def linearise(
        self, problem: Problem, thetas: np.ndarray, rows: np.ndarray, *, prior: bool
    ) -> Linearisation:
        return _Totals(problem, thetas)


def _meat(problem: Problem, theta: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    """A root of the score's variance, between clusters or else between rows."""
    sums = np.zeros((problem.size if clusters is None else clusters.max() + 1, problem.size))
    for rows, by_row in _weighted(problem, theta):
        if clusters is None:
            sums = compress(np.concatenate([sums, by_row.scores.sum(axis=1)]))
        else:
            sums += summed(clusters[rows], by_row.scores, len(sums))
    return sums


def _observed(problem: Problem, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """A root of the inverse Hessian, which R's survreg, pscl and glmmTMB report.

    No row says when it would have been censored, so the expected information may be unknown.
    """
    weights = problem.data.weights * problem.data.inside

    def gradient(at: np.ndarray) -> np.ndarray:
        own = likelihood.deviance(problem, at[None], np.ones(1), weights)[1]
        return (own + problem.space.penalty(at)[1]) @ root

    changes = [gradient(theta + step) - gradient(theta - step) for step in _STEP * root.T]
    values, vectors = np.linalg.eigh(np.nan_to_num(changes) / (2 * _STEP))
    return root @ vectors / np.sqrt(np.where(values > 0, values, np.inf))


def _flat(problem: Problem, estimate: Estimate, clusters: np.ndarray | None) -> _Maximum:
    """From the robust fit and from the first guess, since wild rows may overflow at either."""
    data, problem = problem.data, replace(problem, algebra=_ByBlocks()).holding(estimate.collapsed)
    everyone = Sample(np.arange(data.num_rows), data.weights * data.inside)
    thetas = fisher_scoring(
        _Unpenalised(problem),
        np.stack([estimate.theta, data.guess]),
        everyone,
        as_given,
        max_steps=_STEPS,
        prior=True,
        tolerance=_TOLERANCE / np.sqrt(data.total),
    )
    log_probs = likelihood.by_row(problem, "value", thetas, everyone.rows).log_prob
    totals = np.sum(np.where(everyone.weights > 0, log_probs, 0) * everyone.weights, axis=(1, 2))
    theta = thetas[np.argmax(totals - [problem.space.penalty(theta)[0] for theta in thetas])]
    local = _Totals(problem, theta[None])
    root = problem.preconditioner(theta, local.roots[0], damped=False).matrix()
    if any(response.censored or response.by_scores for response in problem.program.responses):
        root = _observed(problem, theta, root)
    gradient = (local.scores[0] - problem.space.penalty(theta)[1]) @ root
    if clusters is not None or data.survey is not None:
        root = root @ np.linalg.qr(_meat(problem, theta, clusters) @ root).R.T
    return _Maximum(
        theta, root, float(np.linalg.norm(gradient)) if np.isfinite(totals.max()) else np.inf
    )


def _multilevel(hierarchy: Hierarchy, estimate: Estimate, context: RunContext) -> _Maximum:
    """With the effects integrated out, and then at their mode."""
    assert estimate.random_effects is not None
    data, pooled = hierarchy.problem.data, estimate.random_effects.theta.copy()
    first = hierarchy.for_the_start
    pooled[hierarchy.effects], pooled[first.scales] = 0, data.guess[first.scales]
    state = huber_effects(hierarchy, start.with_initial_scales(first, pooled))[0]
    weights = Weights(data.weights * data.inside, np.ones(len(hierarchy.effects)))
    marginal = Marginal(hierarchy, weights, restricted=False)
    everything = np.ones(len(hierarchy.fixed), bool)
    state, remaining, _ = maximise(
        marginal, state, everything, 10 * _TOLERANCE, DEFAULT_STEPS, context
    )
    mode = marginal.settle(state.theta, state.root, _TOLERANCE, mode=True).theta
    count, root = len(hierarchy.direct), np.zeros((len(mode), len(hierarchy.direct)))
    values, vectors = np.linalg.eigh(marginal.curvature(state)[:count, :count])
    root[hierarchy.direct] = vectors / np.sqrt(np.where(values > 0, values, np.inf))
    return _Maximum(hierarchy.as_written(mode), root, remaining)


def ordinary_fit(
    problem: Problem, estimate: Estimate, clusters: np.ndarray | None, context: RunContext
) -> Ordinary:
    """``problem`` is the user's own, with no row set aside."""
    if lacking := [r.name for r in problem.program.responses if r.density != "exact"]:
        raise ValueError(
            f"There is no maximum likelihood fit, since {listing(map(repr, lacking))} can be "
            "simulated but has no density."
        )
    options = replace(context.options, optim=None)
    hierarchy = None if estimate.random_effects is None else hierarchy_of(problem, options)
    if isinstance(hierarchy, Hierarchy):
        theta, root, remaining = _multilevel(hierarchy, estimate, context)
    else:
        theta, root, remaining = _flat(problem, estimate, clusters)
    if not remaining < _SHORT:
        warn(
            "The maximum likelihood fit did not converge, so its column is only where the search "
            "stopped. The outliers may leave the likelihood without a maximum."
        )
    values = problem.space.constrained(theta)
    moves = [problem.space.constrained(theta + _STEP * column) - values for column in root.T]
    errors = np.linalg.norm(moves, axis=0) / _STEP
    return Ordinary(values, np.where(errors > 0, errors, np.nan))
