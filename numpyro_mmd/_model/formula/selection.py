"""The rows that a formula can use, and its expressions' values on them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._base.errors import listing, warn
from . import tables, vetting
from .evaluation import Evaluated
from .expressions import Expression
from .families import FAMILIES
from .parsing import Formula
from .values import Values

#: A term that has no value in a larger share of the rows does not suit the data.
_FEW = 0.1


class Recipe(NamedTuple):
    """All that defines a regression but its formula. A saved fit holds it."""

    frame: pd.DataFrame
    family: str
    link: str
    weights: str | None  #: the name of a column, as is the offset
    offset: str | None
    read: np.ndarray  #: for each row that the user gave, whether the frame has it
    #: For the same rows: whether the terms' constants may come from each, and the response's.
    basis: np.ndarray
    missing: Mapping[str, int] = {}  #: how many values each column or term lacked
    kept: np.ndarray | None = None  #: which rows of the frame are fitted, once they are chosen
    censored: str | None = None  #: the name of a column of flags
    units: Mapping[str, np.ndarray] = {}  #: of the dispersion and the zeros, once they are chosen

    @property
    def special(self) -> list[str]:
        """The columns that have a role of their own."""
        return [name for name in (self.weights, self.offset, self.censored) if name]


class Selection(NamedTuple):
    recipe: Recipe  #: with only the rows and columns that are read
    rows: pd.DataFrame  #: the fitted ones, as plain columns, numbered from 0
    found: dict[Expression, tuple[Evaluated, Values]]


def _evaluated(formula: Formula, recipe: Recipe, kept: np.ndarray) -> Selection:
    if kept.sum() < 2:
        empty = listing(recipe.frame.columns[recipe.frame.isna().any()]) or "the frame"
        raise ValueError(f"Only {kept.sum()} rows are complete. Look at {empty}.")
    rows, found = tables.rows_of(recipe.frame, kept), {}
    for expression in formula.expressions:
        basis = recipe.basis[recipe.read, int(expression.is_response)] & kept
        try:
            if expression.reads_neighbours:
                everyone = tables.rows_of(recipe.frame, kept | True)
                own, values = Evaluated.of(expression, everyone, basis)
                found[expression] = (
                    own,
                    values.at(kept)._replace(table=tables.rows_of(values.table, kept)),
                )
            else:
                found[expression] = Evaluated.of(expression, rows, basis[kept])
        except ValueError as error:
            for name in expression.variables if isinstance(error.__cause__, TypeError) else ():
                vetting.refuse_numbers_as_text(name, rows[name], in_arithmetic=True)
            raise
    return Selection(recipe._replace(kept=kept), rows, found)


def gaps_in(expression: Expression, values: Values, rows: pd.DataFrame, family: str) -> np.ndarray:
    """The rows that it drops. A measured response that is not finite stays, as an outlier."""
    measured = family != "binomial" and FAMILIES[family].kind != "labels"
    if not (expression.is_response and measured and expression.code):
        return values.gaps
    lacking = rows[expression.variables].isna().any(axis=1).to_numpy()
    return values.blanks & (lacking | expression.leaves_blanks | values.undecided)


def _gaps(selection: Selection, *, may_drop: bool) -> dict[str, np.ndarray]:
    """By expression, if it has any."""
    recipe, rows, _ = selection
    found = {}
    for expression, (_, values) in selection.found.items():
        if not (gaps := gaps_in(expression, values, rows, recipe.family)).any():
            continue
        found[expression.text], inputs = gaps, rows[expression.variables]
        failed = gaps & inputs.notna().all(axis=1).to_numpy() & (not expression.leaves_blanks)
        if not (failed := failed if may_drop else gaps).any():
            continue
        first = listing(f"{name} is {inputs[name][failed.argmax()]}" for name in inputs)
        fault = "has no level" if values.are_labels else "is not finite"
        where = listing(recipe.frame.index[recipe.kept][failed])
        text = f"{expression.text} {fault} in the rows {where}. In the first, {first}."
        if not (may_drop and expression.code and failed.mean() <= _FEW):
            raise ValueError(f"{text} Correct those values, drop the rows, or use another term.")
        warn(f"{text} Those rows are dropped.")
    return found


def selected(formula: Formula, recipe: Recipe) -> Selection:
    """A row is dropped if it lacks a value that nothing fills in, or a term has none for it."""
    expressions = formula.expressions
    others = [*formula.grouping, *recipe.special]
    for name in (name for name in others if name not in recipe.frame and set(name) & set("(.")):
        raise ValueError(
            f"The frame has no column {name!r}. A group, a weight or an offset is no expression: "
            "make it a column."
        )
    tables.require(recipe.frame, others)
    if recipe.kept is not None:
        return _evaluated(formula, recipe, recipe.kept)
    used = {*others, *(name for own in expressions for name in own.variables)}
    required = {*others, *(name for own in expressions for name in own.required)}
    frame = recipe.frame[[name for name in recipe.frame if name in used]]
    absent = frame[[name for name in frame if name in required]].isna()
    kept, missing = ~absent.any(axis=1).to_numpy(), dict(recipe.missing or absent.sum())
    found = _evaluated(formula, recipe := recipe._replace(frame=frame), kept)
    if gaps := _gaps(found, may_drop=True):
        kept[kept] = ~np.any(list(gaps.values()), axis=0)
        missing |= {text: own.sum() for text, own in gaps.items()}
        _gaps(found := _evaluated(formula, recipe, kept), may_drop=False)
    read = kept | any(own.reads_neighbours for own in expressions)
    given = recipe.read.copy()
    given[given] = read
    # Of a dropped row, only the labels that its neighbours read are of any use.
    shared = {name for own in expressions if own.reads_neighbours for name in own.variables}
    frame = frame.copy(deep=False)
    for name in (n for n in used - shared if shared and tables.holds_labels(frame[n])):
        frame[name] = frame[name].where(kept)
    rows = found.rows if np.array_equal(read, kept) else tables.rows_of(frame, read)
    recipe = recipe._replace(
        frame=rows.set_axis(tables.pruned_index(frame.index[read])),
        read=given,
        kept=kept[read],
        missing={name: int(count) for name, count in missing.items() if count},
    )
    return found._replace(recipe=recipe)


def vet(formula: Formula, selection: Selection) -> None:
    """Of data that are fitted for the first time, before any matrix is built."""
    rows, found = selection.rows, {own: values for own, (_, values) in selection.found.items()}
    for expression, values in found.items():
        for name in sorted(expression.operands):
            vetting.refuse_numbers_as_text(name, rows[name], in_arithmetic=True)
        if values.are_labels and not values.insists:
            vetting.refuse_numbers_as_text(expression.text, values.table[0])
    by_name = {name: found[own] for name, own in formula.factors.items()}
    for side in formula.sides:
        terms = [[f.expr for f in term.factors if f.expr in by_name] for term in side.terms]
        vetting.refuse_too_many_columns(terms, by_name)
    for expression, values in found.items():
        vetting.refuse_padded_labels(expression, rows)
        vetting.vet_factor(expression.text, values)
    for name in (name for name in formula.grouping if name not in by_name):
        vetting.warn_of_doubtful_labels(name, rows[name])
