"""The working likelihood's derivatives by products, which hold no more than a few vectors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compute.cache import compiled
from .._compute.devices import fetch
from .._core.data import Block
from .._core.program import Program
from .._core.types import Array
from .likelihood import GRADIENT_COST, InEta, in_eta, row_cost, row_terms
from .predictors import Jacobian, Linear
from .problem import Problem

#: Products with random signs behind a diagonal or a leverage. Both only scale something.
_PROBES = 16


def cost(problem: Problem) -> int:
    return GRADIENT_COST * row_cost(problem)


def _roots(program: Program, block: Block) -> Callable[[Array], Array]:
    return lambda theta: row_terms(program, theta, block.inputs, block.y)[2]


def _mean_over_probes(probe: Callable[[jax.Array], jax.Array]) -> jax.Array:
    return jax.lax.map(probe, jax.random.split(jax.random.key(0), _PROBES)).mean(axis=0)


@compiled()
def _score(program: Program, theta: Array, block: Block) -> Array:
    def log_likelihood(theta: jax.Array) -> jax.Array:
        log_prob = row_terms(program, theta, block.inputs, block.y)[0]
        return jnp.sum(jnp.where(block.weights > 0, block.weights * log_prob, 0))

    return jax.grad(log_likelihood)(theta)


@compiled()
def _information_times(program: Program, theta: Array, vector: Array, block: Block) -> Array:
    push = jax.linearize(_roots(program, block), theta)[1]
    return jax.linear_transpose(push, theta)(push(vector) * block.weights[..., None])[0]


@compiled()
def _diagonal(program: Program, theta: Array, block: Block) -> Array:
    roots, pull = jax.vjp(_roots(program, block), theta)
    scale = jnp.sqrt(block.weights)[..., None]
    return _mean_over_probes(
        lambda key: pull(scale * jax.random.rademacher(key, roots.shape, float))[0] ** 2
    )


@compiled()
def _leverages(program: Program, theta: Array, lengths: Array, block: Block) -> Array:
    push = jax.linearize(_roots(program, block), theta)[1]
    return _mean_over_probes(
        lambda key: jnp.sum(push(lengths * jax.random.rademacher(key, theta.shape, float)) ** 2, -1)
    )


class _Local(NamedTuple):
    """A formula's likelihood on one block. Its Jacobian is at hand, so nothing is compiled."""

    found: InEta
    jacobian: Jacobian
    weights: np.ndarray

    @classmethod
    def of(cls, problem: Problem, theta: np.ndarray, block: Block) -> "_Local | None":
        if problem.predictor is None or not problem.program.is_explicit:
            return None
        weights = np.asarray(block.weights)[:, 0]
        linear = Linear(problem.program.affine(block.inputs), len(weights))
        ((eta, jacobian),) = linear.at(theta, slice(None))
        return cls(
            in_eta(problem, 0, "derivatives", eta, np.asarray(block.y[0])), jacobian, weights
        )

    def pulled(self, factors: Iterable[Any]) -> np.ndarray:
        """Jᵀ(wg)."""
        w = self.weights
        return self.jacobian.pull([np.where(w > 0, w * g, 0) for g in factors])

    def squares(self) -> np.ndarray:
        """(rows, p): each row's diagonal of its information."""
        total = np.zeros((len(self.weights), self.jacobian.size))
        for factors in self.found.roots:
            self.jacobian.by_row(factors, root := np.zeros(total.shape))
            total += root * root
        return total


def score(problem: Problem, theta: np.ndarray, block: Block) -> Array:
    if (local := _Local.of(problem, theta, block)) is None:
        return _score(problem.program, theta, block)
    return local.pulled(local.found.scores)


def information_times(problem: Problem, theta: np.ndarray, vector: Any, block: Block) -> Array:
    """Jᵀ W J v."""
    if (local := _Local.of(problem, theta, block)) is None:
        return _information_times(problem.program, theta, vector, block)
    moves = local.jacobian.push(vector)
    factors: list[Any] = [0] * len(moves)
    for roots in local.found.roots:
        used = [j for j, root in enumerate(roots) if root is not None]
        along = sum(roots[j] * moves[j] for j in used)
        for j in used:
            factors[j] = factors[j] + roots[j] * along
    return local.pulled(factors)


def diagonal(problem: Problem, theta: np.ndarray, block: Block) -> Array:
    """Of Jᵀ W J."""
    if (local := _Local.of(problem, theta, block)) is None:
        return _diagonal(problem.program, theta, block)
    return local.weights[used := local.weights > 0] @ local.squares()[used]


def leverages(problem: Problem, theta: np.ndarray, lengths: np.ndarray, block: Block) -> Array:
    """(rows, T): the trace of Jᵢ diag(lengths²) Jᵢᵀ."""
    if (local := _Local.of(problem, theta, block)) is None:
        return _leverages(problem.program, theta, lengths, block)
    return local.squares() @ lengths[:, None] ** 2


def summed(function: Callable[[Block], Any], blocks: Iterable[Block]) -> np.ndarray:
    return np.nan_to_num(sum(fetch(function(block)) for block in blocks))


def information_diagonal(problem: Problem, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    blocks = (block for _, block in problem.blocks(cost(problem), weights=weights))
    return summed(lambda block: diagonal(problem, theta, block), blocks)
