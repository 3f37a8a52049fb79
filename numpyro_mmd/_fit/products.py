"""The working likelihood's derivatives by products, which hold no more than a few vectors."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._compute.cache import compiled
from .._compute.devices import fetch
from .._core.data import Block
from .._core.program import Program
from .._core.types import Array
from .likelihood import GRADIENT_COST, row_cost, row_terms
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
def score(program: Program, theta: Array, block: Block) -> Array:
    def log_likelihood(theta: jax.Array) -> jax.Array:
        log_prob = row_terms(program, theta, block.inputs, block.y)[0]
        return jnp.sum(jnp.where(block.weights > 0, block.weights * log_prob, 0))

    return jax.grad(log_likelihood)(theta)


@compiled()
def information_times(program: Program, theta: Array, vector: Array, block: Block) -> Array:
    """Jᵀ W J v."""
    push = jax.linearize(_roots(program, block), theta)[1]
    return jax.linear_transpose(push, theta)(push(vector) * block.weights[..., None])[0]


@compiled()
def diagonal(program: Program, theta: Array, block: Block) -> Array:
    """Of Jᵀ W J."""
    roots, pull = jax.vjp(_roots(program, block), theta)
    scale = jnp.sqrt(block.weights)[..., None]
    return _mean_over_probes(
        lambda key: pull(scale * jax.random.rademacher(key, roots.shape, float))[0] ** 2
    )


@compiled()
def leverages(program: Program, theta: Array, lengths: Array, block: Block) -> Array:
    """(rows, T): the trace of Jᵢ diag(lengths²) Jᵢᵀ."""
    push = jax.linearize(_roots(program, block), theta)[1]
    return _mean_over_probes(
        lambda key: jnp.sum(push(lengths * jax.random.rademacher(key, theta.shape, float)) ** 2, -1)
    )


def summed(function: Callable[[Block], Any], blocks: Iterable[Block]) -> np.ndarray:
    return np.nan_to_num(sum(fetch(function(block)) for block in blocks))


def information_diagonal(problem: Problem, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    blocks = (block for _, block in problem.blocks(cost(problem), weights=weights))
    return summed(lambda block: diagonal(problem.program, theta, block), blocks)
