"""What a fit does differently, or in addition, if it comes from a formula."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pandas as pd

from .._analysis import effects, margins
from .._base.errors import listing, warn
from .._base.types import Arguments, Kernel, Params
from .._model.formula.design import Design
from .._model.formula.families import FAMILIES
from .._model.formula.new_rows import arguments_for, fitted_arguments
from .._model.formula.response import sides_of
from .._model.formula.terms import Terms
from .._record import FitRecord
from .._stages.screening.report import Suspect
from . import new_data

_NO_MEAN = (
    "A log-logistic time has no finite mean where sigma is 1 or more, as it is here. The "
    "exponential of a coefficient is a ratio of median times, and fit.predict gives quantiles."
)


def design_of(record: FitRecord, method: str) -> Design:
    if record.design is None:
        raise ValueError(
            f"{method} needs the terms of a formula, so it is for fits from regress. For another "
            "model, give the function that you want to fit.estimate or fit.test."
        )
    return record.design


def description(design: Design, suspects: Iterable[Suspect]) -> list[str]:
    """The first lines of the print-out."""
    (_, family, link, *_), recipe, classes = design.recipe, design.recipe, design.classes
    lines = [f"{design.formula.text} ({family}, {link} link)"]
    if classes is not None and family == "ordinal":
        lines.append(f"the order of {design.site} is {' < '.join(map(str, classes))}")
    elif classes is not None:
        lines.append(f"the event is {design.site} = {classes[1]}, against {classes[0]}")
    for part, side in design.formula.parts.items():
        name = design.coefficients[part][0].rstrip("_")
        of_zeros = "an extra zero" if FAMILIES[family].kind == "counts" else "a zero"
        what = f"log({name})" if part == "dispersion" else f"log-odds of {of_zeros}"
        lines.append(f"{what} ~ {side.text}")
    if recipe.censored:
        sides = sides_of(design.rows[recipe.censored])
        ends = {"right": np.sum(sides > 0), "left": np.sum(sides < 0)}
        counts = [f"{count} censored on the {end}" for end, count in ends.items() if count]
        lines.append(f"{np.sum(sides == 0)} events, {', '.join(counts) or '0 censored'}")
    lines += [f"{len(groups.levels)} groups of {groups.site}" for groups in design.groups]
    if dropped := len(recipe.read) - len(design.rows):
        where = listing(f"{count} in {name}" for name, count in recipe.missing.items())
        lines.append(f"{dropped} row{'s' * (dropped > 1)} dropped for missing values ({where})")
    # A file may hold constants that came from every row.
    wrong = {s.covariate for s in suspects if s.set_aside and recipe.basis[:, 0].all()}
    for term, own in design.evaluated.items():
        if own.has_constants and (names := [n for n in own.expression.variables if n in wrong]):
            lines.append(f"{term} took its constants from the wrong values of {names[0]} too")
    return lines


def _new_rows(design: Design, given: Arguments, *, observed: bool) -> tuple[Arguments, pd.Series]:
    """The model's arguments for a frame, by default the fitted one, and which rows they hold."""
    if len(frames := [*given[0], *given[1].values()]) > 1:
        raise ValueError("A formula's fit takes new rows as one frame of raw columns.")
    if frames:
        named, kept = arguments_for(design, frames[0], observed=observed)
        return ((), named), kept
    named = fitted_arguments(design, slice(None), observed=observed)
    return ((), named), pd.Series(True, design.index)


def _on_all_rows(values: np.ndarray, kept: pd.Series, axis: int = 0) -> np.ndarray:
    """With NaN for the rows that have a missing value."""
    if kept.all() and len(kept):
        return values
    found = np.take(values, np.cumsum(kept.to_numpy()) - 1, axis)
    found = found.astype(float if found.dtype.kind in "biuf" else object)
    np.moveaxis(found, axis, 0)[~kept.to_numpy()] = np.nan
    return found


def _means(record: FitRecord, arguments: Arguments) -> np.ndarray:
    """`margins.means`, given the fitted groups' effects."""
    design, given, params = design_of(record, "expected"), arguments[1], record.params
    shifts, slopes = np.zeros(len(given["X"])), []
    for groups, Z, codes in zip(design.groups, given["Z"], given["groups"], strict=True):
        known = (codes < len(groups.levels))[:, None]
        shifts += np.sum(Z * known * params[groups.site][codes * known[:, 0]], axis=1)
        slopes.append(Z * ~known)
    offset = shifts if given["offset"] is None else shifts + given["offset"]
    with np.errstate(all="ignore"):  # The mean of a row with a wrong covariate may overflow.
        return margins.means(design, given | {"Z": slopes, "offset": offset}, params)


