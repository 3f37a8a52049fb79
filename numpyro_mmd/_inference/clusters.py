"""Errors that allow for dependence within clusters, and the degrees of freedom that they have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._base.errors import warn, which_rows
from .._core.data import Data
from .._core.program import TINY, Program
from .._covariance.sandwich import Bread, Sandwich
from .._covariance.scores import row_scores
from .._fit.estimate import Fitted
from .._jax.devices import fetch, is_sharded
from .._objective import likelihood
from .._objective.problem import Problem

#: Fewer than FEWEST_CLUSTERS are refused, and fewer than _FEW_CLUSTERS get a warning.
FEWEST_CLUSTERS, _FEW_CLUSTERS = 5, 15
#: The fit passes through a cluster that holds this share of a parameter's information, so its
#: scores no longer show that parameter's variance. A cluster's own dummy has a half.
_ABSORBED = 0.45
#: Beside the largest eigenvalue of a covariance, a smaller one than this is rounding.
_SINGULAR = 1e-10


def _codes(ids: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """One label for each row. A panel's labels may leave out its trailing axes."""
    labels = fetch(ids) if is_sharded(ids) else np.asarray(ids)
    if labels.shape == (*shape, 1) or labels.shape == (int(np.prod(shape)),):
        labels = labels.reshape(shape)
    if not labels.ndim or labels.shape != shape[: labels.ndim]:
        raise ValueError(
            f"{name} must hold one label for each row, in the shape {shape}; got {labels.shape}."
        )
    return np.broadcast_to(labels.reshape(labels.shape + (1,) * (len(shape) - labels.ndim)), shape)


def clusters_of(ids: Any, program: Program, data: Data, name: str = "ids") -> np.ndarray:
    """(n, T) codes from 0, and -1 where a row is masked. ``ids`` may be a dict by observed site."""
    columns = []
    for t, (response, shape) in enumerate(zip(program.responses, data.shapes, strict=True)):
        if isinstance(ids, Mapping) and response.sites[0] not in ids:
            raise ValueError(f"{name} lacks the observed site '{response.sites[0]}'.")
        own = ids[response.sites[0]] if isinstance(ids, Mapping) else ids
        labels = _codes(own, shape, name).ravel()
        active = data.active[: len(labels), t]
        if (missing := pd.isna(labels) & active).any():
            raise ValueError(f"{name} is missing in {which_rows(missing)}. Label or drop them.")
        columns.append(pd.Series(labels[active]))
    codes = np.full(data.active.T.shape, -1)
    codes[data.active.T] = pd.factorize(pd.concat(columns), sort=True)[0]
    return codes.T


def check_count(clusters: np.ndarray) -> None:
    if (count := clusters.max() + 1) < FEWEST_CLUSTERS:
        raise ValueError(
            f"There are too few clusters: {count}, where clustered errors need at least "
            f"{FEWEST_CLUSTERS}, and about 30 to be reliable."
        )
    if count < _FEW_CLUSTERS:
        warn(f"There are only {count} clusters, too few for clustered errors to be reliable.")


