"""The numeric columns of a model's arguments, under the names that the user knows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._core.data import Columns, Data
from .arguments import arrays_in, is_numeric_list, ordered


def _names(leaf: Any, label: str, width: int) -> tuple[str, ...]:
    columns = list(getattr(leaf, "columns", ()))
    if len(columns) == width and columns != list(range(width)):
        return tuple(map(str, columns))
    if isinstance(name := getattr(leaf, "name", None), str) and name and width == 1:
        return (name,)
    return (label,) if width == 1 else tuple(f"{label}[:, {j}]" for j in range(width))


def _of_argument(name: str, value: Any, data: Data) -> Iterator[Columns]:
    n, arrays = data.num_rows, list(data.named.get(name, ()))
    for path, leaf in jax.tree.leaves_with_path(ordered(value), is_leaf=is_numeric_list):
        label = str(getattr(path[-1], "key", name + jax.tree_util.keystr(path))) if path else name
        if arrays and np.shape(leaf) == arrays[0].shape:
            array = arrays.pop(0)
            place = next((k for k, a in enumerate(data.inputs.rows) if a is array), None)
            array = array if len(array) == n else array.reshape(n)
            names = _names(leaf, label, array.size // n)
            yield Columns(names, array, name in data.covariates, place)
        elif hasattr(leaf, "columns") and len(leaf) == n:  # A frame that also holds words.
            for column in leaf.columns:
                yield from (Columns((str(column),), a, False) for a in arrays_in(leaf[column]))


def columns_of(named: dict[str, Any], data: Data) -> tuple[Columns, ...]:
    return tuple(
        found for name, value in named.items() for found in _of_argument(name, value, data)
    )
