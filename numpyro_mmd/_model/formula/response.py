"""What a family makes of a response's values, and of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..._base.errors import listing
from . import tables
from .evaluation import Evaluated
from .expressions import Expression
from .families import classes_of
from .matching import meaning_of
from .values import Values

#: A proportion may have been rounded to two decimals.
_ROUNDED = 0.0051
#: From a flag to the side of its value on which a response lies. True and False are 1 and 0.
_SIDES = {0: 0.0, 1: 1.0, "none": 0.0, "right": 1.0, "left": -1.0}


def refuse(labels: pd.Index, bad: np.ndarray, fault: str) -> None:
    if bad.any():
        raise ValueError(f"{fault} in the rows {listing(labels[bad])}.")


def as_trials(values: np.ndarray, labels: pd.Index) -> np.ndarray:
    whole = np.round(values)
    refuse(labels, ~np.isclose(values, whole) | (whole < 0), "The trials are no count")
    return whole.astype(int)


def sides_of(flags: pd.Series) -> np.ndarray:
    """1 where a row is censored on the right, -1 on the left, and else 0."""
    codes, labels = flags.factorize()
    meant = [meaning_of(v.strip().lower() if isinstance(v, str) else v) for v in labels.tolist()]
    if any(flag not in _SIDES for flag in meant):
        raise ValueError(
            f"'{flags.name}' holds {listing(map(repr, labels.tolist()))}, but censored takes "
            'booleans or 0 and 1, where true is censored on the right, or "left", "right" and '
            '"none". '
            'For a status code, pass a comparison, such as censored=data["status"] == 0.'
        )
    return np.array([_SIDES[flag] for flag in meant])[codes]


def _columns(outcomes: Sequence[Expression], values: Sequence[Values]) -> list[pd.Series]:
    """One, or the successes and the failures. A computed truth value is a number."""
    return [
        column.astype(float) if own.code and column.dtype.kind in "biu" else column
        for own, found in zip(outcomes, values, strict=True)
        for _, column in found.table.items()
    ]


@dataclass(frozen=True, eq=False)
class Outcome:
    name: str
    evaluated: tuple[Evaluated, ...]
    classes: pd.Index | None  #: its labels, if it has any
    has_proportions: bool  #: a binomial's weights are then its numbers of trials, as in R

    @classmethod
    def of(cls, name: str, family: str, found: Sequence[tuple[Evaluated, Values]]) -> "Outcome":
        evaluated, values = zip(*found, strict=True)
        first, *others = columns = _columns([own.expression for own in evaluated], values)
        if len(others) > (family == "binomial"):
            raise ValueError(
                f"The response {name} has {len(columns)} columns. It must have one or, for "
                'family="binomial", the successes and the failures. Put a sum in brackets.'
            )
        labels = family == "binomial" and not others and first.dtype.kind not in "iuf"
        if labels or family in ("logistic", "ordinal"):
            first = first.astype("category") if tables.holds_labels(first) else first
            first = first.cat.remove_unused_categories() if first.dtype == "category" else first
            return cls(name, evaluated, classes_of(family, name, first), False)
        if first.dtype.kind in "mM":
            raise ValueError(f"'{name}' holds times. Turn them into numbers, as with .dt.days.")
        for column in (column for column in columns if column.dtype.kind not in "biuf"):
            raise ValueError(
                f"'{name}' holds {listing(map(repr, column.unique()))}, but a {family} regression "
                'needs numbers. For classes, use family="logistic" or "ordinal".'
            )
        return cls(name, evaluated, None, family == "binomial" and not others)

    @property
    def expressions(self) -> list[Expression]:
        return [own.expression for own in self.evaluated]

    @property
    def variables(self) -> list[str]:
        return [name for own in self.expressions for name in own.variables]

    def arguments(
        self, values: Sequence[Values], weights: np.ndarray | None, labels: pd.Index
    ) -> dict[str, Any]:
        """For the model, from some rows' values. ``labels`` name those rows."""
        first, *others = _columns(self.expressions, values)
        if weights is not None:
            bad = ~(np.isfinite(weights) & (weights >= 0))
            refuse(labels, bad, "A weight is negative or infinite")
        if self.classes is not None:
            y = self.classes.astype(object).get_indexer(first.astype(object))
            refuse(labels, y < 0, f"'{self.name}' has a new class")
            return {"y": y, "weights": weights}
        y = first.to_numpy(float)
        if others:
            trials = as_trials(y + others[0].to_numpy(float), labels)
            return {"y": y, "trials": trials, "weights": weights}
        if not self.has_proportions:
            return {"y": np.where(np.isfinite(y), y, np.nan), "weights": weights}
        trials = np.ones(len(y)) if weights is None else weights
        counts = y * trials
        if np.any((y < 0) | (y > 1) | (np.abs(counts - np.round(counts)) > _ROUNDED * trials)):
            raise ValueError(
                "A binomial response is written as successes + failures ~ ..., or as a proportion "
                'whose weights are the numbers of trials. For other shares, use family="beta".'
            )
        return {"y": np.round(counts), "trials": as_trials(trials, labels)}
