"""A one-sided formula's matrix. We evaluate its factors, which formulaic codes and multiplies."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.materializers.types import FactorValues

from ..._base.errors import listing
from .evaluation import Evaluated
from .parsing import Side
from .values import Values


def _factor(name: str, values: Values) -> Any:
    table = values.table
    if values.are_labels:
        found = table[0].astype("category")
    elif any(dtype.kind in "mM" for dtype in table.dtypes):
        raise ValueError(
            f"'{name}' holds times. Turn them into numbers first, as with "
            "I((t - t.min()) / np.timedelta64(1, 'D'))."
        )
    else:
        found = table[0].astype(float) if values.is_vector else dict(table.astype(float).items())
    return found if values.metadata is None else FactorValues(found, metadata=values.metadata)


def _built(spec: Any, values: Mapping[str, Values], count: int, **options: Any) -> Any:
    factors = {name: _factor(name, own) for name, own in values.items()}
    rows = pd.DataFrame(index=pd.RangeIndex(count))
    try:
        return formulaic.model_matrix(spec, rows, context=factors, **options)
    except DataMismatchWarning as warning:
        lacking = str(warning).partition("{")[2].rpartition("}")[0]
        raise ValueError(f"The levels that C() was given leave out {lacking}.") from None
    except FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated: {error}") from error


@dataclass(frozen=True, eq=False)
class Terms:
    spec: formulaic.ModelSpec  #: it remembers the levels and contrasts of the fitted rows
    evaluated: dict[str, Evaluated]  #: by factor
    rows: pd.DataFrame  #: those rows, with the columns that it reads
    columns: list[str]
    matrix: np.ndarray

    @classmethod
    def of(
        cls,
        side: Side,
        found: Mapping[str, tuple[Evaluated, Values]],
        rows: pd.DataFrame,
        *,
        vet: bool,
        intercept: bool = True,
    ) -> "Terms":
        """Without an ``intercept``, factors keep the contrasts that they have beside one."""
        evaluated = {name: found[name][0] for name in side.factors}
        values = {name: found[name][1] for name in side.factors}
        # A stored fit may have given a level that C() leaves out no column, as it does the first.
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error" if vet else "ignore", DataMismatchWarning)
            matrix = _built(side.terms, values, len(rows), na_action="ignore")
        spec = matrix.model_spec
        columns = [name for name in spec.column_names if intercept or name != "Intercept"]
        variables = dict.fromkeys(n for e in side.factors.values() for n in e.variables)
        numbers = np.ascontiguousarray(matrix[columns].to_numpy(float))
        return cls(spec, evaluated, rows[list(variables)], columns, numbers)

    @cached_property
    def variables(self) -> list[str]:
        return list(self.rows.columns)

    @cached_property
    def _levels(self) -> dict[str, list]:
        return {factor.expr: list(own.levels) for factor, own in self.spec.factor_contrasts.items()}

    @cached_property
    def factors(self) -> list[str]:
        """The variables each of whose values is a level, wherever they are used."""
        others = {
            variable
            for name, own in self.evaluated.items()
            for variable in own.expression.variables
            if name not in self._levels or own.table[0].nunique() != own.rows[variable].nunique()
        }
        return [name for name in self.variables if name not in others]

    @property
    def by_term(self) -> dict[str, list[int]]:
        """The positions of each term's columns. The intercept is no term."""
        names, columns = self.spec.column_names, self.columns
        return {
            str(term): [columns.index(names[j]) for j in places]
            for term, places in self.spec.term_indices.items()
            if str(term) != "1" and places
        }

    def of_values(self, values: Mapping[str, Values], count: int) -> np.ndarray:
        """The matrix of any rows, from their factors."""
        own = {name: values[name] for name in self.evaluated}
        for name, levels in self._levels.items():
            codes, labels = own[name].table[0].factorize()
            if new := sorted(set(labels.tolist()) - set(levels), key=str):
                raise ValueError(
                    f"'{name}' has the new level {listing(map(repr, new))}, which has no "
                    f"coefficient. The fit knows {listing(map(repr, levels))}."
                )
            places = np.array([levels.index(label) for label in labels.tolist()])
            coded = pd.Categorical.from_codes(places[codes], levels)
            own[name] = own[name]._replace(table=pd.DataFrame({0: coded}))
        return np.ascontiguousarray(_built(self.spec, own, count)[self.columns].to_numpy(float))

    def __call__(self, rows: pd.DataFrame) -> np.ndarray:
        """For rows that were moved from fitted ones."""
        values = {name: own(rows, "moved") for name, own in self.evaluated.items()}
        return self.of_values(values, len(rows))

    @property
    def is_pooled(self) -> bool:
        return any(own.is_pooled for own in self.evaluated.values())

    def _alone(self, rows: pd.DataFrame) -> np.ndarray:
        return self.of_values({n: own.alone(rows) for n, own in self.evaluated.items()}, len(rows))

    @cached_property
    def _bare(self) -> dict[str, list[int]]:
        """The numeric variables that are inside no function, with the columns that they scale."""
        found, inside = dict[str, list[int]](), set[str]()
        for term in self.spec.terms:
            for name in (factor.expr for factor in term.factors if factor.expr in self.evaluated):
                if self.evaluated[name].expression.code is None and name not in self._levels:
                    found.setdefault(name, []).extend(self.by_term.get(str(term), ()))
                else:
                    inside.update(self.evaluated[name].expression.variables)
        return {name: columns for name, columns in found.items() if name not in inside}

    @cached_property
    def _multipliers(self) -> np.ndarray | None:
        """The matrix with those variables at 1, if any of them multiplies something else."""
        kinds = [{factor.expr in self._bare for factor in term.factors} for term in self.spec.terms]
        ones = dict.fromkeys(self._bare, 1.0)
        return self._alone(self.rows.assign(**ones)) if {True, False} in kinds else None

    def altered(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The matrix of some fitted rows, with these values of the numeric variables.

        A value that was missing stays so.
        """
        before = {name: self.rows[name].iloc[rows] for name in self.variables if name in values}
        given = {name: np.where(old.isna(), np.nan, values[name]) for name, old in before.items()}
        if all(
            name in self._bare
            or np.array_equal(given[name], old.to_numpy(float, na_value=np.nan), equal_nan=True)
            for name, old in before.items()
        ):
            # Formulaic would take milliseconds, even for a few rows.
            if self._multipliers is None:
                matrix = self.matrix[rows]
                matrix[:, [j for columns in self._bare.values() for j in columns]] = 1
            else:
                matrix = self._multipliers[rows]
            for name, columns in self._bare.items():
                matrix[:, columns] *= given[name][:, None]
            return matrix
        typed = {name: pd.Series(given[name]).astype(old.dtype) for name, old in before.items()}
        return self._alone(self.rows.iloc[rows].reset_index(drop=True).assign(**typed))
