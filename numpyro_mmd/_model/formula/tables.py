"""The user's frame, as the plain pandas columns that a formula is built from."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..._base.errors import listing


def _from_polars(column: Any) -> pd.Series:
    dtype, kind = column.dtype, type(column.dtype).__name__
    if kind == "Enum":
        return pd.Series(pd.Categorical(column.to_list(), dtype.categories.to_list(), ordered=True))
    if dtype.is_nested() or kind == "Int128" or (dtype.is_integer() and column.null_count()):
        return pd.Series(column.to_list(), dtype=object)
    found = pd.Series(column.to_numpy(), dtype="category" if kind == "Categorical" else None)
    zone = getattr(dtype, "time_zone", None)
    return found.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else found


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


def absence(lacking: Iterable[str], columns: Iterable[str]) -> ValueError:
    return ValueError(
        f"The frame has no column {listing(map(repr, lacking))}. It has {listing(columns)}."
    )


def require(columns: Collection[str], names: Iterable[str]) -> None:
    if lacking := [name for name in names if name not in columns]:
        raise absence(lacking, columns)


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


def holds_labels(column: pd.Series) -> bool:
    """Of a `plain` column."""
    return column.dtype.kind == "O"


def plain(column: pd.Series) -> pd.Series:
    """As floats, integers, booleans, times, categories, or else objects such as text."""
    if column.dtype == "category":
        return column
    kind, content = column.dtype.kind, pd.api.types.infer_dtype(column)
    if kind == "b" or content == "boolean":
        return column.astype("boolean" if column.hasnans else bool)
    if kind in "iu" or content in ("integer", "integer-na"):
        fits = kind == "i" or not (column.dropna().abs() >= 2**63).any()
        return column.astype(("Int64" if column.hasnans else np.int64) if fits else object)
    if kind == "f" or content in ("floating", "mixed-integer-float", "decimal"):
        return pd.Series(column.to_numpy(float, na_value=np.nan), column.index)
    if kind in "mM" and not isinstance(column.dtype, pd.ArrowDtype):
        return column
    column = column.astype(object).where(column.notna(), np.nan)
    if content in ("date", "datetime", "datetime64"):
        return pd.to_datetime(column)
    if content in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column)
    return column.astype("category") if content in ("period", "interval") else column


def stripped(name: str, column: pd.Series) -> pd.Series:
    """Labels without outer spaces. Numbers among text are text, and "1.0" joins any "1"."""
    is_category = column.dtype == "category"
    content = pd.api.types.infer_dtype(column.cat.categories if is_category else column)
    if content.startswith("mixed") and not all(isinstance(v, Hashable) for v in column):
        raise ValueError(f"'{name}' holds lists or records. Give each field a column of its own.")
    if content not in ("string", "mixed", "mixed-integer"):
        return column
    codes, labels = (column.cat.codes, column.cat.categories) if is_category else column.factorize()
    if not any(isinstance(label, str) for label in labels):
        return column
    spelt = [str(label).strip() for label in labels]
    whole = {f"{text}.0": text for text in spelt if text.lstrip("-").isdigit()}
    places, texts = pd.factorize(np.array([whole.get(text, text) for text in spelt], object))
    codes = np.append(places, -1)[codes]
    if is_category:
        found = pd.Categorical.from_codes(codes, texts, column.cat.ordered)
        # If the order was only alphabetical, the spaces have had a say in it.
        by_default = labels.is_monotonic_increasing and not found.ordered
        return pd.Series(
            found.reorder_categories(sorted(texts)) if by_default else found, column.index
        )
    return pd.Series(np.append(texts, np.nan)[codes], column.index, object)


def rows_of(frame: pd.DataFrame, chosen: np.ndarray, *, pruned: bool = True) -> pd.DataFrame:
    """As `plain` columns, numbered from 0. If ``pruned``, with only the categories they hold."""
    rows = frame[chosen].reset_index(drop=True)
    columns = {name: plain(rows[name]) for name in rows}
    for name in (name for name in rows if pruned and columns[name].dtype == "category"):
        columns[name] = columns[name].cat.remove_unused_categories()
    return pd.DataFrame(columns, rows.index)


def pruned_index(index: pd.Index) -> pd.Index:
    """Without the labels that pandas remembers of rows that are gone."""
    if isinstance(index, pd.MultiIndex):
        levels = [pruned_index(index.get_level_values(k)) for k in range(index.nlevels)]
        return pd.MultiIndex.from_arrays(levels, names=index.names)
    return index.remove_unused_categories() if isinstance(index, pd.CategoricalIndex) else index
