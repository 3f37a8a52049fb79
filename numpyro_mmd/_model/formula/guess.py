"""Where a formula's fit begins, and the units in which it moves."""

from typing import Any

import numpy as np
from scipy import special, stats

from .families import FAMILIES, LINKS

#: The rows from which the coefficients are found.
_ROWS = 2**12
#: A value this many typical distances from its column's median may be a code.
_WILD = 10
#: Between a Cauchy and a Normal.
_FIRST_DF = 5.0


def _constant(X: np.ndarray, level: float) -> np.ndarray:
    """The coefficients that give every row this predictor."""
    ones = ((X := X[:_ROWS]) == 1).all(axis=0)
    return level * (ones if ones.sum() == 1 else np.linalg.lstsq(X, np.ones(len(X)))[0])


def units_of(W: np.ndarray) -> np.ndarray:
    """The matrix from theta to the coefficients of a dispersion or of the zeros.

    Like a scale, these flatten out towards their limits, so the engine must know what a long step
    is. A unit of theta is about one of the predictor, whatever a column's unit and origin.
    """
    gaps, ones = np.abs(W - (middle := np.median(W, axis=0))), (W == 1).all(axis=0)
    typical = np.array([np.median(own[own > 0]) if own.any() else 1 for own in gaps.T])
    centring = np.eye(len(ones)) - np.outer(ones, middle * ~np.isin(W, (0, 1)).all(axis=0))
    bulk = (W @ centring / typical)[(gaps <= _WILD * typical).all(axis=1)]
    # One over each column's root mean square, given the others.
    sizes = np.linalg.norm(np.linalg.pinv(bulk), axis=1) * np.sqrt(len(bulk))
    return centring * np.where(sizes > 0, sizes, 1) / typical


def first_values(family: str, link: str, given: dict[str, Any]) -> dict[str, np.ndarray]:
    """They give every row a typical law, which is valid under any link."""
    y, W, own = given["y"], given["W"], FAMILIES[family]
    found: dict[str, Any] = {"beta": np.zeros(given["X"].shape[1])}
    if family == "ordinal":
        return found | {"cutpoints": LINKS[link].function(np.cumsum(np.bincount(y))[:-1] / len(y))}
    found |= {name: np.array(_FIRST_DF if name == "df" else 1.0) for name in own.parameters}
    offset, log_spread = 0 if given["offset"] is None else np.median(given["offset"]), 0.0
    # Such a response has any origin and unit. A plain Normal's start finds them by itself.
    if needs_units := own.links[0] == "identity" and (bool(W) or family != "normal"):
        values = np.unique(y[np.isfinite(y)])
        log_spread = np.log(stats.median_abs_deviation(values) or 1.0) if len(values) else 0.0
    if own.links[0] != "identity" or link != "identity":
        positive = y[y > 0]
        typical = stats.trim_mean(positive, 0.25) if len(positive) else 1
        level = LINKS[link].function(np.float64(0.5 if LINKS[link].log_odds else typical))
        found["beta"] = _constant(given["X"], level - offset)
    elif needs_units:
        found["beta"] = _constant(given["X"], np.nanmedian(y) - offset)
        found["sigma"] = np.exp(log_spread)
    if "dispersion" in W:
        found["dispersion"] = _constant(W["dispersion"], log_spread)
    if "zeros" in W:  # Some of a count's zeros are its own.
        share = np.mean(y == 0) / (1 + (own.kind == "counts"))
        found["zeros"] = _constant(W["zeros"], special.logit(np.clip(share, 0.5 / len(y), 0.99)))
    return found
