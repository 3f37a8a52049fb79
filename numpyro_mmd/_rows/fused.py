"""The rows' laws where predictor and family are one compiled function of theta.

That serves rows that are sharded or on an accelerator, and models that have no η: per-row latents,
simulators, and distributions that cannot be built again from their arguments. Their rows' terms
stand for predictors, under a family that is the identity.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs
from .._core.data import KernelScaling
from .._core.jacobians import Jacobian
from .._core.predictors import Predictor, Rows
from .._core.program import Conditional, Laws, Program, Response
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._kernels.loss import Integrand
from .._kernels.pairs import Pairs
from . import working
from .fused_loss import FusedLoss
from .laws import RowLaws, RowLoss, Task, seeds_of
from .traced import MatrixFree, RowData, RowFunction, Traced, is_matrix_free
from .working import Detail, InEta

#: Derivatives are mostly wanted for few rows, so their calls are kept small by this least cost.
_LEAST_DERIVATIVE_COST = 512
#: A pass along several directions, or backwards, takes about this many times a row's values.
_PRODUCT_COST = 16
#: A dense Jacobian repeats the work on the shared inputs for each few rows, so it may have no more
#: numbers in them than this.
_SHARED_WORK = 2**10


@dataclass(frozen=True)
class _Joined:
    """The `Laws` that a model's families make of its predictors."""

    program: Program

    @property
    def responses(self) -> tuple[Response, ...]:
        return self.program.responses

    def conditionals(self, theta: Any, inputs: Inputs) -> list[Conditional]:
        pairs = zip(self.program.families, self.program.predictors(theta, inputs), strict=True)
        return [family.law(eta) for family, eta in pairs]


def _own_terms(laws: Laws, detail: Detail, theta: Array, rows: RowData) -> list[tuple[Any, Any]]:
    """Each row's log-likelihood, the roots of its information and its entropy, as far as wanted."""
    found, moves = [], detail in ("scores", "derivatives")
    conditionals = laws.conditionals(theta if moves else jax.lax.stop_gradient(theta), rows.inputs)
    for response, law, y in zip(laws.responses, conditionals, rows.y, strict=True):
        log_prob, entropy, roots = working.terms(response, law, y)
        log_prob, entropy = (jnp.broadcast_to(a, len(y))[:, None] for a in (log_prob, entropy))
        none = log_prob[:, :0]
        found.append({
            "value": (none, log_prob),
            "excess_nll": (none, jnp.hstack([log_prob, entropy])),
            "scores": (log_prob, none),
            "derivatives": (jnp.hstack([log_prob, roots]), entropy),
        }[detail])  # fmt: skip
    return found


@dataclass(frozen=True, eq=False)
class FusedLaws(RowLaws):
    @cached_property
    def _on_device(self) -> dict[int, list]:
        """The inputs of the blocks that have been sent there, by the blocks' size."""
        return {}

    @cached_property
    def _laws(self) -> Laws:
        program = self.program
        return _Joined(program) if program.families and not program.is_explicit else program

    @cached_property
    def _predictors(self) -> dict[Detail, Predictor]:
        program, rows = self.program, RowData(self.data.inputs, self.data.y)
        free = is_matrix_free(program) or sum(map(np.size, rows.inputs.shared)) > _SHARED_WORK
        found: dict[Detail, Predictor] = {}
        for detail in ("value", "excess_nll", "scores", "derivatives"):
            function, cost = RowFunction(_own_terms, (self._laws, detail)), self.cost
            if free:
                found[detail] = MatrixFree(function, rows, self.batches, _PRODUCT_COST * cost)
                continue
            if detail in ("scores", "derivatives"):
                cost = max(cost * program.layout.size, _LEAST_DERIVATIVE_COST)
            found[detail] = Traced(function, rows, self.batches, cost)
        if all(response.informative for response in program.responses):
            found["value"] = found["excess_nll"]  # It costs little more, and saves a compilation.
        return found

    def likelihood(
        self, detail: Detail, thetas: np.ndarray, rows: Rows
    ) -> list[tuple[InEta, Jacobian]]:
        found = []
        for (values, given), jacobian in self._predictors[detail].at(thetas, rows):
            log_prob, roots = [*values, *given][0], [{j: 1.0} for j in range(1, len(values))]
            entropy = given[-1] if detail in ("excess_nll", "derivatives") else None
            found.append((InEta(log_prob, entropy, {0: 1.0}, roots), jacobian))
        return found

    def loss(self, integrand: Integrand, scaling: KernelScaling, pairs: Pairs | None) -> RowLoss:
        return FusedLoss(
            replace(integrand, program=self._laws), scaling, pairs, self, self._on_device
        )

    def each(
        self, task: Task, theta: np.ndarray, rows: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        code, whole = compiled(1 + len(task.static))(task.function), self.block(task.scaling)
        batches = self.batches
        positions = np.arange(batches.num_rows if rows is None else len(rows))
        pieces = batches.all_pieces if rows is None else partial(batches.pieces, index=rows)
        for k, piece in enumerate(pieces(whole, cost=task.cost)):
            more = [task.step] * (task.step is not None)
            more += [] if task.seed is None else [seeds_of(task.seed, k, 1)]
            found = fetch(code(self._laws, *task.static, theta, piece.tree, *more))
            yield positions[piece.targets], jax.tree.map(piece.take, found)
