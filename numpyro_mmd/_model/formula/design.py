"""A formula with its data: the arguments of the model, and the names of its parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from ..._base.errors import listing
from . import syntax, tables
from .families import FAMILIES, LINKS, classes_of
from .terms import Terms

#: With fewer groups, the scale of their effects is not identified.
_FEWEST_GROUPS = 3
#: A proportion may have been rounded to two decimals.
_ROUNDED = 0.0051
#: The rows from which the first coefficients are found.
_FIRST_ROWS = 2**12


class Recipe(NamedTuple):
    """All that defines a regression but its formula. A saved fit holds it."""

    frame: pd.DataFrame  #: with the rows that have missing values
    family: str
    link: str
    weights: str | None  #: the name of a column, as is the offset
    offset: str | None


class Groups(NamedTuple):
    """A group term."""

    site: str
    factors: tuple[str, ...]
    levels: pd.MultiIndex
    terms: Terms
    correlated: bool

    @property
    def names(self) -> pd.Index:
        """Of the groups."""
        if len(self.factors) == 1:
            return self.levels.get_level_values(0).infer_objects()
        return pd.Index([":".join(map(str, keys)) for keys in self.levels], name=self.site)

    def codes(self, frame: pd.DataFrame) -> tuple[np.ndarray, int]:
        """Each row's group, and how many there are. New groups follow the fitted ones."""
        keys = pd.MultiIndex.from_frame(frame[list(self.factors)].astype(object))
        codes = self.levels.get_indexer(keys)
        if (new := codes < 0).any():  # The same label may come as a number, or as text.
            known, keys = (
                pd.Index([repr(tuple(map(str, k))) for k in ks]) for ks in (self.levels, keys[new])
            )
            codes[new] = known.append(keys.difference(known, sort=False)).get_indexer(keys)
        return codes, max(len(self.levels), int(codes.max()) + 1)


