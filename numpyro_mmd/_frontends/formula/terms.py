"""A one-sided formula's matrix, which formulaic builds, for the fitted rows and for new ones."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError

from ..._core.errors import listing
from . import syntax


def _built(spec: Any, frame: pd.DataFrame, context: Mapping[str, Any], **options: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return formulaic.model_matrix(spec, frame, context=context, **options)
    except FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated: {error}") from error


@dataclass(frozen=True, eq=False)
class Terms:
    spec: formulaic.ModelSpec  #: it remembers the levels, knots and centres of the fitted rows
    context: Mapping[str, Any]
    columns: list[str]
    factors: dict[str, pd.Index]  #: the columns that are used only as factors, with their levels
    variables: list[str]  #: all the columns that it reads

    @classmethod
    def of(
        cls, text: str, frame: pd.DataFrame, context: Mapping[str, Any], *, intercept: bool = True
    ) -> "Terms":
        """Without an ``intercept``, factors keep the contrasts that they have beside one."""
        spec = _built(text, frame, context, na_action="ignore").model_spec
        numeric: dict[str, bool] = {}
        for factor in (factor for term in spec.terms for factor in term.factors):
            own = [factor.expr] if factor.expr in frame else syntax.columns_in(factor.expr, frame)
            for name in own:
                is_factor = factor in spec.factor_contrasts or frame[name].dtype == "category"
                numeric[name] = numeric.get(name, False) or not is_factor
        factors = {n: pd.Categorical(frame[n]).categories for n, is_ in numeric.items() if not is_}
        columns = [name for name in spec.column_names if intercept or name != "Intercept"]
        return cls(spec, context, columns, factors, list(numeric))

    @property
    def by_term(self) -> dict[str, list[int]]:
        """The positions of each term's columns. The intercept is no term."""
        names = self.spec.column_names
        return {
            str(term): [self.columns.index(names[j]) for j in places]
            for term, places in self.spec.term_indices.items()
            if str(term) != "1" and places
        }

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="error", category=DataMismatchWarning):
                return _built(self.spec, frame, self.context)[self.columns].to_numpy(float)
        except DataMismatchWarning as warning:
            for name, levels in self.factors.items():
                if new := sorted(set(frame[name]) - set(levels), key=str):
                    raise ValueError(
                        f"'{name}' has the new level {listing(map(repr, new))}, which has no "
                        f"coefficient. The fit knows {listing(map(repr, levels))}."
                    ) from None
            raise ValueError(f"These rows hold a new level of a factor: {warning}") from None
