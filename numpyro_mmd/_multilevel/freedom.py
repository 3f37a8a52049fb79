"""Satterthwaite's degrees of freedom: the coefficients' errors rest on estimated scales."""

from typing import NamedTuple

import numpy as np


class Satterthwaite(NamedTuple):
    columns: np.ndarray  #: (f, c), a root of the coefficients' covariance for known scales
    #: (j, c, c): the change in their information, along those columns, for one standard error in
    #: each independent direction of the scales.
    changes: np.ndarray

    def degrees(self, slopes: np.ndarray) -> np.ndarray:
        """ν = 2 v² / var(v), for the variance v of each function with these slopes (m, c)."""
        slopes = np.nan_to_num(slopes)
        units = slopes / np.maximum(np.linalg.norm(slopes, axis=1, keepdims=True), 1e-300)
        variances = np.sum(np.sum(units @ self.changes * units, axis=-1) ** 2, axis=0)
        found = np.divide(2, variances, out=np.full(len(slopes), np.inf), where=variances > 1e-12)
        return np.maximum(found, 1)

    def jointly(self, slopes: np.ndarray) -> float:
        """Of the F law whose mean is that of these independent t² (Fai and Cornelius, 1996)."""
        degrees = self.degrees(slopes)
        if degrees.min() <= 2 or np.isinf(degrees.min()):
            return float(degrees.min())
        return float(2 + 1 / np.mean(1 / (degrees - 2)))
