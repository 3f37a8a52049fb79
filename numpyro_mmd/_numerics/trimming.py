"""Robust summaries of the rows, for a batch of candidate fits: values are (B, R, T).

The rows are a sample in which each appears as often as it was observed, so ranks ignore weights.
"""

import numpy as np

#: Tukey's bisquare with this constant has a breakdown point of one half.
BISQUARE = 1.548
#: Stands for infinity where a sum or a product must stay finite.
HUGE = 1e100
#: The squared M-scale starts at 5 median(r²) / BISQUARE², which is about σ² for Normal residuals.
_FIRST_SCALE = 5
#: Fixed-point iterations, which give the M-scale to 1%.
_ITERATIONS = 8
_TINY = np.finfo(float).tiny


def chance_gain(num_parameters: int | np.integer) -> float:
    """The log-likelihood that k more parameters may gain by chance: E χ²ₖ / 2, plus 2."""
    return 2 + int(num_parameters) / 2


def quantile(values: np.ndarray, weights: np.ndarray, level: float) -> np.ndarray:
    """Of each candidate's counted rows, (B, 1, 1)."""
    flat = np.sort(np.where(weights > 0, values, np.inf).reshape(len(values), -1), axis=1)
    counts = np.count_nonzero(np.broadcast_to(weights, values.shape), axis=(1, 2))
    rank = np.clip(np.ceil(level * counts).astype(int) - 1, 0, flat.shape[1] - 1)
    return flat[np.arange(len(flat)), rank][:, None, None]


def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each candidate's counted rows, (B,)."""
    weights = np.broadcast_to(weights, values.shape)
    total = np.sum(np.where(weights > 0, np.minimum(values, HUGE), 0) * weights, axis=(1, 2))
    return np.where(weights.any(axis=(1, 2)), total / (weights.sum(axis=(1, 2)) + _TINY), np.inf)


def majority(weights: np.ndarray, used: int) -> float:
    """h / n for least trimmed squares with ``used`` parameters: h = ⌊(n + used + 1) / 2⌋."""
    n = max(int(np.count_nonzero(weights, axis=(-1, -2)).max()), 1)
    return (min((n + used + 1) // 2, n) - 0.5) / n  # Half a row short, for `quantile` rounds up.


def m_scale(squares: np.ndarray, weights: np.ndarray, used: int) -> np.ndarray:
    """The square of the residuals' M-scale, (B, 1, 1): their variance, if they are Normal."""
    squares = squares / BISQUARE**2
    n = np.count_nonzero(weights, axis=(-1, -2)).max()
    target = weights.sum(axis=(-1, -2), keepdims=True) * max(n - used, 1) / (2 * max(n, 1))
    scale = np.clip(
        quantile(squares, weights, majority(weights, used)) * _FIRST_SCALE, 1 / HUGE, HUGE**2
    )
    for _ in range(_ITERATIONS):
        u = 1 - np.minimum(squares / scale, 1)
        total = np.sum(weights * (1 - u * u * u), axis=(1, 2), keepdims=True)
        scale = np.clip(scale * (total / (target + _TINY)) ** 2, 1 / HUGE, HUGE**2)
    return scale
