"""Finding non-centred group effects, which only the model's arithmetic sets apart."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._numerics.preconditioner import unit_vectors
from .program import TracedProgram

#: The most entries in a scale or a matrix of scales.
_MOST_SCALES = 36
#: The step of a central difference, and a generous bound on its relative error.
_STEP, _SYMMETRY = 1e-4, 1e-5
#: A site with fewer entries is not integrated out for being rescalable, nor one among more others.
_FEWEST_RESCALED, MOST_OTHERS = 20, 256
#: The share of the rows that one of its entries may reach.
_FEW_ROWS = 0.2


def _slope(log_probs: Callable, theta: np.ndarray, direction: np.ndarray) -> np.ndarray:
    change = log_probs(theta + _STEP * direction) - log_probs(theta - _STEP * direction)
    return np.where(np.isfinite(change), change, 0)


def _is_spanned(rescaling: np.ndarray, columns: np.ndarray) -> bool:
    # Rows of very different sizes count alike, or one wild response would decide.
    rows = np.column_stack([rescaling, columns])
    rows /= np.abs(rows).max(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    left = rows[:, 0] - rows[:, 1:] @ np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0]
    return bool(np.linalg.norm(left) < _SYMMETRY * np.linalg.norm(rows[:, 0]))


def non_centred(
    program: TracedProgram,
    standard: tuple[str, ...],
    theta: np.ndarray,
    log_probs: Callable[[np.ndarray], np.ndarray],
    of_many: Callable[[np.ndarray], np.ndarray],
) -> tuple[str, ...]:
    """Those of the ``standard`` Normal sites that enter the rows only times a scale.

    A scale is a parameter that changes no row's density while those sites are 0, and that can undo
    a rescaling of them. ``log_probs`` gives some rows' log-densities; ``theta`` is a generic point.
    ``of_many`` gives those of many rows, since on a few, many scales could undo any change.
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

    slope = partial(_slope, of_many, theta)
    columns = np.column_stack([slope(v) for v in unit_vectors(np.flatnonzero(scales), theta.size)])
    return tuple(
        name
        for name in standard
        if _is_spanned(slope(theta * (owners == name)), columns[:, owners[scales] != name])
    )


def rescalable(
    program: TracedProgram,
    standard: tuple[str, ...],
    theta: np.ndarray,
    log_probs: Callable[[np.ndarray], np.ndarray],
) -> tuple[str, ...]:
    """The largest site, if the other parameters together can undo a rescaling of it.

    Abilities times discriminations are such. Only the site's law then fixes its scale, and a joint
    mode would shrink it and inflate the others.
    """
    owners = program.layout.sites()
    name = max(standard, key=lambda name: np.count_nonzero(owners == name), default="")
    own, others = owners == name, np.flatnonzero(owners != name)
    if own.sum() < max(_FEWEST_RESCALED, len(others)) or not 0 < len(others) <= MOST_OTHERS:
        return ()
    slope = partial(_slope, log_probs, theta)
    # A network's first layer is rescalable too, but there each entry is felt by many rows.
    some = np.flatnonzero(own)[:: own.sum() // 3]
    if max(np.mean(slope(v) != 0) for v in unit_vectors(some, theta.size)) > _FEW_ROWS:
        return ()
    columns = np.column_stack([slope(v) for v in unit_vectors(others, theta.size)])
    return (name,) * (len(columns) > 2 * len(others) and _is_spanned(slope(theta * own), columns))
