"""Cutting a data set into blocks of one size, so that memory is bounded and code compiles once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays import fetch, is_sharded, row_sharding, take, take_inputs, take_local
from .._interface import Array, Data, Inputs

#: About how many numbers a block's largest intermediate array may hold.
BLOCK_BUDGET = 2**21


class Frame(NamedTuple):
    """The kernel sees ``(y - centre) / scale``. Each holds one (rows, d) array per response."""

    centre: tuple[Array, ...]
    scale: tuple[Array, ...]


class Block(NamedTuple):
    inputs: Inputs
    y: tuple[Array, ...]
    weights: Array
    inside: Array
    frame: Frame | None


@dataclass(frozen=True, eq=False)
class Rows:
    """A data set with its frame. ``cost`` is the number of values that one row gives rise to."""

    data: Data
    frame: Frame | None = None
    cost: int = 1
    batch_size: int | None = None
    #: Rows where the model overflows. They get weight 0, and another row's covariates.
    dropped: np.ndarray | None = None

    @property
    def parts(self) -> int:
        sharding = row_sharding(self.data.inputs)
        return self.data.size // sharding.shard_shape((self.data.size,))[0] if sharding else 1

    @property
    def block_size(self) -> int:
        """Rows in a block, on each device."""
        n = self.data.size // self.parts
        limit = min(self.batch_size or n, max(BLOCK_BUDGET // self.cost, 64), 2**15)
        return math.ceil(n / math.ceil(n / limit)) if self.data.sliceable else n

    def with_cost(self, cost: int) -> "Rows":
        return replace(self, cost=cost)

    def whole(self) -> Block:
        data = self.data
        if self.dropped is not None:
            return self.take(np.arange(data.size))
        return Block(data.inputs, data.y, data.weights, data.inside, self.frame)

    def take(self, index: Array) -> Block:
        """Some rows of a sliceable data set."""
        data, source = self.data, index
        weights = take(data.weights, index)
        if self.dropped is not None:
            dropped = take(self.dropped, index)
            source = index + dropped * (np.argmin(self.dropped) - index)
            weights = weights * ~dropped[:, None]
        y, inside, frame = jax.tree.map(
            lambda a: take(a, source), (data.y, data.inside, self.frame)
        )
        return Block(take_inputs(data.inputs, source), y, weights, inside, frame)

    def blocks(self) -> Iterator[tuple[np.ndarray, Block]]:
        """Each block with the numbers of its rows. Padding has the number -1 and weight 0."""
        data, size, parts = self.data, self.block_size, self.parts
        n = data.size // parts
        if size == n and self.dropped is None:
            yield np.arange(data.size), self.whole()
            return
        for first in range(0, n, size):
            local = np.minimum(np.arange(first, first + size), n - 1)
            index = (np.arange(parts)[:, None] * n + local).ravel()
            padding = np.tile(np.arange(first, first + size) >= n, parts)
            if self.dropped is not None and self.dropped[index].any():
                block = self.take(index)
            elif parts > 1:
                block = self._sharded(local, index)
            elif padding.any():
                block = self.take(index)
            else:
                block = self._sliced(slice(first, first + size))
            if padding.any():
                block = block._replace(weights=block.weights * ~padding[:, None])
            yield np.where(padding, -1, index), block

    def _sliced(self, rows: Any, arrays: tuple[Array, ...] | None = None) -> Block:
        data = self.data
        arrays = tuple(a[rows] for a in data.inputs.rows) if arrays is None else arrays
        rest = (data.y, data.weights, data.inside, self.frame)
        return Block(data.inputs._replace(rows=arrays), *jax.tree.map(lambda a: a[rows], rest))

    def _sharded(self, local: np.ndarray, index: np.ndarray) -> Block:
        sharding = row_sharding(self.data.inputs)
        arrays = tuple(
            take_local(a, local, self.parts, sharding) if is_sharded(a) else a[index]
            for a in self.data.inputs.rows
        )
        return self._sliced(index, arrays)

    def collect(self, function: Any) -> Any:
        """A function of a block that returns per-row arrays, applied to every row."""
        result = None
        for index, block in self.blocks():
            part = fetch(function(block))
            if not self.data.sliceable:
                return part
            if result is None:
                n = self.data.size + 1  # The padding goes to the extra row.
                result = jax.tree.map(lambda a, n=n: np.empty((n, *a.shape[1:]), a.dtype), part)
            for whole, piece in zip(jax.tree.leaves(result), jax.tree.leaves(part), strict=True):
                whole[index] = piece
        return jax.tree.map(lambda a: a[:-1], result)