def summed(labels: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """(count, k): sums of values (..., k) by their labels (...). Those labelled -1 are left out."""
    labels = labels.ravel()
    members = sparse.coo_array((1.0 * (labels >= 0), (labels.clip(0), np.arange(labels.size))))
    members.resize(count, labels.size)
    return members @ values.reshape(labels.size, -1)


def gradients_by(labels: np.ndarray, fitted: Fitted, bread: Bread, each: Any = 1.0) -> np.ndarray:
    """(2, G, k): two estimates of each label's term of the gradient, with a factor on each row."""
    (theta, c, directions, seeds), count = bread.scoring, labels.max() + 1
    sums, each = np.zeros((2, count, directions.shape[1])), np.broadcast_to(each, labels.shape)
    for rows, *halves, _ in row_scores(fitted.objective.loss, theta, c, directions, seeds.tolist()):
        for total, half in zip(sums, halves, strict=True):
            terms = np.einsum("tia,rta->rti", bread.profile, half) * each[rows, :, None]
            total += summed(np.where(rows[:, None] < 0, -1, labels[rows]), terms, count)
    return sums


def signed(ways: tuple[np.ndarray, ...]) -> list[tuple[int, np.ndarray]]:
    """For two ways, V = V₁ + V₂ - V₁₂, with their intersections (Cameron, Gelbach and Miller)."""
    if len(ways) == 1:
        return [(1, ways[0])]
    first, second = ways
    cells = np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
    cells = np.where(first < 0, -1, cells - (first < 0).any())
    return [(1, first), (1, second), (-1, cells)]


def clustered_root(fitted: Fitted, shape: Sandwich, ways: tuple[np.ndarray, ...]) -> np.ndarray:
    """With Stata's correction for small samples, G / (G - 1) × (n - 1) / (n - k)."""
    if (bread := shape.bread) is None:
        return shape.root
    n, variance = fitted.problem.data.num_observations, np.zeros(())
    for sign, clusters in signed(ways):
        sums = gradients_by(clusters, fitted, bread)
        first, second = sums - sums.mean(axis=1, keepdims=True)
        factor = sign * len(first) / (len(first) - 1) * (1 - 1 / n) / bread.freedom
        variance = variance + factor * (first.T @ second + second.T @ first) / 2
    return bread.root(variance)


class Reference(NamedTuple):
    """A Wald statistic is Hotelling's T² with these degrees, once its covariance is unbiased."""

    degrees: float
    unbias: np.ndarray  #: (q, q), applied to the covariance's root


def _power(matrix: np.ndarray, exponent: float, least: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, least * values[-1]) ** exponent @ vectors.T


@dataclass(frozen=True, eq=False)
class Freedom:
    """Satterthwaite's degrees of freedom, from how evenly the clusters share the information.

    Those shares come from the model and not from the residuals, as in Bell and McCaffrey.
    """

    problem: Problem
    theta: np.ndarray
    basis: np.ndarray  #: times its transpose, the inverse of the objective's Hessian
    clusters: np.ndarray | None  #: None if each row is one

    @cached_property
    def _roots(self) -> Any:
        return likelihood.information_factors(self.problem, self.theta)

    def _variances(self, slopes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        pulls = self.basis @ slopes.T
        for chunk in self._roots:
            weights = chunk.weights * self.problem.data.importance[chunk.rows]
            yield chunk.rows, weights[..., None] * np.sum((chunk.roots @ pulls) ** 2, axis=2)

    def shares(self, slopes: np.ndarray) -> np.ndarray:
        """(G, m): each cluster's share of the variance of functions with these slopes."""
        parts = self._variances(slopes)
        found: Any
        if (labels := self.clusters) is None:
            found = np.concatenate([values.sum(axis=1) for _, values in parts])
        else:
            found = sum(summed(labels[rows], values, labels.max() + 1) for rows, values in parts)
        return (found + TINY) / np.sum(found + TINY, axis=0)

    def __call__(self, slopes: np.ndarray) -> np.ndarray:
        return np.maximum(1 / np.sum(self.shares(slopes) ** 2, axis=0) - 1, 1)

    def _covariances(self, slopes: np.ndarray) -> Iterator[np.ndarray]:
        """(some clusters, q, q): their terms of these functions' covariance, under the model."""
        pulls, labels, total = self.basis @ slopes.T, self.clusters, np.zeros(())
        for chunk in self._roots:
            weights = chunk.weights * self.problem.data.importance[chunk.rows]
            moves = np.sqrt(weights)[..., None, None] * (chunk.roots @ pulls)
            own = moves.swapaxes(-1, -2) @ moves
            if labels is None:
                yield own.sum(axis=1)
            else:
                total = total + summed(labels[chunk.rows], own, labels.max() + 1)
        if labels is not None:
            yield total.reshape(-1, len(slopes), len(slopes))

    def jointly(self, slopes: np.ndarray) -> Reference:
        """The approximate Hotelling test of Pustejovsky and Tipton (2018), for q functions.

        If the clusters' shares Ω sum to I, their residuals keep only P = Ω - Ω². Once ΣP = I, the
        Wishart law with the same total variance has q (q + 1) / Σ (tr ΩP + tr Ω tr P) degrees.
        """
        total = np.sum([part.sum(axis=0) for part in self._covariances(slopes)], axis=0)
        white, count, size = _power(total, -0.5, _SINGULAR), 0, len(slopes)
        left, variance = np.eye(size), 0.0
        for shares in self._covariances(white @ slopes):
            left, count = left - np.sum(shares @ shares, axis=0), count + len(shares)
        inverse = _power(left, -1, _SINGULAR)
        for shares in self._covariances(white @ slopes):
            whole, kept = inverse @ shares, inverse @ (shares - shares @ shares)
            variance += np.einsum("gij,gji", whole, kept) + np.einsum("gii,gjj", whole, kept)
        unbias = _power(left * count / (count - 1), -0.5, _SINGULAR)
        return Reference(size * (size + 1) / variance, np.linalg.solve(white, unbias @ white))

    def warn_of_absorbed(self) -> None:
        absorbed = self.shares(self.basis).max(axis=0) > _ABSORBED
        if absorbed.any():
            warn(
                f"The clustered errors of {self.problem.space.names(absorbed)} are too small: "
                "one cluster largely determines each, as it does its own fixed effect. The other "
                "errors hold."
            )
