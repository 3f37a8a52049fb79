"""An expression's values: for the fitted rows, which give it its constants, and for any others."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS

from ..._base.errors import CHANGED, listing
from . import tables
from .arithmetic import Column, applied
from .expressions import Expression, failure

#: Sums in another order differ by less than this share of a column's typical size.
_ROUNDING = 1e-9
#: A stray is this many times as far from the middle as any of the bulk, which has at least this
#: share of the distinct values. Of samples of 200 log-normal values, 0.5% have one.
_STRAY, _BULK = 5, 0.9
#: Formulaic's functions that treat each row alone, once they have their constants.
_BY_ROW = [function for name, function in TRANSFORMS.items() if name != "lag"]


class Values(NamedTuple):
    table: pd.DataFrame  #: one column of labels or numbers, or several of numbers
    is_vector: bool = True
    metadata: Any = None  #: formulaic's, which says how to code and name the columns

    @property
    def are_labels(self) -> bool:
        return self.insists or (self.is_vector and tables.holds_labels(self.table[0]))

    @property
    def insists(self) -> bool:
        """On being a factor, through C()."""
        return self.metadata is not None and self.metadata.kind.value == "categorical"

    @property
    def gaps(self) -> np.ndarray:
        """The rows with a value that is missing or not finite."""
        numbers = self.table.select_dtypes(float).to_numpy(float)
        return self.table.isna().any(axis=1).to_numpy() | np.isinf(numbers).any(axis=1)

    def at(self, rows: Any) -> "Values":
        return self._replace(table=self.table.iloc[rows].reset_index(drop=True))


def _values(found: Any, count: int) -> Values:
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


def _same(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    if first.shape != second.shape:
        return False
    if all(dtype.kind in "biuf" for dtype in (*first.dtypes, *second.dtypes)):
        a, b = (table.to_numpy(float, na_value=np.nan) for table in (first, second))
        size = np.quantile(np.abs(np.where(np.isfinite(b), b, 0)), 0.75, axis=0)
        return np.allclose(a, b, _ROUNDING, _ROUNDING * size, equal_nan=True)
    a, b = (table.to_numpy(object, na_value=None) for table in (first, second))
    return bool(np.all(a == b))


def strays(values: np.ndarray) -> np.ndarray:
    """-1 or 1 for a value that lies far below or above all of the bulk, and otherwise 0.

    A spline would fit such rows by a piece of their own, so no response can show them to be wrong.
    """
    distinct = np.unique(values[np.isfinite(values)])
    middle = np.median(distinct)
    far = np.sort(np.abs(distinct - middle))[int(np.ceil(_BULK * len(distinct))) - 1 :]
    edge = far[:-1][far[1:] > _STRAY * far[:-1]].min(initial=np.inf)
    found = np.where(np.abs(values - middle) > edge, np.sign(values - middle), 0).astype(np.int8)
    return found * (np.count_nonzero(found) < len(found) / 2)


@lru_cache(maxsize=256)
def _compiled(code: str) -> Any:
    return compile(code, "<formula>", "eval")


@dataclass(eq=False)
class _Learnt:
    """What the calls of an expression take from the rows, by the number of the call."""

    constants: dict[int, Any] = field(default_factory=dict)  #: single values, such as t.min()
    states: dict[int, dict] = field(default_factory=dict)  #: knots, centres and scales
    is_by_row: bool = True  #: whether all the other calls are known to treat each row alone
    #: The fitted values that lie outside a spline's knots.
    beyond: dict[int, set[float]] = field(default_factory=dict)
    #: For each spline that finds its own ends, the `strays` of its argument.
    strays: list[np.ndarray] = field(default_factory=list)

    def learn(self, k: int, function: Any, /, *args: Any, **options: Any) -> Any:
        if _has_state(function):
            x = args[0]
            x = x[np.isfinite(x)] if np.ndim(x) == 1 and np.asarray(x).dtype.kind == "f" else x
            function(x, *args[1:], **options, _state=self.states.setdefault(k, {}))
            if "knots" in self.states[k] and not {"lower_bound", "upper_bound"} <= set(options):
                self.strays.append(strays(np.ravel(args[0]).astype(float)))
        found = self.call("fitted", k, function, *args, **options)
        is_single = not isinstance(found, FactorValues) and pd.api.types.is_scalar(found)
        if is_single and function is not len:
            self.constants[k] = found
        elif not (isinstance(function, np.ufunc) or any(function is f for f in _BY_ROW)):
            self.is_by_row = False
        return found

    def call(self, use: str, k: int, function: Any, /, *args: Any, **options: Any) -> Any:
        if not _has_state(function):
            return function(*args, **options)
        state, x = copy.deepcopy(self.states[k]), args[0]
        if function is TRANSFORMS["bs"] and "extrapolation" not in options:
            options["extrapolation"], x = "extend", np.asarray(x, float)
            low, high = state["lower_bound"], state["upper_bound"]
            beyond = set(x[np.isfinite(x) & ((x < low) | (x > high))].tolist())
            if use == "fitted":
                self.beyond[k] = beyond
            elif use == "new" and (beyond := beyond - self.beyond[k]):
                raise ValueError(
                    f"Its knots run from {low:g} to {high:g}, and do not reach "
                    f"{listing(sorted(beyond))}. Fit it with extrapolation='extend' or 'clip'."
                )
        return function(x, *args[1:], **options, _state=state)


def _has_state(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False)


def _run(
    expression: Expression, rows: pd.DataFrame, constants: dict, call: Callable[..., Any]
) -> Values:
    rows = rows.reset_index(drop=True)
    if expression.code is None:
        return Values(rows[expression.text].to_frame(0))
    scope = {"_functions": expression.functions, "_applied": applied}
    scope |= {"_constants": constants, "_call": call}
    scope |= {alias: value for alias, (_, value) in expression.outside.items()}
    for alias, name in expression.aliases.items():
        # Numbers with a missing value are floats, as NumPy's functions need them to be.
        is_masked = rows[name].dtype in ("Int64", "Float64")
        scope[alias] = Column(rows[name].astype(float) if is_masked else rows[name], copy=True)
    try:
        with np.errstate(all="ignore"):
            return _values(eval(_compiled(expression.code), scope), len(rows))
    except Exception as error:
        raise failure(expression.text, error) from error


@dataclass(frozen=True, eq=False)
class Evaluated:
    expression: Expression
    learnt: _Learnt
    rows: pd.DataFrame  #: those that it was evaluated on, with the columns that it reads
    table: pd.DataFrame  #: its values there

    @classmethod
    def of(
        cls, expression: Expression, rows: pd.DataFrame, basis: np.ndarray
    ) -> tuple["Evaluated", Values]:
        """Its constants come from the rows of the ``basis``."""
        learnt, rows = _Learnt(), rows[expression.variables]
        values = _run(expression, rows, learnt.constants, learnt.learn)
        if (learnt.constants or learnt.states) and not basis.all():
            of_all, learnt = learnt.strays, _Learnt()
            _run(expression, rows[basis], learnt.constants, learnt.learn)
            learnt.strays = of_all
            values = _run(expression, rows, learnt.constants, partial(learnt.call, "fitted"))
        return cls(expression, learnt, rows, values.table), values

    @property
    def has_constants(self) -> bool:
        return bool(self.learnt.constants or any(self.learnt.states.values()))

    @property
    def _is_by_row(self) -> bool:
        return self.learnt.is_by_row and self.expression.is_elementwise

    def alone(self, rows: pd.DataFrame, use: str = "moved") -> Values:
        """For these rows, with no check that the others do not matter."""
        return _run(self.expression, rows, self.learnt.constants, partial(self.learnt.call, use))

    @cached_property
    def is_pooled(self) -> bool:
        """Whether either end of the fitted rows, taken alone and backwards, gets other values."""
        places = np.arange(len(self.rows))
        ends = () if self._is_by_row else (places[1::-1], places[: len(places) // 2 : -1])
        try:
            return not all(
                _same(self.alone(self.rows.iloc[end]).table, self.table.iloc[end]) for end in ends
            )
        except ValueError:
            return True

    def __call__(self, rows: pd.DataFrame, use: str) -> Values:
        """A spline extends to rows that were ``"moved"`` from fitted ones, and not to ``"new"``.

        Code that we do not know is given the rows, the fitted ones backwards, and the rows again.
        It must give the fitted rows their own values, and the two copies the same.
        """
        rows, count = rows[self.expression.variables].reset_index(drop=True), len(rows)
        if self._is_by_row:
            return self.alone(rows, use)
        if not _same((again := self.alone(self.rows)).table, self.table):
            raise ValueError(f"{self.expression.text} no longer gives the fit's values. {CHANGED}")
        if rows.equals(self.rows):
            return again
        own = {name: dtype for name, dtype in rows.dtypes.items() if dtype == "category"}
        found = self.alone(pd.concat([rows, self.rows.astype(own)[::-1], rows]), use)
        first, fitted, last = map(found.at, np.split(np.arange(len(found.table)), [count, -count]))
        if not (_same(fitted.table[::-1], self.table) and _same(first.table, last.table)):
            raise ValueError(
                f"{self.expression.text} is computed from all rows together, so it would mean "
                "something else for other values. Use center(x) or scale(x), or make it a column."
            )
        return first
