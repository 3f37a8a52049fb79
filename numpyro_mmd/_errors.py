"""The package's warning category, and the wording that its messages share."""

import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Iterable

import numpy as np


class MMDWarning(UserWarning):
    """A result was returned, but something about it needs attention."""


class NoObservations(ValueError):
    """The model was called without a response."""


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line."""
    package = os.path.dirname(__file__) + os.sep
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(package), files))
    warnings.warn(message, MMDWarning, stacklevel=depth + 1)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def which_rows(flags: np.ndarray) -> str:
    rows = np.flatnonzero(flags)
    more = f" and {rows.size - 8} more" if rows.size > 8 else ""
    return f"row{'s' * (rows.size > 1)} {listing(rows[:8])}{more} (counting from 0)"
