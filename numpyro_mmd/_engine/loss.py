"""The MMD loss of θ̃ and θ̂, summed over blocks of rows and of pairs.

With ``c`` the share of rows that the model explains, the term of an ordered pair (i, j) is
``c² E k(Yᵢ, Yⱼ') - 2c E k(Yᵢ, yⱼ)``, written ``c² a - 2c b``. θ̃ sums the pairs (i, i). θ̂ adds
the others, weighted by the covariate kernel.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._arrays import fetch
from .._interface import Array, Cloud, Program, pad_rows
from ..kernels import _Kernel
from .expectations import Route, clouds, framed, inner
from .pairs import PairList, Pairs
from .rows import BLOCK_BUDGET, Block, Rows

#: With fewer rows times parameters than this, the blocks stay on the device between steps.
_RESIDENT = 2**22


@dataclass(frozen=True)
class Spec:
    """All that is fixed when the loss is compiled. The kernel's bandwidth is in the `Frame`."""

    program: Program
    kernel: _Kernel
    routes: tuple[Route, ...]

    @property
    def exact(self) -> bool:
        return all(route.exact for route in self.routes)

    @property
    def cost(self) -> int:
        return max(*(route.size**2 // (1 if route.exact else 2) for route in self.routes), 32)


class Terms(NamedTuple):
    """Which ordered pairs of a block's rows to sum, and their weights (pairs, T)."""

    left: Array  #: None for the pairs (i, i)
    right: Array
    weights: Array


class Moments(NamedTuple):
    """The weighted sums of ``a``, ``b`` and ``k(yᵢ, yⱼ)`` by response, and the gradients (T, p)."""

    a: Array
    b: Array
    constant: Array
    grad_a: Array = None
    grad_b: Array = None

    @staticmethod
    def mean(parts: list["Moments"]) -> "Moments":
        return Moments(*(np.mean(values, axis=0) for values in zip(*parts, strict=True)))

    def share(self, fixed: Array) -> Array:
        """``c``, which is estimated where ``fixed`` is NaN."""
        library = np if isinstance(self.a, np.ndarray) else jnp
        best = library.clip(self.b / library.maximum(self.a, 1e-30), 1e-3, 1)
        return library.where(np.isnan(fixed), best, fixed)

    def value(self, c: Array) -> Array:
        return c**2 * self.a - 2 * c * self.b

    def gradient(self, c: Array) -> Array:
        return c[..., None] * (c[..., None] * self.grad_a - 2 * self.grad_b)


def embed(
    spec: Spec, theta: jax.Array, anchor: jax.Array, block: Block, key: jax.Array
) -> list[tuple[list[Cloud], Cloud]]:
    """For each response, the model's clouds and the observation's, in the kernel's units."""
    program, embedded = spec.program, []
    laws = program.conditionals(theta, block.inputs)
    anchors = program.conditionals(stop_gradient(anchor), block.inputs)
    assert block.frame is not None
    for t, (route, response) in enumerate(zip(spec.routes, program.responses, strict=True)):
        law, y, frame = laws[t], block.y[t], (block.frame.centre[t], block.frame.scale[t])
        model = clouds(route, response, law, anchors[t], jax.random.fold_in(key, t))
        seen = stop_gradient(law.observation(y, 32))
        seen = seen._replace(weights=seen.weights * block.inside[: len(y), t])
        embedded.append(([framed(c, law, *frame) for c in model], framed(seen, law, *frame)))
    return embedded


def _select(tree: Any, index: Array) -> Any:
    return tree if index is None else jax.tree.map(lambda a: a[:, index], tree)


def pair_terms(
    spec: Spec, embedded: list[tuple[list[Cloud], Cloud]], terms: Terms, one_sided: bool = True
) -> jax.Array:
    """``a``, ``b`` and ``k(yᵢ, yⱼ)`` for each pair and response, (pairs, T, 3).

    If ``one_sided``, the gradient of ``a`` is twice that through row i. Summed over both orders
    that is the true gradient, at half the cost, but higher derivatives are wrong.
    """
    columns = []
    for model, seen in embedded:
        left, right = _select(model, terms.left), _select(model, terms.right)[::-1]
        right = stop_gradient(right) if one_sided else right
        a = sum(inner(spec.kernel, u, v) for u, v in zip(left, right, strict=True)) / len(left)
        a = 2 * a - stop_gradient(a) if one_sided else a
        target = _select(seen, terms.right)
        b = sum(inner(spec.kernel, u, target) for u in left) / len(left)
        constant = inner(spec.kernel, _select(seen, terms.left), target)
        columns.append(jnp.stack([a, b, constant], axis=-1))
    return pad_rows(columns)


def sums(
    spec: Spec, theta: Array, anchor: Array, block: Block, terms: Terms, key: Array, **options: Any
) -> Moments:
    values = pair_terms(spec, embed(spec, theta, anchor, block, key), terms, **options)
    weights = terms.weights[..., None]
    return Moments(*jnp.sum(jnp.where(weights != 0, weights * values, 0), axis=0).T)


def block_moments(
    spec: Spec, theta: Array, anchor: Array, block: Block, terms: Terms, seed: Array
) -> Moments:
    def both(theta: jax.Array) -> tuple[jax.Array, Moments]:
        moments = sums(spec, theta, anchor, block, terms, jax.random.wrap_key_data(seed))
        return jnp.stack([moments.a, moments.b]), moments

    gradients, moments = jax.jacrev(both, has_aux=True)(theta)
    return moments._replace(grad_a=gradients[0], grad_b=gradients[1])


_moments = jax.jit(block_moments, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _influences(
    spec: Spec, theta: Array, c: Array, directions: Array, block: Block, terms: Terms, seed: Array
) -> jax.Array:
    """Each pair's derivative along the columns of ``directions``, and with respect to ``c``."""

    def losses(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        embedded = embed(spec, theta + directions @ u, theta, block, jax.random.wrap_key_data(seed))
        a, b, _ = jnp.moveaxis(pair_terms(spec, embedded, terms), -1, 0)
        return c**2 * a - 2 * c * b, 2 * (c * a - b)

    along, by_share = jax.jacfwd(losses, has_aux=True)(jnp.zeros(directions.shape[1]))
    weights = terms.weights[..., None]
    return jnp.where(weights != 0, weights * jnp.append(along, by_share[..., None], axis=-1), 0)


def seed_for(seed: int, block: int) -> np.ndarray:
    return np.array([seed % 2**32, block], np.uint32)


@dataclass(frozen=True, eq=False)
class Loss:
    """The loss on one data set. ``shares`` holds each response's fixed ``c``, or NaN."""

    spec: Spec
    source: Rows
    shares: np.ndarray
    pairs: Pairs | None = None

    @property
    def rows(self) -> Rows:
        return self.source.with_cost(max(self.spec.cost, self.spec.program.layout.size // 4))

    @property
    def random(self) -> bool:
        """Whether the loss depends on the seed."""
        return not self.spec.exact or (self.pairs is not None and self.pairs.random)

    @property
    def has_value(self) -> bool:
        """False under censoring, where the gradient is an estimating equation with no loss."""
        return not any(response.censored for response in self.spec.program.responses)

    def with_rows(self, **changes: Any) -> "Loss":
        return replace(self, source=replace(self.source, **changes))

    def diagonal(self, block: Block) -> Terms:
        # A row of weight w stands for w tied rows, which make w² pairs.
        return Terms(None, None, block.weights if self.pairs is None else fetch(block.weights) ** 2)

    @cached_property
    def _resident(self) -> list[tuple[np.ndarray, Block]]:
        return [(index, jax.device_put(block)) for index, block in self.rows.blocks()]

    def pieces(self, seed: int) -> Iterator[tuple[np.ndarray, Block, Terms]]:
        """Blocks with their terms, and the row whose observation each term belongs to."""
        rows = self.rows
        small = rows.data.size * self.spec.program.layout.size < _RESIDENT and rows.parts == 1
        for index, block in self._resident if small else rows.blocks():
            yield index, block, self.diagonal(block)
        if self.pairs is not None:
            size = min(max(BLOCK_BUDGET // (4 * self.spec.cost), 64), 2**13)
            drawn = self.pairs.draw(seed)
            # With several covariates and a narrow kernel, there are hardly any.
            size = min(size, rows.data.size**2 // 2, 128 if len(drawn.first) <= 1024 else size)
            for pairs in drawn.chunks(size):
                yield np.concatenate([pairs.second, pairs.first]), *self.off_diagonal(pairs)

    def off_diagonal(self, pairs: PairList) -> tuple[Block, Terms]:
        rows, library = self.rows, np if isinstance(pairs.first, np.ndarray) else jnp
        left = library.concatenate([pairs.first, pairs.second])
        if rows.data.size <= len(left) or not rows.data.sliceable:
            block = rows.whole()
        else:
            block, left = rows.take(left), np.arange(len(left))
        right = library.roll(left, len(pairs.first))
        weights = library.asarray(block.weights)
        weights = library.tile(pairs.weights, 2)[:, None] * weights[left] * weights[right]
        return block, Terms(left, right, weights)

    def moments(self, theta: np.ndarray, seed: int, anchor: np.ndarray | None = None) -> Moments:
        anchor = theta if anchor is None else anchor
        return total(
            _moments(self.spec, theta, anchor, block, terms, seed_for(seed, k))
            for k, (_, block, terms) in enumerate(self.pieces(seed))
        )

    def averaged(self, theta: np.ndarray, seeds: range) -> Moments:
        return Moments.mean([self.moments(theta, seed) for seed in seeds])

    def influences(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, and their observations' terms of the gradient (rows, T, directions + 1).

        The last column is the derivative with respect to ``c``.
        """
        count = directions.shape[1]
        width = min(count, 32)
        directions = np.pad(directions, [(0, 0), (0, -count % width)])

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for k, (index, *piece) in enumerate(self.pieces(seed)):
                parts = [
                    fetch(_influences(self.spec, theta, c, columns, *piece, seed_for(seed, k)))
                    for columns in np.split(directions, directions.shape[1] // width, axis=1)
                ]
                if len(parts) > 1:
                    along = np.concatenate([part[..., :-1] for part in parts], axis=-1)
                    parts = [np.append(along[..., :count], parts[0][..., -1:], axis=-1)]
                yield index, parts[0]

        if self.pairs is None:
            yield from blocks()
            return
        summed = np.zeros((self.source.data.size, len(c), count + 1))
        for index, values in blocks():
            np.add.at(summed, index, values)
        yield np.arange(len(summed)), summed


def total(parts: Iterator[Moments]) -> Moments:
    result = fetch(next(parts))
    for part in parts:
        result = jax.tree.map(np.add, result, fetch(part))
    return result
