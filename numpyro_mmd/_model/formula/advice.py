"""The call of `regress` to try next, after a check has failed."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._core.data import Fault
from . import syntax
from .design import Design
from .families import FAMILIES
from .parsing import quoted

#: The family with the same coefficients and heavier tails.
_WIDER = {
    "normal": "student_t",
    "poisson": "negative_binomial",
    "weibull": "loglogistic",
    "lognormal": "loglogistic",
    "gamma": "loglogistic",
}


def spelt(arguments: Mapping[str, Any]) -> dict[str, str]:
    """As code. An array or an object goes by the name of its argument."""
    given = {name: value for name, value in arguments.items() if value is not None}
    numbers = {name: str(value) for name, value in given.items() if isinstance(value, int | float)}
    return {n: _text(v) if isinstance(v, str) else numbers.get(n, n) for n, v in given.items()}


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def _for_a_heap(design: Design, value: float) -> dict[str, str]:
    family, y, name = FAMILIES[design.recipe.family], design.arguments["y"], design.site
    if "zeros" in design.parts or design.recipe.censored:
        return {}
    if value == 0 and family.allows_zeros:
        return {"zeros": _text("~ 1")}
    if not family.censored or name not in design.rows or y.min() < value < y.max():
        return {}
    # The other end is censored too if it is a heap of like size.
    ends = {"left": float(y.min()), "right": float(y.max())}
    ends = {side: end for side, end in ends.items() if 4 * np.sum(y == end) > np.sum(y == value)}
    tests = ", ".join(f"data[{_text(name)}] == {end!r}" for end in ends.values())
    return {"censored": f'np.select([{tests}], {json.dumps([*ends])}, "none")'}


def _for_a_spread(design: Design, name: str) -> dict[str, str]:
    family = "negative_binomial" if design.recipe.family == "poisson" else design.recipe.family
    side = design.formula.parts.get("dispersion")
    terms = [term for term in syntax.split(side.text, "+") if term != "1"] if side else []
    is_a_code = name not in design.numeric and design.rows[name].dtype.kind in "iuf"
    term = f"C({quoted(name)})" if is_a_code else quoted(name)
    if term in terms or not FAMILIES[family].allows_dispersion:
        return {}
    return {"family": family, "dispersion": _text(f"~ {' + '.join([*terms, term])}")}


def next_call(design: Design, given: Mapping[str, str], fault: Fault, where: Any) -> str:
    """A sentence, or none if `regress` has no remedy. ``given`` are the fit's `spelt` arguments."""
    if fault == "tails":
        wider = _WIDER.get(design.recipe.family)
        suits = wider and (FAMILIES[wider].censored or not design.recipe.censored)
        changes = {"family": wider} if wider and suits else {}
    else:
        changes = (_for_a_heap if fault == "heap" else _for_a_spread)(design, where)
    if not changes:
        return ""
    family, arguments = changes.pop("family", design.recipe.family), {**given, **changes}
    if design.recipe.link not in FAMILIES[family].links:
        arguments.pop("link", None)
    rest = "".join(f", {name}={value}" for name, value in arguments.items())
    return f" Try regress({_text(design.formula.text)}, data, {_text(family)}{rest})."
