"""Arithmetic in which True + True is 2, and a product of integers does not wrap round."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

#: Operations whose result may not fit in the operands' type.
_GROWING = {"add", "sub", "mul", "pow", "neg", "square", "reciprocal"}
#: Those that give booleans the values that they would give 0 and 1.
_LOGICAL = {"mul", "maximum", "minimum", "absolute"}
OPERATORS = ("add", "sub", "mul", "pow", "truediv", "floordiv", "mod")


def _kind(value: Any) -> str:
    return "i" if isinstance(value, int) else getattr(getattr(value, "dtype", None), "kind", "O")


def _cast(values: tuple, kinds: str, dtype: type) -> list:
    return [v.astype(dtype) if hasattr(v, "astype") and _kind(v) in kinds else v for v in values]


def calculated(name: str, operation: Callable[..., Any], *operands: Any) -> Any:
    """As for floats. An exact integer stays one, since it may be a label or an index."""
    kinds = set(map(_kind, operands))
    if kinds == {"b"}:  # As integers, a mask would be taken for the positions 0 and 1.
        return operation(*(operands if name in _LOGICAL else _cast(operands, "b", float)))
    if name not in _GROWING or not kinds <= set("biu"):
        return operation(*_cast(operands, "b", np.int64))
    found = operation(*_cast(operands, "biu", float))
    values = np.asarray(found, float)
    exact = np.all((np.abs(values) < 2**53) & (values == np.round(values)))
    return found.astype(np.int64) if exact and hasattr(found, "astype") else found


def applied(name: str, *operands: Any) -> Any:
    """An operator of the formula itself, whose operands may be plain arrays."""
    return calculated(name, getattr(operator, name), *operands)


class Column(pd.Series):
    """A column that takes this arithmetic with it, into NumPy's functions and the caller's."""

    _constructor = property(lambda self: Column)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def operation(*operands: Any) -> Any:
            first = next(value for value in operands if isinstance(value, Column))
            return pd.Series.__array_ufunc__(first, ufunc, method, *operands, **options)

        if "d" * ufunc.nin + "->d" not in ufunc.types:  # It is logic, and not arithmetic.
            return operation(*inputs)
        return calculated(ufunc.__name__, operation, *inputs)

    def fillna(self, value: Any = None, **options: Any) -> Any:
        """The value may be a level that no row has."""
        if self.dtype == "category":
            if not self.hasnans:
                return self.copy()
            if np.isscalar(value) and value not in self.cat.categories:
                return pd.Series.fillna(self.cat.add_categories(value), value, **options)
        return pd.Series.fillna(self, value, **options)


def _method(name: str, inherited: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **options: calculated(name, partial(inherited, **options), *operands)


# A minus sign is left alone, since pandas itself negates masks with it.
for _name in OPERATORS:
    for _spelling in (_name, f"__{_name}__", f"__r{_name}__"):
        setattr(Column, _spelling, _method(_name, getattr(pd.Series, _spelling)))
