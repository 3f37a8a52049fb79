"""Data frames as arguments: their own meaning inside a model, their indexes and their columns."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._base.errors import listing, warn

PANDAS = (pd.DataFrame, pd.Series)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_COMPARISONS = ("lt", "le", "gt", "ge")


def _numbers(frame: Any) -> jax.Array:
    array = np.asarray(frame)
    if array.dtype == object:
        array = np.where(pd.isna(array), np.nan, array).astype(float)
    return jnp.asarray(array, float if array.dtype.kind == "f" else None)


def _meets_jax(base: type, name: str, apply: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, jax.Array):
            return apply(_numbers(self), other)
        return getattr(base, name)(self, other)

    return method


def _bridging(cls: type) -> type:
    """Among themselves, frames keep pandas' meaning. Where one meets JAX, it is an array."""
    base = cls.__mro__[1]
    for name in _OPERATORS + _COMPARISONS:
        setattr(cls, f"__{name}__", _meets_jax(base, f"__{name}__", getattr(operator, name)))
    cls.dot = _meets_jax(base, "dot", jnp.dot)  # type: ignore[attr-defined]
    cls.__jax_array__ = _numbers  # type: ignore[attr-defined]
    return cls


@_bridging
class _Column(pd.Series):
    _constructor = property(lambda self: _Column)
    _constructor_expanddim = property(lambda self: _Frame)


@_bridging
class _Frame(pd.DataFrame):
    _constructor = property(lambda self: _Frame)
    _constructor_sliced = property(lambda self: _Column)


def bridged(value: Any) -> Any:
    """A copy of a frame or a column that can be multiplied by a traced parameter."""
    if isinstance(value, PANDAS):
        return (_Frame if isinstance(value, pd.DataFrame) else _Column)(value.copy())
    return value


def with_other_index(named: dict[str, Any]) -> list[str]:
    """The first two arguments that have the same number of rows under different labels."""
    first: dict[int, tuple[str, pd.Index]] = {}
    for name, value in named.items():
        for leaf in jax.tree.leaves(value):
            if isinstance(leaf, PANDAS):
                other, index = first.setdefault(len(leaf), (name, leaf.index))
                if not index.equals(leaf.index):
                    return [other, name]
    return []


def check_indexes(named: dict[str, Any]) -> None:
    if names := with_other_index(named):
        warn(
            f"'{names[0]}' and '{names[1]}' have different pandas indexes, but their rows are "
            "paired by position. If they were sorted or shuffled apart, align them first, as with "
            f"{names[1]}.loc[{names[0]}.index]; if not, pass .to_numpy()."
        )


def in_fitted_order(name: str, fitted: Any, new: Any, *, by_position: bool) -> Any:
    """A new frame with its columns matched by name to those of the fitted one.

    ``by_position`` says that the model reads the frame as a matrix.
    """
    if not (hasattr(fitted, "columns") and hasattr(new, "columns")):
        return new
    before, now = list(fitted.columns), list(new.columns)
    if before == now:
        return new
    shared = [column for column in before if column in now]
    if not by_position:
        return new[shared + [column for column in now if column not in before]]
    if shared == before:
        return new[before]
    if len(now) != len(before) or any(now.index(c) != before.index(c) for c in shared):
        lacking = listing(column for column in before if column not in now)
        raise ValueError(f"'{name}' lacks the columns {lacking}, which the fit was made with.")
    warn(
        f"'{name}' has the columns {listing(now)}, where the fit had {listing(before)}. They are "
        "matched by position."
    )
    return new
