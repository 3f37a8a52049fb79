"""An expression's values: for the fitted rows, which give it its constants, and for any others."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues

from ..._base.errors import CHANGED, listing
from .arithmetic import Column, applied
from .expressions import Expression, failure
from .functions import FUNCTIONS
from .strays import strays
from .values import Values, same, values_of

#: The functions that treat each row alone, once they have their constants.
_BY_ROW = [function for name, function in FUNCTIONS.items() if name != "lag"]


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
            if not args:
                raise ValueError("Pass the variable first, and without a keyword.")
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
        if function is FUNCTIONS["bs"] and "extrapolation" not in options:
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
    undecided = np.zeros(len(rows), bool)

    def compared(operand: Any) -> Any:
        if np.shape(operand) == undecided.shape and isinstance(operand, pd.Series | np.ndarray):
            undecided[np.asarray(pd.isna(operand))] = True
        return operand

    try:
        with np.errstate(all="ignore"):
            found = eval(_compiled(expression.code), scope | {"_compared": compared})
            return values_of(found, len(rows))._replace(undecided=undecided)
    except Exception as error:
        raise failure(expression.text, error) from error


@dataclass(frozen=True, eq=False)
class Evaluated:
    expression: Expression
    learnt: _Learnt
    rows: pd.DataFrame  #: those that it was evaluated on, with the columns that it reads
    table: pd.DataFrame  #: its values there
    #: The rows that were evaluated together. Any other has the value that it has among them all.
    together: np.ndarray

    @classmethod
    def of(
        cls, expression: Expression, rows: pd.DataFrame, basis: np.ndarray
    ) -> tuple["Evaluated", Values]:
        """No row outside the ``basis`` affects its constants, or the numbers of the other rows."""
        learnt, rows = _Learnt(), rows[expression.variables]
        values = _run(expression, rows, learnt.constants, learnt.learn)
        found = cls(expression, learnt, rows, values.table, basis | True)
        if basis.all() or not found.has_constants:
            return found, values
        apart = found._pools_numbers
        found = replace(found, learnt=(own := _Learnt()), together=basis | (not apart))
        _run(expression, rows[basis], own.constants, own.learn)
        own.strays = learnt.strays
        values = found._again()
        return replace(found, table=values.table), values

    def _again(self) -> Values:
        found = self.alone(self.rows, "fitted")
        if self.together.all():
            return found
        table = found.table.astype(float)
        table.loc[self.together] = self.alone(self.rows[self.together]).table.to_numpy(float)
        return found._replace(table=table)

    @property
    def _pools_numbers(self) -> bool:
        """As a group's mean does. Bins or neighbours would be others among fewer rows."""
        numbers = all(dtype.kind in "biuf" for dtype in self.table.dtypes)
        return numbers and not self.expression.reads_neighbours and self.is_pooled

    @property
    def has_constants(self) -> bool:
        learnt = self.learnt
        return bool(learnt.constants or any(learnt.states.values())) or self._pools_numbers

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
                same(self.alone(self.rows.iloc[end]).table, self.table.iloc[end]) for end in ends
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
        if not same((again := self._again()).table, self.table):
            raise ValueError(f"{self.expression.text} no longer gives the fit's values. {CHANGED}")
        if rows.equals(self.rows):
            return again
        if rows.equals(known := self.rows[self.together].reset_index(drop=True)):
            return again.at(self.together)
        own = {name: dtype for name, dtype in rows.dtypes.items() if dtype == "category"}
        found = self.alone(pd.concat([rows, known.astype(own)[::-1], rows]), use)
        first, fitted, last = map(found.at, np.split(np.arange(len(found.table)), [count, -count]))
        if not (
            same(fitted.table[::-1], self.table[self.together]) and same(first.table, last.table)
        ):
            raise ValueError(
                f"{self.expression.text} is computed from all rows together, so it would mean "
                "something else for other values. Use center(x) or scale(x), or make it a column."
            )
        return first
