"""Input that would be fitted as something its owner does not mean."""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..._base.errors import listing, warn
from . import syntax
from .expressions import Expression
from .values import Values

#: The most columns of a design matrix. It is dense, and a step costs rows × columns².
MOST_COLUMNS = 2000
#: Up to this many numbers may be classes, such as "0.5", "1", "2" or "1", "2", "3+".
_MOST_CLASSES = 10
#: A code lies _SPANS times the true classes' span from them. Few classes hardly show their spacing,
#: so it also lies _STEPS / (classes - 1) steps away. On a log scale it is further than they lie
#: apart, or 1, 10, 100 would hold one.
_SPANS, _STEPS, _LOG_STEPS = 1.5, 12, 1.2
#: On each side, such as 97, 98 and 99.
_MOST_CODES = 5
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
#: A number as a spreadsheet shows it: 1,5 or 1,200.50 or 1 200.
_FORMATTED = re.compile(r"[-+−]?(\d+([\s.,']\d{3})*([.,]\d+)?|,\d+)")
#: With a unit or some other sign, which must be the same throughout: 5 kg, $5, 5% or (5).
_WITH_UNIT = re.compile(r"-?([(<>$€£]?)\s?(-?\d[\d.,]*+)\s*([^\d+]{0,12})")
#: Such as 136A, which shows that the numbers beside it are identifiers too.
_IDENTIFIER = re.compile(r"\d+[A-Za-z]")
#: What people type for a missing value.
_MARKER = re.compile(r"\W*|#?n/?a|#\w+[/0!?]+|nan|<na>|null|missing", re.IGNORECASE)


def refuse_numbers_as_text(name: str, column: pd.Series, *, in_arithmetic: bool = False) -> None:
    """Whole numbers with nothing odd among them were made text on purpose, and are labels."""
    if column.dtype != object:
        return
    # Identifiers may be millions, and the commonest show what the column is.
    counts = column.value_counts(sort=False).nlargest(10 * MOST_COLUMNS)
    kinds = dict[str, list[str]](number=[], formatted=[], marker=[], word=[])
    patterns = {"number": _NUMBER, "formatted": _FORMATTED, "marker": _MARKER}
    for label in counts.index:
        fitting = (kind for kind, pattern in patterns.items() if pattern.fullmatch(str(label)))
        kinds[next(fitting, "word")].append(label)
    numbers, formatted, markers, words = kinds.values()
    units = {
        word: match[1] + match[3] for word in words if (match := _WITH_UNIT.fullmatch(str(word)))
    }
    if len(set(units.values())) == 1 and len(units) > 1 and (numbers or len(units) > _MOST_CLASSES):
        formatted, words = formatted + list(units), [word for word in words if word not in units]
    elif any(_IDENTIFIER.fullmatch(str(word)) for word in words):
        return
    many = len(numbers + formatted) > max(_MOST_CLASSES, len(words))
    if not (many or counts.loc[numbers + formatted].sum() > counts.loc[words].sum()):
        return
    fractions = [label for label in numbers if float(label) % 1]
    if markers or formatted or in_arithmetic or (many and (words or fractions)):
        odd = listing(map(repr, markers + words + formatted or fractions or numbers))
        raise ValueError(
            f"'{name}' holds numbers as text, with values such as {odd}. Convert it, as with "
            "pd.to_numeric or read_csv's na_values, decimal and thousands. If it is a factor, "
            f"write C({name})."
        )


def refuse_misleading_text(formula: str, frame: pd.DataFrame) -> None:
    if syntax.has_loose_logic(formula):
        raise ValueError(
            "In Python, & and | come before a comparison, and in R after it. Put each comparison "
            "in brackets, as in I((x > 0) & (z == 1))."
        )
    if "1" in frame and ("`1`" in formula or syntax.has_a_dot(formula)):
        raise ValueError("A column named 1 would be taken for the intercept. Rename it.")


def warn_of_doubtful_labels(name: str, column: pd.Series) -> None:
    alike = dict[str, list[str]]()
    for label in column.unique() if column.dtype.kind == "O" else ():
        if isinstance(label, str):
            alike.setdefault(label.casefold(), []).append(label)
    if sets := [" and ".join(map(repr, sorted(s))) for s in alike.values() if len(s) > 1]:
        warn(
            f"'{name}' has labels that differ only by letter case: {listing(sets)}. They are kept "
            "apart. If they mean the same, join them, as with .str.lower()."
        )
    if "" in alike:
        warn(f"'{name}' has a blank label, which is a level. If it means missing, make it NaN.")


