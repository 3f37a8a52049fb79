"""The working likelihood, which supplies the start and the solver's metric but not the estimate.

Where a response has no usable density, it is that of a Normal with the simulator's own mean and
variance. A row's *surprise* is how far its log-likelihood falls below what the model expects for
that row: ``(z² - 1) / 2`` for a Normal.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._arrays import fetch, take
from .._interface import Array, Conditional, Inputs, Program, Response, pad_rows
from .expectations import weighted_nodes
from .metric import Metric, compress, whiten
from .rows import BLOCK_BUDGET, Block, Rows
from .space import Space

#: A row more surprising than this, 3 standard deviations for a Normal, is set aside.
PLAUSIBLE = 4.0

Detail = Literal["value", "surprise", "derivatives"]


class View(NamedTuple):
    """The working likelihood by row and response, (..., T)."""

    log_prob: Array
    surprise: Array = None
    entropy: Array = None  #: the surprise is ``-log_prob - entropy``; infinite if undefined
    scores: Array = None  #: (..., T, p)
    roots: Array = None  #: (..., T, k, p); ``roots.T @ roots`` is the Fisher information


def _num_nodes(response: Response) -> int:
    if response.density is None:
        return 3 if response.nodes else 16
    if response.nodes:
        return 16 if not response.normal else 3 if response.kind == "continuous" else 5
    return 8 if response.density == "exact" else 4


def _draws(law: Conditional, count: int) -> tuple[Array, Array]:
    # An approximate density averages over the noise of key 0 too. So it cannot miss these draws,
    # which would give them enormous scores.
    points = jax.vmap(law.sample)(jax.random.split(jax.random.key(0), count))
    return points, jnp.full(points.shape[:2], 1 / count)


def _normal_terms(points: Array, weights: Array, y: Array) -> tuple[Array, Array, Array]:
    """`_terms` of a Normal with the points' mean and variance."""
    share = (weights / weights.sum(axis=0))[..., None]
    mean = jnp.sum(share * points, axis=0)
    variance = jnp.sum(share * (points - mean) ** 2, axis=0)
    sd = jnp.sqrt(jnp.where(variance == 0, 1, variance))
    squares = ((y - mean) / sd) ** 2
    roots = jnp.moveaxis(points * stop_gradient(jnp.sqrt(share) / sd), 1, 0).reshape(len(y), -1)
    return -jnp.sum(squares / 2 + jnp.log(sd), axis=1), jnp.sum(0.5 + jnp.log(sd), axis=1), roots


def _terms(response: Response, law: Conditional, y: Array) -> tuple[Array, Array, Array]:
    """Log-likelihood, entropy, and values (n, k) whose Jacobian is a root of the information."""
    m = _num_nodes(response)
    if not response.density:
        points, weights = law.rule(m)[:2] if response.nodes else _draws(law, m)
        return _normal_terms(points, weights, y)
    if response.nodes:
        (_, weights, _), at_nodes = weighted_nodes(law, law, m)
    else:
        points, weights = _draws(law, m)
        at_nodes = jax.vmap(law.log_prob)(stop_gradient(points))
    log_prob, censored = law.log_likelihood(y)
    expected = jnp.sum(weights * at_nodes, axis=0)
    roots = (jnp.sqrt(weights) * (at_nodes - expected)).T
    if response.density == "approximate" and response.pathwise:
        # Such a density grows spikes, and so infinite information, as the leaf's noise shrinks.
        roots = _normal_terms(*_draws(law, 16), y)[2]
    return log_prob, jnp.where(censored, 1, -expected), roots


def row_terms(program: Program, theta: Array, inputs: Inputs, y: Any) -> tuple[Array, Array, Array]:
    laws = program.conditionals(theta, inputs)
    log_probs, entropies, roots = zip(*map(_terms, program.responses, laws, y), strict=True)
    k = max(root.shape[1] for root in roots)
    padded = [jnp.pad(root, [(0, 0), (0, k - root.shape[1])]) for root in roots]
    return pad_rows(list(log_probs)), pad_rows(list(entropies)), pad_rows(padded)


