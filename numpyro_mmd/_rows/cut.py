"""The rows' laws where a model is cut: its predictor gives η and J, and its families the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.data import KernelScaling
from .._core.jacobians import Jacobian
from .._core.predictors import Predictor, Rows, numbers
from .._kernels.loss import Integrand
from .._kernels.pairs import Pairs
from .cut_loss import CutLoss, cut_at, rows_of
from .families import Families
from .laws import RowLaws, RowLoss, Task, seeds_of
from .tangents import Tangents, agree
from .traced import predictor_of
from .working import Detail, InEta


@dataclass(frozen=True, eq=False)
class CutLaws(RowLaws):
    #: If given, the predictors are taken to be linear, which the solution must then confirm.
    tangents: Tangents | None = None

    @cached_property
    def families(self) -> Families:
        return Families.of(self.program)

    @cached_property
    def _exact(self) -> Predictor:
        return predictor_of(self.program, self.data.inputs, self.batches)

    @cached_property
    def predictor(self) -> Predictor:
        if self.tangents is None:
            return self._exact
        return self.tangents.of(self._exact, self.data.inputs, self.data.num_rows)

    @property
    def on_host(self) -> bool:
        return self.families.are_closed

    def likelihood(
        self, detail: Detail, thetas: np.ndarray, rows: Rows
    ) -> list[tuple[InEta, Jacobian]]:
        return [
            (self.families.likelihood(t, detail, eta, rows_of(self.data.y[t], rows)), jacobian)
            for t, (eta, jacobian) in enumerate(self.predictor.at(thetas, rows))
        ]

    def loss(self, integrand: Integrand, scaling: KernelScaling, pairs: Pairs | None) -> RowLoss:
        return CutLoss(integrand, scaling, pairs, self, self.predictor, self.families)

    def each(
        self, task: Task, theta: np.ndarray, rows: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        on_host, whole = task.on_host and self.on_host, self.block(task.scaling)
        for part in self.blocks(self.data.num_rows if rows is None else len(rows)):
            cut = cut_at(self.predictor, whole, theta, part if rows is None else rows[part])
            arrays: list[Any] = [cut.eta, cut.block]
            if task.step is not None:
                arrays.append([jacobian.push(task.step) for jacobian in cut.jacobians])
            if task.seed is not None:
                arrays.append(seeds_of(task.seed, part.start, part.stop - part.start))
            found = self.families.apply(task.function, task.static, (*arrays,), task.cost, on_host)
            yield numbers(part), found

    def tangents_at(self, theta: np.ndarray) -> Tangents | None:
        if self._exact.is_linear or self.program.effects or self.program.decayed:
            return None
        return Tangents.if_linear(self._exact, self.data.inputs, self.data.num_rows, theta)

    def hold_at(self, theta: np.ndarray) -> bool:
        if self.tangents is None:
            return True
        rows, used = np.flatnonzero(~self.data.dropped), self.data.weights.max(axis=1) > 0
        parts = (rows[part] for part in self.blocks(len(rows)))
        return all(agree(self._exact, self.predictor, theta, part, used[part]) for part in parts)
