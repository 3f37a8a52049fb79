"""θ̃'s loss for a model that is cut: each row's term and its slopes g in η, and then Jᵀg."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._compute.cache import Keyed
from .._core.data import Block, KernelScaling
from .._core.types import Array, Kernel
from .._paper import loss as paper
from .._paper import slopes
from .._paper.gradients import Route
from .._paper.loss import Evaluation, Integrand, Sums, Terms
from . import rows
from .predictors import Jacobian
from .problem import Problem
from .rows import Cut, Families

#: The terms at the latest theta are kept if there are at most this many rows.
_KEPT_ROWS = 2**20


class _Terms(NamedTuple):
    """Of one response, by row."""

    values: Any  #: (n, 3): ``a``, ``b`` and the constant
    slopes: Any  #: (n, k, 2), of ``a`` and ``b``


def _by_hand(
    families: Families, routes: tuple[Route, ...], eta: Any, anchor: Any, block: Block, seeds: Array
) -> list[_Terms]:
    laws: list[Any] = families.conditionals(eta, block.inputs)
    anchors = laws if anchor is None else families.conditionals(anchor, block.inputs)
    found = []
    for t, (route, response) in enumerate(zip(routes, families.responses, strict=True)):
        y, pair = block.y[t], (laws[t], anchors[t])
        own = slopes.own_terms(route, response, pair, y, block.scaling, t, [*seeds[0], t])
        values, changes = np.empty((3, len(y))), np.empty((len(own.slopes), 2, len(y)))
        values[0], values[1], values[2] = own[:3]
        for change, (of_a, of_b) in zip(changes, own.slopes, strict=True):
            change[0], change[1] = of_a, of_b
        if laws[t].slope is not None:
            changes[0] *= laws[t].slope
        if not (inside := block.inside[:, t]).all():
            values[1:] *= inside
            changes[:, 1] *= inside
        found.append(_Terms(values.T, changes.transpose(2, 0, 1)))
    return found


def _by_autodiff(
    families: Families,
    kernel: Keyed[Kernel],
    routes: tuple[Route, ...],
    eta: Any,
    anchor: Any,
    block: Block,
    seeds: Array,
) -> list[_Terms]:
    """A row's term depends on no other row's η, so the gradient of the sum holds all slopes."""
    integrand = Integrand(families, kernel, routes)
    key = jax.random.wrap_key_data(jnp.asarray(seeds[0]), impl="threefry2x32")

    def sums(eta: Any) -> tuple[jax.Array, jax.Array]:
        terms = Terms(block.weights)
        values = paper.terms_of(integrand, eta, anchor, block, terms, key, one_sided=True)
        return values[..., :2].sum(axis=(0, 1)), values

    changes, values = jax.jacrev(sums, has_aux=True)(eta)
    return [_Terms(values[:, t], jnp.stack(c).transpose(2, 0, 1)) for t, c in enumerate(changes)]


class _Weighted(NamedTuple):
    """One response's terms in a block, times the rows' weights."""

    values: np.ndarray  #: (3, n)
    slopes: np.ndarray  #: (k, 2, n)

    def gradients(self, c: float) -> np.ndarray:
        """(k, n): the slopes of c² a - 2c b."""
        return c * (c * self.slopes[:, 0] - 2 * self.slopes[:, 1])


@dataclass(frozen=True, eq=False)
class RowLoss:
    problem: Problem
    integrand: Integrand
    scaling: KernelScaling

    @cached_property
    def _families(self) -> Families:
        return Families.of(self.problem.program)

    @cached_property
    def on_host(self) -> bool:
        kernel, routes = self.integrand.kernel, self.integrand.routes
        return self._families.are_closed and all(slopes.is_by_hand(r, kernel) for r in routes)

    def _weighted(self, cut: Cut, anchor: Any, seed: int) -> list[_Weighted]:
        """``anchor`` is None if it is the block's own η."""
        integrand, weights = self.integrand, cut.block.weights
        assert isinstance(cut.rows, slice)
        # Each call is seeded by the number of its first row.
        seeds = np.full((1 if integrand.exact else len(weights), 2), seed % 2**32, np.uint32)
        seeds[:, 1] = cut.rows.start + np.arange(len(seeds))
        function, static = (
            (_by_hand, (integrand.routes,))
            if self.on_host
            else (_by_autodiff, (integrand.keyed_kernel, integrand.routes))
        )
        arrays = cut.eta, anchor or (None if self.on_host else cut.eta), cut.block, seeds
        found = self._families.apply(function, static, arrays, integrand.own_cost, self.on_host)
        weighted = []
        for (values, changes), w in zip(found, weights.T, strict=True):
            weighted.append(both := _Weighted(values.T * w, changes.transpose(1, 2, 0) * w))
            for part in both if not w.all() else ():
                part[..., w == 0] = 0
        return weighted

    def _cuts(self, theta: np.ndarray) -> Iterator[Cut]:
        for part in rows.blocks(self.problem, self.problem.data.num_rows):
            cut = rows.cut_at(self.problem, theta, part, self.scaling)
            unused = (cut.block.weights == 0).T
            yield cut._replace(jacobians=list(map(Jacobian.without, cut.jacobians, unused)))

    @cached_property
    def _latest(self) -> dict[tuple[bytes, int], list]:
        """The value, the scores and the curvature are all wanted at the same theta."""
        return {}

    def _at(self, theta: np.ndarray, seed: int) -> Iterator[tuple[Cut, list[_Weighted]]]:
        found = ((cut, self._weighted(cut, None, seed)) for cut in self._cuts(theta))
        problem = self.problem
        if problem.data.num_rows > _KEPT_ROWS // (1 if problem.is_linear else problem.size):
            return found
        if (key := (theta.tobytes(), seed)) not in self._latest:
            self._latest.clear()
            self._latest[key] = list(found)
        return iter(self._latest[key])

    def evaluate(self, theta: np.ndarray, anchor: np.ndarray, seed: int) -> Evaluation:
        parts = self._at(theta, seed) if np.array_equal(theta, anchor) else (
            (cut, self._weighted(cut, still.eta, seed))
            for cut, still in zip(self._cuts(theta), self._cuts(anchor), strict=True)
        )  # fmt: skip
        count = len(self.integrand.routes)
        sums, gradients = np.zeros((3, count)), np.zeros((2, count, theta.size))
        for cut, found in parts:
            for t, (jacobian, terms) in enumerate(zip(cut.jacobians, found, strict=True)):
                sums[:, t] += terms.values.sum(axis=1)
                gradients[:, t] += jacobian.pull(list(terms.slopes))
        return Evaluation(Sums(*sums), *gradients)

    def scores(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`Loss.scores`."""
        for cut, found in self._at(theta, seed):
            assert isinstance(cut.rows, slice)
            index = np.arange(cut.rows.start, cut.rows.stop)
            scores = np.empty((len(index), len(c), directions.shape[1] + 1))
            for t, (jacobian, terms) in enumerate(zip(cut.jacobians, found, strict=True)):
                scores[:, t, :-1] = _along(jacobian.push(directions), terms.gradients(c[t]))
                scores[:, t, -1] = 2 * (c[t] * terms.values[0] - terms.values[1])
            yield index, scores

    def hessians(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, step: float, seed: int
    ) -> np.ndarray:
        """JᵀWJ along the directions, (T, d, d): the whole Hessian, if the predictors are linear.

        W is a difference of the slopes, over ``step`` times the length of a row's J.
        """
        found = np.zeros((len(c), *(directions.shape[1],) * 2))
        for cut, before in self._at(theta, seed):
            for t, jacobian in enumerate(cut.jacobians):
                moves, centre = jacobian.push(directions), before[t].gradients(c[t])
                for j, move in enumerate(moves):
                    length = np.sqrt(np.einsum("nd,nd->n", move, move))
                    if not length.any():
                        continue
                    eta: list[Any] = [list(values) for values in cut.eta]
                    eta[t][j] = eta[t][j] + step * length
                    after = self._weighted(cut._replace(eta=eta), cut.eta, seed)[t].gradients(c[t])
                    change = (after - centre) / np.where(length > 0, step * length, np.inf)
                    changes = _along(moves, change)
                    found[t] += changes.T @ np.broadcast_to(move, changes.shape)
        return found


def _along(moves: Sequence[np.ndarray], slopes: np.ndarray) -> np.ndarray:
    """Σⱼ gⱼ Jⱼv by row, (n, d)."""
    found = slopes[0][:, None] * moves[0]
    for slope, move in zip(slopes[1:], moves[1:], strict=True):
        found += slope[:, None] * move
    return found