def _summary(log_prob: jax.Array, entropy: jax.Array) -> View:
    log_prob = jnp.where(jnp.isfinite(log_prob), log_prob, -jnp.inf)
    defined = jnp.isfinite(entropy)
    surprise = jnp.where(defined, -log_prob - entropy, jnp.inf)
    return View(log_prob, surprise, jnp.where(defined, entropy, jnp.inf))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _views(
    program: Program, detail: Detail, sliced: bool, thetas: Array, inputs: Inputs, y: Any
) -> View:
    """One view per theta: each of its own rows if ``sliced``, else all of the same rows."""

    def one(theta: jax.Array, inputs: Inputs, y: Any) -> View:
        def terms(theta: jax.Array) -> tuple[Any, Any]:
            log_prob, entropy, roots = row_terms(program, theta, inputs, y)
            return (log_prob, roots), _summary(log_prob, entropy)

        if detail != "derivatives":
            view = terms(theta)[1]
            return view if detail == "surprise" else View(view.log_prob)
        (scores, roots), view = jax.jacfwd(terms, has_aux=True)(theta)
        valid = jnp.isfinite(jnp.sum(scores**2, axis=-1) + jnp.sum(roots**2, axis=(-1, -2)))
        return view._replace(
            surprise=jnp.where(valid, view.surprise, jnp.inf),
            scores=jnp.where(valid[..., None], scores, 0),
            roots=jnp.where(valid[..., None, None], roots, 0),
        )

    axis = 0 if sliced else None
    return jax.vmap(one, (0, Inputs(axis, None), axis))(thetas, inputs, y)  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=0)
def _surprise(program: Program, theta: Array, block: Block) -> jax.Array:
    view = _summary(*row_terms(program, theta, block.inputs, block.y)[:2])
    return jnp.where(block.inside, view.surprise, jnp.inf)


@partial(jax.jit, static_argnums=0)
def _deviance(program: Program, theta: Array, block: Block, weights: Array) -> tuple[Array, Array]:
    def total(theta: jax.Array) -> jax.Array:
        log_prob = row_terms(program, theta, block.inputs, block.y)[0]
        return -jnp.sum(jnp.where(weights > 0, weights * log_prob, 0))

    return jax.value_and_grad(total)(theta)


