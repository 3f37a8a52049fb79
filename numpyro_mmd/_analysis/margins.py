"""Average marginal effects of a formula's raw variables, as functions of the parameters."""

import datetime
from collections.abc import Callable, Iterable, Iterator
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from .._base.types import Params
from .._model.formula.design import Design
from .._model.formula.families import FAMILIES, LINKS, class_probabilities
from .._model.formula.matching import meaning_of

#: The step of a central difference, as a share of the variable's typical distance from its median.
_STEP = 1e-4
#: The share of a change that half the step may keep, where a straight line's keeps 0.5.
_JUMP = 0.6
#: Gauss-Hermite nodes for a mean over the group effects.
_NODES = 24
_TIMES = (datetime.date, datetime.timedelta, pd.Period)


def means(design: Design, given: dict[str, Any], params: Params) -> np.ndarray:
    """(n, 1) or, for ordered classes, (n, K). Group effects are averaged over their law."""
    eta = given["X"] @ np.asarray(params.get("beta", np.zeros(0)))
    eta, variance = eta if given["offset"] is None else eta + given["offset"], 0 * eta
    for groups, Z in zip(design.groups, given["Z"], strict=True):
        scaled = Z * params[f"sd({groups.site})"]
        corr = params.get(f"corr({groups.site})", np.eye(Z.shape[1]))
        variance += np.sum(scaled @ corr * scaled, axis=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES if design.groups else 1)
    inverse, total = LINKS[design.recipe.link].inverse, np.zeros((1, 1))
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        at = (eta + node * np.sqrt(variance))[:, None]
        if design.recipe.family == "ordinal":
            total = total + weight * class_probabilities(inverse(params["cutpoints"] - at))
        else:
            total = total + weight * inverse(at)
    parts = {part: (W @ np.asarray(params[part]))[:, None] for part, W in given["W"].items()}
    if ratio := FAMILIES[design.recipe.family].mean_ratio:
        total *= ratio(np.exp(parts["dispersion"]) if "dispersion" in parts else params["sigma"])
    return total * special.expit(-parts["zeros"]) if "zeros" in parts else total


def _moved(column: pd.Series, step: float) -> pd.Series:
    """A term may be defined only within the range of the data."""
    return (column + step).clip(column.min(), column.max())


def _has_steps(design: Design, name: str, rows: pd.DataFrame, step: float) -> bool | None:
    """Whether some column jumps with this variable, and so has no slope in it.

    None if a term is defined only at the variable's own values, as C(np.minimum(k, 3)) is.
    """

    def change(by: float) -> np.ndarray:
        ends = (rows.assign(**{name: _moved(rows[name].astype(float), s)}) for s in (-by, by))
        before, after = (np.hstack([terms(end) for terms in design.terms]) for end in ends)
        return np.abs(after - before).sum(axis=0)

    try:
        short, long = change(step / 2), change(step)
    except ValueError:  # Any other cause is met again under the contrasts.
        return None
    if np.isnan(long).any():
        return None
    # A slope's change halves with the step. A jump's stays, or is missed altogether.
    return bool(
        np.any((short > _JUMP * long) | ((long == 0) & (change(np.inf) + change(step / _STEP) > 0)))
    )


def _contrasts(name: str, column: pd.Series) -> Iterator[tuple[str, Any, Any, Any]]:
    first, *others = pd.Categorical(column).remove_unused_categories().categories
    for level in others:
        before, after = (
            pd.Series([v] * len(column), column.index, column.dtype) for v in (first, level)
        )
        yield f"{name}[T.{level}]", before, after, 1.0


def _changes(design: Design, name: str, rows: pd.DataFrame) -> Iterable[tuple[str, Any, Any, Any]]:
    """A label, the values before and after, and the length of that change, which may be NaN."""
    if name not in design.numeric:
        return _contrasts(name, design.rows[name])
    if (column := rows[name].astype(float)).dropna().isin([0, 1]).all():
        off, on = (pd.Series(v, rows.index).astype(rows[name].dtype) for v in (0, 1))
        return [(name, off, on, 1.0)]
    distances = np.abs(column - column.median())
    step = _STEP * np.median(distances[distances > 0])
    if (steps := _has_steps(design, name, rows, step)) is None:
        return _contrasts(name, rows[name])
    low, high = (_moved(column, s) for s in ((0, 1) if steps else (-step, step)))
    length = (high - low).to_numpy()
    length = np.where(length == 0, np.inf, np.sign(length) if steps else length)
    return [(name + "[+1]" * steps, low, high, length)]


def variables_of(design: Design) -> list[str]:
    """A time inside a term has neither a unit for a slope, nor levels for contrasts."""
    factors = {name for terms in design.terms for name in terms.factors}
    firsts = {name: design.rows[name].dropna().head(1).tolist() for name in design.variables}
    return [
        name
        for name, first in firsts.items()
        if first and (name in factors or not isinstance(meaning_of(first[0]), _TIMES))
    ]


def average_effects(design: Design, weights: np.ndarray) -> Iterator[Callable[[Params], pd.Series]]:
    """One function for each slope or contrast, averaged over the fitted rows with these weights.

    A slope is averaged over the rows that have the variable.
    """
    rows, weights, index = design.rows[weights > 0], weights[weights > 0], design.index[weights > 0]
    classes: Any = design.classes if design.recipe.family == "ordinal" else None
    for name in variables_of(design):
        for label, *values, length in _changes(design, name, rows):
            moved = [rows.assign(**{name: value}) for value in values]
            ends = [design.predictors(at, methodcaller("__call__", at), index) for at in moved]
            labels = [label] if classes is None else [f"{label}: P({c})" for c in classes]
            each = np.nan_to_num(weights / length) / np.sum(weights * ~np.isnan(length))

            def effect(
                params: Params, ends: Any = ends, each: Any = each, labels: Any = labels
            ) -> pd.Series:
                before, after = (means(design, given, params) for given in ends)
                return pd.Series(each @ (after - before), labels)

            yield effect
