"""The loss where predictor and family are fused: each block is summed on its own device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._base.types import Array
from .._core.data import Block
from .._jax import devices
from .._jax.batches import BLOCK_BUDGET, RESIDENT, bucket
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._kernels import loss as paper
from .._kernels.loss import Evaluation, Integrand, Terms, added
from .._kernels.pairs import PairList
from .laws import RowLaws, RowLoss

#: On an accelerator, the blocks stay there if the data hold a number for this many of its bytes.
_BYTES_PER_NUMBER = 64
#: Pairs in a chunk: if there are hardly any, and at most.
_SMALL_CHUNK, _LARGEST_CHUNK = 2**7, 2**13
_HARDLY_ANY_PAIRS = 8 * _SMALL_CHUNK
#: Scores are found along this many directions at a time, which bounds their memory.
_DIRECTIONS_AT_ONCE = 32
#: The most numbers in the blocks of the refits that a device makes at once.
_REFIT_BUDGET = 4 * BLOCK_BUDGET

_evaluate = compiled()(paper.evaluate)
_pair_scores = compiled()(paper.pair_scores)


class Part(NamedTuple):
    """A block with the terms to sum in it."""

    owners: np.ndarray  #: for each term, the row whose observation it holds
    block: Block
    terms: Terms
    seed: np.ndarray


@compiled()
def _reweighted(
    integrand: Integrand,
    thetas: Array,
    anchor: Array | None,
    factors: Array,
    block: Block,
    terms: Terms,
    seed: Array,
) -> Evaluation:
    def one(theta: Array, factor: Array) -> Evaluation:
        weighted = terms._replace(weights=terms.weights * factor)
        at = theta if anchor is None else anchor
        return paper.evaluate(integrand, theta, at, block, weighted, seed)

    return jax.vmap(one)(thetas, factors)


@dataclass(frozen=True, eq=False)
class FusedLoss(RowLoss):
    laws: RowLaws
    on_device: dict[int, list]

    @property
    def _cost(self) -> int:
        # A row's covariates are read but not multiplied up.
        return max(self.integrand.own_cost, self.laws.data.row_width // 4)

    def _diagonal_parts(self) -> Iterator[tuple[np.ndarray, Block, Terms]]:
        """Padding has the number -1 and weight 0."""
        data = self.laws.data
        for index, block in self.laws.batches.blocks(self.laws.block(self.scaling), self._cost):
            block = block._replace(weights=data.weights[index] * (index >= 0)[:, None])
            yield index, block, Terms(self.diagonal(data, index, block.weights))

    @cached_property
    def _resident(self) -> list[tuple[np.ndarray, Block, Terms]] | None:
        data = self.laws.data
        limit = max(RESIDENT, (devices.memory() or 0) // _BYTES_PER_NUMBER)
        if data.num_rows * data.row_width >= limit or self.laws.batches.parts > 1:
            return None
        indices, blocks, terms = zip(*self._diagonal_parts(), strict=True)
        # The stages change the bandwidths and the weights, but the covariates are sent only once.
        if (size := len(indices[0])) not in (kept := self.on_device):
            kept[size] = jax.device_put([block.inputs for block in blocks])
        blocks = [b._replace(inputs=inputs) for b, inputs in zip(blocks, kept[size], strict=True)]
        return list(zip(indices, *jax.device_put((blocks, terms)), strict=True))

    def _off_diagonal_parts(self, drawn: PairList) -> Iterator[tuple[np.ndarray, Block, Terms]]:
        rows = self.laws.block(self.scaling)
        # Each pair gives two terms, and each term two rows.
        size = int(np.clip(BLOCK_BUDGET // (4 * self.integrand.cost), _SMALL_CHUNK, _LARGEST_CHUNK))
        size = min(size, bucket(self.laws.data.num_rows) ** 2)
        for pairs in drawn.chunks(_SMALL_CHUNK if len(drawn.first) <= _HARDLY_ANY_PAIRS else size):
            both = np.concatenate([pairs.first, pairs.second])
            block, places = self.laws.batches.covering(rows, both)
            weights = self.laws.data.weights[both]
            first, second = np.split(np.arange(len(both)), 2)
            terms = paper.off_diagonal_terms(weights, first, second, pairs.weights)
            owners = both[terms.right]
            yield owners, block, Terms(terms.weights, places[terms.left], places[terms.right])

    def parts(self, seed: int) -> Iterator[Part]:
        groups: list[Iterable] = [self._resident or self._diagonal_parts()]
        if self.pairs is not None:
            groups.append(self._off_diagonal_parts(self.pairs.draw(seed)))
        for k, (owners, block, terms) in enumerate(part for group in groups for part in group):
            yield Part(owners, block, terms, np.array([seed % 2**32, k], np.uint32))

    def evaluate(self, theta: np.ndarray, anchor: np.ndarray, seed: int) -> Evaluation:
        return added(_evaluate(self.integrand, theta, anchor, *p[1:]) for p in self.parts(seed))

    @property
    def _devices(self) -> list[Any]:
        """Refits are spread over the local devices, unless the rows are."""
        return jax.local_devices()[: None if self.laws.batches.parts == 1 else 1]

    def batch_of_refits(self, most: int) -> int:
        values = self.integrand.cost * self.laws.batches.block_size(self._cost)
        return int(np.clip(_REFIT_BUDGET // values, 1, most)) * len(self._devices)

    def reweighted(
        self, thetas: np.ndarray, anchor: np.ndarray | None, factors: np.ndarray, seed: int
    ) -> Evaluation:
        place: Any = np.asarray
        if len(self._devices) > 1:
            mesh = Mesh(np.array(self._devices), "refits")
            place = partial(jax.device_put, device=NamedSharding(mesh, PartitionSpec("refits")))
        return added(
            _reweighted(self.integrand, place(thetas), anchor, place(factors[:, p.owners]), *p[1:])
            for p in self.parts(seed)
        )

    def scores(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count = directions.shape[1]
        width = min(count, _DIRECTIONS_AT_ONCE)
        directions = np.pad(directions, [(0, 0), (0, -count % width)])
        movable = self._resident is None and self.laws.batches.parts == 1
        for owners, *rows in self.parts(seed):
            rows = jax.device_put(rows) if movable else rows  # Once, for several calls.
            found = [
                fetch(_pair_scores(self.integrand, theta, c, columns, *rows))
                for columns in np.split(directions, directions.shape[1] // width, axis=1)
            ]
            along = np.concatenate([each[..., :-1] for each in found], axis=-1)
            yield owners, np.append(along[..., :count], found[0][..., -1:], axis=-1)
