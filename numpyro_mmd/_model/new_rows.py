"""Arguments for new rows, matched against the arguments of the fit."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._base.types import Arguments
from .arguments import by_name, is_numeric_list, ordered, rows_of
from .frames import in_fitted_order


def _paired(
    model: Callable[..., Any], fitted: Arguments, new: Arguments, change: Callable[..., Any]
) -> Arguments:
    """Apply ``change`` to each new leaf and the fitted leaf with the same name and position."""
    before = by_name(model, *fitted)

    def changed(name: str, value: Any) -> Any:
        old = dict(jax.tree.leaves_with_path(ordered(before.get(name)), is_leaf=is_numeric_list))
        return jax.tree.map_with_path(
            lambda path, leaf: change(name, old.get(path), leaf),
            ordered(value),
            is_leaf=is_numeric_list,
        )

    values = [changed(*item) for item in by_name(model, *new).items()]
    count = len(new[0])
    return tuple(values[:count]), dict(zip(new[1], values[count:], strict=True))


def matched(
    model: Callable[..., Any], fitted: Arguments, new: Arguments, *, by_position: bool
) -> Arguments:
    """With the columns of data frames in the order that was fitted."""

    def change(name: str, old: Any, leaf: Any) -> Any:
        return in_fitted_order(name, old, leaf, by_position=by_position)

    return _paired(model, fitted, new, change)


def doubled(
    model: Callable[..., Any], fitted: Arguments, new: Arguments, n: int
) -> Arguments | None:
    """A single new row twice over, since one row alone looks like a conditioned parameter."""
    lengths = set()

    def change(name: str, old: Any, leaf: Any) -> Any:
        if np.shape(old)[:1] == (n,) and np.ndim(leaf):
            lengths.add(len(leaf))
            return rows_of(leaf, np.zeros(2, int)) if len(leaf) == 1 else leaf
        counts = all(isinstance(v, int | np.integer) for v in (old, leaf))
        return 2 if counts and (old, leaf) == (n, 1) else leaf

    twice = _paired(model, fitted, new, change)
    return twice if lengths == {1} else None


def in_blocks(
    model: Callable[..., Any], fitted: Arguments, new: Arguments, n: int, size: int
) -> Iterator[Arguments]:
    """The new rows in blocks of ``size``. The fit had ``n`` rows."""
    lengths: set[int] = set()

    def is_rows(old: Any, leaf: Any) -> bool:
        return np.shape(old)[:1] == (n,) and np.ndim(leaf) > 0

    def note(name: str, old: Any, leaf: Any) -> None:
        lengths.update([len(leaf)] if is_rows(old, leaf) else [])

    _paired(model, fitted, new, note)
    if len(lengths) != 1 or (count := lengths.pop()) <= size:
        yield new
        return
    for first in range(0, count, size):
        index = np.arange(first, min(first + size, count))

        def change(name: str, old: Any, leaf: Any, index: np.ndarray = index) -> Any:
            counts = all(isinstance(v, int | np.integer) for v in (old, leaf))
            if counts and (old, leaf) == (n, count):
                return len(index)
            return rows_of(leaf, index) if is_rows(old, leaf) else leaf

        yield _paired(model, fitted, new, change)
