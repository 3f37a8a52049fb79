"""The user's frame, as the plain pandas columns that a formula is built from."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..._base.errors import listing


def _from_polars(column: Any) -> pd.Series:
    if type(column.dtype).__name__ == "Enum":
        levels = column.dtype.categories.to_list()
        return pd.Series(pd.Categorical(column.to_list(), levels, ordered=True))
    return pd.Series(column.to_numpy())


def as_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        if data.columns.has_duplicates:
            repeated = data.columns[data.columns.duplicated()]
            raise ValueError(f"The frame has more than one column named {listing(repeated)}.")
        return data.rename(columns=str)
    if hasattr(data, "get_columns"):
        return pd.DataFrame({column.name: _from_polars(column) for column in data.get_columns()})
    if isinstance(data, Mapping):
        return pd.DataFrame(dict(data))
    raise ValueError(f"The data must be a pandas or polars frame; got {type(data).__name__}.")


def require(frame: pd.DataFrame, names: Iterable[str]) -> None:
    if lacking := [name for name in names if name not in frame]:
        raise ValueError(
            f"The frame has no column {listing(map(repr, lacking))}. It has {listing(frame)}."
        )


def column_of(frame: pd.DataFrame, given: Any, name: str) -> pd.Series:
    """A column by its name, a Series by its index, or an array by position."""
    if isinstance(given, str):
        require(frame, [given])
        return frame[given]
    if isinstance(given, pd.Series) and not given.index.equals(frame.index):
        if not (given.index.is_unique and frame.index.isin(given.index).all()):
            raise ValueError(f"{name} has another index than the frame. Pass it as a column.")
        return given.loc[frame.index]
    if np.shape(given) != (len(frame),):
        raise ValueError(
            f"{name} must be the name of a column, or have one value for each of the "
            f"{len(frame)} rows; got the shape {np.shape(given)}."
        )
    return given if isinstance(given, pd.Series) else pd.Series(np.asarray(given), frame.index)


def plain(column: pd.Series) -> pd.Series:
    """Of a column without missing values: numbers, booleans, times, or the categories it holds."""
    column = column.infer_objects()
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if (kind := column.dtype.kind) in "biuf":
        return column.astype({"b": bool, "f": float}.get(kind, np.int64))
    if pd.api.types.infer_dtype(column) in ("decimal", "mixed-integer-float"):
        return column.astype(float)
    return column if kind in "mM" else column.astype(object).astype("category")


def complete(frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows without a missing value, numbered from 0, and which they are."""
    kept = frame.notna().all(axis=1).to_numpy()
    rows = frame[kept].reset_index(drop=True)
    return pd.DataFrame({name: plain(rows[name]) for name in rows}, rows.index), kept
