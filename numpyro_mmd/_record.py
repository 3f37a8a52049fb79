"""An estimate together with the model and the data that it came from."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from ._analysis import suspects
from ._analysis.names import Names, from_frames, row_index
from ._base.errors import CHANGED, MMDWarning
from ._base.types import Arguments, Params
from ._covariance.sandwich import Sandwich
from ._fit import pipeline
from ._fit.estimate import Estimate, Fitted, Settings
from ._inference.clusters import check_count, clusters_of
from ._inference.multilevel import MultilevelApproximation
from ._inference.normal import Approximation, sandwich_of
from ._inference.posterior import Posterior
from ._inference.reach import trusted_share
from ._jax.devices import COPY_LIMIT
from ._jax.internals import outside_any_trace
from ._jax.precision import precise
from ._model.arguments import kept
from ._model.formula.design import Design
from ._model.formula.model import Regression, axis_labels
from ._model.frames import check_indexes
from ._model.source import Source
from ._objective.algebra import make_problem
from ._objective.context import run_context
from ._objective.options import Options
from ._objective.problem import Problem
from ._objective.routes import integrand_of
from ._simulation.emulator import emulated
from ._simulation.sampler import reference_draw_of
from ._stages.screening.report import Suspect

#: The loss is reproduced to this relative accuracy on any machine, and by any version of JAX.
_REPRODUCED = 1e-6


class OtherModel(ValueError):
    """A stored fit was given another model. The argument says what this one does differently."""

    def __str__(self) -> str:
        return f"This model is not the one that was fitted: it {self.args[0]}."


def _checksum(arguments: Arguments) -> list[int]:
    """Of the arrays that were too large to copy, and that the caller can still change."""
    large = [
        a
        for a in jax.tree.leaves(arguments)
        if isinstance(a, np.ndarray) and a.nbytes >= COPY_LIMIT
    ]
    return [zlib.crc32(a.ravel(order="K").data) for a in large]


@dataclass(frozen=True, eq=False)
class FitRecord:
    """Its fields are plain values, which pickle. The live objective is built again on demand."""

    source: Source
    options: Options
    arguments: Arguments
    settings: Settings
    estimate: Estimate
    clusters: np.ndarray | None = None  #: (n, T) codes, if the errors allow for them
    crossing: np.ndarray | None = None  #: the same, of a second way of clustering

    @classmethod
    def run(
        cls, source: Source, options: Options, arguments: Arguments, seed: int, widen: float = 1.0
    ) -> "FitRecord":
        arguments = kept(arguments)
        with run_context(options, seed) as context:
            problem = make_problem(*source.bind(arguments), options.batch_size)
            fitted = pipeline.fit(problem, context._replace(widen=widen))
        record = cls(source, options, arguments, Settings.of(fitted.objective), fitted.estimate)
        vars(record).update(fitted=fitted, checksum=_checksum(arguments))
        for k in suspects.remarked(fitted.estimate):
            figures = record._opposite(k), record.approximation.errors()
            record = record._with(suspects.with_figures(record.fitted, k, *figures))
        return record

    def _with(self, estimate: Estimate) -> "FitRecord":
        """For an estimate that differs only in its words."""
        record = replace(self, estimate=estimate)
        vars(record).update(fitted=self.fitted._replace(estimate=estimate), checksum=self.checksum)
        return record

    def _opposite(self, k: int) -> np.ndarray:
        with run_context(self.options, self.estimate.seed) as context:
            return suspects.opposite(self.as_given(), self.fitted, k, context)

    @cached_property
    def suspects(self) -> tuple[Suspect, ...]:
        """With their shifts."""
        found = list(self.estimate.suspects)
        for k in (k for k, rows in enumerate(self.estimate.suspect_rows) if len(rows)):
            with self.live() as fitted:
                gaps = suspects.scaled_gaps(fitted, self._opposite(k), self.approximation.errors())
            found[k] = found[k]._replace(shift=float(gaps.max()) if gaps.any() else np.nan)
        return tuple(found)

    @property
    def reported(self) -> np.ndarray:
        """The estimates, with NaN for those that are withheld."""
        sites = self.fitted.problem.space.layout.sites()
        return np.where(np.isin(sites, self.estimate.withheld), np.nan, self.estimate.values)

    def __reduce__(self) -> tuple:
        return FitRecord, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def checksum(self) -> list[int]:
        return _checksum(self.arguments)

    @cached_property
    def fitted(self) -> Fitted:
        estimate = self.estimate
        with outside_any_trace(), precise():
            plain = make_problem(*self.source.bind(self.arguments), self.options.batch_size)
            if plain.size != estimate.theta.size:
                raise OtherModel("has another number of parameters")
            problem = plain if estimate.table is None else emulated(plain, estimate.table)
            fitted = Fitted(self.settings.objective(problem, self.options), estimate)
            self.verify(plain, fitted)
        return fitted

    def verify(self, plain: Problem, rebuilt: Fitted) -> None:
        """Refuse another model. The release that made a pickle reproduces its draws and loss."""
        estimate, table = self.estimate, self.estimate.table
        if table and not np.allclose(
            reference_draw_of(plain, table.anchor), table.reference_draw, equal_nan=True
        ):
            raise OtherModel("gives other draws from the same seed")
        found = rebuilt.objective.loss.evaluate(estimate.theta, estimate.seed).sums
        if not np.allclose(found, estimate.sums, rtol=_REPRODUCED, equal_nan=True):
            raise OtherModel("has another loss on the fit's own data")

    def has_its_kernel(self) -> bool:
        """Whether the user's kernel still computes what it did in the fit."""
        before = self.fitted.objective.loss.integrand
        now = integrand_of(self.fitted.problem, self.options.kernel, before.routes)
        old, new = (getattr(i.keyed_kernel.key, "text", i.keyed_kernel.key) for i in (before, now))
        return bool(old == new)

    @contextmanager
    def live(self) -> Iterator[Fitted]:
        """The scope in which to run the model again, once it is known not to have changed."""
        with outside_any_trace(), precise():
            if not (self.has_its_kernel() and self.fitted.problem.program.is_current()):
                raise ValueError(CHANGED)
            if _checksum(self.arguments) != self.checksum:
                raise ValueError(
                    "An argument has been changed in place since the fit. A fit keeps no copy of "
                    f"an array of {COPY_LIMIT // 2**20} MB or more: restore it, or fit again."
                )
            yield self.fitted

    @cached_property
    def plain(self) -> Problem:
        """The fit's problem or, if its law was tabulated, the user's own."""
        return self.fitted.problem if self.estimate.table is None else self.as_given()

    def as_given(self) -> Problem:
        """The user's own problem, with every row. The fit has already warned of its faults."""
        with warnings.catch_warnings(action="ignore", category=MMDWarning):
            return make_problem(*self.source.bind(self.arguments), self.options.batch_size)

    @property
    def params(self) -> Params:
        return self.fitted.problem.space.layout.unravel(self.estimate.values)

    @property
    def design(self) -> Design | None:
        """If the fit comes from a formula."""
        return self.source.model.design if isinstance(self.source.model, Regression) else None

    @property
    def ways(self) -> tuple[np.ndarray, ...]:
        """Of clustering: none, one or two."""
        return tuple(codes for codes in (self.clusters, self.crossing) if codes is not None)

    def one_way(self, method: str) -> np.ndarray | None:
        if self.crossing is not None:
            raise ValueError(
                f"{method} needs independent sets of rows, and two-way clusters leave none. Use "
                "the fit with one way of clustering."
            )
        return self.clusters

    @cached_property
    def row_index(self) -> pd.Index | None:
        if self.design is not None:
            return self.design.index
        rows = {shape[0] for shape in self.fitted.problem.data.shapes}
        return row_index(self.named_arguments(), rows.pop()) if len(rows) == 1 else None

    @cached_property
    def names(self) -> Names:
        if self.design is not None:
            return axis_labels(self.design)
        return from_frames(self.fitted.problem, self.named_arguments())

    def codes_of(self, labels: Any, name: str) -> np.ndarray:
        if self.design is not None:
            labels = self.design.of_fitted_rows(labels, name)
        check_indexes(self.named_arguments() | {name: labels})
        return clusters_of(labels, self.fitted.problem.program, self.fitted.problem.data, name)

    def clustered(self, ids: Any, other: Any = None) -> "FitRecord":
        codes = self.codes_of(ids, "ids")
        other = None if other is None else self.codes_of(other, "other")
        check_count(codes if other is None else min(codes, other, key=np.max))
        record = replace(self, clusters=codes, crossing=other)
        kept = ("fitted", "checksum", "sandwich", "names")
        vars(record).update({name: value for name, value in vars(self).items() if name in kept})
        found = record.approximation
        for freedom in found.ways if isinstance(found, Approximation) else ():
            freedom.warn_of_absorbed()
        return record

    @cached_property
    def multilevel(self) -> MultilevelApproximation:
        problem, random_effects = self.fitted.problem, self.estimate.random_effects
        assert random_effects is not None
        found = MultilevelApproximation(
            problem, self.estimate.theta, random_effects, self.fitted.without_errors
        )
        if self.clusters is None and problem.data.survey is None:
            return found
        with self.live():
            return found.clustered(self.ways or (random_effects.clusters,))

    @cached_property
    def sandwich(self) -> Sandwich | None:
        if self.estimate.sandwich is not None:
            return self.estimate.sandwich
        with self.live() as fitted:
            return sandwich_of(fitted)

    @cached_property
    def approximation(self) -> Approximation | MultilevelApproximation:
        if self.estimate.random_effects is not None:
            return self.multilevel
        if self.clusters is None:
            return Approximation.of(self.fitted, self.sandwich)
        with self.live() as fitted:
            return Approximation.of(fitted, self.sandwich, self.ways)

    @cached_property
    def trusted_share(self) -> float:
        """Of the spread of the Normal approximation's draws."""
        if not isinstance(found := self.approximation, Approximation) or self.sandwich is None:
            return 1.0
        with self.live() as fitted:
            return trusted_share(fitted, self.sandwich, found.root)

    @property
    def errors_are_ready(self) -> bool:
        """For many parameters they are found on first use, which takes a while."""
        estimate = self.estimate
        found = estimate.sandwich or estimate.random_effects or estimate.exact
        return bool(found) or "approximation" in vars(self)

    @cached_property
    def posterior(self) -> Posterior:
        with self.live() as fitted:
            return Posterior.of(fitted, self.options)

    @property
    def contamination(self) -> float:
        data = self.fitted.problem.data
        counts = data.population.sum(axis=0)
        if not isinstance(given := self.options.contamination, str):
            return max(float(given), float(np.average(1 - data.kept_shares, weights=counts)))
        return float(np.average(self.fitted.outlier_shares, weights=counts))

    def named_arguments(self) -> dict[str, Any]:
        return self.source.named(self.arguments)
