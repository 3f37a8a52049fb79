"""The working likelihood near some thetas, on a sample of rows: by matrices, or by products."""

from functools import cached_property

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .._numerics.preconditioner import Preconditioner, absolute_root, leverages, whiten
from . import likelihood, products
from .problem import Linearisation, Problem

#: Conjugate gradients stop at this relative residual, or after this many products. The line search
#: and the next scoring step take up the rest.
_CG_RTOL, _CG_STEPS = 1e-3, 50


def prior_root(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """A root of the prior's information about the entries that may move."""
    return absolute_root(problem.space.hessian(theta) * np.outer(~problem.held, ~problem.held))


class ByMatrices(Linearisation):
    def __init__(self, problem: Problem, thetas: np.ndarray, rows: np.ndarray, prior: bool) -> None:
        self.problem, self.by_row = problem, likelihood.by_row(problem, "derivatives", thetas, rows)
        damping = np.diag(np.sqrt(problem.space.damping))[problem.space.bounded]
        self._extra = np.broadcast_to(damping, (len(thetas), *damping.shape))
        if prior:
            roots = [prior_root(problem, theta) for theta in thetas]
            self._extra = np.concatenate([self._extra, roots], axis=1)

    def information(self, weights: np.ndarray) -> np.ndarray:
        roots = np.sqrt(weights)[..., None, None] * self.by_row.roots
        return roots.reshape(len(roots), -1, self.problem.size)

    def _preconditioner(self, weights: np.ndarray) -> Preconditioner:
        stacked = np.concatenate([self.information(weights), self._extra], 1)
        held = self.problem.held
        return whiten(stacked * ~held if held.any() else stacked, self.problem.space.resolution)

    def leverages(self, weights: np.ndarray) -> np.ndarray:
        return leverages(self.by_row.roots, self._preconditioner(weights).basis)

    def step(self, weights: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = self.by_row.scores.reshape(len(weights), -1, self.problem.size)
        gradients = (weights.reshape(len(weights), 1, -1) @ scores)[:, 0] - pulls
        preconditioner = self._preconditioner(weights)
        whitened = preconditioner.pull(np.nan_to_num(gradients) * ~self.problem.held)
        return preconditioner.push(whitened), np.linalg.norm(whitened, axis=1)


class ByProducts(Linearisation):
    """The same step by conjugate gradients. Leverages ignore the parameters' correlations."""

    def __init__(self, problem: Problem, thetas: np.ndarray, rows: np.ndarray, prior: bool) -> None:
        self.problem, self.by_row = problem, likelihood.by_row(problem, "excess_nll", thetas, rows)
        self._thetas, self._prior = thetas, prior
        pairs = zip(thetas, np.broadcast_to(rows, (len(thetas), rows.shape[-1])), strict=True)
        self._blocks = [list(products.by_block(problem, theta, own)) for theta, own in pairs]

    @cached_property
    def _extra(self) -> np.ndarray:
        space = self.problem.space
        priors = [np.abs(space.hessian_diagonal(t)) if self._prior else 0 * t for t in self._thetas]
        return np.nan_to_num(priors) + space.damping

    def _by_theta(self, weights: np.ndarray) -> np.ndarray:
        return np.broadcast_to(weights, self.by_row.log_prob.shape)

    def information(self, weights: np.ndarray) -> np.ndarray:
        return np.array(list(map(products.diagonal, self._blocks, self._by_theta(weights))))

    def _lengths(self, weights: np.ndarray) -> np.ndarray:
        total = (self.information(weights) + self._extra) * ~self.problem.held
        return np.where(total > 0, total, np.inf) ** -0.5

    def leverages(self, weights: np.ndarray) -> np.ndarray:
        pairs, shape = zip(self._blocks, self._lengths(weights), strict=True), weights.shape[-2:]
        return np.nan_to_num([products.leverages(*pair, shape) for pair in pairs])

    def _solved(self, b: int, weights: np.ndarray, pull: np.ndarray, lengths: np.ndarray) -> tuple:
        theta, blocks, weights = self._thetas[b], self._blocks[b], self._by_theta(weights)[b]
        gradient = products.score(blocks, weights) - pull

        def times(u: np.ndarray) -> np.ndarray:
            product = products.information_times(blocks, weights, lengths * u)
            return lengths * (product + self._extra[b] * lengths * u)

        operator = LinearOperator((theta.size,) * 2, times, dtype=float)
        step = lengths * cg(operator, lengths * gradient, rtol=_CG_RTOL, maxiter=_CG_STEPS)[0]
        return np.nan_to_num(step), np.sqrt(abs(np.nan_to_num(step @ gradient)))

    def step(self, weights: np.ndarray, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs = enumerate(zip(pulls, self._lengths(weights), strict=True))
        steps, sizes = zip(*(self._solved(b, weights, *pair) for b, pair in pairs), strict=True)
        return np.array(steps), np.array(sizes)
