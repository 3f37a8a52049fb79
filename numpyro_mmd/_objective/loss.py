"""The paper's loss on a whole data set: in blocks for the host, and as one pure JAX function."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array
from .._core.data import Block, KernelScaling
from .._jax import devices
from .._jax.devices import seed_of, take_rows
from .._kernels import loss as paper
from .._kernels.loss import Evaluation, Integrand, Sums, Terms, added
from .._kernels.pairs import PairList, Pairs
from .._rows.laws import RowLoss
from .problem import Problem

#: Evaluations that are kept.
_REMEMBERED = 32


class Replicate(NamedTuple):
    """One point of a mean over the law of group effects, with the bandwidths that suit it."""

    share: float
    shared: tuple  #: the model's shared inputs there
    scaling: KernelScaling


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
    def by_row(self) -> RowLoss:
        return self.problem.laws.loss(self.integrand, self.scaling, self.pairs)

    @property
    def random(self) -> bool:
        """Whether the loss depends on the seed."""
        return not self.integrand.exact or (self.pairs is not None and self.pairs.random)

    @property
    def has_value(self) -> bool:
        """False where the gradient is an estimating equation with no loss."""
        pairs = zip(self.integrand.routes, self.problem.program.responses, strict=True)
        return not any(route.kind == "fisher" or response.censored for route, response in pairs)

    @property
    def is_likelihood(self) -> bool:
        """As under a prior that the data contradict. A row's term is then -2 log p."""
        return all(route.is_likelihood for route in self.integrand.routes)

    def unless_known(self, rates: np.ndarray) -> np.ndarray:
        """These learning rates, or a likelihood's own."""
        return np.full(len(rates), 0.5) if self.is_likelihood else rates

    def evaluate(
        self, theta: np.ndarray, seed: int, anchor: np.ndarray | None = None
    ) -> Evaluation:
        """``anchor`` places the nodes and the score route's draws. By default it is ``theta``."""
        anchor = theta if anchor is None else anchor
        if (key := (theta.tobytes(), anchor.tobytes(), seed)) in (latest := self._latest):
            return latest[key]
        if self.replicates:
            parts = [loss.evaluate(theta, seed, anchor).times(w) for w, loss in self._at_replicates]
        else:
            parts = [self.by_row.evaluate(theta, anchor, seed)]
        if len(latest) == _REMEMBERED:
            del latest[next(iter(latest))]
        latest[key] = added(parts)
        return latest[key]

    @cached_property
    def _latest(self) -> dict[tuple[bytes, bytes, int], Evaluation]:
        """Each stage begins where the one before it ended, and differences share their points."""
        return {}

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
        terms = self.by_row.scores(theta, c, directions, seed)
        if self.pairs is None:
            yield from terms
            return
        summed = np.zeros((self.problem.data.num_rows, len(c), directions.shape[1] + 1))
        for owners, values in terms:
            np.add.at(summed, owners, values)
        yield np.arange(len(summed)), summed

    @cached_property
    def traceable(self) -> Traceable:
        block = self.problem.batches.whole(self.problem.laws.block(self.scaling))
        data, pairs = self.problem.data, None if self.pairs is None else self.pairs.draw(0)
        return Traceable(
            integrand=self.integrand,
            sampler=self.pairs if self.pairs is not None and self.pairs.random else None,
            block=block,
            diagonal=Terms(self.by_row.diagonal(data, slice(None), data.weights)),
            fixed_pairs=pairs if pairs is not None and len(pairs.first) else None,
            inlier_shares=self.inlier_shares,
        )


@dataclass(frozen=True, eq=False)
class PenalisedObjective:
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

    def on(self, problem: Problem) -> "PenalisedObjective":
        """The same objective for a problem with other weights, or other entries held."""
        return (
            self
            if problem is self.problem
            else PenalisedObjective(replace(self.loss, problem=problem), self.rates)
        )
