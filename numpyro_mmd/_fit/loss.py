"""The paper's loss on a whole data set: in blocks for the host, and as one pure JAX function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compute import devices
from .._compute.batches import BLOCK_BUDGET, bucket
from .._compute.cache import compiled
from .._compute.devices import fetch, seed_of, take_rows
from .._core.data import Block, KernelScaling
from .._core.types import Array
from .._paper import loss as paper
from .._paper.loss import Evaluation, Integrand, Sums, Terms
from .._paper.pairs import PairList, Pairs
from .problem import Problem
from .row_loss import RowLoss

#: The blocks stay on the device between steps if the data hold fewer numbers than this or, on an
#: accelerator, than a number for this many of its bytes.
_RESIDENT, _BYTES_PER_NUMBER = 2**22, 64
#: Pairs in a chunk: if there are hardly any, and at most.
_SMALL_CHUNK, _LARGEST_CHUNK = 2**7, 2**13
_HARDLY_ANY_PAIRS = 8 * _SMALL_CHUNK
#: Scores and gradients are found along this many directions at a time, which bounds their memory.
_DIRECTIONS_AT_ONCE = 32
#: For up to this many points, separate passes take less time than compiling one for them all.
_MOST_SEPARATE_PASSES = 128
#: The most numbers that a row may give rise to at all the points of one pass.
_LARGEST_BATCH = 2**12
#: Evaluations that are kept.
_REMEMBERED = 32

_evaluate = compiled()(paper.evaluate)
_gradients = compiled()(paper.gradients)
_pair_scores = compiled()(paper.pair_scores)


class Piece(NamedTuple):
    """A block with the terms to sum in it."""

    owners: np.ndarray  #: for each term, the row whose observation it holds
    block: Block
    terms: Terms
    seed: np.ndarray


class Replicate(NamedTuple):
    """One point of a mean over the law of group effects, with the bandwidths that suit it."""

    share: float
    shared: tuple  #: the model's shared inputs there
    scaling: KernelScaling


def added(parts: Iterable[Evaluation]) -> Evaluation:
    """Every block is sent off before the host waits for any."""
    found = fetch(list(parts))
    return found[0] if len(found) == 1 else jax.tree.map(lambda *terms: sum(terms), *found)


def mean_of(parts: list[Evaluation]) -> Evaluation:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *v: np.mean(v, axis=0), *parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traceable:
    """The loss as a pure JAX function, for optimisers and samplers other than the built-in one."""

    integrand: Integrand = field(metadata={"static": True})
    sampler: Pairs | None = field(metadata={"static": True})  #: of the light pairs
    block: Block
    diagonal: Terms
    fixed_pairs: PairList | None  #: the heavy ones, then one sample of the light ones
    inlier_shares: Array

    def _pairs(self, fixed: PairList, key: jax.Array | None) -> PairList:
        """Light pairs are drawn on the host, where the neighbour search lives."""
        if (sampler := self.sampler) is None or key is None:
            return fixed
        dtypes = (np.int32, np.int32, np.float32)
        shapes = [jax.ShapeDtypeStruct((sampler.num_sampled,), dtype) for dtype in dtypes]

        def sample(words: np.ndarray) -> list[np.ndarray]:
            drawn = sampler.sample(seed_of(words))
            return [a.astype(dtype) for a, dtype in zip(drawn, dtypes, strict=True)]

        devices.require_a_cpu("The choice of pairs")
        words = jax.random.key_data(jax.random.fold_in(key, 1))
        drawn = jax.pure_callback(sample, shapes, words, vmap_method="sequential")
        heavy: Any = fixed.select(slice(len(sampler.heavy.first)))
        joined: Any = [jnp.concatenate(both) for both in zip(heavy, drawn, strict=True)]
        return PairList(*joined)

    def sums(
        self,
        theta: Array,
        key: jax.Array | None,
        *,
        minibatch: int | None = None,
        one_sided: bool = True,
    ) -> Sums:
        """Unbiased estimates of the loss's sums. Without a key, sampled pairs are fixed once."""
        for_rows, *keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
        summed = partial(paper.sums, self.integrand, theta, theta, one_sided=one_sided)
        block, terms, n = self.block, self.diagonal, len(self.block.weights)
        if minibatch and minibatch < n:
            index = jax.random.randint(for_rows, (minibatch,), 0, n)
            block, weights = take_rows((block, terms.weights), index)
            terms = Terms(weights * n / minibatch)
        result = summed(block, terms, keys[0])
        if self.fixed_pairs is None:
            return result
        first, second, between = self._pairs(self.fixed_pairs, key)
        block, count = self.block, len(first)
        if minibatch and 2 * count < n:
            block = take_rows(block, jnp.concatenate([first, second]))
            first, second = np.arange(count), count + np.arange(count)
        terms = paper.off_diagonal_terms(block.weights, jnp.asarray(first), second, between)
        return jax.tree.map(jnp.add, result, summed(block, terms, keys[1]))

    def value(self, found: Sums, rates: Array | float) -> jax.Array:
        return jnp.sum(rates * found.value(found.inlier_share(self.inlier_shares)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Loss:
    problem: Problem
    integrand: Integrand
    scaling: KernelScaling
    inlier_shares: np.ndarray  #: each response's fixed ``c``, or NaN if it is estimated
    pairs: Pairs | None = None  #: None for θ̃
    #: If there are any, `evaluate` is the mean over them. Scores and curvature are this loss's own.
    replicates: tuple[Replicate, ...] = ()

    @property
    def alone(self) -> "Loss":
        return replace(self, replicates=()) if self.replicates else self

    @cached_property
    def _at_replicates(self) -> list[tuple[float, "Loss"]]:
        return [
            (share, replace(self.alone, problem=self.problem.sharing(shared), scaling=scaling))
            for share, shared, scaling in self.replicates
        ]

    @cached_property
    def by_row(self) -> RowLoss | None:
        """If the model is cut, and each term of the loss depends on one row's predictors alone."""
        apart = self.pairs is None and not any(route.steps for route in self.integrand.routes)
        cut = apart and self.problem.predictor is not None
        return RowLoss(self.problem, self.integrand, self.scaling) if cut else None

    @property
    def cost(self) -> int:
        # A row's covariates are read but not multiplied up.
        return max(self.integrand.own_cost, self.problem.row_width // 4)

    @property
    def random(self) -> bool:
        """Whether the loss depends on the seed."""
        return not self.integrand.exact or (self.pairs is not None and self.pairs.random)

    @property
    def has_value(self) -> bool:
        """False under censoring, where the gradient is an estimating equation with no loss."""
        return not any(response.censored for response in self.problem.program.responses)

    def _diagonal(self, index: np.ndarray | slice, weights: Array) -> Terms:
        if self.pairs is None:
            return Terms(weights)
        return paper.diagonal_terms(
            weights, self.problem.data.counts[index], self.pairs.diagonal[index]
        )

    def _diagonal_pieces(self) -> Iterator[tuple[np.ndarray, Block, Terms]]:
        for index, block in self.problem.blocks(self.cost, self.scaling):
            yield index, block, self._diagonal(index, block.weights)

    @cached_property
    def _resident(self) -> list[tuple[np.ndarray, Block, Terms]] | None:
        problem = self.problem
        limit = max(_RESIDENT, (devices.memory() or 0) // _BYTES_PER_NUMBER)
        if problem.data.num_rows * problem.row_width >= limit or problem.batches.parts > 1:
            return None
        indices, blocks, terms = zip(*self._diagonal_pieces(), strict=True)
        # The stages change the bandwidths and the weights, but the covariates are sent only once.
        if (size := len(indices[0])) not in (kept := problem.on_device):
            kept[size] = jax.device_put([block.inputs for block in blocks])
        blocks = [b._replace(inputs=inputs) for b, inputs in zip(blocks, kept[size], strict=True)]
        return list(zip(indices, *jax.device_put((blocks, terms)), strict=True))

    def _off_diagonal_pieces(self, drawn: PairList) -> Iterator[tuple[np.ndarray, Block, Terms]]:
        rows = self.problem.rows(self.scaling)
        # Each pair gives two terms, and each term two rows.
        size = int(np.clip(BLOCK_BUDGET // (4 * self.integrand.cost), _SMALL_CHUNK, _LARGEST_CHUNK))
        size = min(size, bucket(self.problem.data.num_rows) ** 2)
        for pairs in drawn.chunks(_SMALL_CHUNK if len(drawn.first) <= _HARDLY_ANY_PAIRS else size):
            both = np.concatenate([pairs.first, pairs.second])
            block, places = self.problem.batches.covering(rows, both)
            weights = self.problem.data.weights[both]
            first, second = np.split(np.arange(len(both)), 2)
            terms = paper.off_diagonal_terms(weights, first, second, pairs.weights)
            owners = both[terms.right]
            yield owners, block, Terms(terms.weights, places[terms.left], places[terms.right])

    def pieces(self, seed: int) -> Iterator[Piece]:
        groups: list[Iterable] = [self._resident or self._diagonal_pieces()]
        if self.pairs is not None:
            groups.append(self._off_diagonal_pieces(self.pairs.draw(seed)))
        for k, (owners, block, terms) in enumerate(piece for group in groups for piece in group):
            yield Piece(owners, block, terms, np.array([seed % 2**32, k], np.uint32))

    def _placed(self, piece: Piece) -> tuple:
        """Its arguments, on the device once for several calls."""
        movable = self._resident is None and self.problem.batches.parts == 1
        return jax.device_put(piece[1:]) if movable else piece[1:]

    def evaluate(
        self, theta: np.ndarray, seed: int, anchor: np.ndarray | None = None
    ) -> Evaluation:
        """``anchor`` places the nodes and the score route's draws. By default it is ``theta``."""
        anchor = theta if anchor is None else anchor
        if (key := (theta.tobytes(), anchor.tobytes(), seed)) in (latest := self._latest):
            return latest[key]
        if self.replicates:
            parts = [loss.evaluate(theta, seed, anchor).times(w) for w, loss in self._at_replicates]
        elif self.by_row is not None:
            parts = [self.by_row.evaluate(theta, anchor, seed)]
        else:
            parts = [_evaluate(self.integrand, theta, anchor, *p[1:]) for p in self.pieces(seed)]
        if len(latest) == _REMEMBERED:
            del latest[next(iter(latest))]
        latest[key] = added(parts)
        return latest[key]

    @cached_property
    def _latest(self) -> dict[tuple[bytes, bytes, int], Evaluation]:
        """Each stage begins where the one before it ended, and differences share their points."""
        return {}

    def gradients(
        self, thetas: np.ndarray, c: np.ndarray, seed: int, anchor: np.ndarray
    ) -> np.ndarray:
        """Of each response's loss at many points: (points, T, p)."""
        too_large = self.integrand.own_cost * _DIRECTIONS_AT_ONCE > _LARGEST_BATCH
        few = len(thetas) <= _MOST_SEPARATE_PASSES
        if few or too_large or self.pairs is not None or self.by_row is not None:
            return np.stack([self.evaluate(theta, seed, anchor).gradient(c) for theta in thetas])
        padded = np.pad(thetas, [(0, -len(thetas) % _DIRECTIONS_AT_ONCE), (0, 0)], mode="edge")
        found = np.zeros((len(padded), len(c), anchor.size))
        for piece in self.pieces(seed):
            rows = self._placed(piece)
            for some in np.arange(len(padded)).reshape(-1, _DIRECTIONS_AT_ONCE):
                found[some] += fetch(_gradients(self.integrand, padded[some], anchor, c, *rows))
        return found[: len(thetas)]

    def averaged(self, theta: np.ndarray, seed: int, num_seeds: int) -> Evaluation:
        """The mean over several seeds, if the loss is random."""
        seeds = range(seed, seed + (num_seeds if self.random else 1))
        return mean_of([self.evaluate(theta, each) for each in seeds])

    def per_row(self, found: Sums) -> float:
        """The loss over the number of observations."""
        total = found.value(found.inlier_share(self.inlier_shares)).sum()
        return float(total / self.problem.data.total)

    def scores(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, and their observations' terms of the gradient (rows, T, directions + 1).

        The last column is the derivative with respect to ``c``.
        """
        if self.by_row is not None:
            yield from self.by_row.scores(theta, c, directions, seed)
            return
        count = directions.shape[1]
        width = min(count, _DIRECTIONS_AT_ONCE)
        directions = np.pad(directions, [(0, 0), (0, -count % width)])

        def by_piece() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for piece in self.pieces(seed):
                rows = self._placed(piece)
                parts = [
                    fetch(_pair_scores(self.integrand, theta, c, columns, *rows))
                    for columns in np.split(directions, directions.shape[1] // width, axis=1)
                ]
                if len(parts) > 1:
                    along = np.concatenate([part[..., :-1] for part in parts], axis=-1)
                    parts = [np.append(along[..., :count], parts[0][..., -1:], axis=-1)]
                yield piece.owners, parts[0]

        if self.pairs is None:
            yield from by_piece()
            return
        summed = np.zeros((self.problem.data.num_rows, len(c), count + 1))
        for owners, values in by_piece():
            np.add.at(summed, owners, values)
        yield np.arange(len(summed)), summed

    @cached_property
    def traceable(self) -> Traceable:
        block = self.problem.batches.whole(self.problem.rows(self.scaling))
        pairs = None if self.pairs is None else self.pairs.draw(0)
        return Traceable(
            integrand=self.integrand,
            sampler=self.pairs if self.pairs is not None and self.pairs.random else None,
            block=block,
            diagonal=self._diagonal(slice(None), self.problem.data.weights),
            fixed_pairs=pairs if pairs is not None and len(pairs.first) else None,
            inlier_shares=self.inlier_shares,
        )


@dataclass(frozen=True, eq=False)
class Target:
    """What the solver minimises: each response's loss times its learning rate, less the log-prior.

    At the right rates this behaves like a negative log-posterior.
    """

    loss: Loss
    rates: np.ndarray

    @property
    def problem(self) -> Problem:
        return self.loss.problem

    def combine(self, found: Evaluation, theta: np.ndarray) -> tuple[float, np.ndarray]:
        c = found.sums.inlier_share(self.loss.inlier_shares)
        penalty, pull = self.problem.space.penalty(theta)
        return self.rates @ found.sums.value(c) + penalty, self.rates @ found.gradient(c) + pull

    def __call__(self, theta: np.ndarray, seed: int) -> tuple[float, np.ndarray]:
        return self.combine(self.loss.evaluate(theta, seed), theta)

    def on(self, problem: Problem) -> "Target":
        """The same objective for a problem with other weights, or other entries held."""
        return (
            self
            if problem is self.problem
            else Target(replace(self.loss, problem=problem), self.rates)
        )
