"""Predictors from a model's compiled code, with a dense Jacobian or a matrix-free one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs
from .._core.jacobians import Dense, Factors, Jacobian, Slopes
from .._core.predictors import Eta, Predictor, Rows, numbers, once_if_shared
from .._core.program import Program
from .._jax.batches import RESIDENT, Batches, Piece
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.jaxprs import shapes_of

#: With more parameters than this, a p × p matrix costs more than the steps that it saves.
DENSE_LIMIT = 128
#: Intermediate values for each row and parameter, which sets the size of a compiled call.
_COST = 4
#: A call takes several thetas, up to this many rows in all.
_ROWS_IN_A_CALL, _MOST_THETAS = 2**13, 32
#: The directions in a call, if more than one is wanted: up to `_MANY_DIRECTIONS`, and beyond.
_FEW_DIRECTIONS, _MANY_DIRECTIONS = 8, 32


class RowData(NamedTuple):
    """What a `RowFunction` reads of some rows."""

    inputs: Inputs
    y: tuple[Array, ...] = ()


@dataclass(frozen=True)
class RowFunction:
    """Gives each response's `Eta` as two matrices, (n, k) and (n, j). Equal ones share code."""

    function: Callable[..., list[tuple[Array, Array]]]
    static: tuple

    def __call__(self, theta: Array, rows: RowData) -> tuple[list, list]:
        """η, and then η beside what is given. A response with fewer rows repeats its last."""
        found = self.function(*self.static, theta, rows)
        n = max(len(given) for _, given in found)
        whole = [jnp.concatenate(both, axis=1) for both in found]
        whole = [a if len(a) == n else jnp.pad(a, [(0, n - len(a)), (0, 0)], "edge") for a in whole]
        return [a[:, : eta.shape[1]] for a, (eta, _) in zip(whole, found, strict=True)], whole


def _eta(columns: np.ndarray, k: int) -> Eta:
    """From an array (columns, ..., R)."""
    values = [columns[0], *map(once_if_shared, columns[1:])]
    return Eta(values[:k], values[k:])


@compiled(static=2)
def _linearise(function: RowFunction, axis: int | None, thetas: Array, rows: RowData) -> Any:
    """For each response: J (B, R, k, p), and η with what is given (B, R, ...)."""
    axes: Any = (0, RowData(Inputs(axis, None), axis))  # type: ignore[arg-type]
    return jax.vmap(jax.jacfwd(function, has_aux=True), axes)(thetas, rows)


@dataclass(frozen=True, eq=False)
class Traced(Predictor):
    """Its Jacobian is dense, from one forward pass for each parameter."""

    function: RowFunction
    data: RowData
    batches: Batches
    cost: int  #: of a row

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        stacked, index = np.atleast_2d(thetas), numbers(rows)
        index = np.broadcast_to(index, (len(stacked), index.shape[-1]))
        function, found = partial(_linearise, self.function), list[tuple[Eta, Jacobian]]()
        parts = self.batches.over_candidates(function, stacked, self.data, index, self.cost)
        for J, columns in zip(*parts, strict=True):
            J, columns = (J, columns) if thetas.ndim > 1 else (J[0], columns[0])
            slopes = [Slopes(J[..., j, :], slice(None)) for j in range(J.shape[-2])]
            eta = _eta(np.ascontiguousarray(np.moveaxis(columns, -1, 0)), len(slopes))
            found.append((eta, Dense(thetas.shape, slopes)))
        return found