@partial(jax.jit, static_argnums=0)
def _information_diagonal(program: Program, theta: Array, block: Block, weights: Array) -> Array:
    """Estimated from products with random signs, at the cost of a few gradients."""
    roots, pull = jax.vjp(lambda theta: row_terms(program, theta, block.inputs, block.y)[2], theta)

    def probe(key: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(key, roots.shape, float)
        return pull(signs * jnp.sqrt(weights)[..., None])[0] ** 2

    return jax.lax.map(probe, jax.random.split(jax.random.key(0), 16)).mean(axis=0)


def plausible(surprise: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights of the rows that the model accounts for, or of its better half."""
    counted = surprise[weights > 0]
    if not counted.size:
        return weights
    limit = PLAUSIBLE if np.mean(counted <= PLAUSIBLE) >= 0.5 else np.median(counted)
    return weights * ((surprise <= limit) & np.isfinite(surprise))


@dataclass(frozen=True, eq=False)
class Likelihood:
    space: Space
    rows: Rows
    _last_roots: dict[bytes, list] = field(default_factory=dict, init=False)

    @cached_property
    def cost(self) -> int:
        """How many numbers one row's derivatives take."""
        responses, ys = self.space.program.responses, self.rows.data.y
        sizes = [
            _num_nodes(r) * {None: y.shape[1], "exact": 1, "approximate": 24}[r.density]
            for r, y in zip(responses, ys, strict=True)
        ]
        return sum(sizes) * self.space.size

    def view(self, detail: Detail, thetas: np.ndarray, index: np.ndarray) -> View:
        """The view from each of B thetas, of its own rows (B, R) or of common ones (R,)."""
        data, program = self.rows.data, self.space.program
        index = np.broadcast_to(index, (len(thetas), index.shape[-1]))
        cost = self.cost if detail == "derivatives" else self.cost // self.space.size
        if data.sliceable:
            # Every request is cut into tasks of one shape, so that one compilation serves all.
            width, count = 16, 64 if detail == "derivatives" else 512
            count = int(np.clip(2**15 // cost, 16, count))
            padded = np.pad(index, [(0, 0), (0, -index.shape[1] % width)], mode="edge")
            tasks = padded.reshape(-1, width)
            owners = np.repeat(thetas, padded.shape[1] // width, axis=0)
        else:
            count = int(np.clip(BLOCK_BUDGET // 16 // (cost * data.size), 1, 32))
            tasks, owners = index, thetas
        results = []
        for first in range(0, len(tasks), count):
            used = min(count, len(tasks) - first)
            chosen = np.minimum(np.arange(first, first + count), len(tasks) - 1)
            inputs, y = data.inputs, data.y
            if data.sliceable:
                rows, y = jax.tree.map(lambda a, c=chosen: take(a, tasks[c]), (inputs.rows, y))
                inputs = inputs._replace(rows=rows)
            part = _views(program, detail, data.sliceable, owners[chosen], inputs, y)
            pick = (
                slice(used) if data.sliceable else (np.arange(used)[:, None], tasks[chosen[:used]])
            )
            results.append((part, pick))
        # Fetching last lets the device work while the host prepares the next task.
        parts = [jax.tree.map(lambda a, pick=pick: a[pick], fetch(part)) for part, pick in results]

        def assemble(*pieces: np.ndarray) -> np.ndarray:
            whole = np.concatenate(pieces)
            return whole.reshape(len(thetas), -1, *whole.shape[2:])[:, : index.shape[1]]

        view = jax.tree.map(assemble, *parts)
        if (inside := data.inside[index]).all():
            return view
        surprise = None if view.surprise is None else np.where(inside, view.surprise, np.inf)
        return view._replace(log_prob=np.where(inside, view.log_prob, -np.inf), surprise=surprise)

    def roots(self, theta: np.ndarray) -> Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Chunks of all rows: their numbers, weights if plausible, and information roots."""
        data, key = self.rows.data, theta.tobytes()
        size = max(BLOCK_BUDGET // 4 // self.cost, 256) if data.sliceable else data.size

        def chunk(index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            view = self.view("derivatives", theta[None], index)
            return index, plausible(view.surprise[0], data.weights[index]), view.roots[0]

        chunks = map(chunk, np.array_split(np.arange(data.size), math.ceil(data.size / size)))
        if data.size * self.cost > 2 * BLOCK_BUDGET:
            return chunks
        if key not in self._last_roots:
            self._last_roots.clear()
            self._last_roots[key] = list(chunks)
        return self._last_roots[key]

    def information(self, theta: np.ndarray) -> np.ndarray:
        """The plausible rows' information: a root of it, or for many parameters its diagonal."""
        if not self.space.dense:
            return self.diagonal(theta, plausible(self.surprise(theta), self.rows.data.weights))
        root = np.zeros((0, theta.size))
        for _, weights, roots in self.roots(theta):
            weighted = np.sqrt(weights)[..., None, None] * roots
            root = compress(np.concatenate([root, weighted.reshape(-1, theta.size)]))
        return root

    def metric(
        self,
        theta: np.ndarray,
        information: np.ndarray | None = None,
        damped: bool = True,
        prior: bool = True,
    ) -> Metric:
        """From the data's information, and the prior's."""
        space = self.space
        information = self.information(theta) if information is None else information
        if space.dense:
            extra = [space.prior_root(theta) * prior, np.diag(np.sqrt(space.damping * damped))]
            root = np.concatenate([information, *extra]) * ~space.held
            basis, undetermined = (array[0] for array in whiten(root[None], space.resolution))
            return Metric(basis * ~space.held[:, None], undetermined & ~space.held)
        total = information + np.abs(space.hessian(theta, diagonal=True)) * prior
        total = np.nan_to_num(total + space.damping * damped) * ~space.held
        return Metric(np.where(total > 0, total, np.inf) ** -0.5, (total == 0) & ~space.held)

    # For many parameters, nothing below holds more than a few vectors of their length.

    @property
    def _blocks(self) -> Rows:
        return self.rows.with_cost(4 * self.cost // self.space.size)

    def surprise(self, theta: np.ndarray) -> np.ndarray:
        return self._blocks.collect(partial(_surprise, self.space.program, theta))

    def _summed(self, function: Any, theta: np.ndarray, weights: np.ndarray) -> Any:
        parts = [
            fetch(function(self.space.program, theta, block, weights[index] * (block.weights > 0)))
            for index, block in self._blocks.blocks()
        ]
        return jax.tree.map(lambda *values: sum(values), *parts)

    def deviance(self, theta: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the weighted log-likelihood, and its gradient."""
        return self._summed(_deviance, theta, weights)

    def diagonal(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._summed(_information_diagonal, theta, weights)
