"""Each row's term of the gradient, and the variance of their sum."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._objective.loss import Loss


class Scores(NamedTuple):
    """Two estimates (rows, T, directions + 1) of some rows' `Loss.scores`.

    For a random loss they are independent, so that noise does not inflate their product.
    """

    rows: np.ndarray
    first: np.ndarray
    second: np.ndarray
    undefined: np.ndarray  #: the rows that overflow, whose scores are given as 0


def row_scores(
    loss: Loss, theta: np.ndarray, c: np.ndarray, directions: np.ndarray, seeds: Sequence[int]
) -> Iterator[Scores]:
    for parts in zip(*(loss.scores(theta, c, directions, seed) for seed in seeds), strict=True):
        rows, terms = parts[0][0], [values for _, values in parts]
        halves = [terms[0]] * 2 if len(terms) == 1 else [np.mean(terms[k::2], 0) for k in (0, 1)]
        bad = ~np.isfinite(np.einsum("itj,itj->i", *halves))
        if bad.any():
            halves = [np.where(bad[:, None, None], 0, half) for half in halves]
        yield Scores(rows, halves[0], halves[1], rows[bad & (rows >= 0)])


class Variance(NamedTuple):
    """Of the gradient, for independent rows."""

    by_response: np.ndarray  #: (T, k): the diagonal of each response's own
    total: np.ndarray  #: (k, k), of the responses' sum under their rates
    undefined: np.ndarray  #: the rows that overflow


def gradient_variance(
    loss: Loss,
    theta: np.ndarray,
    c: np.ndarray,
    directions: np.ndarray,
    seeds: Sequence[int],
    rates: np.ndarray | None = None,
    slopes: np.ndarray | None = None,
) -> Variance:
    """``slopes`` (T, k) are those of ``c`` along the directions, where it is profiled out."""
    data, k = loss.problem.data, directions.shape[1]
    rates = np.ones(len(c)) if rates is None else rates
    own, total, undefined = np.zeros((len(c), k)), np.zeros((k, k)), np.zeros(data.num_rows, bool)
    for rows, *halves, bad in row_scores(loss, theta, c, directions, seeds):
        first, second = (
            half[..., :-1] if slopes is None else half[..., :-1] - half[..., -1:] * slopes
            for half in halves
        )
        # A row of frequency f stands for f rows, each with an f-th of its gradient.
        counts = data.counts[rows]
        first = first / np.where(counts > 0, counts, np.inf)[..., None]
        own += np.einsum("rti,rti->ti", first, second)
        total += np.einsum("t,rti->ir", rates, first) @ np.einsum("t,rti->ri", rates, second)
        undefined[bad] = True
    return Variance(own, (total + total.T) / 2, undefined)
