"""A formula with its data: the arguments of the model, and the names of its parameters."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._base.errors import listing
from ..._core.data import Strays
from . import selection, syntax, tables, vetting
from .evaluation import Evaluated
from .families import FAMILIES
from .guess import first_values, units_of
from .parsing import Formula
from .response import Outcome, refuse, sides_of
from .selection import Recipe
from .strays import strays
from .terms import Terms
from .values import Values

#: With fewer groups, the scale of their effects is not identified.
_FEWEST_GROUPS = 3


class Groups(NamedTuple):
    """A group term."""

    site: str
    factors: tuple[str, ...]
    levels: pd.MultiIndex
    terms: Terms
    correlated: bool

    @classmethod
    def of(cls, term: syntax.GroupTerm, site: str, rows: pd.DataFrame, terms: Terms) -> "Groups":
        keys = rows[list(term.factors)].drop_duplicates().sort_values(list(term.factors))
        if len(keys) < _FEWEST_GROUPS:
            raise ValueError(
                f"'{site}' has only {len(keys)} levels, too few to estimate the scale of their "
                "effects. Make it an ordinary factor."
            )
        levels = pd.MultiIndex.from_frame(keys.astype(object))
        return cls(site, term.factors, levels, terms, term.correlated and len(terms.columns) > 1)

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
        if (new := codes < 0).any():
            codes[new] = len(self.levels) + pd.factorize(keys[new].to_numpy())[0]
        return codes, max(len(self.levels), int(codes.max()) + 1)


def unused(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def numbers_in(rows: pd.DataFrame, name: str | None) -> np.ndarray | None:
    if name is not None and rows[name].dtype.kind not in "biuf":
        odd = rows[name][pd.to_numeric(rows[name].astype(object), errors="coerce").isna()]
        shown = listing(map(repr, (odd if len(odd) else rows[name]).unique()))
        raise ValueError(f"'{name}' must hold numbers; got {shown}.")
    return None if name is None else rows[name].to_numpy(float)


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    formula: Formula
    recipe: Recipe
    rows: pd.DataFrame  #: the fitted ones, numbered from 0
    outcome: Outcome
    responses: tuple[Values, ...]
    fixed: Terms
    groups: tuple[Groups, ...]
    offsets: Terms | None  #: if the formula has any
    parts: dict[str, Terms]  #: of ``dispersion`` and ``zeros``
    #: The user's whole frame, for `clustered`. Neither a pickle nor a file holds it.
    source: pd.DataFrame | None = None

    @classmethod
    def of(cls, formula: Formula, recipe: Recipe, *, vet: bool = False) -> "Design":
        recipe, rows, found = chosen = selection.selected(formula, recipe)
        if vet:
            selection.vet(formula, chosen)
        factors = {name: found[own] for name, own in formula.factors.items()}
        ordinal = recipe.family == "ordinal"
        fixed = Terms.of(formula.fixed, factors, rows, vet=vet, intercept=not ordinal)
        if ordinal and len(fixed.columns) == len(fixed.spec.column_names):
            raise ValueError("The cutpoints stand for the intercept, so the formula must keep it.")
        parts = {
            name: Terms.of(side, factors, rows, vet=vet) for name, side in formula.parts.items()
        }
        for name in (name for name, terms in parts.items() if not terms.columns):
            raise ValueError(f'The formula for {name} has no term. For a constant, write "~ 1".')
        offsets = (
            Terms.of(own, factors, rows, vet=vet) if (own := formula.offsets).factors else None
        )
        if offsets and offsets.columns != list(own.factors):
            raise ValueError(f"{listing(own.factors)} must give one number for each row.")
        units = recipe.units or {name: units_of(terms.matrix) for name, terms in parts.items()}
        taken, groups = ["beta", *FAMILIES[recipe.family].parameters, *parts], []
        for term, side in formula.groups:
            taken.append(site := unused(":".join(term.factors), taken))
            groups.append(Groups.of(term, site, rows, Terms.of(side, factors, rows, vet=vet)))
        site = unused(formula.response.strip("`"), taken)
        responses = [found[own] for own in formula.outcomes]
        if vet and ordinal:
            vetting.refuse_a_code_among_classes(site, responses[0][1].table.iloc[:, 0])
        return cls(
            formula=formula,
            recipe=recipe._replace(units=units),
            rows=rows,
            outcome=Outcome.of(site, recipe.family, responses),
            responses=tuple(Values(values.table) for _, values in responses),
            fixed=fixed,
            groups=tuple(groups),
            offsets=offsets,
            parts=parts,
        )

    @classmethod
    def of_frame(
        cls,
        formula: Formula,
        frame: pd.DataFrame,
        family: str,
        link: str,
        weights: str | None,
        offset: str | None,
        censored: str | None = None,
    ) -> "Design":
        """Of the user's own data."""
        vetting.refuse_misleading_text(formula.text, frame)
        expressions, count = formula.expressions, len(frame)
        for name, value in (pair for own in expressions for pair in own.outside.values()):
            shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", None)
            if isinstance(shape, tuple) and shape[:1] == (count,):
                raise ValueError(
                    f"'{name}' has a value for each row. Make it a column of the frame."
                )
        used = {*formula.grouping, *(name for own in expressions for name in own.variables)}
        clean, rows = frame.copy(deep=False), (np.ones(count, bool), np.ones((count, 2), bool))
        for name in used.intersection(frame):
            clean[name] = tables.stripped(name, frame[name])
        recipe = Recipe(clean, family, link, weights, offset, *rows, censored=censored)
        found = replace(cls.of(formula, recipe, vet=True), source=frame)
        vetting.refuse_an_empty_part(found.site, found.arguments, found.recipe.missing)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"source": None}

    def with_basis(self, basis: np.ndarray) -> "Design":
        if np.array_equal(basis, self.recipe.basis):
            return self
        found = Design.of(self.formula, self.recipe._replace(basis=basis, kept=None, units={}))
        return replace(found, source=self.source)

    @cached_property
    def fitted(self) -> np.ndarray:
        """For each row that the user gave, whether it is fitted."""
        found = self.recipe.read.copy()
        found[found] = self.recipe.kept
        return found

    @property
    def index(self) -> pd.Index:
        return self.recipe.frame.index[self.recipe.kept]

    def which_rows(self, flags: np.ndarray) -> str:
        return f"the rows {listing(self.index[flags])}"

    @property
    def site(self) -> str:
        """Of the response."""
        return self.outcome.name

    @property
    def classes(self) -> pd.Index | None:
        return self.outcome.classes

    @property
    def terms(self) -> list[Terms]:
        """The fixed ones, each group term's, and then those of the `parts`."""
        return [self.fixed, *(groups.terms for groups in self.groups), *self.parts.values()]

    @property
    def coefficients(self) -> dict[str, tuple[str, Terms]]:
        """By site: the prefix of its lines in a table, and its terms."""
        found = {"beta": ("", self.fixed)} if self.fixed.columns else {}
        for part, terms in self.parts.items():
            name = FAMILIES[self.recipe.family].parameters[0] if part == "dispersion" else part
            while any(f"{name}_{column}" in self.fixed.columns for column in terms.columns):
                name += "_"
            found[part] = f"{name}_", terms
        return found

    @property
    def own_parameters(self) -> tuple[str, ...]:
        """The family's, unless a formula stands for one."""
        return FAMILIES[self.recipe.family].parameters["dispersion" in self.parts :]

    @property
    def evaluated(self) -> dict[str, Evaluated]:
        """The factors of all the terms, and the offsets."""
        every = filter(None, (*self.terms, self.offsets))
        return {name: own for terms in every for name, own in terms.evaluated.items()}

    @cached_property
    def variables(self) -> list[str]:
        """The columns that the `terms` read."""
        return list(dict.fromkeys(name for terms in self.terms for name in terms.variables))

    @cached_property
    def numeric(self) -> list[str]:
        found = {n for terms in self.terms for n in terms.variables if n not in terms.factors}
        return [n for n in self.variables if n in found and self.rows[n].dtype.kind in "biuf"]

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """The `numeric` variables as floats, with NaN where a term fills in a value."""
        return self.rows[self.numeric].astype(float)

    @cached_property
    def strays(self) -> tuple[Strays, ...]:
        """Under the terms. Those of a spline are named after the first number that it reads."""
        found = {}
        for own in self.evaluated.values():
            names = [name for name in own.expression.variables if name in self.numeric]
            kept = self.recipe.kept if own.expression.reads_neighbours else slice(None)
            sides = [(name, side[kept]) for name in names[:1] for side in own.learnt.strays]
            if own.learnt.constants:
                sides += [(name, strays(self.numbers[name].to_numpy())) for name in names]
            for (name, side), sign in itertools.product(sides, (-1, 1)):
                if len(rows := np.flatnonzero(side == sign)):
                    values = self.numbers[name].iloc[rows]
                    found[name, sign] = Strays(name, rows, values.min(), values.max())
        return tuple(found.values())

    def predictors(
        self, rows: pd.DataFrame, matrix_of: Callable[[Terms], np.ndarray], labels: pd.Index
    ) -> dict[str, Any]:
        """The arguments of the linear predictors."""
        matrices, count = list(map(matrix_of, self.terms)), 1 + len(self.groups)
        for terms, matrix in zip(self.terms, matrices, strict=True):
            names = listing(np.array(terms.columns)[(bad := ~np.isfinite(matrix)).any(axis=0)])
            refuse(labels, bad.any(axis=1), f"{names} is not finite")
        codes = [groups.codes(rows) for groups in self.groups]
        offset = numbers_in(rows, self.recipe.offset)
        if self.offsets is not None:
            offset = matrix_of(self.offsets).sum(axis=1) + (0 if offset is None else offset)
        if offset is not None:
            refuse(labels, ~np.isfinite(offset), "The offset is not finite")
        return {
            "X": matrices[0],
            "Z": tuple(matrices[1:count]),
            "W": dict(zip(self.parts, matrices[count:], strict=True)),
            "groups": tuple(own for own, _ in codes),
            "num_groups": tuple(count for _, count in codes),
            "offset": offset,
        }

    def censoring(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        """The model's argument, if any of these rows is censored."""
        sides = sides_of(rows[self.recipe.censored]) if self.recipe.censored else np.zeros(0)
        return {"censored": sides} if sides.any() else {}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Of the fit. ``variables`` and ``row`` are there for screening, and not for the model."""
        rows, weights = self.rows, numbers_in(self.rows, self.recipe.weights)
        given = self.predictors(rows, lambda terms: terms.matrix, self.index)
        given |= self.outcome.arguments(self.responses, weights, self.index)
        given |= self.censoring(rows)
        # To screening, a value that a term fills in is a typical one.
        raw = self.numbers.fillna(
            {n: own.median() for n, own in self.numbers.items() if own.hasnans}
        )
        variables = raw.to_numpy() if self.numeric else np.zeros((len(rows), 1))
        first = first_values(self.recipe.family, self.recipe.link, given)
        given |= {"first": first, "units": dict(self.recipe.units)}
        return given | {"variables": variables, "row": np.arange(len(rows))}

    def of_fitted_rows(self, labels: Any, name: str) -> np.ndarray:
        """From a column's name, or from a value for each row of the frame or of the fit."""
        fitted = self.fitted
        if isinstance(labels, str):
            labels = tables.column_of(
                self.rows.set_axis(self.index) if self.source is None else self.source, labels, name
            )
        if np.shape(labels) == fitted.shape and (
            not isinstance(labels, pd.Series) or labels.index[fitted].equals(self.index)
        ):
            labels = np.asarray(labels)[fitted]
        column = tables.column_of(pd.DataFrame(index=self.index), labels, name)
        return tables.stripped(name, column).to_numpy()

    @property
    def for_export(self) -> dict[str, Any]:
        return {"X": self.arguments["X"]} | {n: own.to_numpy() for n, own in self.numbers.items()}