def refuse_padded_labels(expression: Expression, rows: pd.DataFrame) -> None:
    """Such a label in the formula would match no row."""
    nodes = ast.walk(ast.parse(expression.code or ""))
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    for _, value in expression.outside.values():
        values += value if isinstance(value, list | tuple | set | Mapping) else [value]
    for text in (v for v in values if isinstance(v, str) and v.strip() not in (v, "")):
        if any((rows[name].astype(object) == text.strip()).any() for name in expression.variables):
            raise ValueError(
                f"Labels are read without their outer spaces, so in {expression.text} write "
                f"{text.strip()!r} for {text!r}."
            )


def refuse_too_many_columns(terms: Iterable[list[str]], values: Mapping[str, Values]) -> None:
    """Each term is a list of factors. It has at least the product of their contrasts' columns."""
    levels = {name: v.table[0].nunique() for name, v in values.items() if v.are_labels}
    widths = {
        name: levels[name] - 1 if name in levels else v.table.shape[1] for name, v in values.items()
    }
    sizes = {tuple(term): math.prod(widths[name] for name in term) for term in terms}
    count = min((len(v.table) for v in values.values()), default=1)
    if (total := sum(sizes.values())) > min(MOST_COLUMNS, count):
        largest = max(sizes, key=sizes.__getitem__)
        causes = [f"'{name}' has {levels[name]:,} levels" for name in largest if name in levels]
        advice = " Leave out an identifier, or give it a group term, as in (1 | id)." * bool(causes)
        raise ValueError(
            f"The formula needs {total:,} columns or more for its {count:,} rows. The limit is "
            f"{MOST_COLUMNS:,}, and one for each row. {' and '.join(causes)}{'.' * bool(causes)}"
            f"{advice}".strip()
        )


def _is_apart(values: np.ndarray, rest: np.ndarray) -> bool:
    """Whether sorted ``values`` lie far from the ``rest``, and not just further along a series."""

    def gap(scale: Callable[[np.ndarray], np.ndarray]) -> float:
        return float(np.min(np.abs(scale(values[[0, -1], None]) - scale(rest[[0, -1]]))))

    far = gap(np.asarray) >= max(
        _SPANS * np.ptp(rest), _STEPS * np.ptp(rest) / (len(rest) - 1) ** 2
    )
    return far and gap(np.arcsinh) > _LOG_STEPS * np.diff(np.arcsinh(rest)).max()


def refuse_a_code_among_classes(name: str, column: pd.Series) -> None:
    """An ordered categorical says what its classes are."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return
    classes = np.sort(np.asarray(column.unique()))
    if classes.dtype.kind not in "iuf":
        return
    classes = classes.astype(float)
    # The true classes are a run of at least two, with codes on either side of it.
    for below, above in sorted(itertools.product(range(_MOST_CODES + 1), repeat=2), key=sum):
        first, end = below, max(len(classes) - above, 0)
        rest, sides = classes[first:end], [s for s in (classes[:first], classes[end:]) if len(s)]
        if (
            sides
            and 2 * len(rest) >= max(len(classes), 4)
            and all(_is_apart(s, rest) for s in sides)
        ):
            codes = listing(f"{code:g}" for code in np.concatenate(sides))
            raise ValueError(
                f"'{name}' has classes from {rest[0]:g} to {rest[-1]:g}, and also {codes}, which "
                "looks like a code for a missing answer. Make that NaN. If it is a class, say so "
                "with pd.Categorical(values, ordered=True)."
            )


def refuse_an_empty_part(name: str, given: Mapping[str, Any], missing: Mapping[str, int]) -> None:
    """Of the model's arguments. ``missing`` counts the values that dropped a row."""
    weights = given.get("weights")
    counted = np.ones(len(given["y"]), bool) if weights is None else weights > 0
    zeros = given["y"][counted] == 0
    if "censored" in given and given["censored"][counted].all():
        lost = listing(f"{count} in {column}" for column, count in missing.items())
        raise ValueError(
            f"Every row of '{name}' is censored, and the fit needs some events. A flag is true "
            "where the event was not seen, the opposite of R's Surv."
            + f" Rows with a missing value were dropped ({lost})."
            * bool(lost)
        )
    if "zeros" in given["W"] and not zeros.any():
        raise ValueError(f"'{name}' has no zero, so there are no extra ones. Leave out zeros=.")
    if "zeros" in given["W"] and zeros.all():
        raise ValueError(f"'{name}' is 0 in every row, so there is nothing to explain.")


def vet_factor(name: str, values: Values) -> None:
    if not values.are_labels:
        return
    warn_of_doubtful_labels(name, values.table[0])
    # Formulaic takes such a level for a note of its own, and gives it no column.
    if hidden := [x for x in values.table[0].unique() if isinstance(x, str) and x.startswith("__")]:
        raise ValueError(f"A level of '{name}' begins with two underscores: rename {hidden[0]!r}.")