def _first(count: Array, function: Callable[..., Any], *stacks: Any) -> Any:
    """`jax.lax.map` over the first ``count`` entries, so that one program serves any count."""

    def entry(b: Any) -> Any:
        return jax.tree.map(lambda a: a[b], stacks)

    def step(b: Any, found: Any) -> Any:
        return jax.tree.map(lambda a, new: a.at[b].set(new), found, function(*entry(b)))

    if (size := len(stacks[0])) == 1:
        return jax.tree.map(lambda a: a[None], function(*entry(0)))
    function = jax.jit(function)  # It is then traced once, for its shapes and for the loop.
    shapes = jax.eval_shape(function, *entry(0))
    empty = jax.tree.map(lambda a: jnp.zeros((size, *a.shape), a.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, empty)


@compiled()
def _forward(
    function: RowFunction, count: Array, thetas: Array, rows: RowData, directions: Array
) -> Any:
    """For each response, Jv: (B, k, directions, n)."""

    def at(theta: Array) -> Any:
        def along(v: Array) -> Any:
            return jax.jvp(lambda at: function(at, rows)[0], (theta,), (v,))[1]

        return [move.transpose(2, 0, 1) for move in jax.vmap(along)(directions)]

    return _first(count, at, thetas)


@compiled()
def _backward(
    function: RowFunction, count: Array, thetas: Array, rows: RowData, factors: Any, wanted: Array
) -> Any:
    """Each response's `Eta` (B, columns, n) and, if ``wanted``, Jᵀg from g (B, C, k, n)."""

    def at(theta: Array, factors: Any) -> Any:
        _, pull, columns = jax.vjp(lambda at: function(at, rows), theta, has_aux=True)
        pulled = jax.lax.cond(
            wanted,
            lambda: jax.vmap(lambda g: pull([each.T for each in g])[0])(factors),
            lambda: jnp.zeros((len(factors[0]), theta.size)),
        )
        return [each.T for each in columns], pulled

    return _first(count, at, thetas, factors)


@lru_cache(maxsize=64)
def _widths(function: RowFunction, size: int, tree: Any, leaves: tuple) -> list[int]:
    theta = jax.ShapeDtypeStruct((size,), float)
    found = shapes_of(partial(function), theta, jax.tree.unflatten(tree, leaves))[0]
    return [eta.shape[1] for eta in found]


class _Call(NamedTuple):
    """One piece of the rows, at some of the thetas."""

    which: slice  #: of the thetas
    piece: Piece
    arguments: tuple[Array, Array, RowData]  #: their count, the thetas with padding, and the rows

    @property
    def used(self) -> slice:
        """The thetas that are no padding."""
        return slice(self.which.stop - self.which.start)


@dataclass(frozen=True, eq=False)
class _Passes:
    """A `MatrixFree` predictor at some thetas (B, p) and rows, (R,) or (B, R)."""

    predictor: "MatrixFree"
    thetas: np.ndarray
    index: np.ndarray

    @cached_property
    def _calls(self) -> list[_Call]:
        calls, total = [], len(self.thetas)
        for b, index in enumerate(np.atleast_2d(self.index)):
            for piece in self.predictor.pieces(index.astype(int).tobytes(), self.thetas.shape[1]):
                size = int(np.clip(_ROWS_IN_A_CALL // piece.size, 1, _MOST_THETAS))
                end = total if self.index.ndim == 1 else b + 1
                for first in range(b, end, size):
                    which, thetas = slice(first, min(first + size, end)), self.thetas
                    padded = np.zeros((size, thetas.shape[1]))
                    padded[: which.stop - first] = thetas[which]
                    arguments = np.array(which.stop - first), padded, piece.tree
                    calls.append(_Call(which, piece, arguments))
        return calls

    @cached_property
    def widths(self) -> list[int]:
        """Each response's number of predictors."""
        leaves, tree = jax.tree.flatten(self._calls[0].piece.tree)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)
        return _widths(self.predictor.function, self.thetas.shape[1], tree, shapes)

    def _by_row(self, results: Sequence[list]) -> list[np.ndarray]:
        """From each call's arrays (B, ..., n) to one (..., B, R) for each response."""
        shape = (len(self.thetas), self.index.shape[-1])
        found = [np.empty((*a.shape[1:-1], *shape)) for a in results[0]]
        for call, parts in zip(self._calls, fetch(results), strict=True):
            for whole, part in zip(found, parts, strict=True):
                own = np.moveaxis(part[call.used], 0, -2)
                whole[..., call.which, call.piece.targets] = own[..., call.piece.places]
        return found

    def _zeros(self, call: _Call, count: int) -> list[np.ndarray]:
        return [np.zeros((len(call.arguments[1]), count, k, call.piece.size)) for k in self.widths]

    def columns(self) -> list[np.ndarray]:
        function, no = self.predictor.function, np.array(False)
        return self._by_row(
            [_backward(function, *c.arguments, self._zeros(c, 1), no)[0] for c in self._calls]
        )

    @cached_property
    def _latest(self) -> list[Any]:
        """Each response asks in turn for its share of the same pass."""
        return [None, None]

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        """For each response (k, d, B, R), from directions (d, p)."""
        if not np.array_equal(directions, self._latest[0]):
            d, function, parts = len(directions), self.predictor.function, []
            width = 1 if d == 1 else _FEW_DIRECTIONS if d <= _MANY_DIRECTIONS else _MANY_DIRECTIONS
            for first in range(0, d, width):
                some = np.zeros((width, directions.shape[1]))
                some[: d - first] = directions[first : first + width]
                some = jax.device_put(some)  # Once for all calls.
                found = self._by_row([_forward(function, *c.arguments, some) for c in self._calls])
                parts.append([moves[:, : d - first] for moves in found])
            self._latest[:] = directions, [np.concatenate(a, 1) for a in zip(*parts, strict=True)]
        return self._latest[1]

    def pull(self, t: int, factors: Factors) -> np.ndarray:
        """(C, B, p), from response ``t``'s factors (C, B, R)."""
        count, results = len(next(iter(factors.values()))), []
        width = 2 - count % 2  # The loss has two terms.
        for call in self._calls:
            for some in (slice(first, first + width) for first in range(0, count, width)):
                own = self._zeros(call, width)
                for j, g in factors.items():
                    rows = g[some, call.which, call.piece.targets].swapaxes(0, 1)
                    call.piece.add(rows, own[t][call.used, :, j])
                pulled = _backward(self.predictor.function, *call.arguments, own, np.array(True))
                results.append((some, call, pulled[1]))
        found = np.zeros((count, *self.thetas.shape))
        for some, call, pulled in results:
            found[some, call.which] += fetch(pulled)[call.used].swapaxes(0, 1)
        return found


@dataclass(frozen=True, eq=False)
class Products(Jacobian):
    """Never formed. Each product is a pass through the model."""

    passes: _Passes
    t: int
    overflows: np.ndarray  #: (R,)

    def push(self, directions: np.ndarray) -> list[np.ndarray]:
        moves = self.passes.push(directions.reshape(-1, self.shape[-1]))[self.t]
        lead = np.broadcast_shapes(directions.shape[:-1], self.shape[:-1])
        return [once_if_shared(move.reshape(*lead, -1)) for move in moves]

    def pull(self, factors: Factors) -> np.ndarray:
        *lead, rows = next(iter(factors.values())).shape
        stacked = {j: g.reshape(-1, len(self.passes.thetas), rows) for j, g in factors.items()}
        return self.passes.pull(self.t, stacked).reshape(*lead, -1)

    def without(self, unused: np.ndarray) -> "Products":
        """Another row stands in."""
        if not (replaced := unused & self.overflows).any():
            return self
        index = self.passes.index
        index = np.where(replaced, index[..., [self.overflows.argmin()]], index)
        return replace(self, passes=replace(self.passes, index=index))


@dataclass(frozen=True, eq=False)
class MatrixFree(Predictor):
    function: RowFunction
    data: RowData
    batches: Batches
    cost: int  #: of a row

    @cached_property
    def pieces(self) -> Callable[[bytes, int], list[Piece]]:
        """Of some rows, for a theta of some size. Small data stay on the device between steps."""

        def placed(index: bytes, size: int) -> list[Piece]:
            found = self.batches.pieces(self.data, np.frombuffer(index, int), self.cost, size)
            if self.batches.parts > 1:
                return list(found)
            return [piece._replace(tree=jax.device_put(piece.tree)) for piece in found]

        numbers = sum(np.size(a) for a in jax.tree.leaves(self.data))
        return lru_cache(_MOST_THETAS if numbers < RESIDENT else 1)(placed)

    def at(self, thetas: np.ndarray, rows: Rows) -> list[tuple[Eta, Jacobian]]:
        passes, found = _Passes(self, np.atleast_2d(thetas), numbers(rows)), []
        for t, (columns, k) in enumerate(zip(passes.columns(), passes.widths, strict=True)):
            overflows = ~np.isfinite(columns).all(axis=(0, 1))
            eta = _eta(columns if thetas.ndim > 1 else columns[:, 0], k)
            found.append((eta, Products(thetas.shape, passes, t, overflows)))
        return list(found)


def is_matrix_free(program: Program) -> bool:
    """Whether a dense J would cost too much.

    It takes a pass for each parameter, and each few rows would repeat any factorisation.
    """
    wide = program.layout.size > DENSE_LIMIT
    return bool(wide or program.effects or program.decayed or program.factorises)


def _predictors(program: Program, theta: Array, rows: RowData) -> list[tuple[Array, Array]]:
    return [
        (jnp.stack(values, -1), jnp.stack(given, -1) if given else jnp.zeros((len(values[0]), 0)))
        for values, given in program.predictors(theta, rows.inputs)
    ]


def predictor_of(program: Program, inputs: Inputs, batches: Batches) -> Predictor:
    """Of a model that has families."""
    if (own := program.own_predictor(inputs, batches)) is not None:
        return own
    function, data = RowFunction(_predictors, (program,)), RowData(inputs)
    if is_matrix_free(program):
        width = sum(math.prod(array.shape[1:]) for array in inputs.rows)
        return MatrixFree(function, data, batches, max(width // _COST, 1))
    return Traced(function, data, batches, _COST * program.layout.size)
