"""The loss of a model that is cut: each term and its slopes g in η, and then Jᵀg."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs, Kernel
from .._core.data import Block
from .._core.jacobians import Jacobian, combined
from .._core.predictors import BLOCK, Predictor, Rows, numbers
from .._jax.cache import Keyed
from .._jax.keys import as_key
from .._kernels import loss as paper
from .._kernels import slopes
from .._kernels.gradients import Route
from .._kernels.loss import Evaluation, Integrand, Sums, Terms
from .families import Families
from .laws import RowLaws, RowLoss, seeds_of

#: The terms at the latest theta are kept if their Jacobian has at most this many numbers.
_KEPT_NUMBERS = 2**20
#: The most rows of a block, over all the refits that are made at once.
_ROWS_OF_REFITS = 4 * BLOCK
#: A predictor is straight if it leaves its tangent by less than this share of a step's effect.
_STRAIGHT = 1e-6


class Cut(NamedTuple):
    """Some rows. At several thetas, the arrays hold them once for each in turn."""

    eta: list[Sequence[np.ndarray]]  #: for each response
    jacobians: list[Jacobian]
    block: Block  #: its inputs are what each response's `Eta` gives beside η


def rows_of(array: Any, rows: Rows) -> Any:
    """A response with fewer rows than another repeats its last."""
    if isinstance(rows, slice) and rows.stop <= len(array):
        return array[rows]
    return array[np.minimum(numbers(rows), len(array) - 1)]


def cut_at(predictor: Predictor, whole: Block, thetas: np.ndarray, rows: Rows) -> Cut:
    etas: Any
    etas, jacobians = zip(*predictor.at(thetas, rows), strict=True)
    if thetas.ndim > 1:
        rows = np.tile(index := numbers(rows), len(thetas))
        etas = jax.tree.map(lambda a: np.broadcast_to(a, (len(thetas), len(index))).ravel(), etas)
    y, weights, inside, scaling = jax.tree.map(lambda a: rows_of(a, rows), whole[1:])
    given: Any = tuple(eta.given for eta in etas)
    block = Block(Inputs(given, ()), y, weights, inside, scaling)
    return Cut([eta.values for eta in etas], list(jacobians), block)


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
    paired: bool,
    eta: Any,
    anchor: Any,
    block: Block,
    seeds: Array,
) -> list[_Terms]:
    """A term's slopes are in its own row's η alone, so the gradient of the sum holds them all.

    If the rows are ``paired``, each two in turn are a pair, and each has the other's observation.
    """
    integrand = Integrand(families, kernel, routes)
    key = as_key(seeds[0])

    def sums(eta: Any) -> tuple[jax.Array, jax.Array]:
        rows = np.arange(len(block.weights))
        terms = Terms(block.weights, rows, rows ^ 1) if paired else Terms(block.weights)
        values = paper.terms_of(integrand, eta, anchor, block, terms, key, one_sided=True)
        return values[..., :2].sum(axis=(0, 1)), values

    changes, values = jax.jacrev(sums, has_aux=True)(eta)
    return [_Terms(values[:, t], jnp.stack(c).transpose(2, 0, 1)) for t, c in enumerate(changes)]


class _Weighted(NamedTuple):
    """One response's terms in a block, times the rows' weights."""

    values: np.ndarray  #: (3, n)
    slopes: np.ndarray  #: (k, 2, n)

    def gradients(self, c: float) -> dict[int, np.ndarray]:
        """The slopes of c² a - 2c b."""
        return dict(enumerate(c * (c * self.slopes[:, 0] - 2 * self.slopes[:, 1])))


class _Part(NamedTuple):
    """Some terms of the loss."""

    rows: Rows  #: whose laws they hold
    owners: Rows  #: whose observations they hold
    weights: np.ndarray  #: (terms, T)
    first: int  #: the number of the first of them
    paired: bool = False


@dataclass(frozen=True, eq=False)
class CutLoss(RowLoss):
    laws: RowLaws
    predictor: Predictor
    families: Families

    @cached_property
    def _is_by_hand(self) -> bool:
        return self.families.are_closed and slopes.is_by_hand(self.integrand)

    def parts(self, seed: int) -> Iterator[_Part]:
        data = self.laws.data
        for rows in self.laws.blocks(data.num_rows):
            yield _Part(rows, rows, self.diagonal(data, rows, data.weights[rows]), rows.start)
        if self.pairs is None:
            return
        drawn = self.pairs.draw(seed)
        for some in self.laws.blocks(len(drawn.first), BLOCK // 2):
            first, second, between = drawn.select(some)
            rows, owners = np.c_[first, second].ravel(), np.c_[second, first].ravel()
            weights = between.repeat(2)[:, None] * data.weights[rows] * data.weights[owners]
            yield _Part(rows, owners, weights, data.num_rows + 2 * some.start, paired=True)

    def _cut(self, thetas: np.ndarray, part: _Part) -> Cut:
        cut = cut_at(self.predictor, self.laws.block(self.scaling), thetas, part.rows)
        pairs = zip(cut.jacobians, part.weights.T, strict=True)
        return cut._replace(jacobians=[jacobian.without(w == 0) for jacobian, w in pairs])

    def _weighted(self, cut: Cut, anchor: Any, part: _Part, seed: int) -> list[_Weighted]:
        """``anchor`` is None if it is the block's own η."""
        integrand, weights = self.integrand, part.weights
        seeds = seeds_of(seed, part.first, 1 if integrand.exact else len(weights))
        by_hand = self._is_by_hand and not part.paired
        function, static = (
            (_by_hand, (integrand.routes,))
            if by_hand
            else (_by_autodiff, (integrand.keyed_kernel, integrand.routes, part.paired))
        )
        arrays = cut.eta, anchor or (None if by_hand else cut.eta), cut.block, seeds
        cost = integrand.cost if part.paired else integrand.own_cost
        cost = slopes.own_cost(integrand) if by_hand else cost
        found, weighted = self.families.apply(function, static, arrays, cost, by_hand), []
        for (values, changes), w in zip(found, weights.T, strict=True):
            weighted.append(both := _Weighted(values.T * w, changes.transpose(1, 2, 0) * w))
            for each in both if not w.all() else ():
                each[..., w == 0] = 0
        return weighted

    def _terms(
        self, thetas: np.ndarray, anchor: np.ndarray | None, seed: int, factors: Any = None
    ) -> Iterator[tuple[_Part, Cut, list[_Weighted]]]:
        for part in self.parts(seed):
            cut = self._cut(thetas, part)
            still = None if anchor is None else self._cut(anchor, part).eta
            if factors is not None:
                weights = (factors[:, part.owners] * part.weights).reshape(-1, len(cut.eta))
                part = part._replace(weights=weights, first=part.first * len(thetas))
            yield part, cut, self._weighted(cut, still, part, seed)

    @cached_property
    def _latest(self) -> dict[tuple[bytes, int], list]:
        """The value, the scores and the curvature are all wanted at the same theta."""
        return {}

    def _at(self, theta: np.ndarray, seed: int) -> Iterator[tuple[_Part, Cut, list[_Weighted]]]:
        found, width = self._terms(theta, None, seed), 1 if self.predictor.is_linear else theta.size
        if self.pairs is not None or self.laws.data.num_rows * width > _KEPT_NUMBERS:
            return found
        if (key := (theta.tobytes(), seed)) not in self._latest:
            self._latest.clear()
            self._latest[key] = list(found)
        return iter(self._latest[key])

    def _summed(self, parts: Iterator[tuple], shape: tuple[int, ...]) -> Evaluation:
        """At thetas of this shape."""
        lead, count = shape[:-1], len(self.integrand.routes)
        sums, gradients = np.zeros((3, *lead, count)), np.zeros((2, *lead, count, shape[-1]))
        for _, cut, found in parts:
            for t, (jacobian, terms) in enumerate(zip(cut.jacobians, found, strict=True)):
                sums[..., t] += terms.values.reshape(3, *lead, -1).sum(axis=-1)
                factors = {j: g.reshape(2, *lead, -1) for j, g in enumerate(terms.slopes)}
                gradients[..., t, :] += jacobian.pull(factors)
        return Evaluation(Sums(*sums), *gradients)

    def evaluate(self, theta: np.ndarray, anchor: np.ndarray, seed: int) -> Evaluation:
        same = np.array_equal(theta, anchor)
        parts = self._at(theta, seed) if same else self._terms(theta, anchor, seed)
        return self._summed(parts, theta.shape)

    def batch_of_refits(self, most: int) -> int:
        return int(
            np.clip(_ROWS_OF_REFITS // self.laws.blocks(self.laws.data.num_rows)[0].stop, 1, most)
        )

    def reweighted(
        self, thetas: np.ndarray, anchor: np.ndarray | None, factors: np.ndarray, seed: int
    ) -> Evaluation:
        anchors = None if anchor is None else np.broadcast_to(anchor, thetas.shape)
        return self._summed(self._terms(thetas, anchors, seed, factors), thetas.shape)

    def scores(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part, cut, found in self._at(theta, seed):
            scores = np.empty((len(c), directions.shape[1] + 1, len(part.weights)))
            for t, (jacobian, terms) in enumerate(zip(cut.jacobians, found, strict=True)):
                scores[t, :-1] = combined(terms.gradients(c[t]), jacobian.push(directions.T))
                scores[t, -1] = 2 * (c[t] * terms.values[0] - terms.values[1])
            scores[..., ~part.weights.any(axis=1)] = 0
            yield numbers(part.owners), scores.transpose(2, 0, 1)

    def _is_straight(self, theta: np.ndarray, directions: np.ndarray) -> bool:
        """Whether the predictors follow their tangent along a random blend of the directions."""
        step = directions @ np.random.default_rng(0).normal(size=directions.shape[1])
        for part in () if self.predictor.is_linear else self.parts(0):
            here, there = (self.predictor.at(at, part.rows) for at in (theta, theta + step))
            for (before, J), (after, _), w in zip(here, there, part.weights.T, strict=True):
                for a, b, move in zip(before.values, after.values, J.push(step), strict=True):
                    gaps, move = (np.where(w > 0, np.abs(v), 0) for v in (b - a - move, move))
                    if not gaps.max() <= _STRAIGHT * move.max():
                        return False
        return True

    def hessians(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, step: float, seed: int
    ) -> np.ndarray | None:
        """W is a difference of the slopes, over ``step`` times the length of a row's J."""
        if self.pairs is not None or not self._is_straight(theta, directions):
            return None
        found = np.zeros((len(c), *(directions.shape[1],) * 2))
        for part, cut, before in self._at(theta, seed):
            moves = [
                [m if m.shape[-1] == 1 else np.where(w > 0, m, 0) for m in J.push(directions.T)]
                for J, w in zip(cut.jacobians, part.weights.T, strict=True)
            ]
            # No response's terms depend on another's predictors, so all move at once.
            for j in range(max(map(len, moves))):
                own = [t for t, each in enumerate(moves) if j < len(each) and each[j].any()]
                eta: list[Any] = [list(values) for values in cut.eta]
                steps = {t: step * np.sqrt(np.einsum("dn,dn->n", *[moves[t][j]] * 2)) for t in own}
                for t, size in steps.items():
                    eta[t][j] = eta[t][j] + size
                after = self._weighted(cut._replace(eta=eta), cut.eta, part, seed) if own else []
                for t, size in steps.items():
                    change = _Weighted(after[t].values, after[t].slopes - before[t].slopes)
                    sizes = np.where(size > 0, size, np.inf)
                    along = combined(change.gradients(c[t]), moves[t]) / sizes
                    found[t] += along @ np.broadcast_to(moves[t][j], along.shape).T
        return found
