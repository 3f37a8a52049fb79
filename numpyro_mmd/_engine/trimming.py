"""Robust summaries of the rows, for a batch of candidate fits: values are (B, R, T)."""

import numpy as np

#: Tukey's bisquare with this constant has a breakdown point of one half.
BISQUARE = 1.548


def quantile(values: np.ndarray, weights: np.ndarray, level: float) -> np.ndarray:
    """Of each candidate's counted rows, (B, 1, 1)."""
    flat = np.sort(np.where(weights > 0, values, np.inf).reshape(len(values), -1), axis=1)
    counts = np.count_nonzero(np.broadcast_to(weights, values.shape), axis=(1, 2))
    rank = np.clip(np.ceil(level * counts).astype(int) - 1, 0, flat.shape[1] - 1)
    return flat[np.arange(len(flat)), rank][:, None, None]


def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each candidate's counted rows, (B,)."""
    weights = np.broadcast_to(weights, values.shape)
    total = np.sum(np.where(weights > 0, np.minimum(values, 1e100), 0) * weights, axis=(1, 2))
    return np.where(weights.any(axis=(1, 2)), total / (weights.sum(axis=(1, 2)) + 1e-300), np.inf)


def majority(weights: np.ndarray, used: int) -> float:
    """The share of rows that a fit must account for, if it can pass through ``used`` of them."""
    n = np.count_nonzero(weights, axis=(-1, -2)).max()
    return min((n + used + 1) // 2 / max(n, 1), 1) - 1e-9


def m_scale(squares: np.ndarray, weights: np.ndarray, used: int) -> np.ndarray:
    """The square of the residuals' M-scale, (B, 1, 1): their variance, if they are Normal."""
    squares = squares / BISQUARE**2
    n = np.count_nonzero(weights, axis=(-1, -2)).max()
    target = weights.sum(axis=(-1, -2), keepdims=True) * max(n - used, 1) / (2 * max(n, 1))
    scale = np.clip(quantile(squares, weights, majority(weights, used)) * 5, 1e-100, 1e200)
    for _ in range(8):
        u = 1 - np.minimum(squares / scale, 1)
        total = np.sum(weights * (1 - u * u * u), axis=(1, 2), keepdims=True)
        scale = np.clip(scale * (total / (target + 1e-300)) ** 2, 1e-100, 1e200)
    return scale
