"""A one-sided formula's matrix, which formulaic builds, for the fitted rows and for new ones."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError

from ..._base.errors import listing
from . import syntax


def _hint(text: str, frame: pd.DataFrame) -> str:
    if "offset(" in text:
        return " Pass an offset as regress(..., offset=...)."
    if dotted := [name for name in frame if "." in name and f"`{name}`" not in text]:
        return f" Inside a function, write such a name in backticks: `{dotted[0]}`."
    return ""


def _built(spec: Any, frame: pd.DataFrame, context: Mapping[str, Any], **options: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return formulaic.model_matrix(spec, frame, context=context, **options)
    except FormulaicError as error:
        hint = _hint(spec, frame) if isinstance(spec, str) else ""
        raise ValueError(f"The formula cannot be evaluated: {error}{hint}") from error


@dataclass(frozen=True, eq=False)
class Terms:
    spec: formulaic.ModelSpec  #: it remembers the levels, knots and centres of the fitted rows
    context: Mapping[str, Any]
    rows: pd.DataFrame  #: those rows, with the columns that it reads
    matrix: pd.DataFrame
    factors: dict[str, pd.Index]  #: the columns that are used only as factors, with their levels

    @classmethod
    def of(
        cls, text: str, frame: pd.DataFrame, context: Mapping[str, Any], *, intercept: bool = True
    ) -> "Terms":
        """Without an ``intercept``, factors keep the contrasts that they have beside one."""
        for name in syntax.bare_terms(text, frame):
            if frame[name].dtype.kind in "mM":
                raise ValueError(
                    f"'{name}' holds times. Turn them into numbers first, as with "
                    "(t - t.min()) / np.timedelta64(1, 'D')."
                )
        matrix = _built(text, frame, context, na_action="ignore")
        spec, numeric = matrix.model_spec, dict[str, bool]()
        for factor in (factor for term in spec.terms for factor in term.factors):
            if "^" in factor.expr and factor.expr not in frame:
                raise ValueError(f"In {factor.expr}, write a power with **, since ^ is not one.")
            own = [factor.expr] if factor.expr in frame else syntax.columns_in(factor.expr, frame)
            levels = getattr(spec.factor_contrasts.get(factor), "levels", ())
            for name in own:
                is_factor = frame[name].dtype == "category" or len(levels) == frame[name].nunique()
                numeric[name] = numeric.get(name, False) or not is_factor
        factors = {n: pd.Categorical(frame[n]).categories for n, is_ in numeric.items() if not is_}
        columns = [name for name in spec.column_names if intercept or name != "Intercept"]
        return cls(spec, context, frame[list(numeric)], pd.DataFrame(matrix)[columns], factors)

    @cached_property
    def columns(self) -> list[str]:
        return list(self.matrix.columns)

    @cached_property
    def variables(self) -> list[str]:
        return list(self.rows.columns)

    @property
    def by_term(self) -> dict[str, list[int]]:
        """The positions of each term's columns. The intercept is no term."""
        names, columns = self.spec.column_names, self.columns
        return {
            str(term): [columns.index(names[j]) for j in places]
            for term, places in self.spec.term_indices.items()
            if str(term) != "1" and places
        }

    def _evaluated(self, frame: pd.DataFrame) -> np.ndarray:
        with warnings.catch_warnings(action="error", category=DataMismatchWarning):
            found = _built(self.spec, frame, self.context)[self.columns]
        return np.ascontiguousarray(found.to_numpy(float))

    @cached_property
    def pooled(self) -> list[str]:
        """The columns that depend on other rows, as x - x.mean() does, and keep no constants."""
        try:
            first = self._evaluated(self.rows[:2])
        except (ValueError, DataMismatchWarning):
            return self.columns
        same = np.isclose(first, self.matrix[:2].to_numpy(float), 1e-9, 1e-12).all(axis=0)
        return list(self.matrix.columns[~same])

    @cached_property
    def _bare(self) -> dict[str, list[int]]:
        """The numeric variables that are inside no function, with the columns that they scale."""
        spec, found, inside = self.spec, dict[str, list[int]](), set[str]()
        for term in spec.terms:
            for factor in term.factors:
                if factor.expr in self.rows and factor not in spec.factor_contrasts:
                    found.setdefault(factor.expr, []).extend(self.by_term.get(str(term), ()))
                else:
                    inside.update([factor.expr], syntax.columns_in(factor.expr, self.rows))
        return {name: columns for name, columns in found.items() if name not in inside}

    @cached_property
    def _values(self) -> np.ndarray:
        return np.ascontiguousarray(self.matrix.to_numpy(float))

    @cached_property
    def _multipliers(self) -> np.ndarray | None:
        """The matrix with those variables at 1, if any of them multiplies something else."""
        kinds = [{factor.expr in self._bare for factor in term.factors} for term in self.spec.terms]
        ones = dict.fromkeys(self._bare, 1.0)
        return self._evaluated(self.rows.assign(**ones)) if {True, False} in kinds else None

    def altered(self, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The matrix of some fitted rows, with these values of the numeric variables."""
        given = {name: values[name] for name in self.variables if name in values}
        if all(
            n in self._bare or np.array_equal(v, self.rows[n].to_numpy()[rows])
            for n, v in given.items()
        ):
            # Formulaic would take milliseconds, even for a few rows.
            if self._multipliers is None:
                matrix = self._values[rows]
                matrix[:, [j for columns in self._bare.values() for j in columns]] = 1
            else:
                matrix = self._multipliers[rows]
            for name, columns in self._bare.items():
                matrix[:, columns] *= given[name][:, None]
            return matrix
        typed = {name: value.astype(self.rows[name].dtype) for name, value in given.items()}
        return self(self.rows.iloc[rows].reset_index(drop=True).assign(**typed))

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        if frame[self.variables].equals(self.rows):
            return self._values
        if self.pooled:
            raise ValueError(
                f"{listing(self.pooled)} is computed from all rows together, so it would mean "
                "something else for other values. Use center(x) or scale(x), or make it a column."
            )
        try:
            return self._evaluated(frame)
        except DataMismatchWarning as warning:
            for name, levels in self.factors.items():
                if new := sorted(set(frame[name]) - set(levels), key=str):
                    raise ValueError(
                        f"'{name}' has the new level {listing(map(repr, new))}, which has no "
                        f"coefficient. The fit knows {listing(map(repr, levels))}."
                    ) from None
            raise ValueError(f"These rows hold a new level of a factor: {warning}") from None
