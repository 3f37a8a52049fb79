"""Values that are wrong by their distance alone.

A spline fits a far-off code with a piece of its own, and a split at the mean moves to meet it. Then
no response can show screening that the code is wrong.
"""

import numpy as np

#: The bulk has at least this share of the distinct values.
_BULK = 0.9
#: A stray is this many times as far from the middle as any of the bulk. Doses that rise tenfold are
#: not, nor is a heavy tail. Less will do for a negative value among positive ones, such as -99.
_FAR, _FAR_IF_NEGATIVE = 20, 5


def strays(values: np.ndarray) -> np.ndarray:
    """-1 or 1 for a stray below or above the bulk, and otherwise 0. A zero is never one."""
    found, distinct = np.zeros(len(values), np.int8), np.unique(values[np.isfinite(values)])
    if not len(distinct):
        return found
    middle = np.median(distinct)
    ordered = distinct[np.argsort(np.abs(distinct - middle), kind="stable")]
    distances = np.abs(ordered - middle)
    impossible = (ordered[1:] < 0) & (np.minimum.accumulate(ordered)[:-1] >= 0)
    apart = distances[1:] > np.where(impossible, _FAR_IF_NEGATIVE, _FAR) * distances[:-1]
    apart &= np.arange(1, len(ordered)) >= _BULK * len(ordered)
    far = (np.abs(values - middle) > distances[:-1][apart].min(initial=np.inf)) & (values != 0)
    if far.mean() < 0.5:
        found[far] = np.sign(values[far] - middle)
    return found
