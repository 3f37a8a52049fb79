"""A column of new rows, in the type and with the levels that it had in the fit."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..._base.errors import listing, warn
from . import tables


def meaning_of(label: Any) -> Any:
    """The number, truth value or time that a label spells, or else the label."""
    if isinstance(label, str):
        if (text := label.strip().lower()) in ("true", "false"):
            return text == "true"
        for parse in (int, float, datetime.datetime.fromisoformat):
            with suppress(ValueError):
                return parse(label.strip())
    return pd.Timestamp(label) if isinstance(label, datetime.date) else label


def _spelling(label: Any) -> str:
    """A whole number gains a ".0" in any column with a missing value."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(label).strip())


def _single(label: Any) -> Any:
    """A fraction is the same label in single precision."""
    return float(np.float32(label)) if isinstance(label, float) and label % 1 else None


def _by(key: Callable[[Any], Any], levels: Any) -> dict[Any, list]:
    found = dict[Any, list]()
    for level in levels:
        found.setdefault(key(level), []).append(level)
    return found


def _levels_for(name: str, labels: list, levels: list) -> list:
    """Each label's level, or the label itself if it is new. Two texts must be spelt alike."""
    meanings, spellings = _by(meaning_of, levels), _by(_spelling, levels)
    singles, cases = _by(_single, levels), _by(lambda level: str(level).casefold(), levels)
    found, alike = [], []
    for label in labels:
        meant = meanings.get(meaning_of(label), [])
        same = [level for level in meant if not (isinstance(level, str) and isinstance(label, str))]
        same = same or spellings.get(_spelling(label), [])
        same = same or (singles.get(key, []) if (key := _single(label)) else [])
        if len(same) > 1 or (isinstance(label, float) and abs(label) >= 2**53):
            raise ValueError(
                f"'{name}' holds {label!r}, which may be any of several levels. Give the column "
                f"the type that it had in the fit, whose levels are like {(same or levels)[0]!r}."
            )
        label = label.strip() if isinstance(label, str) else label
        found.append(same[0] if same else label)
        near = meant or cases.get(str(label).casefold(), [])
        alike += [] if same else [(label, level) for level in near]
    if alike:
        pairs = listing(f"{label!r} is not {level!r}" for label, level in alike)
        warn(f"In '{name}', spelling and letter case tell labels apart, so these are new: {pairs}.")
    return found


def _as_labels(name: str, fitted: pd.Series, new: pd.Series) -> pd.Series:
    is_category = fitted.dtype == "category"
    levels = (fitted.cat.categories if is_category else pd.Index(fitted.dropna().unique())).tolist()
    codes, distinct = new.factorize()
    labels = np.fromiter([*distinct.tolist(), np.nan], object)
    known = {(type(level), level) for level in levels}
    if other := [k for k, label in enumerate(labels[:-1]) if (type(label), label) not in known]:
        labels[other] = np.fromiter(_levels_for(name, list(labels[other]), levels), object)
    found = pd.Series(labels[codes], new.index, object)
    if not is_category:
        return found
    unknown = pd.Index(labels[:-1], dtype=object).difference(levels, sort=False).tolist()
    categories = pd.Index([*levels, *unknown]) if unknown else fitted.cat.categories
    # A new level has no place in the order, so a comparison with it must fail.
    return found.astype(pd.CategoricalDtype(categories, fitted.cat.ordered and not unknown))


def _as_numbers(name: str, fitted: pd.Series, new: pd.Series) -> pd.Series:
    if new.dtype.kind not in "biuf":
        codes, labels = new.factorize()
        numbers = [meaning_of(label) for label in labels.tolist()]
        pairs = zip(labels, numbers, strict=True)
        if odd := [label for label, number in pairs if not isinstance(number, int | float)]:
            raise ValueError(f"'{name}' held numbers in the fit; got {listing(map(repr, odd))}.")
        new = pd.Series(np.append(numbers, np.nan)[codes], new.index)
    values = new.dropna().to_numpy(float)
    if fitted.dtype.kind == "b" and np.isin(values, (0, 1)).all():
        return new.astype("boolean")
    whole = np.all((values == np.round(values)) & (np.abs(values) < 2**63))
    return new.astype("Int64" if fitted.dtype == np.int64 and whole else "Float64")


def _as_times(name: str, fitted: pd.Series, new: pd.Series) -> pd.Series:
    try:
        if new.dtype.kind in "biuf" and new.notna().any():
            raise ValueError("Numbers have no unit.")
        if fitted.dtype.kind == "m":
            return pd.to_timedelta(new.astype(object)).astype(fitted.dtype)
        times = pd.to_datetime(
            new.astype(object) if new.dtype.kind != "M" else new, format="ISO8601"
        )
        return times.astype(fitted.dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"'{name}' held times of the type {fitted.dtype} in the fit; got "
            f"{listing(new.dropna().unique()[:3])}. Convert them, as with pd.to_datetime."
        ) from error


def matched(name: str, fitted: pd.Series, new: pd.Series, *, is_a_group: bool) -> pd.Series:
    """Labels of groups may be of any type, since a new group needs no coefficient."""
    if is_a_group or tables.holds_labels(fitted):
        return _as_labels(name, fitted, new)
    new = tables.plain(new.astype(object) if new.dtype == "category" else new)
    return (_as_times if fitted.dtype.kind in "mM" else _as_numbers)(name, fitted, new)