def means(record: FitRecord, given: Arguments) -> pd.Series | pd.DataFrame:
    """A binomial's is a proportion, as it is in R and statsmodels."""
    arguments, kept = _new_rows(design := design_of(record, "expected"), given, observed=False)
    found = _on_all_rows(_means(record, arguments), kept)
    if design.recipe.family == "ordinal":
        return pd.DataFrame(found, kept.index, design.classes)
    if design.recipe.family == "loglogistic" and np.isinf(found).any():
        warn(_NO_MEAN)
    return pd.Series(found[:, 0], kept.index, name=design.site)


def predictions(design: Design, given: Arguments, draw: Callable[[Arguments], Params]) -> Params:
    """An event is drawn as 1, and an ordered class as its label."""
    arguments, kept = _new_rows(design, given, observed=False)
    found = draw(arguments)[design.site]
    found = np.asarray(design.classes)[found] if design.recipe.family == "ordinal" else found
    return {design.site: _on_all_rows(found, kept, axis=1)}


def scores(record: FitRecord, key: jax.Array, given: Arguments, kernel: Kernel) -> pd.Series:
    arguments, kept = _new_rows(design := design_of(record, "score"), given, observed=True)
    found: np.ndarray = np.asarray(new_data.scores(record, key, arguments, kernel))
    return pd.Series(_on_all_rows(found, kept), kept.index, name=design.site)


def with_columns(design: Design, function: Callable[[Params], Any]) -> Callable[[Params], Any]:
    """The function, which may also ask for a coefficient by the name of its column."""
    if not callable(function):
        return function
    places = {
        prefix + name: (site, j)
        for site, (prefix, terms) in design.coefficients.items()
        for j, name in enumerate(terms.columns)
    }
    return lambda p: function({name: p[site][j] for name, (site, j) in places.items()} | p)


def marginal_effects(record: FitRecord, prob: float, *, tests: bool) -> pd.DataFrame:
    design = design_of(record, "marginal_effects")
    if not margins.variables_of(design):
        raise ValueError("The formula has no variable whose effect could be averaged.")
    with record.live() as fitted:
        problem, approximation, params = fitted.problem, record.approximation, record.params
        weights = (problem.data.population * record.estimate.leverage_weights)[:, 0]
        if design.recipe.family == "loglogistic":
            if np.isinf(_means(record, ((), design.arguments))[weights > 0]).any():
                raise ValueError(_NO_MEAN)
        # A group scale at its boundary has no error, and the others take it as fixed.
        errors = problem.space.layout.unravel(approximation.errors())
        held = {n: np.isnan(errors[n]) for n in params if n.startswith(("sd(", "corr("))}

        def table(effect: Callable[[Params], pd.Series]) -> pd.DataFrame:
            def function(p: Params) -> pd.Series:
                return effect(p | {n: np.where(held[n], params[n], p[n]) for n in held})

            return effects.table(
                effects.linearise(function, problem, approximation), prob, tests=tests
            )

        return pd.concat(map(table, margins.average_effects(design, weights)))


def term_tests(record: FitRecord) -> pd.DataFrame:
    design, found = design_of(record, "term_tests"), dict[str, effects.WaldTest]()

    def test(site: str, terms: Terms, places: list[int]) -> effects.WaldTest:
        # On orthonormal columns the test is the same, and no direction is lost to rounding.
        X = terms.matrix[record.estimate.leverage_weights[:, 0] > 0][:, places]
        root = np.linalg.qr(X - X.mean(axis=0) * ("Intercept" in terms.columns), "r")
        at = effects.linearise(lambda p: root @ p[site][places], problem, record.approximation)
        untestable = effects.WaldTest(np.nan, len(places), np.nan)
        return effects.wald(at) if np.isfinite(at.root).all() else untestable

    with record.live() as (objective, _):
        problem = objective.problem
        for site, (prefix, terms) in design.coefficients.items():
            found |= {prefix + name: test(site, terms, at) for name, at in terms.by_term.items()}
    return pd.DataFrame(found.values(), pd.Index(found, name="term"), effects.WaldTest._fields)
