"""The working likelihood's sparse information, from as many derivatives as there are colours."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from ..._compute.cache import compiled
from ..._compute.devices import fetch
from ..._compute.sums import total
from ..._core.data import Block
from ..._core.program import Program
from ..._core.types import Array
from .. import likelihood
from ..problem import Problem
from .hierarchy import Hierarchy, log_likelihoods


class Information(NamedTuple):
    """Of the weighted rows."""

    effects: sparse.csr_array  #: (q, q)
    between: np.ndarray  #: (q, f)
    fixed: np.ndarray  #: (f, f)
    excess_nll: np.ndarray  #: (n, T); infinite where the row's law is undefined
    squares: np.ndarray  #: (n, T): each row's squared Pearson residual, along its effects
    by_slot: np.ndarray  #: (n, T, K): each row's unweighted information about each of its effects


@compiled(static=3)
def _at_points(
    program: Program, num_slots: int, count: int, colours: Array, points: Any, block: Block
) -> Any:
    """Means over weighted points of what each row gives, and of the shared colours' total."""

    def at(point: tuple[Array, Array]) -> Any:
        def terms(theta: jax.Array) -> Any:
            log_prob, entropy, roots = likelihood.row_terms(program, theta, block.inputs, block.y)
            return (log_prob.ravel(), roots.reshape(log_prob.size, -1).T), -log_prob - entropy

        def along(colour: jax.Array) -> Any:
            return jax.jvp(terms, (point[0],), (1.0 * (colours == colour),), has_aux=True)[1:]

        # The rows go last, where XLA can vectorise over them: roots are (colours, k, n T).
        (scores, roots), excess_nll = jax.vmap(along, out_axes=(0, None))(jnp.arange(count))
        # Or XLA would compute them again inside each of the products.
        scores, roots = jax.lax.optimization_barrier((scores, roots))
        sizes = total((roots**2).swapaxes(0, 1))
        valid = jnp.isfinite(total(sizes))
        roots, sizes = jnp.where(valid, roots, 0), jnp.where(valid, sizes, 0)
        own = slice(num_slots or count)
        squares = total(scores[own] ** 2) / total(sizes[own])
        by_slot = total(jnp.moveaxis(roots[:num_slots, None] * roots, 2, 0))
        shared = roots[num_slots:] * jnp.sqrt(block.weights.ravel())
        shared = shared.reshape(len(shared), -1)
        excess_nll = jnp.where(valid, excess_nll.ravel(), jnp.inf)
        by_row = by_slot * block.weights.ravel(), excess_nll, squares, sizes[:num_slots]
        found = by_row, shared @ shared.T
        return jax.tree.map(lambda a: point[1] * a, found)

    return jax.tree.map(total, jax.lax.map(at, points))


def information(
    hierarchy: Hierarchy, thetas: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> Information:
    """The mean over some points (S, p)."""
    problem, dense = hierarchy.problem, hierarchy.dense
    q, f, k = len(hierarchy.effects), len(hierarchy.fixed), hierarchy.slots.shape[-1]
    count = k + f + len(dense)
    given = jax.device_put(hierarchy.colours), jax.device_put((thetas, shares))
    blocks = list(problem.blocks(likelihood.row_cost(problem) * count, weights=weights))
    parts = fetch([_at_points(problem.program, k, count, *given, block) for _, block in blocks])
    rows = np.concatenate([index for index, _ in blocks]).repeat(weights.shape[1])
    order = np.argsort(np.where(rows < 0, len(rows), rows), kind="stable")[: weights.size]
    by_slot, excess_nll, squares, sizes = (
        np.concatenate(pieces, axis=-1).take(order, axis=-1)
        for pieces in zip(*(by_row for by_row, _ in parts), strict=True)
    )
    shared = np.sum([part for _, part in parts], axis=0)
    slots = hierarchy.slots.reshape(weights.size, k).T
    places = (np.repeat(slots, k, axis=0).ravel(), np.tile(slots, (k, 1)).ravel())
    effects = sparse.csr_array((by_slot[:, :k].ravel(), places), (q + 1, q + 1))[:q, :q]
    side = np.zeros((q, count - k))
    for members, products in zip(hierarchy.incidence, by_slot, strict=True):
        side += np.column_stack([members @ product for product in products[k:]])
    if len(dense):
        side[dense] = shared[f:] * np.append(np.ones(f), np.full(len(dense), 0.5))
        columns = sparse.csr_array(side[:, f:]) @ sparse.eye_array(q, format="csr")[dense]
        effects += columns + columns.T
    excess_nll, squares = excess_nll.reshape(weights.shape), squares.reshape(weights.shape)
    excess_nll = np.where(problem.data.inside & ~np.isnan(excess_nll), excess_nll, np.inf)
    squares = np.nan_to_num(squares, nan=0, posinf=np.inf)
    sizes = sizes.T.reshape(hierarchy.slots.shape)
    return Information(effects, side[:, :f], shared[:f, :f], excess_nll, squares, sizes)


@compiled()
def _deviance(program: Program, thetas: Array, shares: Array, block: Block) -> Any:
    def summed(theta: Array) -> jax.Array:
        terms = log_likelihoods(program, theta, block)
        return -jnp.sum(jnp.where(block.weights > 0, block.weights * terms, 0))

    values, gradients = jax.lax.map(jax.value_and_grad(summed), thetas)
    return shares @ values, shares @ gradients


def deviance(
    problem: Problem, thetas: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minus the weighted log-likelihood and its gradient, as means over some points."""
    blocks = problem.blocks(likelihood.row_cost(problem), weights=weights)
    thetas, shares = jax.device_put((thetas, shares))
    parts = fetch([_deviance(problem.program, thetas, shares, block) for _, block in blocks])
    return jax.tree.map(lambda *terms: sum(terms), *parts)


@compiled()
def _scores(program: Program, fixed: Array, thetas: Array, shares: Array, block: Block) -> Any:
    def at(theta: jax.Array) -> jax.Array:
        return jax.jacfwd(lambda u: log_likelihoods(program, theta.at[fixed].set(u), block))(
            theta[fixed]
        )

    return jnp.tensordot(shares, jax.lax.map(at, thetas), 1)


def fixed_scores(
    problem: Problem, fixed: np.ndarray, thetas: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """(n, T, f), unweighted. Over a whole cluster they sum to its marginal likelihood's score."""
    function = partial(_scores, problem.program.standardised(), fixed, thetas, shares)
    return problem.collect(function, likelihood.row_cost(problem) * len(fixed))
