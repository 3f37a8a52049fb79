"""What an expression gives for some rows, in one form."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues

from . import tables

#: Sums in another order differ by less than this share of a column's typical size.
_ROUNDING = 1e-9


class Values(NamedTuple):
    table: pd.DataFrame  #: one column of labels or numbers, or several of numbers
    is_vector: bool = True
    metadata: Any = None  #: formulaic's, which says how to code and name the columns
    #: The rows in which a comparison met a missing value, and so has no answer.
    undecided: np.ndarray | bool = False

    @property
    def are_labels(self) -> bool:
        return self.insists or (self.is_vector and tables.holds_labels(self.table[0]))

    @property
    def insists(self) -> bool:
        """On being a factor, through C()."""
        return self.metadata is not None and self.metadata.kind.value == "categorical"

    @property
    def blanks(self) -> np.ndarray:
        return self.table.isna().any(axis=1).to_numpy() | self.undecided

    @property
    def gaps(self) -> np.ndarray:
        """The rows with a value that is missing or not finite."""
        numbers = self.table.select_dtypes(float).to_numpy(float)
        return self.blanks | np.isinf(numbers).any(axis=1)

    def at(self, rows: Any) -> "Values":
        undecided = np.broadcast_to(self.undecided, len(self.table))[rows]
        return self._replace(
            table=self.table.iloc[rows].reset_index(drop=True), undecided=undecided
        )


def values_of(found: Any, count: int) -> Values:
    metadata = found.__formulaic_metadata__ if isinstance(found, FactorValues) else None
    found = found.__wrapped__ if isinstance(found, FactorValues) else found
    found = [found] * count if pd.api.types.is_scalar(found) else found
    is_vector = not isinstance(found, dict) and np.ndim(found) == 1
    table = pd.DataFrame({0: pd.Series(found)} if is_vector else found)
    if not table.index.equals(pd.RangeIndex(count)):
        raise ValueError("It must give one value for each row, in their order. Make it a column.")
    table = pd.DataFrame({name: tables.plain(table[name]) for name in table}, table.index)
    names = getattr(metadata, "column_names", None)
    return Values(table.set_axis(names, axis=1) if names else table, is_vector, metadata)


def same(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    if first.shape != second.shape:
        return False
    if all(dtype.kind in "biuf" for dtype in (*first.dtypes, *second.dtypes)):
        a, b = (table.to_numpy(float, na_value=np.nan) for table in (first, second))
        size = np.quantile(np.abs(np.where(np.isfinite(b), b, 0)), 0.75, axis=0)
        return np.allclose(a, b, _ROUNDING, _ROUNDING * size, equal_nan=True)
    a, b = (table.to_numpy(object, na_value=None) for table in (first, second))
    return bool(np.all(a == b))
