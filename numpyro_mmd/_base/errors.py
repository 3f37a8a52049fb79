"""The package's warning category, and the wording that its messages share."""

import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Iterable

import numpy as np

#: A message names at most this many things, so that it stays readable.
_LISTED = 8
CHANGED = (
    "The model or the kernel has changed since the fit: it reads an array or a global variable "
    "that now has another value. Restore that value, or fit again."
)


class MMDWarning(UserWarning):
    """A result was returned, but something about it needs attention.

    This is the category of all the package's warnings. Its errors are `ValueError`s.
    """


class NoObservations(ValueError):
    """The model was called without a response."""


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(package), files))
    warnings.warn(message, MMDWarning, stacklevel=depth + 1)


def listing(items: Iterable[object]) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def which_rows(flags: np.ndarray) -> str:
    rows = np.flatnonzero(flags)
    more = f" and {rows.size - _LISTED} more" if rows.size > _LISTED else ""
    return f"row{'s' * (rows.size > 1)} {listing(rows[:_LISTED])}{more} (counting from 0)"
