"""Cutting rows into blocks, so that memory is bounded and code compiles once.

It works on any tree of per-row arrays. A model is either `Sliced` or `Whole`, and no other code
asks which.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .._base.types import Array, Inputs
from . import devices
from .devices import fetch, is_sharded, map_rows, row_sharding, take, take_local, take_rows

#: The most values in a block's largest intermediate array, roughly.
BLOCK_BUDGET = 2**21
#: Rows in a block. Smaller blocks are dominated by call overhead, and larger ones miss the cache.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 64, 2**13
#: A device's blocks are as many times larger as it has this many bytes: 32 times a block's budget.
_BYTES_PER_ROOM = 2**29
#: Block size = the least power of two >= n / 6, which keeps the padding under a quarter.
_MOST_BLOCKS_IN_A_BUCKET = 6
#: A few chosen rows come in a piece of this size, if the data have over _FEW_PIECES times as many.
_PIECE, _FEW_PIECES = 2**10, 4
#: Blocks stay on the device between steps if the data hold fewer numbers than this.
RESIDENT = 2**22
#: Rows in one task of `over_candidates`: the size of a typical random subset.
_TASK_ROWS = 16
#: Tasks in a call = min(_TASK_BUDGET / cost, _MOST_TASKS).
_TASK_BUDGET, _MOST_TASKS = 2**15, 256
#: The most candidates in a call, where each needs all the rows.
_MOST_WHOLE_TASKS = 32

_Tree = TypeVar("_Tree")
#: From the axis of the rows that runs over candidates (None if they share them), thetas (B, p) and
#: a tree of rows, to a tree of arrays (B, rows, ...).
OverCandidates = Callable[[int | None, np.ndarray, Any], Any]


class Piece(NamedTuple):
    """A block that holds some of the rows that were asked for."""

    tree: Any
    size: int  #: its rows, with any padding
    places: slice | np.ndarray  #: of those rows in it
    targets: slice | np.ndarray  #: of those rows among all that were asked for

    def take(self, values: np.ndarray) -> np.ndarray:
        """Of those rows, along the first axis. A shorter array repeats its last."""
        places = self.places
        return values[places if isinstance(places, slice) else np.minimum(places, len(values) - 1)]

    def add(self, values: np.ndarray, out: np.ndarray) -> None:
        """Add the values of those rows to their places, along the last axis."""
        if isinstance(self.places, slice):
            out[..., self.places] += values
        else:
            np.add.at(out.T, self.places, values.T)


def at_least(count: float) -> int:
    """The next power of two."""
    return 2 ** math.ceil(math.log2(count))


def room() -> int:
    """A factor on the size of blocks. On a CPU they fit its cache, and elsewhere its memory."""
    return 2 ** int(math.log2(max((devices.memory() or 0) // _BYTES_PER_ROOM, 1)))


def bucket(num_rows: int) -> int:
    """The block size for ``num_rows``. Similar numbers of rows share it, and so compiled code."""
    size = at_least(num_rows / _MOST_BLOCKS_IN_A_BUCKET)
    return int(np.clip(size, _SMALLEST_BLOCK, _LARGEST_BLOCK * room()))


@dataclass(frozen=True, eq=False)
class Batches(ABC):
    """``cost`` is always the number of intermediate values per row."""

    num_rows: int

    @property
    def parts(self) -> int:
        """The devices that the rows are spread over."""
        return 1

    @abstractmethod
    def block_size(self, cost: int) -> int:
        """Rows in a block, on each device."""

    def rows_at_once(self, wanted: int) -> int:
        """The rows of a block on the host."""
        return self.num_rows

    @abstractmethod
    def rows_computed(self, wanted: int) -> int:
        """The number of rows that are computed when ``wanted`` rows are asked for."""

    @abstractmethod
    def blocks(self, tree: _Tree, cost: int) -> Iterator[tuple[np.ndarray, _Tree]]:
        """Each block with the numbers of its rows. Padding repeats a row, and has the number -1."""

    @abstractmethod
    def covering(self, tree: _Tree, index: np.ndarray) -> tuple[_Tree, np.ndarray]:
        """A block that holds these rows, and their places in it."""

    @abstractmethod
    def pieces(self, tree: Any, index: np.ndarray, cost: int, fixed: int = 1) -> Iterator[Piece]:
        """Blocks that hold these rows between them. A call takes ``fixed`` values for any size."""

    def all_pieces(self, tree: Any, cost: int) -> Iterator[Piece]:
        """The `blocks`."""
        for rows, block in self.blocks(tree, cost):
            yield Piece(block, len(rows), _as_a_slice(np.flatnonzero(rows >= 0)), rows[rows >= 0])

    @abstractmethod
    def whole(self, tree: _Tree) -> _Tree:
        """All rows in one block."""

    @abstractmethod
    def collect(self, function: Callable[[_Tree], Any], tree: _Tree, cost: int) -> Any:
        """A function of a block that returns per-row arrays, applied to every row."""

    @abstractmethod
    def over_candidates(
        self, function: OverCandidates, thetas: np.ndarray, tree: Any, index: np.ndarray, cost: int
    ) -> Any:
        """Per-row results (B, R, ...) from each of B thetas on its own rows ``index`` (B, R)."""

    def without(self, dropped: np.ndarray) -> "Batches | None":
        """Batches in which the model never sees these rows, if there can be such."""
        return None


def assembled(parts: Iterable[tuple[Any, Any]], count: int) -> Any:
    """One tree of arrays with ``count`` rows, from parts that each come with their positions."""
    whole = None
    for index, found in parts:
        if len(index) == count and (index == np.arange(count)).all():
            return found
        if whole is None:
            whole = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), found)
        for target, values in zip(*map(jax.tree.leaves, (whole, found)), strict=True):
            target[index] = values
    return whole


def _as_a_slice(index: np.ndarray) -> slice | np.ndarray:
    """If the rows follow one another, since a slice copies nothing."""
    return slice(index[0], index[-1] + 1) if (np.diff(index) == 1).all() else index


def _in_calls(count: int, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """The tasks of each call, the last repeated to fill it, and how many of them are wanted."""
    for first in range(0, count, size):
        yield np.minimum(np.arange(first, first + size), count - 1), min(size, count - first)


def _joined(results: list[tuple[Any, Any]]) -> Any:
    """Fetching last lets the device work while the host prepares the next task."""
    parts = [jax.tree.map(lambda a, pick=pick: a[pick], fetch(part)) for part, pick in results]
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


class Whole(Batches):
    """For a model that needs all of its rows at once."""

    def block_size(self, cost: int) -> int:
        return self.num_rows

    def rows_computed(self, wanted: int) -> int:
        return self.num_rows

    def blocks(self, tree: _Tree, cost: int) -> Iterator[tuple[np.ndarray, _Tree]]:
        yield np.arange(self.num_rows), tree

    def covering(self, tree: _Tree, index: np.ndarray) -> tuple[_Tree, np.ndarray]:
        return tree, index

    def pieces(self, tree: Any, index: np.ndarray, cost: int, fixed: int = 1) -> Iterator[Piece]:
        yield Piece(tree, self.num_rows, _as_a_slice(index), slice(len(index)))

    def whole(self, tree: _Tree) -> _Tree:
        return tree

    def collect(self, function: Callable[[_Tree], Any], tree: _Tree, cost: int) -> Any:
        return fetch(function(tree))

    def over_candidates(
        self, function: OverCandidates, thetas: np.ndarray, tree: Any, index: np.ndarray, cost: int
    ) -> Any:
        size = np.clip(BLOCK_BUDGET // (_TASK_ROWS * cost * self.num_rows), 1, _MOST_WHOLE_TASKS)
        return _joined([
            (function(None, thetas[tasks], tree), (np.arange(used)[:, None], index[tasks[:used]]))
            for tasks, used in _in_calls(len(thetas), int(size))
        ])  # fmt: skip


@dataclass(frozen=True, eq=False)
class Sliced(Batches):
    """For a model that gives the same laws on any subset of its rows."""

    sharding: Any = None
    batch_size: int | None = None
    #: The row whose values stand in for each row, where the model overflows on some.
    stand_ins: np.ndarray | None = None
    #: The rows of the data that these were taken from, whose compiled code they then share.
    taken_from: int | None = None

    @property
    def parts(self) -> int:
        n = self.num_rows
        return n // self.sharding.shard_shape((n,))[0] if self.sharding else 1

    def _affordable(self, cost: int, wanted: int) -> int:
        affordable = 2 ** int(math.log2(max(BLOCK_BUDGET * room() // cost, _SMALLEST_BLOCK)))
        return min(wanted, affordable, self.batch_size or affordable)

    def block_size(self, cost: int) -> int:
        return self._affordable(cost, bucket(self.num_rows // self.parts))

    def rows_at_once(self, wanted: int) -> int:
        """Sharded rows go together, so that each device can keep to its own."""
        return self.num_rows if self.parts > 1 else min(wanted, self.batch_size or wanted)

    def rows_computed(self, wanted: int) -> int:
        return wanted

    def _take(self, tree: _Tree, index: np.ndarray) -> _Tree:
        index = index if self.stand_ins is None else self.stand_ins[index]
        if self.parts == 1 and isinstance(rows := _as_a_slice(index), slice):
            return map_rows(lambda array: array[rows], tree)
        return take_rows(tree, index)

    def blocks(self, tree: _Tree, cost: int) -> Iterator[tuple[np.ndarray, _Tree]]:
        size, parts = self.block_size(cost), self.parts
        n = self.num_rows // parts
        for first in range(0, n, size):
            wanted = np.arange(first, first + size)
            local = np.minimum(wanted, n - 1)
            index = (np.arange(parts)[:, None] * n + local).ravel()

            def rows_of(array: Array, local: np.ndarray = local, index: np.ndarray = index) -> Any:
                if is_sharded(array):
                    return take_local(parts, self.sharding, array, local)
                return take(array, index)

            replaced = self.stand_ins is not None and (self.stand_ins[index] != index).any()
            block = self._take(tree, index) if replaced or parts == 1 else map_rows(rows_of, tree)
            yield np.where(np.tile(wanted, parts) < n, index, -1), block

    def covering(self, tree: _Tree, index: np.ndarray) -> tuple[_Tree, np.ndarray]:
        size = max(at_least(len(index)), _SMALLEST_BLOCK)
        if size >= 2 * self.num_rows:  # Many rows are wanted more than once.
            size = at_least(self.num_rows)
            return self._take(tree, np.arange(size) % self.num_rows), index
        return self._take(tree, np.resize(index, size)), np.arange(len(index))

    def pieces(self, tree: Any, index: np.ndarray, cost: int, fixed: int = 1) -> Iterator[Piece]:
        if self.parts > 1 and np.array_equal(index, np.arange(self.num_rows)):
            yield from self.all_pieces(tree, cost)
            return
        size = max(at_least(self.taken_from or self.num_rows), _SMALLEST_BLOCK)
        few = len(index) <= _PIECE and size > _FEW_PIECES * _PIECE
        most = _LARGEST_BLOCK * room()
        most = max(most, at_least(fixed)) if len(index) > most else most
        size = self._affordable(cost, _PIECE if few else min(size, most))
        for first in range(0, len(index), size):
            count = len(chunk := index[first : first + size])
            block = self._take(tree, np.resize(chunk, size))
            yield Piece(block, size, slice(count), slice(first, first + count))

    def whole(self, tree: _Tree) -> _Tree:
        return tree if self.stand_ins is None else take_rows(tree, self.stand_ins)

    def collect(self, function: Callable[[_Tree], Any], tree: _Tree, cost: int) -> Any:
        parts = (
            (piece.targets, jax.tree.map(piece.take, fetch(function(piece.tree))))
            for piece in self.all_pieces(tree, cost)
        )
        return assembled(parts, self.num_rows)

    def over_candidates(
        self, function: OverCandidates, thetas: np.ndarray, tree: Any, index: np.ndarray, cost: int
    ) -> Any:
        # Every request is cut into tasks of one shape, so that one compilation serves all.
        filler = index[:, -1:].repeat(-index.shape[1] % _TASK_ROWS, axis=1)
        padded = np.concatenate([index, filler], axis=1)
        rows = padded.reshape(-1, _TASK_ROWS)
        owners = np.repeat(thetas, padded.shape[1] // _TASK_ROWS, axis=0)
        size = min(max(_TASK_BUDGET // cost, _TASK_ROWS), _MOST_TASKS)
        found = _joined([
            (function(0, owners[tasks], take_rows(tree, rows[tasks])), slice(used))
            for tasks, used in _in_calls(len(rows), size)
        ])  # fmt: skip
        return jax.tree.map(
            lambda a: a.reshape(*padded.shape, *a.shape[2:])[:, : index.shape[1]], found
        )

    def of_some(self, count: int) -> "Sliced":
        """For that many of the rows, on the host."""
        return Sliced(count, None, self.batch_size, taken_from=self.taken_from or self.num_rows)

    def without(self, dropped: np.ndarray) -> "Sliced":
        return replace(
            self, stand_ins=np.where(dropped, np.argmin(dropped), np.arange(self.num_rows))
        )


def batches_of(
    inputs: Inputs, num_rows: int, *, sliceable: bool, batch_size: int | None = None
) -> Batches:
    return Sliced(num_rows, row_sharding(inputs), batch_size) if sliceable else Whole(num_rows)
