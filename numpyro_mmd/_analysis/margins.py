"""Average marginal effects of a formula's raw variables, as functions of the parameters."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from .._base.types import Params
from .._model.formula.design import Design
from .._model.formula.families import LINKS, class_probabilities

#: The step of a central difference, as a share of the variable's typical distance from its median.
_STEP = 1e-4
#: The share of a change that half the step may keep, where a straight line's keeps 0.5.
_JUMP = 0.6
#: Gauss-Hermite nodes for a mean over the group effects.
_NODES = 24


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
    return total


def _moved(design: Design, name: str, rows: pd.DataFrame, step: float) -> pd.Series:
    """A spline is defined only within the range of the data."""
    return (rows[name] + step).clip(design.rows[name].min(), design.rows[name].max())


def _has_steps(design: Design, name: str, rows: pd.DataFrame, step: float) -> bool:
    """Whether some column jumps with this variable, and so has no slope in it."""

    def change(by: float) -> np.ndarray:
        ends = (rows.assign(**{name: _moved(design, name, rows, s)}) for s in (-by, by))
        before, after = (np.hstack([terms(end) for terms in design.terms]) for end in ends)
        return np.abs(after - before).sum(axis=0)

    # A slope's change halves with the step. A jump's stays, or is missed altogether.
    short, long = change(step / 2), change(step)
    return bool(
        np.any((short > _JUMP * long) | ((long == 0) & (change(np.inf) + change(step / _STEP) > 0)))
    )


def _changes(design: Design, name: str, rows: pd.DataFrame) -> Iterator[tuple[str, Any, Any, Any]]:
    """A label, the values before and after, and the length of that change."""
    column = design.rows[name]
    if name not in design.numeric:
        levels = pd.Categorical(column).categories
        for level in levels[1:]:
            ends = (pd.Series(v, rows.index, column.dtype) for v in (levels[0], level))
            yield f"{name}[T.{level}]", next(ends), next(ends), 1.0
    elif column.isin([0, 1]).all():
        yield name, column.dtype.type(0), column.dtype.type(1), 1.0
    else:
        distances = np.abs(rows[name] - rows[name].median())
        step = _STEP * np.median(distances[distances > 0])
        steps = _has_steps(design, name, rows, step)
        low, high = (_moved(design, name, rows, s) for s in ((0, 1) if steps else (-step, step)))
        length = (high - low).to_numpy()
        yield name + "[+1]" * steps, low, high, np.where(length > 0, 1 if steps else length, np.inf)


def average_effects(design: Design, weights: np.ndarray) -> Iterator[Callable[[Params], pd.Series]]:
    """One function for each slope or contrast, averaged over the fitted rows with these weights."""
    rows, shares = design.rows[weights > 0], weights[weights > 0] / weights.sum()
    classes: Any = design.classes if design.recipe.family == "ordinal" else None
    for name in design.variables:
        for label, *values, length in _changes(design, name, rows):
            ends = [design.predictors(rows.assign(**{name: value})) for value in values]
            labels = [label] if classes is None else [f"{label}: P({c})" for c in classes]

            def effect(
                params: Params, ends: Any = ends, each: Any = shares / length, labels: Any = labels
            ) -> pd.Series:
                before, after = (means(design, given, params) for given in ends)
                return pd.Series(each @ (after - before), labels)

            yield effect
