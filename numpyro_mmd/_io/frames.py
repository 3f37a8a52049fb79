"""Pandas objects as plain values, and back."""

from typing import Any

import numpy as np
import pandas as pd


def _of_column(values: Any) -> dict[str, Any]:
    values = pd.Series(values)
    dtype, array = values.dtype, values.array
    if isinstance(dtype, pd.CategoricalDtype):
        return {"codes": array.codes, "categories": dtype.categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.IntervalDtype):
        return {"left": array.left, "right": array.right, "closed": array.closed}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"utc": values.dt.tz_convert(None).to_numpy(), "zone": str(dtype.tz)}
    if isinstance(dtype, np.dtype):
        return {"values": values.to_numpy(), "dtype": str(dtype)}
    source = values.astype(str) if isinstance(dtype, pd.PeriodDtype) else values
    entries = source.astype(object).where(values.notna(), None).to_numpy()
    return {"values": entries, "dtype": str(dtype)}


def _column(parts: dict[str, Any]) -> pd.Series:
    if "codes" in parts:
        return pd.Series(pd.Categorical.from_codes(**parts))
    if "closed" in parts:
        return pd.Series(pd.arrays.IntervalArray.from_arrays(**parts))
    if "utc" in parts:
        return pd.Series(parts["utc"]).dt.tz_localize("UTC").dt.tz_convert(parts["zone"])
    return pd.Series(parts["values"], dtype=parts["dtype"])


def apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """A kind, and parts that may themselves be indexes. None for anything that is not pandas'."""
    if isinstance(value, pd.DataFrame):
        columns = [_of_column(column) for _, column in value.items()]
        return "frame", {"values": columns, "columns": value.columns, "index": value.index}
    if isinstance(value, pd.Series):
        return "series", {"values": _of_column(value), "name": value.name, "index": value.index}
    if isinstance(value, pd.RangeIndex):
        return "range", {name: getattr(value, name) for name in ("start", "stop", "step", "name")}
    if isinstance(value, pd.Index):
        levels = [_of_column(value.get_level_values(k)) for k in range(value.nlevels)]
        return "index", {"levels": levels, "names": list(value.names)}
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "column", {"values": _of_column(value)}
    return None


def _frame(values: list, columns: pd.Index, index: pd.Index) -> pd.DataFrame:
    frame = pd.DataFrame(dict(enumerate(map(_column, values))), pd.RangeIndex(len(index)))
    return frame.set_axis(index).set_axis(columns, axis=1)


def _index(levels: list, names: list) -> pd.Index:
    columns = list(map(_column, levels))
    if len(columns) > 1:
        return pd.MultiIndex.from_arrays(columns, names=names)
    return pd.Index(columns[0], dtype=columns[0].dtype).rename(names[0])


BUILDERS: dict[str, Any] = {
    "frame": _frame,
    "series": lambda values, name, index: _column(values).set_axis(index).rename(name),
    "range": pd.RangeIndex,
    "index": _index,
    "column": lambda values: _column(values).array,
}
