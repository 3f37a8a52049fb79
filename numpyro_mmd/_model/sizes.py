"""Tracing a model at another number of rows, so that all numbers of rows share one program."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from .._base.types import Inputs
from .._jax.fingerprint import Fingerprint, abstract

#: Few rows are quick to compile. The size is odd, so it is no block's.
_FIRST_PROBE_SIZE = 61


def probe_size(code: Fingerprint) -> int:
    """A number of rows that cannot be mistaken for any other number in the model."""
    taken = {token for token in code.tokens if isinstance(token, int | float)}
    return next(size for size in itertools.count(_FIRST_PROBE_SIZE, 2) if size not in taken)


def resized(inputs: Inputs, size: int) -> Inputs:
    """Abstract inputs with ``size`` rows."""
    rows: Any = tuple(jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype) for a in inputs.rows)
    return Inputs(rows, abstract(inputs.shared))


def at_probe_size(
    trace: Callable[[Inputs], Fingerprint], code: Fingerprint, inputs: Inputs
) -> tuple[Fingerprint, Inputs] | None:
    """The fingerprint at the probe size, if nothing but the number of rows changes with it."""
    if not inputs.rows:
        return None
    size = probe_size(code)
    try:
        small = trace(probe := resized(inputs, size))
    except Exception:  # Whatever the user's code raises, it needs the whole data set.
        return None
    if small.recursions != code.recursions:  # A state passes from row to row.
        return None
    return (small, probe) if code.agrees_across_sizes(small, len(inputs.rows[0]), size) else None
