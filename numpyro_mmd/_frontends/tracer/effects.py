"""Finding non-centred group effects, which only the model's arithmetic sets apart."""

from collections.abc import Callable

import numpy as np

from .program import TracedProgram

#: The most entries in a scale or a matrix of scales.
_MOST_SCALES = 36
#: The step of a central difference, and a generous bound on its relative error.
_STEP, _SYMMETRY = 1e-4, 1e-5


def non_centred(
    program: TracedProgram,
    standard: tuple[str, ...],
    theta: np.ndarray,
    log_probs: Callable[[np.ndarray], np.ndarray],
) -> tuple[str, ...]:
    """Those of the ``standard`` Normal sites that enter the rows only times a scale.

    A scale is a parameter that changes no row's density while those sites are 0, and that can undo
    a rescaling of them. ``log_probs`` gives some rows' log-densities; ``theta`` is a generic point.
    """
    owners = program.layout.sites()
    sizes = dict(zip(*np.unique(owners, return_counts=True), strict=True))
    scales = np.zeros(theta.size, bool)
    for name in program.names if standard else ():
        off = theta * ~np.isin(owners, [other for other in standard if other != name])
        if sizes[name] <= _MOST_SCALES:
            moved = log_probs(off + _STEP * (owners == name))
            scales |= (owners == name) & np.array_equal(moved, log_probs(off), equal_nan=True)
    if not scales.any():
        return ()

    def slope(direction: np.ndarray) -> np.ndarray:
        change = log_probs(theta + _STEP * direction) - log_probs(theta - _STEP * direction)
        return np.where(np.isfinite(change), change, 0)

    entries = np.arange(theta.size)
    columns = np.stack([slope(1.0 * (entries == j)) for j in entries[scales]], axis=1)
    found = []
    for name in standard:
        stretch = slope(theta * (owners == name))
        # Rows of very different sizes count alike, or one wild response would decide.
        rows = np.column_stack([stretch, columns[:, owners[scales] != name]])
        rows /= np.abs(rows).max(axis=1, keepdims=True).clip(np.finfo(float).tiny)
        left = rows[:, 0] - rows[:, 1:] @ np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0]
        if np.linalg.norm(left) < _SYMMETRY * np.linalg.norm(rows[:, 0]):
            found.append(name)
    return tuple(found)
