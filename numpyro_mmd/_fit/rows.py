"""Evaluating a function of the rows' laws.

A model that is cut gives η by block, and its families alone make the laws: under NumPy if they
have closed forms, and else in code that is compiled once for all models and sizes. Any other
model is compiled whole.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from .._compute.backends import namespace
from .._compute.cache import compiled
from .._compute.devices import fetch
from .._core.data import Block, KernelScaling
from .._core.program import Conditional, Eta, Family, Program, Response
from .._core.types import Inputs
from . import predictors
from .predictors import Jacobian, Rows
from .problem import UNSCALED, Problem

#: The most intermediate values of a family's call, which then stay in the processor's cache.
_BUDGET = 2**18
#: The fewest and the most rows of a compiled call. Small data are padded to that size.
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
#: With fewer rows than this, a NumPy call is mostly overhead.
_FEWEST_HOST_ROWS = 256


@lru_cache(maxsize=64)
def _unnamed(responses: tuple[Response, ...]) -> tuple[Response, ...]:
    return tuple(replace(response, sites=()) for response in responses)


@dataclass(frozen=True)
class Families:
    """The `Laws` of a model that is cut. Theta is each response's predictors."""

    responses: tuple[Response, ...]
    families: tuple[Family, ...]

    @staticmethod
    def of(program: Program) -> "Families":
        """Without the sites' names, so that models share compiled code."""
        return Families(_unnamed(program.responses), program.families)

    @property
    def are_closed(self) -> bool:
        return all(family.is_closed for family in self.families)

    def conditionals(self, theta: Any, inputs: Inputs) -> list[Conditional]:
        on_host = namespace(*theta[0]) is np
        etas = map(Eta, theta, cast(Any, inputs.rows))
        pairs = zip(self.families, etas, strict=True)
        return [family.on_host(eta) if on_host else family.law(eta) for family, eta in pairs]

    def apply(
        self, function: Callable[..., Any], static: tuple, arrays: tuple, cost: int, on_host: bool
    ) -> Any:
        """``function(self, *static, *arrays)``, whose arguments and results lead with the rows."""
        leaves, tree = jax.tree.flatten(arrays)
        n, size = max(map(len, leaves)), 2 ** int(np.log2(max(_BUDGET // cost, 1)))
        if on_host:
            size = max(size, _FEWEST_HOST_ROWS)
            if n <= size:
                return function(self, *static, *arrays)
        else:
            size = int(np.clip(size, _FEWEST_ROWS, _MOST_ROWS))
            function, rows = compiled(1 + len(static))(function), np.arange(n + -n % size) % n
            leaves = [np.take(a, rows, axis=0, mode="clip") for a in leaves]

        def call(first: int) -> Any:
            part = (a if len(a) == 1 else a[first : first + size] for a in leaves)
            return function(self, *static, *jax.tree.unflatten(tree, part))

        parts = [call(first) for first in range(0, n, size)]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:n], *parts)


class Cut(NamedTuple):
    """Some rows at one theta."""

    rows: Rows
    eta: list[Sequence[np.ndarray]]  #: for each response
    jacobians: list[Jacobian]
    block: Block  #: its inputs are what each response's `Eta` gives beside η


def cut_at(problem: Problem, theta: np.ndarray, rows: Rows, scaling: KernelScaling) -> Cut:
    assert problem.predictor is not None
    data, found = problem.data, problem.predictor.at(theta, rows)
    given: Any = tuple(eta.given for eta, _ in found)
    own: Any = [tuple(a if a is None else a[rows] for a in part) for part in (data.y, *scaling)]
    block = Block(
        Inputs(given, ()), own[0], data.weights[rows], data.inside[rows], KernelScaling(*own[1:])
    )
    return Cut(rows, [eta.values for eta, _ in found], [J for _, J in found], block)


def _by_families(
    problem: Problem,
    function: Callable[..., Any],
    static: tuple,
    cut: Cut,
    cost: int,
    on_host: bool,
) -> Any:
    families = Families.of(problem.program)
    on_host = on_host and families.are_closed
    return families.apply(function, static, (cut.eta, cut.block), cost, on_host)


def on_the_host(problem: Problem) -> bool:
    return problem.predictor is not None and Families.of(problem.program).are_closed


def blocks(problem: Problem, count: int) -> list[slice]:
    """Of that many rows."""
    return predictors.blocks(count, problem.batches.rows_at_once(predictors.BLOCK))


def each(
    problem: Problem,
    function: Callable[..., Any],
    static: tuple,
    theta: np.ndarray,
    cost: int,
    scaling: KernelScaling = UNSCALED,
    *,
    on_host: bool = True,
) -> Iterator[tuple[np.ndarray, Any]]:
    """``function(laws, *static, theta, block)`` by block, with the rows' numbers: -1 for padding.

    Its results lead with the rows. ``on_host`` says whether it can run under NumPy.
    """
    if problem.predictor is None:
        code = compiled(1 + len(static))(function)
        for index, block in problem.blocks(cost, scaling):
            yield index, fetch(code(problem.program, *static, theta, block))
        return
    for part in blocks(problem, problem.data.num_rows):
        cut = cut_at(problem, theta, part, scaling)
        found = _by_families(problem, function, static, cut, cost, on_host)
        yield np.arange(part.start, part.stop), found


def collect(
    problem: Problem,
    function: Callable[..., Any],
    static: tuple,
    theta: np.ndarray,
    cost: int,
    scaling: KernelScaling = UNSCALED,
    *,
    rows: np.ndarray | None = None,
    on_host: bool = True,
) -> Any:
    """The results of `each` for all rows, or for these."""
    if problem.predictor is None:

        def of_block(block: Block) -> Any:
            return compiled(1 + len(static))(function)(problem.program, *static, theta, block)

        if rows is None:
            return problem.collect(of_block, cost, scaling)
        return problem.collect_rows(of_block, rows, cost, scaling)
    whole, count = None, problem.data.num_rows if rows is None else len(rows)
    for part in blocks(problem, count):
        cut = cut_at(problem, theta, part if rows is None else rows[part], scaling)
        found = _by_families(problem, function, static, cut, cost, on_host)
        if whole is None:
            whole = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), found)
        for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
            target[part] = values
    return whole
