"""The group ``formula`` of a file: its data, and whether the caller's formula is the fitted one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from .._base.errors import listing
from .._model.formula import parsing, syntax, tables
from .._model.formula.design import Design
from .._model.formula.selection import Recipe
from .._record import OtherModel
from .outline import Contents


def entries_of(design: Design) -> dict[str, Any]:
    parts = {part: terms.columns for part, terms in design.parts.items()}
    return design.recipe._asdict() | {"columns": design.fixed.columns, "parts": parts}


def is_early(stored: Mapping[str, Any]) -> bool:
    """Whether release 453f1b2 wrote it."""
    return "read" not in stored


def _migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """That release fitted the complete rows, took its constants from all of them, and read any
    label as a category."""
    absent = stored["frame"].isna()
    read = ~absent.any(axis=1).to_numpy()
    rows = stored["frame"][read].infer_objects()
    labels = [
        n for n in rows if tables.holds_labels(rows[n]) and tables.plain(rows[n]).dtype.kind in "OM"
    ]
    return dict(stored) | {
        "frame": rows.astype(dict.fromkeys(labels, "category")),
        "read": read,
        "kept": np.ones(len(rows), bool),
        "basis": np.ones((len(read), 2), bool),
        "missing": {name: int(count) for name, count in absent.sum().items() if count},
    }


def design_of(
    contents: Contents, formula: Any, further: Mapping[str, str], scope: Mapping[str, Any]
) -> Design:
    """Only the caller's formulas are evaluated."""
    if not isinstance(formula, str):
        raise ValueError("This fit came from regress. Give load its formula, as text.")
    early = is_early(stored := contents["formula"])
    stored = {"censored": None, "units": {}, "parts": {}} | (_migrated(stored) if early else stored)
    if set(further) != set(parts := stored["parts"]):
        wanted = "".join(f', {part}="~ ..."' for part in parts)
        raise ValueError(f"Give the formulas that this fit had: load(path, formula{wanted}).")
    recipe = Recipe(*map(stored.__getitem__, Recipe._fields))
    try:
        columns = list(recipe.frame)
        read = parsing.parsed(formula, recipe.family, columns, recipe.special, scope, further)
        design = Design.of(read, recipe)
        design.arguments  # noqa: B018  The response is evaluated too.
    except ValueError as error:
        raise OtherModel(f"fails on the file's data ({str(error).rstrip('.')})") from error
    ours, theirs = design.fixed.columns, stored["columns"]
    if len(ours) != len(theirs) or (ours != theirs and not early):
        raise OtherModel(f"has the columns {listing(ours)}, where the file has {listing(theirs)}")
    for part in (part for part, terms in design.parts.items() if terms.columns != parts[part]):
        raise OtherModel(f"has other columns for {part} than the file's {listing(parts[part])}")
    if early:  # What it fitted may need another spelling, so the rows' densities alone decide.
        contents["model"]["sites"][-1] = design.site
    return design


def _response_as_fitted(response: str, frame: pd.DataFrame) -> str:
    """It was read as terms, and a factor as one column for each level."""
    if response.strip("`") in frame or response.startswith("cbind("):
        return response
    terms = parsing.terms_in(f"0 + {response}")
    if len(terms) == 1 and str(terms[0]).startswith("C("):
        (name, *_) = syntax.columns_in(response, frame)
        first = (
            pd.Categorical(frame.dropna()[name]).remove_unused_categories().categories.tolist()[0]
        )
        return f"I({parsing.quoted(name)} == {first!r})"
    return " + ".join(parsing.spelt(term, " * ") for term in terms)


def _as_fitted(formula: str, stored: Mapping[str, Any]) -> str | None:
    """The formula that release 453f1b2 made of this one, if its text shows a difference."""
    frame, parts = stored["frame"], syntax.parts_of(formula)
    others = parsing.others_in(parts, list(frame), (stored["weights"], stored["offset"]))
    sides = [parts.fixed, *(term.terms for term in parts.groups)]
    if any(any(parsing.lost_powers(side, others)) for side in sides):
        terms = [[parsing.spelt(t, ":") for t in parsing.terms_in(side, others)] for side in sides]
        sides = [" + ".join(t[1:] or t if t[:1] == ["1"] else ["0", *t]) for t in terms]
    groups = [
        f"({side} {'|' if term.correlated else '||'} {':'.join(map(parsing.quoted, term.factors))})"
        for side, term in zip(sides[1:], parts.groups, strict=True)
    ]
    response = _response_as_fitted(parts.response, frame)
    same = response.replace(" ", "") == parts.response.replace(" ", "")
    if same and sides == [parts.fixed, *(term.terms for term in parts.groups)]:
        return None
    return f"{response} ~ {' + '.join([sides[0], *groups])}"


def misreading(formula: str, stored: Mapping[str, Any]) -> str:
    """What a refusal adds for a file that release 453f1b2 wrote."""
    with suppress(ValueError, SyntaxError, FormulaicError):
        if fitted := _as_fitted(formula, stored):
            return (
                " The release that saved it misread this formula: what it really fitted is "
                f'"{fitted}". Load the file with that, and fit again for the one you meant.'
            )
    return (
        " If it is the formula that you wrote, the release that saved the file misread it: it took "
        "a + b of booleans for a | b, and let products of integers wrap round. Give the formula "
        "that was really fitted, as the manual's page on saving shows, or fit again."
    )