def unused(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _groups(term: syntax.GroupTerm, site: str, rows: pd.DataFrame, context: Any) -> Groups:
    keys = rows[list(term.factors)].drop_duplicates().sort_values(list(term.factors))
    if len(keys) < _FEWEST_GROUPS:
        raise ValueError(
            f"'{site}' has only {len(keys)} levels, too few to estimate the scale of their "
            "effects. Make it an ordinary factor."
        )
    terms = Terms.of(term.terms, rows, context)
    levels = pd.MultiIndex.from_frame(keys.astype(object))
    return Groups(site, term.factors, levels, terms, term.correlated and len(terms.columns) > 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    formula: str
    recipe: Recipe
    context: Mapping[str, Any]
    used: list[str]  #: the columns of the frame that matter
    kept: np.ndarray  #: whether each row of the frame has all of them
    rows: pd.DataFrame  #: those rows and columns, numbered from 0
    response: str
    fixed: Terms
    groups: tuple[Groups, ...]

    @classmethod
    def of(cls, formula: str, recipe: Recipe, scope: Mapping[str, Any]) -> "Design":
        """``scope`` holds the caller's own variables and functions, which a formula may use."""
        parts, frame = syntax.parts_of(formula), recipe.frame
        context = {n: scope[n] for n in syntax.names_in(formula) - {"np", *frame} if n in scope}
        for name in (n for n, value in context.items() if np.shape(value)[:1] == (len(frame),)):
            raise ValueError(f"'{name}' has a value for each row. Make it a column of the frame.")
        tables.require(frame, factors := [name for term in parts.groups for name in term.factors])
        special = [*syntax.columns_in(parts.response, frame), *factors, *recipe[3:]]
        named = syntax.columns_in(parts.fixed, frame)
        named += [n for n in frame if n not in special + named and syntax.has_a_dot(parts.fixed)]
        used = [n for n in frame if n in {*special, *named, *syntax.columns_in(formula, frame)}]
        rows, kept = tables.complete(frame[used])
        if len(rows) < 2:
            empty = listing(frame[used].columns[frame[used].isna().any()]) or "the frame"
            raise ValueError(f"Only {len(rows)} rows are complete. Look at {empty}.")
        ordinal = recipe.family == "ordinal"
        fixed = Terms.of(parts.fixed, rows[named], context, intercept=not ordinal)
        if ordinal and len(fixed.columns) == len(fixed.spec.column_names):
            raise ValueError("The cutpoints stand for the intercept, so the formula must keep it.")
        taken, groups = ["beta", FAMILIES[recipe.family].parameter], []
        for term in parts.groups:
            taken.append(site := unused(":".join(term.factors), taken))
            groups.append(_groups(term, site, rows, context))
        return cls(
            formula=formula,
            recipe=recipe,
            context=context,
            used=used,
            kept=kept,
            rows=rows,
            response=parts.response,
            fixed=fixed,
            groups=tuple(groups),
        )

    def __reduce__(self) -> tuple:
        return Design.of, (self.formula, self.recipe, self.context)

    @property
    def index(self) -> pd.Index:
        return self.recipe.frame.index[self.kept]

    @cached_property
    def site(self) -> str:
        """Of the response."""
        taken = ["beta", FAMILIES[self.recipe.family].parameter, *(g.site for g in self.groups)]
        return unused(self.response.strip("`"), taken)

    @property
    def terms(self) -> list[Terms]:
        """The fixed ones, and then each group term's."""
        return [self.fixed, *(groups.terms for groups in self.groups)]

    @cached_property
    def variables(self) -> list[str]:
        """The columns that the fixed terms and the slopes read."""
        return list(dict.fromkeys(name for terms in self.terms for name in terms.variables))

    @cached_property
    def numeric(self) -> list[str]:
        found = {n for terms in self.terms for n in terms.variables if n not in terms.factors}
        return [n for n in self.variables if n in found and self.rows[n].dtype.kind in "biuf"]

    def _responses(self, rows: pd.DataFrame) -> list[pd.Series]:
        """One column, or the successes and the failures."""
        pair = re.fullmatch(r"cbind\((.*)\)", self.response)
        parts = [f"I({p})" for p in syntax.split(pair[1], ",")] if pair else [self.response]
        if (name := parts[0].strip("`")) in rows:
            return [rows[name]]
        matrices = [Terms.of(f"0 + {part}", self.rows, self.context)(rows) for part in parts]
        found = [pd.Series(column) for column in np.hstack(matrices).T]
        if len(found) > 1 + (self.recipe.family == "binomial"):
            raise ValueError(
                f"The response {self.response} has {len(found)} columns. It must have one or, for "
                'family="binomial", the successes and the failures.'
            )
        return found

    @cached_property
    def classes(self) -> pd.Index | None:
        """The response's labels, if it has any."""
        family, found = self.recipe.family, self._responses(self.rows)
        numbers = found[0].dtype.kind in "iuf"
        if family in ("logistic", "ordinal") or (family == "binomial" and not numbers):
            return classes_of(family, self.site, found[0])
        if not numbers and found[0].dtype != bool:
            raise ValueError(
                f"'{self.site}' holds {listing(map(repr, found[0].unique()))}, but a {family} "
                'regression needs numbers. For classes, use family="logistic" or "ordinal".'
            )
        return None

    @cached_property
    def has_proportions(self) -> bool:
        """A binomial's weights are then its numbers of trials, as in R."""
        single = len(self._responses(self.rows)) == 1 and self.classes is None
        return self.recipe.family == "binomial" and single

    def _numbers(self, rows: pd.DataFrame, name: str | None) -> np.ndarray | None:
        if name is not None and rows[name].dtype.kind not in "biuf":
            raise ValueError(f"'{name}' must hold numbers; got {listing(rows[name].unique())}.")
        return None if name is None else rows[name].to_numpy(float)

    def _observed(self, rows: pd.DataFrame) -> dict[str, Any]:
        found, weights = self._responses(rows), self._numbers(rows, self.recipe.weights)
        if weights is not None:
            self._refuse(
                rows, ~(np.isfinite(weights) & (weights >= 0)), "A weight is negative or infinite"
            )
        if self.classes is not None:
            y = self.classes.get_indexer(found[0].astype(self.classes.dtype))
            self._refuse(rows, y < 0, f"'{self.site}' has a new class")
            return {"y": y, "weights": weights}
        y = found[0].to_numpy(float)
        self._refuse(rows, ~np.isfinite(y), f"The response {self.response} is not finite")
        if len(found) == 2:
            return {
                "y": y,
                "trials": self._trials(rows, y + found[1].to_numpy(float)),
                "weights": weights,
            }
        if not self.has_proportions:
            return {"y": y, "weights": weights}
        trials = np.ones(len(y)) if weights is None else weights
        if np.any(
            (y < 0) | (y > 1) | (np.abs(y * trials - np.round(y * trials)) > _ROUNDED * trials)
        ):
            raise ValueError(
                "A binomial response is written as successes + failures ~ ..., or as a proportion "
                'whose weights are the numbers of trials. For other shares, use family="beta".'
            )
        return {"y": np.round(y * trials), "trials": self._trials(rows, trials)}

    def _trials(self, rows: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        whole = np.round(values)
        self._refuse(rows, ~np.isclose(values, whole) | (whole < 0), "The trials are no count")
        return whole.astype(int)

    def _refuse(self, rows: pd.DataFrame, bad: np.ndarray, fault: str, more: str = "") -> None:
        if bad.any():
            labels = self.index if rows is self.rows else rows.index
            raise ValueError(f"{fault} in the rows {listing(labels[bad])}.{more}")

    def _checked(self, terms: Terms, rows: pd.DataFrame) -> np.ndarray:
        bad = ~np.isfinite(matrix := terms(rows))
        names = listing(np.array(terms.columns)[bad.any(axis=0)])
        if bad.any():
            first = rows[terms.variables].iloc[bad.any(axis=1).argmax()]
            values = listing(f"{name} is {value}" for name, value in first.items())
            self._refuse(
                rows, bad.any(axis=1), f"{names} is not finite", f" In the first, {values}."
            )
        return matrix

    def predictors(self, rows: pd.DataFrame) -> dict[str, Any]:
        """The arguments that make up the linear predictor."""
        codes = [groups.codes(rows) for groups in self.groups]
        offset = self._numbers(rows, self.recipe.offset)
        if offset is not None:
            self._refuse(rows, ~np.isfinite(offset), "The offset is not finite")
        return {
            "X": self._checked(self.fixed, rows),
            "Z": tuple(self._checked(groups.terms, rows) for groups in self.groups),
            "groups": tuple(own for own, _ in codes),
            "num_groups": tuple(count for _, count in codes),
            "offset": offset,
        }

    def _first_values(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """Coefficients that give every row a typical mean, which is valid under any link."""
        link, y, X = LINKS[self.recipe.link], given["y"], given["X"][:_FIRST_ROWS]
        found = {"beta": np.zeros(X.shape[1])}
        if self.recipe.family == "ordinal":
            return found | {"cutpoints": link.function(np.cumsum(np.bincount(y))[:-1] / len(y))}
        if self.recipe.link != "identity" or self.recipe.family != "normal":
            typical = (
                0.5 if link.log_odds else stats.trim_mean(y[y > 0], 0.25) if y.max() > 0 else 1
            )
            level = link.function(np.float64(typical)) - (
                0 if given["offset"] is None else np.median(given["offset"])
            )
            ones = (X == 1).all(axis=0)
            found["beta"] = level * (
                ones if ones.sum() == 1 else np.linalg.lstsq(X, np.ones(len(X)))[0]
            )
        return found

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Of the fit. ``variables`` and ``row`` are there for screening, and not for the model."""
        given = self.predictors(self.rows) | self._observed(self.rows)
        raw = {
            "variables": self.rows[self.numeric].to_numpy(float)
            if self.numeric
            else np.zeros((len(self.rows), 1)),
            "row": np.arange(len(self.rows)),
        }
        return given | {"first": self._first_values(given)} | raw

    def for_new(self, data: Any, *, observed: bool) -> tuple[dict[str, Any], pd.Series]:
        """The arguments for the complete rows of a frame, and which those are."""
        frame, (_, family, _, weights, offset) = tables.as_frame(data), self.recipe
        needed = [*self.variables, *(name for g in self.groups for name in g.factors), offset]
        outcome = [
            *syntax.columns_in(self.response, self.rows),
            weights if self.has_proportions else None,
        ]
        # A binomial's draws need the numbers of trials. Without them, each row is one.
        counted = [weights] if self.has_proportions else outcome
        trials = (
            family == "binomial" and self.classes is None and all(n in frame for n in counted if n)
        )
        needed += outcome if observed else counted if trials else []
        if offset is not None and offset not in frame:
            raise ValueError(f"The new rows need their offsets, in a column named '{offset}'.")
        tables.require(frame, needed := [name for name in dict.fromkeys(needed) if name])
        rows, kept = tables.complete(frame[needed])
        if not kept.any():
            raise ValueError(f"Every new row has a missing value among {listing(needed)}.")
        for name in (n for n in self.numeric if rows[n].dtype.kind not in "biuf"):
            raise ValueError(
                f"'{name}' held numbers in the fit; got {listing(rows[name].unique())}."
            )
        given = self.predictors(rows) | {"first": self.arguments["first"]}
        if self.has_proportions and weights and not observed and trials:
            given["trials"] = self._trials(rows, rows[weights].to_numpy(float))
        elif observed or (trials and not self.has_proportions):
            unweighted = (
                self
                if self.has_proportions
                else replace(self, recipe=self.recipe._replace(weights=None))
            )
            given |= unweighted._observed(rows) | ({} if observed else {"y": None})
        return given, pd.Series(kept, frame.index)

    def of_fitted_rows(self, labels: Any, name: str) -> np.ndarray:
        """From a column's name, or from a value for each row of the frame or of the fit."""
        frame = self.recipe.frame
        if isinstance(labels, str) or np.shape(labels) == (len(frame),):
            return tables.column_of(frame, labels, name).to_numpy()[self.kept]
        return tables.column_of(frame[self.kept], labels, name).to_numpy()

    @property
    def for_export(self) -> dict[str, Any]:
        return {"X": self.arguments["X"]} | {n: self.rows[n].to_numpy() for n in self.numeric}
