"""The one interface through which every stage evaluates the rows' laws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core import predictors
from .._core.data import Block, Data, KernelScaling
from .._core.jacobians import Jacobian
from .._core.predictors import BLOCK, Rows
from .._core.program import Program
from .._jax.batches import BLOCK_BUDGET, Batches, assembled, at_least
from .._kernels import loss as paper
from .._kernels.loss import Evaluation, Integrand
from .._kernels.pairs import Pairs
from . import working
from .tangents import Tangents
from .working import Detail, InEta

UNSCALED = KernelScaling((), ())
#: With this many numbers at a time, the arithmetic stays in the processor's cache.
_TILE = 2**16


class Task(NamedTuple):
    """``function(laws, *static, theta, block)``, whose results lead with the rows.

    It may only ask ``laws`` for its `Laws`, since its theta may be the rows' predictors.
    """

    function: Callable[..., Any]
    static: tuple = ()
    cost: int = 1  #: intermediate values per row
    scaling: KernelScaling = UNSCALED
    on_host: bool = True  #: whether it can run under NumPy
    step: np.ndarray | None = None  #: a change of theta, which the function gets after its block
    seed: int | None = None  #: the function then gets seeds (rows, 2) last, and may use the first


@dataclass(frozen=True, eq=False)
class RowLoss(ABC):
    """The paper's loss, summed over the rows or their pairs."""

    integrand: Integrand
    scaling: KernelScaling
    pairs: Pairs | None

    def diagonal(self, data: Data, rows: Rows, weights: Any) -> Any:
        """The weights of the pairs (i, i)."""
        if self.pairs is None:
            return weights
        return paper.diagonal_weights(weights, data.counts[rows], self.pairs.diagonal[rows])

    @abstractmethod
    def evaluate(self, theta: np.ndarray, anchor: np.ndarray, seed: int) -> Evaluation:
        """``anchor`` places the nodes and the score route's draws."""

    @abstractmethod
    def batch_of_refits(self, most: int) -> int:
        """How many thetas `reweighted` should get, if ``most`` would do for one device."""

    @abstractmethod
    def reweighted(
        self, thetas: np.ndarray, anchor: np.ndarray | None, factors: np.ndarray, seed: int
    ) -> Evaluation:
        """At each of B thetas, under its own factors (B, n, T or 1) on the observations."""

    @abstractmethod
    def scores(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows whose observations some terms hold, and those terms of `Loss.scores`."""

    def hessians(
        self, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, step: float, seed: int
    ) -> np.ndarray | None:
        """JᵀWJ along the directions, (T, d, d), if that is the whole Hessian."""
        return None


@dataclass(frozen=True, eq=False)
class RowLaws(ABC):
    """`CutLaws` run predictor and family in turn, and `FusedLaws` as one compiled function."""

    program: Program
    data: Data
    batches: Batches

    @property
    def on_host(self) -> bool:
        """Whether the laws are closed forms under NumPy, so that no task needs compiling."""
        return False

    @cached_property
    def cost(self) -> int:
        """How many numbers one row's likelihood takes. Its derivatives take p times as many."""
        pairs = zip(self.program.responses, self.data.y, strict=True)
        return sum(working.cost(response, y.shape[1]) for response, y in pairs)

    def blocks(self, count: int, size: int = BLOCK) -> list[slice]:
        """Of that many rows."""
        return predictors.blocks(count, self.batches.rows_at_once(size))

    def tiles(self, num_thetas: int, cost: int) -> list[tuple[slice, slice]]:
        """Some thetas and some rows at a time, where a row at a theta takes ``cost`` numbers."""
        size = self.program.layout.size  # Each block repeats the work on theta.
        rows = self.blocks(
            self.data.num_rows, min(max(BLOCK, at_least(size)), 4 * BLOCK_BUDGET // cost)
        )
        at_once = max(_TILE // (cost * max(rows[0].stop, size)), 1)
        return [(some, part) for part in rows for some in predictors.blocks(num_thetas, at_once)]

    def block(self, scaling: KernelScaling = UNSCALED) -> Block:
        """Every row."""
        data = self.data
        return Block(data.inputs, data.y, data.weights, data.inside, scaling)

    @abstractmethod
    def likelihood(
        self, detail: Detail, thetas: np.ndarray, rows: Rows
    ) -> list[tuple[InEta, Jacobian]]:
        """For each response, with the shapes of `Predictor.at`."""

    @abstractmethod
    def loss(self, integrand: Integrand, scaling: KernelScaling, pairs: Pairs | None) -> RowLoss:
        """Of θ̂ with ``pairs``, and else of θ̃."""

    @abstractmethod
    def each(
        self, task: Task, theta: np.ndarray, rows: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Its results by block, on all rows or on these, each with its positions among them.

        A response with fewer rows than another has no results beyond them, or meaningless ones.
        """

    def collect(self, task: Task, theta: np.ndarray, rows: np.ndarray | None = None) -> Any:
        """The results of `each`, put together."""
        count = self.data.num_rows if rows is None else len(rows)
        return assembled(self.each(task, theta, rows), count)

    def tangents_at(self, theta: np.ndarray) -> Tangents | None:
        """If the predictors seem to be linear, and it saves work to take them so."""
        return None

    def hold_at(self, theta: np.ndarray) -> bool:
        """Whether the model itself has these laws in every row."""
        return True


def seeds_of(seed: int, first: int, count: int) -> np.ndarray:
    """(count, 2). A call is seeded by its first row, so that no two calls share their draws."""
    return np.c_[np.full(count, seed % 2**32), first + np.arange(count)].astype(np.uint32)
