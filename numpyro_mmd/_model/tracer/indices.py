"""Group codes that JAX would quietly take for other groups."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..._base.errors import warn, which_rows
from ..._base.types import Arguments, Inputs, Params
from ..._jax.cache import compiled
from ..._jax.devices import is_sharded
from ..._jax.fingerprint import agree
from ..._jax.internals import failed_index
from ..arguments import is_numeric_list, ordered
from .call import Call

#: No model has this many groups.
_NO_GROUP = 2**30


def index_error(call: Call, pooled: frozenset[str], params: Params, inputs: Inputs) -> Any:
    def run(params: Params, inputs: Inputs) -> None:
        call.at(params, inputs, pooled)

    return failed_index(run, params, inputs)


def check_range(call: Call, params: Params, inputs: Inputs, pooled: frozenset[str]) -> None:
    refuse(compiled(static=2)(index_error)(call, pooled, params, inputs), pooled)


def refuse(error: Any, pooled: frozenset[str] = frozenset()) -> None:
    """An `index_error`, if it holds one."""
    if message := error.get():
        raise ValueError(
            f"The model indexes an array out of range, which JAX would silently clamp: "
            f"{message.strip()} Group codes must run from 0 to the number of groups less one."
            + " For new groups, give the model a larger number of groups."
            * bool(pooled)
        )


def _missing(column: Any) -> np.ndarray | None:
    """The rows that hold the code -1, which is pandas' mark for a missing category."""
    if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
        return np.asarray(pd.isna(column))
    if not (hasattr(column, "__array__") or is_numeric_list(column)) or not np.size(column):
        return None
    if (
        np.ndim(column) != 1
        or is_sharded(column)
        or (codes := np.asarray(column)).dtype.kind != "i"
    ):
        return None
    return codes == -1 if codes.min() == -1 else None


def _recoded(column: Any, rows: np.ndarray, *, last: bool) -> Any:
    """With these rows in the last group, or in the first."""
    if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
        return column.fillna(column.dtype.categories[-1 if last else 0])
    # JAX takes any code beyond the last group for the last, and any below the first for the first.
    codes = np.where(rows, _NO_GROUP if last else -_NO_GROUP, np.asarray(column, int))
    return pd.Series(codes, column.index) if isinstance(column, pd.Series) else codes


def _columns(arguments: Arguments) -> Iterator[tuple[Any, Callable[[Any], Arguments]]]:
    """Each column among the arguments, with a way to put another in its place."""
    leaves, tree = jax.tree.flatten(ordered(arguments), is_leaf=is_numeric_list)
    for k, leaf in enumerate(leaves):

        def put(new: Any, k: int = k) -> Arguments:
            return jax.tree.unflatten(tree, [*leaves[:k], new, *leaves[k + 1 :]])

        def put_column(name: Any, new: Any, frame: Any = leaf, put: Any = put) -> Arguments:
            frame = frame.copy()
            frame[name] = new
            return put(frame)

        if isinstance(leaf, pd.DataFrame):
            yield from ((column, partial(put_column, name)) for name, column in leaf.items())
        else:
            yield leaf, put


def warn_of_missing_codes(
    outputs: Callable[[Arguments], Any], arguments: Arguments, active: np.ndarray | None = None
) -> None:
    """Warn if the model's ``outputs`` take the code -1 for the last group, and not the first."""
    for column, put in _columns(arguments):
        if (rows := _missing(column)) is None:
            continue
        if active is not None and len(active) == len(rows):
            rows = rows & active
        if not rows.any():
            continue
        try:
            given, last, first = (
                outputs(arguments),
                *(outputs(put(_recoded(column, rows, last=flag))) for flag in (True, False)),
            )
        except Exception:  # The model takes the column for something other than JAX's indices.
            continue
        if agree(given, last) and not agree(given, first):
            warn(
                f"The group code is -1 in {which_rows(rows)}. That is pandas' mark for a missing "
                "category, but as an index it means the last group. Drop or mask those rows, or "
                "give them a group of their own."
            )
