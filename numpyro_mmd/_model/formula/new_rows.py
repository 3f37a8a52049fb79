"""From a frame of new rows to the arguments of a fitted formula's model."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from . import tables
from .design import Design, numbers_in
from .evaluation import Evaluated
from .matching import matched
from .response import as_trials
from .selection import gaps_in
from .values import Values


def _as_fitted(design: Design, frame: pd.DataFrame, needed: list[str]) -> pd.DataFrame:
    tables.require(frame, needed)
    given, fitted = frame[needed].reset_index(drop=True), design.recipe.frame
    groups = set(design.formula.grouping) - set(design.variables)
    flags = {design.recipe.censored} - {*design.variables}  # They may be coded in another way.
    columns = {
        n: given[n] if n in flags else matched(n, fitted[n], given[n], is_a_group=n in groups)
        for n in needed
    }
    return pd.DataFrame(columns, given.index)


def _values(own: Evaluated, frame: pd.DataFrame, kept: np.ndarray) -> Values:
    seen = kept | own.expression.reads_neighbours
    return own(tables.rows_of(frame[own.expression.variables], seen, pruned=False), "new").at(
        kept[seen]
    )


def fitted_arguments(design: Design, rows: slice, *, observed: bool) -> dict[str, Any]:
    given = design.arguments
    names = ("X", "Z", "W", "groups", "offset", "trials", *("y", "censored") * observed)
    found = jax.tree.map(lambda a: a[rows], {name: given.get(name) for name in names})
    return found | {name: given[name] for name in ("num_groups", "first", "units")}


def arguments_for(design: Design, data: Any, *, observed: bool) -> tuple[dict[str, Any], pd.Series]:
    """The arguments for the rows in which every term has a value, and which those are.

    If there is none, a fitted row stands in, so that the results have their other axes.
    """
    given, outcome, (_, family, _, weights, offset, *_) = (
        tables.as_frame(data),
        design.outcome,
        design.recipe,
    )
    if offset is not None and offset not in given:
        raise ValueError(f"The new rows need their offsets, in a column named '{offset}'.")
    # A binomial's draws need the numbers of trials. Without them, each row is one.
    weights = weights if outcome.has_proportions and (observed or weights in given) else None
    is_pair = family == "binomial" and outcome.classes is None and not outcome.has_proportions
    responds = observed or (is_pair and all(name in given for name in outcome.variables))
    factors = design.evaluated
    parts = [*factors.values(), *outcome.evaluated * responds]
    flags = design.recipe.censored if observed else None
    if flags is not None and flags not in given:
        raise ValueError(f"The new rows need their censoring flags, in a column named '{flags}'.")
    others = [name for name in (*design.formula.grouping, offset, weights, flags) if name]
    needed = list(dict.fromkeys([*(n for own in parts for n in own.expression.variables), *others]))
    frame = _as_fitted(design, given, needed)
    required = {*others, *(name for own in parts for name in own.expression.required)}
    kept = frame[list(required)].notna().all(axis=1).to_numpy(copy=True)
    if kept.any():
        found = {own: _values(own, frame, kept) for own in parts}
        gaps = [gaps_in(own.expression, found[own], frame[kept], family) for own in parts]
        kept[kept] = usable = ~np.any([np.zeros(kept.sum(), bool), *gaps], axis=0)
    if not kept.any():
        return fitted_arguments(design, slice(1), observed=observed), pd.Series(kept, given.index)
    rows, labels = tables.rows_of(frame, kept, pruned=False), given.index[kept]
    values = {name: found[own].at(usable) for name, own in factors.items()}
    arguments = design.predictors(rows, lambda terms: terms.of_values(values, len(rows)), labels)
    arguments |= {name: design.arguments[name] for name in ("first", "units")}
    if responds:
        responses = [found[own].at(usable) for own in outcome.evaluated]
        arguments |= outcome.arguments(responses, numbers_in(rows, weights), labels)
        arguments |= design.censoring(rows) if observed else {"y": None}
    elif weights:
        arguments["trials"] = as_trials(rows[weights].to_numpy(float), labels)
    return arguments, pd.Series(kept, given.index)
